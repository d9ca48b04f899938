//! Other gateways' requests, and the limits that are shared with them.

use tailwise_core::Policy;
use tailwise_scheduler::*;

use crate::fleet::*;

const TENANT: TenantId = TenantId(7);

fn capped(max_queue: u32) -> Fleet {
    let mut fleet = Fleet::alike(Policy::Slo, 1, Capacity::default());
    let rules = TenantRules {
        max_concurrency: Some(4),
        max_queue: Some(max_queue),
        ..TenantRules::default()
    };
    fleet.scheduler.set_tenant(fleet.now, TENANT, rules);
    fleet
}

fn send(fleet: &mut Fleet) -> Ticket {
    let request = Request { tenant: TENANT, ..fleet.request(10) };
    fleet.submit(request)
}

#[test]
fn an_adopted_request_takes_a_slot_and_leaves_its_prefix() {
    let mut fleet = Fleet::alike(Policy::Slo, 2, slots(1));
    let request = fleet.request(2000);
    let adopted = [0, 1].map(|at| {
        let request = if at == 1 { request.clone() } else { fleet.request(2000) };
        fleet.scheduler.adopt(fleet.now, request, BackendId(at), None).unwrap()
    });
    assert_eq!((fleet.status(1).in_flight, fleet.status(1).outside), (0, 1));
    let waiting = fleet.send(10);
    assert_eq!((fleet.decision(adopted[0]), fleet.decision(waiting)), (None, None));
    fleet.finish(adopted[0]);
    assert_eq!(fleet.backend(waiting), Some(0));
    fleet.finish(waiting);
    fleet.finish(adopted[1]);
    assert_eq!((fleet.status(1).outside, fleet.serve(request)), (0, 1));
}

#[test]
fn a_denied_request_waits_for_its_tenants_allowance_and_keeps_its_turn() {
    let mut fleet = capped(10);
    let first = send(&mut fleet);
    fleet.deny(first, Denial::TenantFull { allowance: 0 });
    let second = send(&mut fleet);
    assert!(fleet.scheduler.allow_tenant(fleet.now, TENANT, 0));
    assert_eq!([first, second].map(|ticket| fleet.backend(ticket)), [None, None]);
    fleet.scheduler.allow_tenant(fleet.now, TENANT, 1);
    fleet.deny(first, Denial::TenantFull { allowance: 0 });
    fleet.scheduler.allow_tenant(fleet.now, TENANT, 1);
    assert_eq!([first, second].map(|ticket| fleet.backend(ticket)), [Some(0), None]);
    fleet.pass(61.0);
    assert!(matches!(fleet.refusal(second), Refusal::TenantCap { waited: true, .. }));
    assert!(!fleet.scheduler.allow_tenant(fleet.now, TENANT, 0));
    [first, second].into_iter().for_each(|ticket| fleet.finish(ticket));
    assert_eq!(fleet.scheduler.tenant_status(fleet.now, TENANT), TenantStatus::default());
}

#[test]
fn without_a_queue_it_waits_only_for_news_that_is_under_way() {
    let mut fleet = capped(0);
    let ticket = send(&mut fleet);
    fleet.deny(ticket, Denial::TenantFull { allowance: 0 });
    fleet.pass(0.04);
    assert_eq!(fleet.decision(ticket), None);
    fleet.pass(0.02);
    assert!(matches!(fleet.refusal(ticket), Refusal::TenantCap { waited: false, .. }));
}

#[test]
fn a_contested_backend_is_avoided_until_it_has_room_and_no_longer() {
    for policy in [Policy::Slo, Policy::LeastRequests] {
        let mut fleet = Fleet::alike(policy, 2, slots(2));
        let ticket = fleet.send(10);
        let first = fleet.backend(ticket).unwrap();
        fleet.deny(ticket, Denial::BackendFull { allowance: 0 });
        assert_eq!(fleet.backend(ticket), Some(1 - first));
        fleet.deny(ticket, Denial::BackendFull { allowance: 0 });
        assert_eq!(fleet.backend(ticket), None);
        assert!(fleet.scheduler.allow_backend(fleet.now, BackendId(first), 1));
        assert_eq!(fleet.backend(ticket), Some(first));
        assert!(!fleet.scheduler.allow_backend(fleet.now, BackendId(1 - first), 0));
        let next = fleet.send(10);
        assert_eq!(fleet.backend(next), Some(1 - first));
    }
}

#[test]
fn a_denial_does_not_extend_the_time_in_the_queue() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, slots(1));
    let [running, waiting] = [10, 10].map(|tokens| fleet.send(tokens));
    fleet.pass(50.0);
    fleet.finish(running);
    fleet.deny(waiting, Denial::BackendFull { allowance: 0 });
    fleet.pass(11.0);
    assert!(matches!(fleet.refusal(waiting), Refusal::QueueTimeout { .. }));
}

#[test]
fn a_peers_replies_do_not_show_that_this_gateway_can_reach_the_backend() {
    let peer_is_served = |fleet: &mut Fleet| {
        let request = fleet.request(10);
        let progress = request.progress.clone();
        let ticket = fleet.scheduler.adopt(fleet.now, request, BackendId(0), None).unwrap();
        fleet.scheduler.first_token(fleet.now, ticket);
        progress.set(5);
        fleet.pass(0.3);
        fleet.finish(ticket);
    };
    let mut resets = Fleet::alike(Policy::Slo, 1, Capacity::default());
    for _ in 0..3 {
        let own = resets.send(10);
        resets.scheduler.finish(resets.now, own, Ending::Broken(Failure::Fault));
        peer_is_served(&mut resets);
    }
    assert_eq!(resets.status(0).health, Health::Ejected);

    let mut hangs = Fleet::alike(Policy::Slo, 1, Capacity::default());
    for _ in 0..3 {
        peer_is_served(&mut hangs);
        hangs.scheduler.probe_timed_out(hangs.now, BackendId(0));
    }
    assert_eq!(hangs.status(0).health, Health::Down);
}
