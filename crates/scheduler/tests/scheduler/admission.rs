//! The working set, one event at a time. The simulator's `agents` tests show what it gains.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{OnOverload, Policy};
use tailwise_prompt::Prompt;
use tailwise_scheduler::*;

use crate::fleet::*;

const MEMORY: u32 = 100_000;
/// Two of these fit.
const LONG: u32 = 40_000;

fn engine() -> ServedModel {
    ServedModel { cache: CacheSize::Tokens(MEMORY), kv_tokens: Some(MEMORY), ..model() }
}

fn one_engine() -> Fleet {
    Fleet::of(rules(Policy::Slo), vec![(Capacity::default(), engine())])
}

/// Its first `shared` tokens are those of every other session.
fn turn_sharing(fleet: &mut Fleet, session: u64, tokens: u32, shared: u32) -> Request {
    let hash =
        |block: u32| if block * 64 < shared { 1 } else { session + 2 } << 40 | u64::from(block);
    let prompt = Arc::new(Prompt::from_hashes(tokens, 64, (0..tokens / 64).map(hash)));
    Request { prompt, session: Some(session), ..fleet.request(1) }
}

fn send_turn(fleet: &mut Fleet, session: u64) -> Ticket {
    let request = turn_sharing(fleet, session, LONG, 0);
    fleet.submit(request)
}

/// Runs a turn through in two seconds, or four if it is not cached, unless it is held.
fn take_turn(fleet: &mut Fleet, session: u64) -> Option<Ticket> {
    let ticket = send_turn(fleet, session);
    if fleet.scheduler.is_held(ticket) {
        return Some(ticket);
    }
    end_turn(fleet, ticket);
    None
}

fn end_turn(fleet: &mut Fleet, ticket: Ticket) {
    let prediction = fleet.decision(ticket).unwrap().unwrap().prediction;
    let prefill = 0.01 + f64::from(prediction.prompt_tokens - prediction.cached_tokens) / 10_000.0;
    fleet.pass(prefill);
    fleet.scheduler.first_token(fleet.now, ticket);
    fleet.pass((2.0 - prefill).max(0.0));
    fleet.finish(ticket);
}

/// Sessions 1 and 2 have the places, and are between turns.
fn full() -> Fleet {
    let mut fleet = one_engine();
    assert_eq!([1, 2].map(|session| take_turn(&mut fleet, session)), [None; 2]);
    fleet
}

#[test]
fn a_conversation_keeps_its_place_between_turns_and_loses_it_when_it_goes_quiet() {
    let mut fleet = full();
    let third = take_turn(&mut fleet, 3).unwrap();
    assert_eq!((fleet.scheduler.held(fleet.pool), fleet.scheduler.queued(fleet.pool)), (1, 1));
    let short = fleet.request(1000);
    assert_eq!(fleet.serve(short), 0);
    assert_eq!((take_turn(&mut fleet, 1), fleet.decision(third)), (None, None));
    fleet.pass(31.0);
    assert_eq!((fleet.backend(third), fleet.scheduler.held(fleet.pool)), (Some(0), 0));
}

#[test]
fn a_held_conversation_takes_the_place_of_a_busy_one_before_the_longest_hold() {
    let mut fleet = full();
    let (third, since) = (take_turn(&mut fleet, 3).unwrap(), fleet.now);
    let displaced = (0..100).find_map(|nth| take_turn(&mut fleet, 1 + nth % 2)).unwrap();
    assert!((40.0..200.0).contains(&fleet.now.seconds_after(since)));
    fleet.pass(0.5);
    assert_eq!((fleet.backend(third), fleet.decision(displaced)), (Some(0), None));
}

#[test]
fn a_turn_that_is_sent_again_keeps_its_position() {
    let mut fleet = full();
    let given_up = take_turn(&mut fleet, 3).unwrap();
    fleet.pass(0.5);
    let later = take_turn(&mut fleet, 4).unwrap();
    fleet.scheduler.finish(fleet.now, given_up, Ending::Abandoned);
    assert_eq!(fleet.scheduler.held(fleet.pool), 1);
    let again = take_turn(&mut fleet, 3).unwrap();
    for _ in 0..20 {
        if fleet.decision(again).is_none() {
            assert_eq!(take_turn(&mut fleet, 1), None);
        }
    }
    assert_eq!((fleet.backend(again), fleet.decision(later)), (Some(0), None));
}

#[test]
fn no_turn_is_held_for_longer_than_the_limit() {
    let mut fleet = one_engine();
    fleet.scheduler.set_settings(Settings { max_hold: Duration::from_secs(10), ..SETTINGS });
    let tickets = [1, 2, 3, 4].map(|session| send_turn(&mut fleet, session));
    fleet.pass(9.5);
    assert_eq!(fleet.scheduler.held(fleet.pool), 2);
    fleet.pass(1.0);
    assert_eq!(fleet.scheduler.held(fleet.pool), 0);
    assert_eq!(fleet.refusal(tickets[3]), Refusal::HoldTimeout);
    fleet.finish(tickets[0]);
    fleet.pass(15.0);
    assert_eq!(fleet.backend(tickets[2]), Some(0));
}

#[test]
fn a_prefix_that_conversations_share_takes_memory_once() {
    let mut fleet = one_engine();
    for session in 0..4 {
        let request = turn_sharing(&mut fleet, session, LONG, 30_000);
        fleet.submit(request);
    }
    assert_eq!(fleet.scheduler.held(fleet.pool), 0);
    assert!(take_turn(&mut fleet, 9).is_some());
}

#[test]
fn nothing_is_held_on_a_guess_or_against_the_operators_wish() {
    let cases: [fn(&mut Fleet); 5] = [
        |fleet| *fleet = Fleet::alike(Policy::Slo, 1, Capacity::default()),
        |fleet| fleet.scheduler.set_settings(Settings { max_hold: Duration::ZERO, ..SETTINGS }),
        |fleet| fleet.scheduler.set_settings(Settings { max_queue: 1, ..SETTINGS }),
        |fleet| fleet.on_overload = OnOverload::Reject,
        |fleet| {
            let pool = fleet.pool;
            fleet.scheduler.reconfigure(fleet.now, |it| it.set_rules(pool, rules(Policy::Prefix)));
        },
    ];
    for (nth, change) in cases.into_iter().enumerate() {
        let mut fleet = one_engine();
        change(&mut fleet);
        assert_eq!((0..20).find_map(|session| take_turn(&mut fleet, session)), None, "case {nth}");
    }
}

#[test]
fn a_client_that_does_not_wait_for_its_replies_is_not_held() {
    let mut fleet = full();
    let first = take_turn(&mut fleet, 3).unwrap();
    let second = send_turn(&mut fleet, 3);
    fleet.pass(0.5);
    assert_eq!([first, second].map(|ticket| fleet.scheduler.is_held(ticket)), [false; 2]);
}

#[test]
fn sessions_of_a_single_turn_are_soon_not_held() {
    let mut fleet = one_engine();
    for session in 0..40 {
        if let Some(held) = take_turn(&mut fleet, session) {
            assert!(session < 16, "{session}");
            fleet.pass(31.0);
            end_turn(&mut fleet, held);
        }
    }
}

#[test]
fn a_held_turn_is_refused_once_no_backend_is_left() {
    let mut fleet = full();
    let third = take_turn(&mut fleet, 3).unwrap();
    fleet.scheduler.probe_failed(fleet.now, BackendId(0));
    fleet.pass(0.5);
    assert_eq!(fleet.refusal(third), Refusal::NoBackend);
}

#[test]
fn two_names_for_one_engine_share_its_memory() {
    let mut fleet = one_engine();
    let other = fleet.scheduler.add_pool(rules(Policy::Slo));
    let model = ServedModel { cache: CacheSize::Tokens(8192), kv_tokens: Some(8192), ..model() };
    let models = vec![(fleet.pool, model.clone()), (other, model)];
    fleet.scheduler.describe(fleet.now, BackendId(0), Capacity::default(), models);
    let tickets = [fleet.pool, other, fleet.pool, other].map(|pool| {
        let request = Request { pool, ..fleet.request(3000) };
        fleet.submit(request)
    });
    fleet.pass(10.0);
    assert_eq!(tickets.map(|ticket| fleet.backend(ticket)), [Some(0), Some(0), None, None]);
}

#[test]
fn agents_under_two_names_for_one_engine_share_its_places() {
    let mut fleet = one_engine();
    let other = fleet.scheduler.add_pool(rules(Policy::Slo));
    let models = vec![(fleet.pool, engine()), (other, engine())];
    fleet.scheduler.describe(fleet.now, BackendId(0), Capacity::default(), models);
    let are_held =
        [(fleet.pool, 1), (other, 2), (fleet.pool, 3), (other, 4)].map(|(pool, session)| {
            let request = Request { pool, ..turn_sharing(&mut fleet, session, LONG, 0) };
            let ticket = fleet.submit(request);
            fleet.pass(0.3);
            fleet.scheduler.is_held(ticket)
        });
    assert_eq!(are_held, [false, false, true, true]);
}

#[test]
fn a_held_turn_takes_none_of_its_tenants_slots() {
    let mut fleet = full();
    let rules = TenantRules { max_concurrency: Some(1), ..TenantRules::default() };
    fleet.scheduler.set_tenant(fleet.now, TenantId::NONE, rules);
    let third = take_turn(&mut fleet, 3).unwrap();
    assert_eq!(take_turn(&mut fleet, 1), None);
    let running = fleet.send(10);
    fleet.pass(31.0);
    assert_eq!((fleet.scheduler.is_held(third), fleet.decision(third)), (false, None));
    fleet.finish(running);
    assert_eq!(fleet.backend(third), Some(0));
}

#[test]
fn a_long_prompt_that_does_not_begin_like_an_agents_is_not_held() {
    let mut fleet = full();
    send_turn(&mut fleet, 1);
    for session in [None, Some(1)] {
        let request = Request { session, ..fleet.request(LONG) };
        let ticket = fleet.submit(request);
        assert!(!fleet.scheduler.is_held(ticket), "{session:?}");
    }
}

#[test]
fn turning_holding_off_lets_the_held_turns_go() {
    let mut fleet = full();
    let third = take_turn(&mut fleet, 3).unwrap();
    fleet.scheduler.set_settings(Settings { max_hold: Duration::ZERO, ..SETTINGS });
    fleet.pass(0.5);
    assert_eq!(fleet.backend(third), Some(0));
}

#[test]
fn an_engine_with_slots_gets_places_for_its_cache_in_host_memory_too() {
    let mut fleet = Fleet::of(
        rules(Policy::Slo),
        vec![(slots(2), ServedModel { kv_tokens: None, ..engine() })],
    );
    let tickets = [1, 2, 3, 4].map(|session| send_turn(&mut fleet, session));
    assert_eq!(tickets.map(|ticket| fleet.scheduler.is_held(ticket)), [false, false, false, true]);
}
