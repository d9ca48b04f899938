use std::time::Duration;

use tailwise_core::{Policy, Priority};
use tailwise_scheduler::*;

use crate::fleet::*;

const A: TenantId = TenantId(1);
const B: TenantId = TenantId(2);

fn fleet_with(rules: TenantRules) -> Fleet {
    let mut fleet = Fleet::alike(Policy::LeastRequests, 1, Capacity::default());
    fleet.scheduler.set_tenant(fleet.now, A, rules);
    fleet
}

fn capped(cap: u32, max_queue: u32) -> TenantRules {
    TenantRules { max_concurrency: Some(cap), max_queue: Some(max_queue), ..TenantRules::default() }
}

fn send(fleet: &mut Fleet, tenant: TenantId, tokens: u32) -> Ticket {
    let request = Request { tenant, max_output: Some(100), ..fleet.request(tokens) };
    fleet.submit(request)
}

fn serve(fleet: &mut Fleet, ticket: Ticket, output_tokens: u32) {
    let served = Served { output_tokens: Some(output_tokens), ..Served::default() };
    fleet.scheduler.finish(fleet.now, ticket, Ending::Served(served));
}

#[test]
fn past_the_cap_requests_wait_in_order_and_then_are_told_when_to_return() {
    let mut fleet = fleet_with(capped(1, 2));
    let first = send(&mut fleet, A, 10);
    fleet.pass(4.0);
    fleet.finish(first);
    let [running, next, last, refused] = [(); 4].map(|()| send(&mut fleet, A, 10));
    let retry_after = Duration::from_secs(12);
    assert_eq!(fleet.refusal(refused), Refusal::TenantCap { limit: 1, waited: false, retry_after });
    fleet.pass(1.0);
    fleet.finish(running);
    assert_eq!((fleet.backend(next), fleet.backend(last)), (Some(0), None));
    assert_eq!(fleet.scheduler.capped_for(fleet.now, next), Duration::from_secs(1));
    fleet.pass(60.0);
    assert!(matches!(fleet.refusal(last), Refusal::TenantCap { waited: true, .. }));
}

#[test]
fn a_client_that_has_had_its_whole_reply_is_not_refused_for_it() {
    let mut fleet = fleet_with(capped(1, 0));
    let first = send(&mut fleet, A, 10);
    fleet.scheduler.closing(first);
    let [second, third] = [(); 2].map(|()| send(&mut fleet, A, 10));
    assert_eq!(fleet.backend(second), None);
    assert!(matches!(fleet.refusal(third), Refusal::TenantCap { .. }));
    fleet.finish(first);
    assert_eq!(fleet.backend(second), Some(0));
}

#[test]
fn a_changed_cap_counts_what_already_runs() {
    let mut fleet = fleet_with(capped(2, 9));
    let tickets = [(); 5].map(|()| send(&mut fleet, A, 10));
    fleet.scheduler.set_tenant(fleet.now, A, capped(1, 9));
    fleet.finish(tickets[0]);
    assert_eq!(fleet.backend(tickets[2]), None);
    fleet.scheduler.set_tenant(fleet.now, A, capped(3, 9));
    assert_eq!([2, 3, 4].map(|at| fleet.backend(tickets[at])), [Some(0), Some(0), None]);
}

#[test]
fn a_removed_tenant_finishes_its_work_and_returns_to_the_same_count() {
    let mut fleet = fleet_with(capped(1, 9));
    let [running, waiting] = [(); 2].map(|()| send(&mut fleet, A, 10));
    fleet.scheduler.remove_tenant(A);
    let late = send(&mut fleet, A, 10);
    assert_eq!(fleet.refusal(late), Refusal::UnknownTenant);
    fleet.finish(running);
    assert_eq!(fleet.backend(waiting), Some(0));
    fleet.scheduler.set_tenant(fleet.now, A, capped(1, 9));
    let again = send(&mut fleet, A, 10);
    assert_eq!(fleet.backend(again), None);
}

#[test]
fn the_request_rate_passes_again_exactly_when_it_said() {
    let mut fleet = fleet_with(TenantRules { requests_per_minute: Some(3), ..capped(9, 0) });
    let [.., third, fourth] = [(); 4].map(|()| send(&mut fleet, A, 10));
    assert_eq!(fleet.backend(third), Some(0));
    let retry_after = Duration::from_secs(20);
    assert_eq!(fleet.refusal(fourth), Refusal::RequestRate { limit: 3, retry_after });
    for (seconds, passes) in [(19.9, false), (0.11, true)] {
        fleet.pass(seconds);
        let ticket = send(&mut fleet, A, 10);
        assert_eq!(fleet.decision(ticket).unwrap().is_ok(), passes);
    }
}

#[test]
fn tokens_are_reserved_and_then_settled_by_what_was_used() {
    let mut fleet = fleet_with(TenantRules { tokens_per_minute: Some(6000), ..capped(9, 0) });
    let left =
        |fleet: &Fleet| fleet.scheduler.tenant_status(fleet.now, A).tokens.unwrap().remaining;
    let [short, unserved, long] = [(); 3].map(|()| send(&mut fleet, A, 900));
    assert_eq!(left(&fleet), 3000);
    serve(&mut fleet, short, 10);
    assert_eq!(left(&fleet), 3090);
    fleet.scheduler.finish(fleet.now, unserved, Ending::Unused);
    assert_eq!(left(&fleet), 4090);
    serve(&mut fleet, long, 5190);
    let in_debt = send(&mut fleet, A, 900);
    let retry_after = Duration::from_secs(20);
    assert_eq!(
        fleet.refusal(in_debt),
        Refusal::TokenRate { limit: 6000, tokens: 1000, retry_after }
    );
    let hopeless = send(&mut fleet, A, 6001);
    assert_eq!(
        fleet.refusal(hopeless),
        Refusal::OverTokenLimit { prompt_tokens: 6001, limit: 6000 }
    );
}

#[test]
fn a_lowered_rate_limit_is_no_debt() {
    let limit = |tokens| TenantRules { tokens_per_minute: Some(tokens), ..capped(9, 0) };
    let mut fleet = fleet_with(limit(1_000_000));
    send(&mut fleet, A, 80_000);
    fleet.scheduler.set_tenant(fleet.now, A, limit(1000));
    let tokens = fleet.scheduler.tenant_status(fleet.now, A).tokens.unwrap();
    assert_eq!((tokens.remaining, tokens.reset), (0, Duration::from_secs(60)));
}

#[test]
fn a_full_queue_turns_away_the_tenant_that_filled_it() {
    for policy in [Policy::Slo, Policy::RoundRobin] {
        let mut fleet = Fleet::alike(policy, 1, slots(1));
        [A, B].iter().for_each(|id| fleet.scheduler.set_tenant(fleet.now, *id, capped(999, 0)));
        let flood: Vec<_> = (0..=SETTINGS.max_queue).map(|_| send(&mut fleet, A, 10)).collect();
        let quiet = send(&mut fleet, B, 10);
        assert!(matches!(fleet.refusal(flood[SETTINGS.max_queue]), Refusal::QueueFull { .. }));
        fleet.finish(flood[0]);
        assert_eq!(fleet.backend(quiet), Some(0), "{policy}");
    }
}

#[test]
fn a_flood_of_one_model_does_not_keep_another_off_the_backend_that_they_share() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, slots(1));
    let other = fleet.scheduler.add_pool(rules(Policy::Slo));
    let models = vec![(fleet.pool, model()), (other, model())];
    fleet.scheduler.describe(fleet.now, BackendId(0), slots(1), models);
    [A, B].iter().for_each(|id| fleet.scheduler.set_tenant(fleet.now, *id, capped(999, 0)));
    let flood = [(); 9].map(|()| send(&mut fleet, A, 10));
    let request = Request { tenant: B, pool: other, ..fleet.request(10) };
    let quiet = fleet.submit(request);
    fleet.finish(flood[0]);
    assert_eq!(fleet.backend(quiet), Some(0));
}

#[test]
fn a_change_of_priority_moves_the_requests_that_wait() {
    let mut fleet = Fleet::alike(Policy::LeastRequests, 1, slots(1));
    let batch = Share { priority: Priority::Batch, ..Share::default() };
    fleet.scheduler.set_tenant(fleet.now, A, capped(9, 0));
    fleet.scheduler.set_tenant(fleet.now, B, capped(9, 0));
    let [running, second, of_b] = [A, A, B].map(|tenant| send(&mut fleet, tenant, 10));
    fleet.scheduler.set_tenant(fleet.now, B, TenantRules { share: batch, ..capped(9, 0) });
    fleet.scheduler.finish(fleet.now, running, Ending::Unused);
    assert_eq!((fleet.backend(second), fleet.backend(of_b)), (Some(0), None));
}
