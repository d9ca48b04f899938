//! The step model, in virtual time.
#![cfg(test)]

use std::collections::HashMap;
use std::time::Duration;

use tailwise_core::Moment;
use tailwise_emulator::Profile;
use tailwise_emulator::model::{BLOCK_TOKENS, Engine, Event, EventKind, Refusal, Request};

fn quiet(name: &str) -> Profile {
    Profile { noise: 0.0, ..name.parse().unwrap() }
}

fn cramped(kv_tokens: u32) -> Profile {
    Profile { kv_tokens, context: kv_tokens, ..quiet("vllm-4090") }
}

fn at(ms: u64) -> Moment {
    Moment::ORIGIN + Duration::from_millis(ms)
}

/// Requests on one `topic` are prefixes of one text.
fn request(id: u64, topic: u64, prompt_tokens: u32, output_tokens: u32) -> Request {
    let blocks = u64::from((prompt_tokens + output_tokens) / BLOCK_TOKENS);
    let block_hashes = (0..blocks).map(|block| topic << 32 | block).collect();
    Request { id, prompt_tokens, output_tokens, block_hashes }
}

/// Submits each request at its time in ms, and runs until all are done.
fn run(
    profile: Profile,
    arrivals: impl IntoIterator<Item = (u64, Request)>,
) -> (Engine, Vec<Event>) {
    let mut engine = Engine::new(profile, 1).unwrap();
    let mut events = Vec::new();
    for (ms, request) in arrivals {
        engine.submit(at(ms), request).unwrap();
    }
    engine.advance(at(3_600_000), &mut events);
    assert_eq!(engine.next_deadline(), None);
    (engine, events)
}

fn token_times(events: &[Event], id: u64) -> Vec<f64> {
    let tokens = events.iter().filter(|event| event.id == id && event.kind == EventKind::Token);
    tokens.map(|event| event.at.since(Moment::ORIGIN).as_secs_f64() * 1e3).collect()
}

fn gaps(events: &[Event], id: u64) -> Vec<f64> {
    token_times(events, id).windows(2).map(|pair| pair[1] - pair[0]).collect()
}

/// The cached tokens of each request, in the order in which they started.
fn hits(events: &[Event]) -> Vec<u32> {
    let cached = |event: &Event| match event.kind {
        EventKind::Started { cached_tokens } => Some(cached_tokens),
        _ => None,
    };
    events.iter().filter_map(cached).collect()
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{actual} is not near {expected}");
}

#[test]
fn one_stream_decodes_at_the_published_speed() {
    let speeds = [250.0, 174.0, 136.0, 174.0, 136.0, 61.0];
    for (profile, tokens_per_s) in Profile::fleet("mixed").unwrap().into_iter().zip(speeds) {
        let (_, events) = run(profile, [(0, request(0, 0, 10, 401))]);
        let ms: f64 = gaps(&events, 0).iter().sum();
        assert_near(400e3 / ms, tokens_per_s, tokens_per_s * 0.015);
    }
}

#[test]
fn a_batch_costs_by_sequences_and_their_context() {
    let (_, events) = run(quiet("llamacpp-4090"), (0..8).map(|id| (0, request(id, id, 249, 2))));
    assert_near(gaps(&events, 7)[0], 5.15 + 8.0 * 0.60 + 2.0 * 0.057, 1e-3);
}

#[test]
fn prefill_comes_in_chunks_and_costs_more_with_depth() {
    let (_, events) = run(quiet("vllm-4090"), [(0, request(0, 0, 16_000, 1))]);
    assert_near(token_times(&events, 0)[0], 8.0 * 5.65 + 16_000.0 * 1.25 / 9.0, 1e-3);
}

#[test]
fn a_long_prefill_stalls_a_stream_for_one_chunk_at_a_time() {
    let arrivals = [(0, request(0, 0, 10, 100)), (100, request(1, 1, 3 * 2_047, 1))];
    let (_, events) = run(quiet("vllm-4090"), arrivals);
    let stalls: Vec<f64> = gaps(&events, 0).into_iter().filter(|&gap| gap > 10.0).collect();
    assert_eq!(stalls.len(), 3);
    assert!(stalls.iter().all(|stall| (230.0..280.0).contains(stall)), "{stalls:?}");
}

#[test]
fn the_next_turn_finds_the_prompt_and_the_reply_cached() {
    let arrivals = [(0, request(0, 7, 1_600, 161)), (9_000, request(1, 7, 1_800, 1))];
    let (_, events) = run(quiet("vllm-4090"), arrivals);
    assert_eq!(hits(&events), [0, 1_760]);
    assert!(token_times(&events, 1)[0] < 9_011.0);
}

#[test]
fn two_requests_on_a_cold_prefix_compute_it_once_but_for_the_last_block() {
    let (_, events) = run(quiet("vllm-4090"), (0..2).map(|id| (0, request(id, 7, 800, 1))));
    assert_eq!(hits(&events), [0, 784]);
}

#[test]
fn eviction_takes_the_tail_of_the_least_recent_prefix() {
    let topics = [1, 2, 1, 3, 1, 2].into_iter().zip(0..);
    let (_, events) =
        run(cramped(400), topics.map(|(topic, id)| (id * 1_000, request(id, topic, 161, 1))));
    assert_eq!(hits(&events), [0, 0, 160, 0, 160, 64]);
}

#[test]
fn generated_tokens_push_the_cache_out() {
    let arrivals =
        [(0, request(0, 1, 161, 1)), (100, request(1, 2, 1, 399)), (9_000, request(2, 1, 161, 1))];
    assert_eq!(hits(&run(cramped(400), arrivals).1), [0, 0, 0]);
}

#[test]
fn a_full_pool_preempts_the_newest_request_which_later_recomputes() {
    let (engine, events) = run(cramped(1_600), (0..2).map(|id| (0, request(id, id, 700, 900))));
    assert_eq!(engine.load().totals.preemptions, 1);
    assert_eq!(hits(&events), [0, 0]);
    let (older, newer) = (token_times(&events, 0), token_times(&events, 1));
    assert_eq!((older.len(), newer.len()), (900, 900));
    assert!(newer[100] < older[101]);
    assert_near(newer[101] - older[899], 5.65 + 801.0 * (1.0 + 400.5 / 32e3) / 9.0, 1e-3);
}

#[test]
fn requests_past_the_slots_wait_their_turn() {
    let (_, events) = run(quiet("llamacpp-l40s"), (0..9).map(|id| (0, request(id, id, 10, 5))));
    assert_eq!(token_times(&events, 7), token_times(&events, 0));
    assert!(token_times(&events, 8)[0] > token_times(&events, 0)[4]);
}

#[test]
fn a_cancel_frees_the_slot_and_silences_the_request() {
    let mut engine = Engine::new(quiet("ollama-l40s"), 0).unwrap();
    let mut events = Vec::new();
    for id in 0..3 {
        engine.submit(at(0), request(id, id, 10, 50)).unwrap();
    }
    engine.advance(at(100), &mut events);
    assert_eq!([0, 1, 1].map(|id| engine.cancel(id)), [true, true, false]);
    events.clear();
    engine.advance(at(10_000), &mut events);
    assert!(events.iter().all(|event| event.id == 2));
    assert!(token_times(&events, 2)[0] < 140.0);
}

#[test]
fn what_cannot_be_served_is_refused() {
    let mut engine = Engine::new(Profile { max_waiting: 1, ..cramped(64) }, 0).unwrap();
    let mut submit = |prompt, output| engine.submit(at(0), request(0, 0, prompt, output));
    assert_eq!(submit(0, 1), Err(Refusal::Empty));
    assert_eq!(submit(60, 5), Err(Refusal::TooLong));
    assert_eq!(submit(60, 4), Ok(()));
    assert_eq!(submit(1, 1), Err(Refusal::QueueFull));

    let too_small = Engine::new(Profile { kv_tokens: 63, ..cramped(64) }, 0).err().unwrap();
    assert!(too_small.to_string().contains("63 KV tokens cannot hold a context of 64"));
}

/// Overloads a small engine, cancels at random, and checks its limits after every step.
fn churn(workload_seed: u64, noise_seed: u64) -> (Vec<Event>, u64) {
    let mut rng = fastrand::Rng::with_seed(workload_seed);
    let (slots, step_tokens) = (rng.u32(1..12), rng.u32(4..300));
    let profile = Profile { slots, step_tokens, noise: 0.2, ..cramped(rng.u32(500..1_200)) };
    let mut engine = Engine::new(profile, noise_seed).unwrap();
    let mut owed: HashMap<u64, u32> = HashMap::new();
    let mut events = Vec::new();
    let mut now = Moment::ORIGIN;
    for id in 0.. {
        if id < 300 && rng.u32(..4) == 0 {
            let mut request = request(id, rng.u64(..5), rng.u32(1..300), rng.u32(1..200));
            request.block_hashes.truncate(rng.usize(..40));
            owed.insert(id, request.output_tokens);
            engine.submit(now, request).unwrap();
        }
        let victim = rng.u64(..6_000);
        assert_eq!(engine.cancel(victim), owed.remove(&victim).is_some());
        match engine.next_deadline() {
            Some(deadline) => now = deadline,
            None if id >= 300 => break,
            None => {}
        }
        let seen = events.len();
        engine.advance(now, &mut events);
        for event in &events[seen..] {
            match event.kind {
                EventKind::Started { .. } => assert!(owed.contains_key(&event.id)),
                EventKind::Token => *owed.get_mut(&event.id).unwrap() -= 1,
                EventKind::Finished => assert_eq!(owed.remove(&event.id), Some(0)),
            }
        }
        let load = engine.load();
        assert!(load.used_blocks + load.idle_blocks <= load.capacity_blocks);
        assert!(load.running <= slots as usize);
        assert_eq!(load.running + load.waiting, owed.len());
    }
    assert!(owed.is_empty());
    assert_eq!(engine.load().used_blocks, 0);
    assert!(events.is_sorted_by_key(|event| event.at));
    (events, engine.load().totals.preemptions)
}

#[test]
fn under_churn_every_request_ends_once_and_memory_is_never_overdrawn() {
    let preemptions: u64 = (0..60).map(|seed| churn(seed, seed).1).sum();
    assert!(preemptions > 100, "only {preemptions} preemptions were exercised");
}

#[test]
fn the_seed_decides_the_noise() {
    assert!(churn(1, 1) == churn(1, 1));
    assert!(churn(1, 1) != churn(1, 2));
}
