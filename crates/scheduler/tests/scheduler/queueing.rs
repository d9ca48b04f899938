use tailwise_core::Policy;
use tailwise_scheduler::*;

use crate::fleet::{Fleet, SETTINGS, model, rules, slots};

#[test]
fn requests_past_the_slots_wait_and_start_in_order() {
    for &policy in Policy::ALL {
        let mut fleet = Fleet::alike(policy, 1, slots(2));
        let [a, b, left, c, d] = [10; 5].map(|tokens| fleet.send(tokens));
        assert_eq!([b, left].map(|ticket| fleet.backend(ticket)), [Some(0), None], "{policy}");
        fleet.scheduler.finish(fleet.now, left, Ending::Abandoned);
        fleet.finish(a);
        assert_eq!(
            [left, c, d].map(|ticket| fleet.backend(ticket)),
            [None, Some(0), None],
            "{policy}"
        );
        assert_eq!((fleet.status(0).in_flight, fleet.scheduler.queued(fleet.pool)), (2, 1));
    }
}

#[test]
fn the_queue_is_bounded_in_length_and_in_time() {
    for &policy in Policy::ALL {
        let mut fleet = Fleet::alike(policy, 1, slots(1));
        let tickets: Vec<_> = (0..SETTINGS.max_queue + 2).map(|_| fleet.send(10)).collect();
        assert!(matches!(
            fleet.refusal(tickets[SETTINGS.max_queue + 1]),
            Refusal::QueueFull { .. }
        ));
        fleet.pass(59.9);
        assert_eq!(fleet.scheduler.queued(fleet.pool), SETTINGS.max_queue, "{policy}");
        fleet.pass(0.1);
        assert!(matches!(fleet.refusal(tickets[1]), Refusal::QueueTimeout { .. }));
        assert_eq!(fleet.scheduler.queued(fleet.pool), 0);
    }
}

#[test]
fn a_request_that_waits_for_one_backend_does_not_hold_up_the_others() {
    for &policy in Policy::ALL {
        let small = ServedModel { context: Context::Known(100), ..model() };
        let mut fleet = Fleet::of(rules(policy), vec![(slots(1), model()), (slots(1), small)]);
        let [_, long, short] = [500, 500, 10].map(|tokens| fleet.send(tokens));
        assert_eq!([long, short].map(|ticket| fleet.backend(ticket)), [None, Some(1)], "{policy}");
    }
}

#[test]
fn waiting_requests_are_told_when_their_last_backend_goes() {
    for &policy in Policy::ALL {
        let mut fleet = Fleet::alike(policy, 1, slots(1));
        let [_, waiting] = [10; 2].map(|tokens| fleet.send(tokens));
        fleet.scheduler.probe_failed(fleet.now, BackendId(0));
        assert_eq!(fleet.refusal(waiting), Refusal::NoBackend, "{policy}");
    }
}

#[test]
fn a_shared_kv_pool_is_never_overfilled_and_a_large_request_is_not_overtaken() {
    for &policy in Policy::ALL {
        let mut fleet = Fleet::alike(policy, 1, Capacity { kv_limit: Some(1000), ..slots(4) });
        let [a, b, large, small] = [300, 300, 600, 10].map(|tokens| {
            let request = Request { max_output: Some(100), ..fleet.request(tokens) };
            fleet.submit(request)
        });
        assert_eq!(
            [b, large, small].map(|ticket| fleet.backend(ticket)),
            [Some(0), None, None],
            "{policy}"
        );
        fleet.finish(a);
        assert_eq!([large, small].map(|ticket| fleet.backend(ticket)), [None, None], "{policy}");
        fleet.finish(b);
        fleet.pass(0.001);
        assert_eq!(
            [large, small].map(|ticket| fleet.backend(ticket)),
            [Some(0), Some(0)],
            "{policy}"
        );
    }
}

#[test]
fn a_presumed_slot_count_rises_only_when_streams_overlap() {
    for (&policy, overlap) in
        Policy::ALL.iter().flat_map(|policy| [(policy, true), (policy, false)])
    {
        let mut fleet =
            Fleet::alike(policy, 1, Capacity { slots: Slots::Presumed(1), ..Capacity::default() });
        let requests = [10; 4].map(|tokens| fleet.request(tokens));
        for request in &requests {
            fleet.submit(request.clone());
        }
        for chunks in 1..20 {
            requests[0].progress.set(chunks);
            requests[1].progress.set(if overlap { chunks } else { 0 });
            fleet.pass(0.2);
        }
        let expected = if overlap { (Some(2), 3) } else { (Some(1), 2) };
        assert_eq!((fleet.status(0).slots, fleet.status(0).in_flight), expected, "{policy}");
    }
}

#[test]
fn short_replies_that_are_slow_together_are_not_taken_for_a_queue() {
    for (&policy, one_at_a_time) in
        Policy::ALL.iter().flat_map(|policy| [(policy, true), (policy, false)])
    {
        let mut fleet = Fleet::alike(policy, 1, Capacity::default());
        let burst = [10; 6].map(|tokens| fleet.send(tokens));
        fleet.pass(if one_at_a_time { 0.0 } else { 0.6 });
        for ticket in burst {
            fleet.pass(0.001);
            fleet.scheduler.first_token(fleet.now, ticket);
            fleet.pass(if one_at_a_time { 0.6 } else { 0.001 });
            fleet.finish(ticket);
        }
        assert_eq!(fleet.status(0).slots, one_at_a_time.then_some(1), "{policy}");
    }
}
