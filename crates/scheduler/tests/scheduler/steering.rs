//! What only the `slo` policy does.

use std::time::Duration;

use tailwise_core::{OnOverload, Policy};
use tailwise_scheduler::*;

use crate::fleet::{Fleet, offer, rules, slots};

/// Serves one request alone: `ttft` gives the seconds to its first token, from its backend.
fn serve(fleet: &mut Fleet, tokens: u32, ttft: impl Fn(usize) -> f64) -> usize {
    let request = fleet.request(tokens);
    let progress = request.progress.clone();
    let ticket = fleet.submit(request);
    let backend = fleet.backend(ticket).unwrap();
    fleet.pass(ttft(backend));
    fleet.scheduler.first_token(fleet.now, ticket);
    let output_tokens = 2 + tokens % 40;
    progress.set(output_tokens);
    let decode_time = Duration::from_millis(10) * (output_tokens - 1);
    fleet.pass(decode_time.as_secs_f64());
    let served = Served {
        output_tokens: Some(output_tokens),
        decode_time: Some(decode_time),
        ..Served::default()
    };
    fleet.scheduler.finish(fleet.now, ticket, Ending::Served(served));
    fleet.pass(5.0);
    backend
}

/// Backends that are known to prefill 10,000 tokens a second and to decode 100.
fn measured(count: usize, capacity: Capacity, on_overload: OnOverload) -> Fleet {
    let mut fleet =
        Fleet::of(Rules { on_overload, ..rules(Policy::Slo) }, vec![(capacity, offer()); count]);
    for round in 0..40 * count as u32 {
        let tokens = 200 + round * 1777 % 9000;
        serve(&mut fleet, tokens, |_| 0.02 + f64::from(tokens) / 10_000.0);
    }
    fleet
}

#[test]
fn the_faster_backend_is_preferred_and_the_slower_is_judged_again() {
    let mut fleet = Fleet::alike(Policy::Slo, 2, Capacity::default());
    let mut share_of_first = |speeds: [f64; 2]| {
        (0..400).filter(|_| serve(&mut fleet, 1000, |at| speeds[at]) == 0).count()
    };
    assert!(share_of_first([0.6, 0.2]) < 10);
    assert!(share_of_first([0.05, 0.2]) > 100);
}

#[test]
fn a_model_is_not_loaded_just_to_try_it() {
    let unloaded = Offer { unloaded: true, ..offer() };
    let mut fleet = Fleet::of(rules(Policy::Slo), vec![(slots(1), unloaded), (slots(1), offer())]);
    assert!((0..2500).all(|_| serve(&mut fleet, 100, |_| 0.1) == 1));
}

#[test]
fn a_prefill_waits_until_a_young_stream_can_bear_the_stall() {
    let mut fleet = measured(1, Capacity::default(), OnOverload::Defer);
    let young = fleet.request(100);
    let progress = young.progress.clone();
    let ticket = fleet.submit(young);
    fleet.pass(0.03);
    fleet.scheduler.first_token(fleet.now, ticket);
    let long = fleet.send(10_000);
    let mut tokens = 1;
    while fleet.backend(long).is_none() {
        tokens += 1;
        progress.set(tokens);
        fleet.pass(0.01);
    }
    // A second's stall takes about ten tokens' worth of slack at 100 ms each.
    assert!((6..15).contains(&tokens), "{tokens}");
}

#[test]
fn a_held_request_takes_whichever_backend_frees_first() {
    for freed in 0..2 {
        let mut fleet = measured(2, Capacity::default(), OnOverload::Defer);
        let running = [8000; 2].map(|tokens| fleet.send(tokens));
        let held = fleet.send(4000);
        fleet.pass(0.1);
        assert_eq!(fleet.backend(held), None);
        fleet.scheduler.finish(fleet.now, running[freed], Ending::Abandoned);
        assert_eq!(fleet.backend(held), fleet.backend(running[freed]));
    }
}

#[test]
fn when_not_all_fit_the_costliest_yields_and_is_served_later() {
    let mut fleet = measured(1, Capacity::default(), OnOverload::Defer);
    let running = fleet.send(5000);
    let [large, a, b] = [12_000, 4000, 4000].map(|tokens| fleet.send(tokens));
    fleet.pass(0.5);
    for (ending, next) in [(running, a), (a, b), (b, large)] {
        assert_eq!(fleet.backend(large), None);
        fleet.scheduler.finish(fleet.now, ending, Ending::Abandoned);
        assert_eq!(fleet.backend(next), Some(0));
        fleet.pass(0.4);
    }
}

#[test]
fn reject_sheds_what_load_makes_late_and_serves_what_is_late_anyway() {
    let mut fleet = measured(1, Capacity::default(), OnOverload::Reject);
    let huge = fleet.send(50_000);
    assert_eq!(fleet.backend(huge), Some(0));
    let behind = fleet.send(1000);
    assert!(matches!(fleet.refusal(behind), Refusal::Shed { .. }));
}

#[test]
fn an_engine_that_takes_prompts_side_by_side_is_not_fed_one_at_a_time() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, Capacity::default());
    (0..100).for_each(|_| assert_eq!(serve(&mut fleet, 1000, |_| 0.8), 0));
    // Each first token comes 0.8 s after its dispatch, however many there are.
    let mut seconds_for_a_burst = || {
        let (began, mut waiting) =
            (fleet.now, [1000; 10].map(|tokens| (fleet.send(tokens), 80)).to_vec());
        while !waiting.is_empty() {
            waiting
                .iter_mut()
                .for_each(|(ticket, left)| *left -= i32::from(fleet.backend(*ticket).is_some()));
            fleet.pass(0.01);
            for (ticket, _) in waiting.extract_if(.., |(_, left)| *left == 0) {
                fleet.scheduler.first_token(fleet.now, ticket);
                fleet.finish(ticket);
            }
        }
        fleet.now.seconds_after(began)
    };
    let bursts = [(); 8].map(|()| seconds_for_a_burst());
    assert!(bursts[3..].iter().all(|seconds| *seconds < 1.0), "{bursts:?}");
}

#[test]
fn what_was_learnt_can_start_another_scheduler() {
    let learnt = measured(1, Capacity::default(), OnOverload::Defer)
        .scheduler
        .learnt_about(BackendId(0))
        .next()
        .unwrap();
    assert!((8500.0..11_500.0).contains(&learnt.prefill_tokens_per_s), "{learnt:?}");
    assert!((90.0..110.0).contains(&learnt.decode_tokens_per_s), "{learnt:?}");

    let mut fresh = Fleet::alike(Policy::Slo, 1, Capacity::default());
    let damaged = Knowledge { seconds: vec![f64::NAN; 6], ..learnt.knowledge.clone() };
    assert!(!fresh.scheduler.restore(BackendId(0), fresh.pool, &damaged));
    assert!(fresh.scheduler.restore(BackendId(0), fresh.pool, &learnt.knowledge));
    let ticket = fresh.send(5000);
    let predicted = fresh.decision(ticket).unwrap().unwrap().prediction.ttft;
    assert!((480..560).contains(&predicted.as_millis()), "{predicted:?}");
}
