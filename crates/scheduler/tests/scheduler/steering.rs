//! What only the `slo` policy does.

use std::time::Duration;

use tailwise_core::{OnOverload, Policy, Slo};
use tailwise_scheduler::*;

use crate::fleet::{Fleet, SETTINGS, model, rules, slots};

/// Serves one request alone: `ttft` gives the seconds to its first token, from its backend.
fn serve(fleet: &mut Fleet, tokens: u32, ttft: impl Fn(usize) -> f64) -> usize {
    serve_reporting(fleet, tokens, None, ttft)
}

fn serve_reporting(
    fleet: &mut Fleet,
    tokens: u32,
    cached_tokens: Option<u32>,
    ttft: impl Fn(usize) -> f64,
) -> usize {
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
        cached_tokens,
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
    let mut fleet = Fleet::alike(Policy::Slo, count, capacity);
    fleet.on_overload = on_overload;
    for round in 0..40 * count as u32 {
        let tokens = 200 + round * 1777 % 9000;
        serve(&mut fleet, tokens, |_| 0.02 + f64::from(tokens) / 10_000.0);
    }
    // Each is sent a second prompt early, and is seen to take them in turn.
    let tickets: Vec<_> = (0..2 * count).map(|_| fleet.send(2000)).collect();
    for round in tickets.chunks(count) {
        fleet.pass(0.22);
        for ticket in round {
            fleet.scheduler.first_token(fleet.now, *ticket);
            fleet.scheduler.finish(fleet.now, *ticket, Ending::Abandoned);
        }
    }
    fleet.pass(5.0);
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
    let unloaded = ServedModel { unloaded: true, ..model() };
    let mut fleet = Fleet::of(rules(Policy::Slo), vec![(slots(1), unloaded), (slots(1), model())]);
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
    assert!((8500.0..11_500.0).contains(&learnt.prefill_tokens_per_s.unwrap()), "{learnt:?}");
    assert!((90.0..110.0).contains(&learnt.decode_tokens_per_s), "{learnt:?}");

    let mut fresh = Fleet::alike(Policy::Slo, 1, Capacity::default());
    let damaged = Knowledge { seconds: vec![f64::NAN; 6], ..learnt.knowledge.clone() };
    assert!(!fresh.scheduler.restore(BackendId(0), fresh.pool, &damaged));
    assert!(fresh.scheduler.restore(BackendId(0), fresh.pool, &learnt.knowledge));
    let ticket = fresh.send(5000);
    let predicted = fresh.decision(ticket).unwrap().unwrap().prediction.ttft;
    assert!((480..560).contains(&predicted.as_millis()), "{predicted:?}");
}

#[test]
fn under_reject_a_recheck_that_is_due_does_not_stop_an_idle_fleet_from_serving() {
    let mut fleet = Fleet::alike(Policy::Slo, 2, Capacity::default());
    fleet.on_overload = OnOverload::Reject;
    let to_slow = (0..4500).filter(|_| serve(&mut fleet, 100, |at| [0.1, 4.0][at]) == 1).count();
    assert!((2..10).contains(&to_slow), "{to_slow}");
}

#[test]
fn under_reject_a_request_that_would_end_too_late_is_refused_at_once() {
    let mut fleet = measured(1, slots(1), OnOverload::Reject);
    let slo = Slo { ttft: None, e2e: Some(Duration::from_millis(600)), ..Slo::default() };
    let tickets = [(); 6].map(|()| {
        let request = Request { slo, ..fleet.request(100) };
        fleet.submit(request)
    });
    assert_eq!(fleet.backend(tickets[0]), Some(0));
    // It could have its first token in time, and not its last.
    fleet.pass(0.4);
    assert!(matches!(fleet.refusal(tickets[1]), Refusal::Shed { .. }));
}

#[test]
fn a_request_that_has_aged_takes_any_free_slot() {
    let mut fleet = Fleet::of(rules(Policy::Slo), vec![(slots(1), model()), (slots(8), model())]);
    (0..300).for_each(|_| _ = serve(&mut fleet, 1000, |at| [0.05, 30.0][at]));
    let endless = [1, 0].map(|backend| {
        fleet.scheduler.set_draining(fleet.now, BackendId(1 - backend), true);
        let ticket = fleet.send(10);
        fleet.scheduler.first_token(fleet.now, ticket);
        fleet.scheduler.set_draining(fleet.now, BackendId(1 - backend), false);
        fleet.pass(61.0);
        ticket
    });
    assert_eq!(endless.map(|ticket| fleet.backend(ticket)), [Some(1), Some(0)]);
    let waiting = fleet.send(1000);
    fleet.pass(25.0);
    assert_eq!(fleet.backend(waiting), Some(1));
}

#[test]
fn requests_that_need_a_busy_backend_do_not_keep_others_from_an_idle_one() {
    let short = ServedModel { context: Context::Known(500), ..model() };
    let mut fleet = Fleet::of(rules(Policy::Slo), vec![(slots(1), model()), (slots(1), short)]);
    (0..80).for_each(|_| _ = fleet.send(1000));
    let (running, waiting) = (fleet.send(10), fleet.send(10));
    assert_eq!((fleet.backend(running), fleet.backend(waiting)), (Some(1), None));
    fleet.pass(5.0);
    fleet.finish(running);
    fleet.pass(1.0);
    assert_eq!(fleet.backend(waiting), Some(1));
}

#[test]
fn a_backend_on_which_clients_give_up_unanswered_is_ejected() {
    let mut fleet = measured(2, Capacity::default(), OnOverload::Defer);
    let mut lost = 0;
    for _ in 0..20 {
        let ticket = fleet.send(100);
        if fleet.backend(ticket) == Some(0) {
            fleet.pass(1.5);
            fleet.scheduler.finish(fleet.now, ticket, Ending::Abandoned);
            lost += 1;
        } else {
            fleet.pass(0.04);
            fleet.finish(ticket);
        }
    }
    assert_eq!((lost, fleet.status(0).health), (3, Health::Ejected));
}

#[test]
fn with_no_queue_a_request_takes_a_free_slot_instead_of_being_held() {
    let mut fleet = measured(1, Capacity::default(), OnOverload::Defer);
    fleet.scheduler.set_settings(Settings { max_queue: 0, ..SETTINGS });
    let tickets = [(); 3].map(|()| fleet.send(3000));
    assert_eq!(tickets.map(|ticket| fleet.backend(ticket)), [Some(0); 3]);
}

#[test]
fn a_learnt_slot_count_falls_when_requests_queue_below_it() {
    let presumed = Capacity { slots: Slots::Presumed(1), ..Capacity::default() };
    let mut fleet = Fleet::alike(Policy::Slo, 1, presumed);
    let seconds = vec![0.02, 1e-4, 0.0, 0.01, 0.0, 0.0];
    let known = Knowledge { samples: 99, seconds, slots: 4, ..Knowledge::default() };
    assert!(fleet.scheduler.restore(BackendId(0), fleet.pool, &known));
    let mut running = fleet.send(10);
    for _ in 0..4 {
        fleet.pass(0.03);
        fleet.scheduler.first_token(fleet.now, running);
        let next = fleet.send(10);
        fleet.pass(1.0);
        fleet.finish(std::mem::replace(&mut running, next));
    }
    assert_eq!(fleet.status(0).slots, Some(1));
}

#[test]
fn a_backend_that_hangs_and_is_then_restarted_has_an_empty_cache() {
    let mut fleet = measured(1, Capacity::default(), OnOverload::Defer);
    (0..3).for_each(|_| fleet.scheduler.probe_timed_out(fleet.now, BackendId(0)));
    assert!(fleet.status(0).health == Health::Down && fleet.status(0).prefix_blocks > 0);
    fleet.scheduler.probe_failed(fleet.now, BackendId(0));
    assert_eq!(fleet.status(0).prefix_blocks, 0);
}

#[test]
fn cache_hits_that_were_not_foreseen_do_not_pass_for_speed_but_a_faster_engine_does() {
    let mut fleet = measured(1, Capacity::default(), OnOverload::Defer);
    let mut rate_after = |really_computed: fn(u32) -> f64| {
        for round in 0..60 {
            let tokens = 2000 + round * 1777 % 4000;
            serve(&mut fleet, tokens, |_| 0.02 + f64::from(tokens) * really_computed(round) / 1e4);
        }
        fleet.scheduler.learnt_about(BackendId(0)).next().unwrap().prefill_tokens_per_s.unwrap()
    };
    let with_hits = rate_after(|round| if round % 3 == 0 { 1.0 } else { 0.05 });
    assert!((9000.0..11_500.0).contains(&with_hits), "{with_hits}");
    let faster = rate_after(|_| 0.25);
    assert!((30_000.0..50_000.0).contains(&faster), "{faster}");
}

#[test]
fn a_run_of_unforeseen_hits_teaches_no_speed_if_it_is_reported_or_follows_a_restart() {
    let learnt = |fleet: &Fleet| fleet.scheduler.learnt_about(BackendId(0)).next().unwrap();
    let reporting = measured(1, Capacity::default(), OnOverload::Defer);
    let (mut restarted, before) =
        (Fleet::alike(Policy::Slo, 1, Capacity::default()), learnt(&reporting));
    assert!(restarted.scheduler.restore(BackendId(0), before.pool, &before.knowledge));
    for (mut fleet, reports) in [(reporting, true), (restarted, false)] {
        for round in 0..50 {
            let tokens = 2000 + round * 1777 % 4000;
            serve_reporting(&mut fleet, tokens, reports.then_some(tokens - 100), |_| 0.03);
        }
        // Hits do not show the rate, so after a restart only its weight can be read.
        let rate = 1.0 / learnt(&fleet).knowledge.seconds[1];
        assert!((8000.0..12_500.0).contains(&rate), "{reports}: {rate}");
    }
}

#[test]
fn no_prefill_rate_is_given_until_a_prompt_is_long_enough_to_show_it() {
    let learnt = |fleet: &Fleet| fleet.scheduler.learnt_about(BackendId(0)).next().unwrap();
    let mut fleet = Fleet::alike(Policy::Slo, 1, Capacity::default());
    for round in 0..200 {
        // The longer of these prompts happen to be answered sooner, so their tokens seem free.
        let tokens = 10 + round * 7 % 60;
        serve(&mut fleet, tokens, |_| 0.03 - f64::from(tokens) / 1e5);
        assert_eq!(learnt(&fleet).prefill_tokens_per_s, None);
    }
    let (mut restarted, before) =
        (Fleet::alike(Policy::Slo, 1, Capacity::default()), learnt(&fleet));
    assert!(restarted.scheduler.restore(BackendId(0), before.pool, &before.knowledge));
    assert_eq!(learnt(&restarted).prefill_tokens_per_s, None);

    let rate_after = |round: u32| {
        let tokens = 1000 + round * 1777 % 3000;
        serve(&mut fleet, tokens, |_| 0.03 + f64::from(tokens) / 1e4);
        learnt(&fleet).prefill_tokens_per_s
    };
    let rates: Vec<_> = (0..30).map(rate_after).collect();
    assert!(rates[29].is_some(), "{rates:?}");
    assert!(rates.iter().flatten().all(|rate| (5000.0..20_000.0).contains(rate)), "{rates:?}");
}
