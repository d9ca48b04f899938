use tailwise_core::Policy;
use tailwise_scheduler::*;

use crate::fleet::{Fleet, model, rules};

fn shares(backends: impl IntoIterator<Item = usize>) -> [usize; 3] {
    let mut shares = [0; 3];
    backends.into_iter().for_each(|backend| shares[backend] += 1);
    shares
}

#[test]
fn equal_backends_get_equal_shares() {
    for &policy in Policy::ALL {
        let mut fleet = Fleet::alike(policy, 3, Capacity::default());
        let one_by_one = shares((0..90).map(|_| {
            let request = fleet.request(100);
            fleet.serve(request)
        }));
        assert_eq!(one_by_one, [30; 3], "{policy}");
    }
}

#[test]
fn a_burst_on_one_prefix_uses_every_backend() {
    for &policy in Policy::ALL {
        let mut fleet = Fleet::alike(policy, 3, Capacity::default());
        let request = fleet.request(2000);
        let tickets: Vec<_> = (0..60).map(|_| fleet.submit(request.clone())).collect();
        let burst = shares(tickets.into_iter().map(|ticket| fleet.backend(ticket).unwrap()));
        assert!(burst.iter().all(|share| *share >= 12), "{policy}: {burst:?}");
    }
}

#[test]
fn conversations_under_one_system_prompt_stay_put_and_still_spread() {
    let system = "Answer with care. ".repeat(400);
    for policy in [Policy::Prefix, Policy::Slo] {
        let mut fleet = Fleet::alike(policy, 3, Capacity::default());
        let questions: Vec<_> = (0..30).map(|n| format!("question {n}")).collect();
        let mut turn = |number: usize| -> Vec<usize> {
            let ask = |question: &String| {
                let mut messages = vec![("system", &*system), ("user", question)];
                messages.extend([("assistant", "yes"), ("user", "more")].repeat(number));
                fleet.serve(fleet.chat(&messages))
            };
            questions.iter().map(ask).collect()
        };
        let first = turn(0);
        assert!(shares(first.clone()).iter().all(|share| *share >= 8), "{policy}: {first:?}");
        assert_eq!([turn(1), turn(2)], [first.clone(), first], "{policy}");
    }
}

#[test]
fn a_named_session_stays_put_without_a_shared_prefix() {
    for policy in [Policy::Prefix, Policy::Slo] {
        let mut fleet = Fleet::alike(policy, 3, Capacity::default());
        let mut turn = || {
            [1, 12, 123].map(|session| {
                let request = Request { session: Some(session), ..fleet.request(100) };
                fleet.serve(request)
            })
        };
        assert_eq!([turn(), turn(), turn()], [[0, 1, 2]; 3], "{policy}");
    }
}

#[test]
fn least_requests_counts_traffic_that_the_gateway_did_not_send() {
    let mut fleet = Fleet::alike(Policy::LeastRequests, 3, Capacity::default());
    (0..2).for_each(|_| {
        fleet.scheduler.load_reported(fleet.now, BackendId(0), Load { running: 2, waiting: 1 })
    });
    let tickets = [10; 9].map(|tokens| fleet.send(tokens));
    assert_eq!(shares(tickets.map(|ticket| fleet.backend(ticket).unwrap())), [1, 4, 4]);
}

#[test]
fn a_load_report_lasts_until_the_next_is_overdue() {
    for (period, counted, forgotten) in [(2.0, 9.0, 11.0), (16.0, 31.0, 33.0), (900.0, 59.0, 61.0)]
    {
        let mut fleet = Fleet::alike(Policy::LeastRequests, 2, Capacity::default());
        for _ in 0..2 {
            fleet.pass(period);
            fleet.scheduler.load_reported(fleet.now, BackendId(0), Load { running: 2, waiting: 1 });
        }
        let outside = [counted, forgotten - counted].map(|seconds| {
            fleet.pass(seconds);
            fleet.status(0).outside
        });
        assert_eq!(outside, [3, 0], "{period}");
    }
}

#[test]
fn each_model_has_its_own_rotation() {
    let mut fleet = Fleet::alike(Policy::RoundRobin, 2, Capacity::default());
    let other = fleet.scheduler.add_pool(rules(Policy::RoundRobin));
    for backend in 0..2 {
        let models = vec![(fleet.pool, model()), (other, model())];
        fleet.scheduler.describe(fleet.now, BackendId(backend), Capacity::default(), models);
    }
    let order = [fleet.pool, other, fleet.pool, other].map(|pool| {
        let request = Request { pool, ..fleet.request(10) };
        fleet.serve(request)
    });
    assert_eq!(order, [0, 0, 1, 1]);
}

#[test]
fn a_large_pool_keeps_conversations_and_finds_its_last_free_slot() {
    let mut fleet = Fleet::alike(Policy::Slo, 100, crate::fleet::slots(1));
    let requests: Vec<_> = (0..20).map(|_| fleet.request(2000)).collect();
    let mut homes = || -> Vec<_> {
        let again =
            |request: &Request| fleet.serve(Request { arrived: fleet.now, ..request.clone() });
        requests.iter().map(again).collect()
    };
    assert_eq!(homes(), homes());
    let tickets: Vec<_> = (0..100).map(|_| fleet.send(10)).collect();
    let mut used: Vec<_> = tickets.into_iter().filter_map(|ticket| fleet.backend(ticket)).collect();
    used.sort_unstable();
    assert_eq!(used, (0..100).collect::<Vec<_>>());
}

#[test]
fn an_engines_own_queue_shows_its_slots_until_it_runs_more() {
    let mut fleet = Fleet::alike(Policy::Slo, 1, Capacity::default());
    let report = |fleet: &mut Fleet, running, waiting| {
        fleet.scheduler.load_reported(fleet.now, BackendId(0), Load { running, waiting });
        fleet.status(0).slots
    };
    for _ in 0..8 {
        let request = Request { streams: false, ..fleet.request(1000) };
        fleet.submit(request);
    }
    assert_eq!(report(&mut fleet, 2, 6), None, "they may wait for the prefills ahead");
    fleet.pass(10.0);
    assert_eq!(report(&mut fleet, 4, 4), Some(4));
    assert_eq!(report(&mut fleet, 5, 3), Some(5));
    assert_eq!(report(&mut fleet, 8, 0), None);
}
