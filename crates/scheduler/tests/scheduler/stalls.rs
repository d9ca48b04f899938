//! When a request is overdue on a backend that says nothing. With the default targets, that is after
//! 10 s at the least. Nothing is measured here, so 5 tokens of a reply are taken to need a second.

use tailwise_core::Policy;
use tailwise_scheduler::*;

use crate::fleet::*;

const BACKEND: BackendId = BackendId(0);

fn one_backend(capacity: Capacity) -> Fleet {
    Fleet::alike(Policy::RoundRobin, 1, capacity)
}

fn whole_reply(fleet: &mut Fleet, max_output: Option<u32>) -> Ticket {
    let request = Request { streams: false, max_output, ..fleet.request(1) };
    let ticket = fleet.submit(request);
    fleet.pass(0.1);
    ticket
}

fn peers_stream(fleet: &mut Fleet) -> Ticket {
    let request = fleet.request(1);
    let ticket = fleet.scheduler.adopt(fleet.now, request, BACKEND, None).unwrap();
    fleet.pass(0.1);
    ticket
}

fn report(fleet: &mut Fleet, (running, waiting): (u32, u32)) {
    fleet.scheduler.load_reported(fleet.now, BACKEND, Load { running, waiting });
}

/// Looks once a second, for up to `seconds`, while the engine reports this `load`.
fn overdue_after(
    fleet: &mut Fleet,
    ticket: Ticket,
    seconds: u32,
    load: Option<(u32, u32)>,
) -> Option<u32> {
    (1..=seconds).find(|_| {
        fleet.pass(1.001);
        load.into_iter().for_each(|load| report(fleet, load));
        fleet.scheduler.is_overdue(fleet.now, ticket)
    })
}

#[test]
fn the_silence_counts_from_the_end_of_an_older_reply() {
    let mut fleet = one_backend(Capacity::default());
    let (older, hung) = (fleet.send(1), fleet.send(1));
    fleet.scheduler.first_token(fleet.now, older);
    assert_eq!(overdue_after(&mut fleet, hung, 3, None), None);
    fleet.finish(older);
    assert_eq!(overdue_after(&mut fleet, hung, 60, None), Some(10));
}

#[test]
fn a_wait_that_is_not_learnt_from_can_still_be_overdue() {
    let mut fleet = one_backend(Capacity::default());
    let hung = fleet.send(1);
    fleet.scheduler.ignore_wait(hung);
    assert_eq!(overdue_after(&mut fleet, hung, 60, None), Some(10));
}

#[test]
fn a_request_that_waits_for_a_slot_is_timed_once_there_is_one() {
    let mut fleet = one_backend(slots(1));
    (0..2).for_each(|_| report(&mut fleet, (1, 0)));
    let hung = fleet.send(1);
    assert_eq!(fleet.backend(hung), Some(0));
    assert_eq!(overdue_after(&mut fleet, hung, 60, Some((1, 1))), None);
    assert_eq!(overdue_after(&mut fleet, hung, 60, Some((1, 0))), Some(11));
}

#[test]
fn requests_behind_an_overdue_stream_are_overdue_with_it_even_once_it_has_moved() {
    let mut fleet = one_backend(Capacity::default());
    let stream = peers_stream(&mut fleet);
    let (long_prompt, no_limit) = (fleet.send(8000), whole_reply(&mut fleet, None));
    assert_eq!(overdue_after(&mut fleet, no_limit, 9, None), None);
    assert!(!fleet.scheduler.is_overdue(fleet.now, long_prompt));
    fleet.scheduler.finish(fleet.now, stream, Ending::Unused);
    assert_eq!(overdue_after(&mut fleet, no_limit, 9, None), Some(1));
    assert!(fleet.scheduler.is_overdue(fleet.now, long_prompt));

    fleet.scheduler.finish(fleet.now, long_prompt, Ending::Unused);
    let later = whole_reply(&mut fleet, None);
    assert_eq!(overdue_after(&mut fleet, later, 600, None), None);
}

#[test]
fn output_to_any_gateway_shows_that_a_late_stream_was_no_sign_of_a_hang() {
    let mut fleet = one_backend(Capacity::default());
    let stream = peers_stream(&mut fleet);
    let no_limit = whole_reply(&mut fleet, None);
    assert_eq!(overdue_after(&mut fleet, no_limit, 9, None), None);
    fleet.scheduler.first_token(fleet.now, stream);
    assert_eq!(overdue_after(&mut fleet, no_limit, 600, None), None);
}

#[test]
fn a_whole_reply_ahead_of_an_overdue_stream_is_kept_while_that_may_only_wait_for_it() {
    let unknown = Capacity::default();
    for (capacity, load, limit, expected) in [
        (unknown, None, None, None),
        (unknown, Some((1, 1)), None, None),
        (slots(4), Some((1, 1)), None, None),
        // Three times the decoding of 4,096 tokens.
        (slots(4), None, None, Some(2456)),
        (unknown, Some((1, 0)), None, Some(2456)),
        // Three times that of its limit, or ten times if the stream is known to queue.
        (unknown, None, Some(50), Some(30)),
        (unknown, Some((1, 1)), Some(50), Some(100)),
    ] {
        let mut fleet = one_backend(capacity);
        let reply = whole_reply(&mut fleet, limit);
        fleet.send(1);
        let found = overdue_after(&mut fleet, reply, 3000, load);
        assert_eq!(found, expected, "{capacity:?} {load:?} {limit:?}");
    }
}

#[test]
fn a_reply_with_no_limit_is_overdue_on_an_engine_that_says_it_runs_nothing() {
    let mut fleet = one_backend(Capacity::default());
    let lost = whole_reply(&mut fleet, None);
    // Gauges that have never moved may not work.
    assert_eq!(overdue_after(&mut fleet, lost, 60, Some((0, 0))), None);
    assert_eq!(overdue_after(&mut fleet, lost, 600, Some((1, 0))), None);
    assert_eq!(overdue_after(&mut fleet, lost, 60, Some((0, 0))), Some(11));
}

#[test]
fn reports_that_have_left_out_a_request_are_no_evidence() {
    let mut fleet = one_backend(Capacity::default());
    report(&mut fleet, (1, 0));
    let unreported = whole_reply(&mut fleet, None);
    assert_eq!(overdue_after(&mut fleet, unreported, 5, Some((0, 0))), None);
    fleet.finish(unreported);
    let long = whole_reply(&mut fleet, None);
    assert_eq!(overdue_after(&mut fleet, long, 600, Some((0, 0))), None);
}
