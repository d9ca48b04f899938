use std::time::Duration;

use tailwise_core::{Policy, Slo};
use tailwise_scheduler::*;

use crate::fleet::{Fleet, rules, slots};

/// One measured backend whose only slot is taken by the ticket, and a scope that may spill.
fn full() -> (Fleet, Ticket, Scope) {
    let mut fleet = Fleet::alike(Policy::Slo, 1, slots(1));
    let pool = fleet.scheduler.add_pool(rules(Policy::Slo));
    let request = fleet.request(1000);
    fleet.serve(request);
    let holder = fleet.send(1000);
    let spill = Some(Spill { pool, input_price: 1.0, output_price: 4.0 });
    (fleet, holder, Scope { spill, ..Scope::default() })
}

/// Whether it spills in time for the other model. Otherwise it has started here.
fn spills(fleet: &mut Fleet, request: Request, scope: &Scope) -> bool {
    let ticket = fleet.submit(Request { scope: scope.clone(), arrived: fleet.now, ..request });
    fleet.pass(1.1);
    let decision = fleet.decision(ticket).unwrap();
    fleet.scheduler.finish(fleet.now, ticket, Ending::Unused);
    assert!(matches!(decision, Ok(_) | Err(Refusal::Spill)), "{decision:?}");
    decision.is_err()
}

#[test]
fn a_conversation_stays_spilled_until_the_peak_is_over_and_others_come_back_at_once() {
    let (mut fleet, holder, scope) = full();
    let named = Request { session: Some(1), ..fleet.request(100) };
    let opening = fleet.chat(&[("user", "Hi")]);
    let next_turn = fleet.chat(&[("user", "Hi"), ("assistant", "Hello"), ("user", "More")]);
    assert!(
        spills(&mut fleet, named.clone(), &scope) && spills(&mut fleet, opening.clone(), &scope)
    );
    fleet.scheduler.finish(fleet.now, holder, Ending::Unused);

    assert!(
        spills(&mut fleet, named.clone(), &scope) && spills(&mut fleet, next_turn.clone(), &scope)
    );
    assert!(!spills(&mut fleet, opening, &scope), "the same prompt again is no conversation");
    fleet.scheduler.set_tenant(fleet.now, TenantId(7), TenantRules::default());
    assert!(!spills(&mut fleet, Request { tenant: TenantId(7), ..next_turn.clone() }, &scope));
    fleet.pass(60.0);
    assert!(!spills(&mut fleet, named, &scope) && !spills(&mut fleet, next_turn, &scope));
}

#[test]
fn a_pool_that_seems_too_slow_for_everything_is_still_measured_again() {
    let (mut fleet, holder, scope) = full();
    fleet.scheduler.finish(fleet.now, holder, Ending::Unused);
    let slo = Slo { ttft: Some(Duration::from_micros(1)), ..Slo::default() };
    let stays = |_: &u32| {
        let request = Request { slo, ..fleet.request(1000) };
        !spills(&mut fleet, request, &scope)
    };
    assert_eq!((0..250).filter(stays).collect::<Vec<_>>(), [100, 201]);
}

#[test]
fn a_request_that_was_late_before_it_was_routed_stays() {
    let (mut fleet, holder, scope) = full();
    let late = Request { scope, ..fleet.request(100) };
    fleet.pass(3.0);
    fleet.finish(holder);
    assert_eq!(fleet.serve(late), 0);
}

#[test]
fn an_idle_backend_that_was_never_measured_is_tried_whatever_the_guess() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, slots(1));
    let pool = fleet.scheduler.add_pool(rules(Policy::Slo));
    let spill = Some(Spill { pool, input_price: 1.0, output_price: 4.0 });
    let request = fleet.request(100_000);
    assert!(!spills(&mut fleet, request, &Scope { spill, ..Scope::default() }));
}
