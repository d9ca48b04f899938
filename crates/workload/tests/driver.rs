//! The driver against an emulated engine on loopback.
#![cfg(test)]

use std::time::Duration;

use tailwise_emulator::model::Load;
use tailwise_emulator::{Emulator, Options};
use tailwise_workload::ChatLoad;
use tokio::time::{sleep, timeout};

async fn engine_and_load(speed: f64, max_conversations: usize) -> (Emulator, ChatLoad) {
    let options = Options { speed, ..Options::new("vllm-4090".parse().unwrap()) };
    let model = options.model.clone();
    let engine = Emulator::start(([127, 0, 0, 1], 0).into(), options).await.unwrap();
    let target = engine.address();
    (
        engine,
        ChatLoad {
            target,
            model,
            api_key: None,
            conversations_per_second: 100.0,
            max_conversations,
            seed: 1,
        },
    )
}

async fn first_load(engine: &Emulator, wanted: impl Fn(&Load) -> bool) -> Load {
    for _ in 0..30_000 {
        match engine.load() {
            load if wanted(&load) => return load,
            _ => sleep(Duration::from_millis(2)).await,
        }
    }
    panic!("the engine never got there: {:?}", engine.load());
}

#[tokio::test]
async fn a_second_turn_carries_the_first_and_its_reply() {
    let (engine, load) = engine_and_load(1000.0, 1).await;
    let driver = tokio::spawn(load.run());
    let first = first_load(&engine, |load| load.idle_blocks > 0).await.totals;
    let second = first_load(&engine, |load| load.totals.cached_tokens > 0).await.totals;
    driver.abort();
    let history = first.prompt_tokens + first.output_tokens;
    assert_eq!(second.cached_tokens, (history - 1) / 16 * 16);
}

#[tokio::test]
async fn arrivals_do_not_wait_for_replies_but_stop_at_the_limit_and_end_on_drop() {
    let (engine, load) = engine_and_load(0.001, 5).await;
    let driver = tokio::spawn(load.run());
    let held = |load: &Load| load.running + load.waiting;
    first_load(&engine, |load| held(load) >= 5).await;
    // A paused clock moves only when every task is idle, so about 200 arrivals get their turn
    // however slow the machine is.
    tokio::time::pause();
    sleep(Duration::from_secs(2)).await;
    tokio::time::resume();
    assert_eq!(held(&engine.load()), 5);
    driver.abort();
    first_load(&engine, |load| held(load) == 0).await;
}

#[tokio::test]
async fn a_load_that_cannot_run_is_an_error() {
    let (_engine, good) = engine_and_load(1.0, 1).await;
    for (load, problem) in [
        (ChatLoad { conversations_per_second: 0.0, ..good.clone() }, "the rate must be"),
        (ChatLoad { max_conversations: 0, ..good }, "at least one conversation"),
    ] {
        let Err(error) = timeout(Duration::from_secs(60), load.run()).await.unwrap();
        assert!(error.to_string().contains(problem), "{error}");
    }
}
