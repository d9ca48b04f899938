//! A closed loop of agents against an emulated engine on loopback.
#![cfg(test)]

use std::sync::Arc;
use std::time::Duration;

use tailwise_emulator::{Emulator, Options};
use tailwise_workload::{Agents, Api, Call, Conversations, Failure, Replay, Trace};

const RUN: Duration = Duration::from_secs(2);

/// Every conversation has two turns, of 256 and 384 tokens.
async fn engine_and_agents(speed: f64, count: usize) -> (Emulator, Agents) {
    let options = Options { speed, ..Options::new("vllm-4090".parse().unwrap()) };
    let engine = Emulator::start(([127, 0, 0, 1], 0).into(), options).await.unwrap();
    let call = |blocks: u32| Call {
        at: Duration::ZERO,
        input_tokens: 128 * blocks,
        output_tokens: 5,
        block_ids: (0..blocks.into()).collect(),
    };
    let trace = Trace { block_tokens: 128, calls: vec![call(2), call(3)] };
    let conversations = Arc::new(Conversations::of(&trace, 1, 1000));
    let (target, model) = (engine.address(), Options::DEFAULT_MODEL.into());
    let replay = Replay { target, model, api: Api::Chat, timeout: Duration::from_secs(60) };
    let pause = Duration::from_millis(10);
    (engine, Agents { replay, conversations, count, pause, duration: RUN })
}

#[tokio::test]
async fn a_turn_shares_its_prefix_with_its_own_conversation_only() {
    let (engine, agents) = engine_and_agents(1000.0, 1).await;
    let (turns, _) = agents.run().await;
    assert!(turns.len() > 3 && turns.iter().all(|turn| turn.failure.is_none()), "{turns:?}");
    // A second turn finds the first one's 250 words, in whole blocks of 16.
    let totals = engine.load().totals;
    assert_eq!(totals.cached_tokens, totals.prompt_tokens / (256 + 384) * 240);
}

#[tokio::test]
async fn a_turn_that_still_waits_at_the_end_is_reported_with_its_wait() {
    let (_engine, agents) = engine_and_agents(0.001, 3).await;
    let (turns, _) = agents.run().await;
    let seen: Vec<_> =
        turns.iter().map(|turn| (turn.ttft > RUN - agents.pause, turn.tpot)).collect();
    assert_eq!(seen, [(true, None); 3], "{turns:?}");
}

#[tokio::test]
async fn a_refused_turn_is_sent_again_and_waits_from_its_first_attempt() {
    let (_engine, mut agents) = engine_and_agents(1000.0, 1).await;
    agents.replay.model = "unknown".into();
    let (turns, _) = agents.run().await;
    let [turn] = &turns[..] else { panic!("{turns:?}") };
    assert!(matches!(turn.failure, Some(Failure::Refused(status, _)) if status == 404), "{turn:?}");
    assert_eq!((turn.ttft, turn.tpot), (RUN, None));
}
