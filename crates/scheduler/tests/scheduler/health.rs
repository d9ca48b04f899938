use tailwise_core::Policy;
use tailwise_scheduler::*;

use crate::fleet::Fleet;

/// Sends requests, fails those that go to backend 0, and returns how many did.
fn fail_first_backend(fleet: &mut Fleet, requests: usize, failure: Failure) -> usize {
    let attempt = |_: &usize| {
        let ticket = fleet.send(10);
        let failed = fleet.backend(ticket) == Some(0);
        if failed {
            fleet.fail(ticket, failure);
            assert_eq!(fleet.backend(ticket), Some(1));
        }
        fleet.finish(ticket);
        failed
    };
    (0..requests).filter(attempt).count()
}

#[test]
fn three_faults_eject_a_backend_and_one_success_brings_it_back() {
    let mut fleet = Fleet::alike(Policy::RoundRobin, 2, Capacity::default());
    assert_eq!(fail_first_backend(&mut fleet, 20, Failure::Fault), 3);
    assert_eq!(fleet.status(0).health, Health::Ejected);
    fleet.pass(2.0);
    assert_eq!(fail_first_backend(&mut fleet, 20, Failure::Fault), 1);
    fleet.pass(3.0);
    assert_eq!(fail_first_backend(&mut fleet, 20, Failure::Fault), 0);
    fleet.pass(1.0);
    let trial = fleet.request(10);
    assert_eq!(fleet.serve(trial), 0);
    assert_eq!(fleet.status(0).health, Health::Up);
}

#[test]
fn a_busy_backend_is_passed_over_briefly_and_never_ejected() {
    for policy in [Policy::RoundRobin, Policy::Slo] {
        let mut fleet = Fleet::alike(policy, 2, Capacity::default());
        for _ in 0..5 {
            assert_eq!(fail_first_backend(&mut fleet, 4, Failure::Busy), 1, "{policy}");
            fleet.pass(1.0);
        }
        assert_eq!(fleet.status(0).health, Health::Up);
    }
}

#[test]
fn the_last_backend_is_tried_even_when_ejected() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, Capacity::default());
    for _ in 0..10 {
        let ticket = fleet.send(10);
        assert_eq!(fleet.backend(ticket), Some(0));
        fleet.fail(ticket, Failure::Fault);
        assert_eq!(fleet.refusal(ticket), Refusal::NoBackend);
        fleet.finish(ticket);
    }
}

#[test]
fn attempts_are_limited_for_each_request_and_for_the_fleet() {
    let mut fleet = Fleet::alike(Policy::RoundRobin, 5, Capacity::default());
    let mut attempts_of_one = || {
        let (ticket, mut attempts) = (fleet.send(10), 0);
        while fleet.decision(ticket).unwrap().is_ok() {
            attempts += 1;
            fleet.fail(ticket, Failure::Fault);
        }
        fleet.scheduler.finish(fleet.now, ticket, Ending::Abandoned);
        attempts
    };
    let attempts: Vec<u32> = (0..1000).map(|_| attempts_of_one()).collect();
    assert_eq!(attempts[0], 3);
    assert!((595..=605).contains(&attempts[500..].iter().sum::<u32>()));
}

#[test]
fn slow_probes_count_only_when_no_tokens_flow() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, Capacity::default());
    let request = fleet.request(10);
    let progress = request.progress.clone();
    fleet.submit(request);
    for chunks in 1..10 {
        progress.set(chunks);
        fleet.pass(1.0);
        fleet.scheduler.probe_timed_out(fleet.now, BackendId(0));
    }
    assert_eq!((fleet.status(0).health, fleet.status(0).in_flight), (Health::Up, 1));
    (0..2).for_each(|_| fleet.scheduler.probe_timed_out(fleet.now, BackendId(0)));
    assert_eq!((fleet.status(0).health, fleet.status(0).in_flight), (Health::Down, 1));
}

#[test]
fn a_backend_that_went_down_has_an_empty_cache() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, Capacity::default());
    let request = fleet.request(640);
    fleet.serve(request);
    assert_eq!(fleet.status(0).prefix_blocks, 10);
    fleet.scheduler.probe_failed(fleet.now, BackendId(0));
    assert_eq!(fleet.status(0).prefix_blocks, 0);
}

#[test]
fn traffic_leaves_a_backend_whose_first_tokens_never_come() {
    let mut fleet = Fleet::alike(Policy::Slo, 2, Capacity::default());
    let mut swallowed = 0;
    for _ in 0..50 {
        let ticket = fleet.send(10);
        fleet.pass(0.02);
        if fleet.backend(ticket) == Some(0) {
            swallowed += 1;
        } else {
            fleet.scheduler.first_token(fleet.now, ticket);
        }
        fleet.pass(0.5);
    }
    assert_eq!(swallowed, 1);
}

#[test]
fn a_frozen_backends_requests_all_move_even_past_the_retry_budget() {
    let mut fleet = Fleet::alike(Policy::LeastRequests, 2, Capacity::default());
    fleet.scheduler.set_draining(fleet.now, BackendId(1), true);
    let stuck: Vec<_> = (0..1000).map(|_| fleet.send(10)).collect();
    fleet.scheduler.set_draining(fleet.now, BackendId(1), false);
    for ticket in stuck {
        fleet.fail(ticket, Failure::Fault);
        assert_eq!(fleet.backend(ticket), Some(1));
    }
}
