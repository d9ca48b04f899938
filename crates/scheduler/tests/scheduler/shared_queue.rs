//! Requests that wait at other gateways.

use tailwise_core::{OnOverload, Policy};
use tailwise_scheduler::*;

use crate::fleet::*;

/// One slot, and the request that has it.
fn full() -> (Fleet, Ticket) {
    let mut fleet = Fleet::alike(Policy::Slo, 1, slots(1));
    let running = fleet.send(10);
    (fleet, running)
}

fn wait_elsewhere(fleet: &mut Fleet, tenant: TenantId) -> (Ticket, Request) {
    let request = Request { tenant, ..fleet.request(10) };
    let ticket = fleet.scheduler.adopt_waiting(fleet.now, request.clone()).unwrap();
    fleet.pass(0.01);
    (ticket, request)
}

#[test]
fn a_free_slot_is_left_to_a_more_urgent_request_elsewhere() {
    let (mut fleet, running) = full();
    let (waited, request) = wait_elsewhere(&mut fleet, TenantId::NONE);
    let own = fleet.send(10);
    fleet.finish(running);
    assert_eq!((fleet.decision(waited), fleet.decision(own)), (None, None));
    let adopted = fleet.scheduler.adopt(fleet.now, request, BackendId(0), None).unwrap();
    fleet.scheduler.finish(fleet.now, waited, Ending::Unused);
    fleet.pass(0.1);
    assert_eq!(fleet.decision(own), None);
    fleet.finish(adopted);
    assert_eq!(fleet.backend(own), Some(0));
}

#[test]
fn it_is_not_left_to_a_less_urgent_one() {
    let (mut fleet, running) = full();
    let own = fleet.send(10);
    fleet.pass(0.01);
    wait_elsewhere(&mut fleet, TenantId::NONE);
    fleet.finish(running);
    assert_eq!(fleet.backend(own), Some(0));
}

#[test]
fn it_is_taken_at_once_if_that_request_leaves() {
    let (mut fleet, running) = full();
    let (waited, _) = wait_elsewhere(&mut fleet, TenantId::NONE);
    let own = fleet.send(10);
    fleet.finish(running);
    fleet.scheduler.finish(fleet.now, waited, Ending::Unused);
    assert_eq!(fleet.backend(own), Some(0));
}

#[test]
fn it_is_kept_for_a_fiftieth_of_the_target_if_no_news_comes() {
    let (mut fleet, running) = full();
    let (waited, _) = wait_elsewhere(&mut fleet, TenantId::NONE);
    let own = fleet.send(10);
    fleet.finish(running);
    fleet.pass(0.035);
    assert_eq!(fleet.decision(own), None);
    fleet.pass(0.015);
    assert_eq!((fleet.decision(waited), fleet.backend(own)), (None, Some(0)));
    assert!(!fleet.scheduler.waits_with_deadline(waited));
}

#[test]
fn they_count_towards_no_limit_and_are_never_the_ones_refused() {
    let (mut fleet, _) = full();
    let [flood, other] = [TenantId(1), TenantId(2)];
    fleet.scheduler.set_settings(Settings { max_queue: 2, ..SETTINGS });
    let rules = TenantRules { max_queue: Some(2), ..TenantRules::default() };
    for tenant in [flood, other] {
        fleet.scheduler.set_tenant(fleet.now, tenant, rules);
    }
    let send = |fleet: &mut Fleet, tenant| {
        let request = Request { tenant, ..fleet.request(10) };
        fleet.submit(request)
    };
    for _ in 0..5 {
        wait_elsewhere(&mut fleet, other);
    }
    let [first, second] = [flood, flood].map(|tenant| send(&mut fleet, tenant));
    fleet.pass(0.01);
    wait_elsewhere(&mut fleet, flood);
    assert_eq!((fleet.decision(second), fleet.scheduler.queued(fleet.pool)), (None, 2));
    let light = send(&mut fleet, other);
    assert!(matches!(fleet.refusal(second), Refusal::QueueFull { .. }));
    assert_eq!((fleet.decision(first), fleet.decision(light)), (None, None));
}

#[test]
fn they_are_dropped_without_a_decision_at_their_deadline_or_under_another_policy() {
    let changes: [fn(&mut Fleet); 2] = [
        |fleet| fleet.pass(2.5),
        |Fleet { scheduler, now, pool, .. }| {
            scheduler.reconfigure(*now, |it| it.set_rules(*pool, rules(Policy::RoundRobin)));
        },
    ];
    for (on_overload, change) in
        OnOverload::ALL.iter().copied().flat_map(|it| changes.map(|c| (it, c)))
    {
        let (mut fleet, running) = full();
        fleet.on_overload = on_overload;
        fleet.scheduler.set_tenant(fleet.now, TenantId(1), TenantRules::default());
        let (waited, _) = wait_elsewhere(&mut fleet, TenantId(1));
        fleet.scheduler.remove_tenant(TenantId(1));
        change(&mut fleet);
        assert!(!fleet.scheduler.waits_with_deadline(waited));
        fleet.finish(running);
        let own = fleet.send(10);
        assert_eq!((fleet.decision(waited), fleet.backend(own)), (None, Some(0)));
    }
}
