//! Replay against an emulated engine on loopback.
#![cfg(test)]

use std::ops::ControlFlow;
use std::time::Duration;

use tailwise_emulator::{Emulator, Options, Profile};
use tailwise_workload::{Api, Call, Failure, Replay, Timing, Trace};

async fn engine_and_replay(profile: &str, speed: f64) -> (Emulator, Replay) {
    let options = Options { speed, ..Options::new(profile.parse::<Profile>().unwrap()) };
    let model = options.model.clone();
    let engine = Emulator::start(([127, 0, 0, 1], 0).into(), options).await.unwrap();
    let target = engine.address();
    (engine, Replay { target, model, api: Api::Chat, timeout: Duration::from_secs(60) })
}

fn trace(calls: &[(u32, &[u64])]) -> Trace {
    let call = |&(input_tokens, ids): &(u32, &[u64])| Call {
        at: Duration::ZERO,
        input_tokens,
        output_tokens: 70,
        block_ids: ids.to_vec(),
    };
    Trace { block_tokens: 128, calls: calls.iter().map(call).collect() }
}

async fn results(replay: &Replay, trace: &Trace) -> Vec<Result<Timing, Failure>> {
    let mut all = Vec::new();
    let collect = |_, result| {
        all.push(result);
        ControlFlow::Continue(())
    };
    replay.run(trace, collect).await;
    all
}

#[tokio::test]
async fn every_engine_counts_the_lengths_in_the_trace() {
    for (profile, api) in [
        ("vllm-4090", Api::Chat),
        ("vllm-4090", Api::Completions),
        ("llamacpp-4090", Api::Chat),
        ("llamacpp-4090", Api::Completions),
        ("ollama-l40s", Api::Chat),
    ] {
        let (engine, replay) = engine_and_replay(profile, 1000.0).await;
        let all = results(&Replay { api, ..replay }, &trace(&[(300, &[1, 2, 3]), (9, &[4])])).await;
        assert!(matches!(all[..], [Ok(_), Ok(_)]), "{profile}: {all:?}");
        let totals = engine.load().totals;
        assert_eq!((totals.prompt_tokens, totals.output_tokens), (309, 140), "{profile} {api:?}");
    }
}

#[tokio::test]
async fn equal_block_ids_hit_the_cache_and_others_do_not() {
    let (engine, replay) = engine_and_replay("vllm-4090", 1000.0).await;
    for (ids, cached_so_far) in [([1, 2, 3], 0), ([4, 5, 6], 0), ([1, 2, 7], 256)] {
        results(&replay, &trace(&[(384, &ids)])).await;
        assert_eq!(engine.load().totals.cached_tokens, cached_so_far, "{ids:?}");
    }
}

#[tokio::test]
async fn a_send_waits_for_no_reply_and_a_break_ends_the_run() {
    let (_engine, replay) = engine_and_replay("vllm-4090", 0.001).await;
    // The first would take minutes, the second is refused, and the third is not due for a day.
    let mut trace = trace(&[(100, &[1]), (20_000, &[2; 157]), (100, &[3])]);
    trace.calls[2].at = Duration::from_secs(86_400);
    let mut seen = Vec::new();
    let stop = |index, result| {
        seen.push((index, result));
        ControlFlow::Break(())
    };
    replay.run(&trace, stop).await;
    assert!(
        matches!(seen[..], [(1, Err(Failure::Refused(status, _)))] if status == 400),
        "{seen:?}"
    );
}

#[tokio::test]
async fn a_reply_of_another_length_fails() {
    let (_engine, replay) = engine_and_replay("vllm-4090", 1000.0).await;
    // The engine stops where its context ends.
    let context = "vllm-4090".parse::<Profile>().unwrap().context;
    let all = results(&replay, &trace(&[(context - 10, &[1; 1000])])).await;
    assert_eq!(all[0].as_ref().unwrap_err().to_string(), "10 tokens came, not 70");
}

#[tokio::test]
async fn a_reply_that_takes_too_long_fails() {
    let (_engine, replay) = engine_and_replay("vllm-4090", 0.001).await;
    let replay = Replay { timeout: Duration::from_millis(20), ..replay };
    let all = results(&replay, &trace(&[(100, &[1])])).await;
    assert!(matches!(all[..], [Err(Failure::Timeout(_))]), "{all:?}");
}
