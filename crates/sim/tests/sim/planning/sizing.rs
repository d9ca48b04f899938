use std::time::{Duration, UNIX_EPOCH};

use tailwise_core::{Endpoint, Outcome, Policy, Slo, TokenCount, Verdict};
use tailwise_sim::Clients;
use tailwise_sim::plan::{Demand, Fleet, Sizing, Usage, fit};

use super::*;

const THINK_TIME: Option<Duration> = Some(Duration::from_secs(20));

fn size(records: &[Record], users: u32, speed: f64, think_time: Option<Duration>) -> Sizing {
    let demand = Demand { users, speed, think_time, busy_hour: None };
    Sizing::new(demand, Fleet::of_present(records).unwrap()).unwrap()
}

fn with_clients(fleet: &Scenario, count: u32, think_time: Option<Duration>) -> Scenario {
    let clients = Clients { count, think_time: think_time.unwrap_or_default() };
    Scenario { clients: Some(clients), ..fleet.clone() }
}

/// Whether the real fleet gives so many users that speed, inside the SLO.
fn really_holds(fleet: &Scenario, users: f64, speed: f64, think_time: Option<Duration>) -> bool {
    let results = with_clients(fleet, users as u32, think_time).run(&traffic(2000, 99)).unwrap();
    let tokens: u32 = results.scored().iter().map(|fate| fate.output_tokens).sum();
    let time: Duration = results.scored().iter().map(|fate| fate.e2e).sum();
    results.attainment() >= 0.99 && f64::from(tokens) >= speed * time.as_secs_f64()
}

/// The truth must be within 15% of the bounds. Returns whether there is an upper one.
#[track_caller]
fn check(fleet: &Scenario, records: &[Record], speed: f64, think_time: Option<Duration>) -> bool {
    let sizing = size(records, 5000, speed, think_time);
    let (backend, least) = (&sizing.backends[0], sizing.fleet_users);
    assert!(really_holds(fleet, f64::from(least) * 0.85, speed, think_time), "at least {least}");
    match sizing.fleet_users_at_most {
        Some(most) => {
            assert!(
                !really_holds(fleet, f64::from(most) * 1.15 + 1.0, speed, think_time),
                "at most {most}"
            );
            assert_eq!((sizing.holds, backend.alone), (Some(false), Some(5000u32.div_ceil(least))));
            assert_eq!(backend.to_add, backend.alone.map(|count| count - 1));
        }
        None => {
            assert_eq!((sizing.holds, backend.alone, backend.to_add), (None, None, None));
            assert!(
                backend
                    .settle_with
                    .as_ref()
                    .unwrap()
                    .contains("tailwise bench --url 0=URL --input")
            );
        }
    }
    sizing.fleet_users_at_most.is_some()
}

/// As `tailwise bench` runs it.
fn sweep(fleet: &Scenario, levels: &[u32]) -> Vec<Record> {
    let run = |clients: &u32| {
        let mut fleet = with_clients(fleet, *clients, None);
        fleet.rules.policy = Policy::RoundRobin;
        let mut records =
            journal(&fleet, &traffic((*clients as usize * 8).max(48), (*clients).into()));
        records
            .iter_mut()
            .for_each(|record| record.arrived_at += Duration::from_secs(1000) * *clients);
        records
    };
    levels.iter().flat_map(run).collect()
}

#[test]
fn users_at_once_are_right_from_a_journal_that_shows_the_limit_and_withheld_from_others() {
    let fleet = fleet_of(&[VLLM]);
    let is_given = |seed: u64, rate: f64, speed: f64| {
        check(&fleet, &journal(&fleet, &traffic(600, seed).at_rate(rate)), speed, None)
    };
    assert!(!is_given(1, 0.7, 70.0) && !is_given(2, 3.0, 30.0));
    assert!(is_given(3, 7.0, 70.0) && is_given(4, 11.0, 70.0));
    assert!(!is_given(5, 19.0, 70.0), "it was overloaded throughout");
}

#[test]
fn a_sweep_settles_what_a_short_one_leaves_open() {
    let fleet = fleet_of(&[VLLM]);
    let (short, whole) = (sweep(&fleet, &[1, 2, 4, 7]), sweep(&fleet, &[1, 2, 4, 8, 16, 32, 64]));
    assert!(!check(&fleet, &short, 45.0, None) && check(&fleet, &whole, 45.0, None));
    let few = size(&short, 6, 45.0, None);
    assert_eq!(
        (few.holds, few.backends[0].alone, few.backends[0].to_add),
        (Some(true), Some(1), Some(0))
    );
    let impossible = size(&whole, 1, 500.0, None);
    assert_eq!((impossible.holds, impossible.backends[0].alone), (Some(false), None));
    assert_eq!(size(&sweep(&fleet, &[1, 64]), 100, 45.0, None).backends[0].alone, None);
}

#[test]
fn a_few_misses_at_the_highest_level_seen_are_no_limit() {
    let mut records = sweep(&fleet_of(&[VLLM]), &[1, 2, 4, 7]);
    records.iter_mut().rev().skip(20).take(2).for_each(|record| record.verdict = Verdict::Missed);
    assert_eq!(size(&records, 200, 10.0, None).backends[0].alone, None);
}

#[test]
fn people_are_right_or_withheld() {
    for (seed, (engine, rate, is_given)) in (0..).zip([
        (VLLM, 1.0, false),
        (VLLM, 12.0, true),
        (LLAMACPP, 4.0, true),
        (CAPPED_VLLM, 6.0, true),
    ]) {
        let fleet = fleet_of(&[engine]);
        let records = journal(&fleet, &traffic(800, seed).at_rate(rate));
        assert_eq!(check(&fleet, &records, 25.0, THINK_TIME), is_given, "{engine:?} at {rate}");
    }
}

#[test]
fn a_renamed_backend_counts_once() {
    let steady = sweep(&fleet_of(&[Profile { slots: 4, ..LLAMACPP }]), &[4, 4, 4]);
    let in_turn = |nth: usize| if nth < 48 { "old" } else { "new" }.to_owned();
    let mut records = renamed(&steady, in_turn);
    records[48..].iter_mut().for_each(|record| record.arrived_at += Duration::from_secs(600));
    records.truncate(96);
    let known = size(&records, 6, 1.0, None);
    assert_eq!(
        (known.fleet_users, known.holds, known.backends[0].name.as_str()),
        (4, Some(false), "new")
    );

    // Older records cannot tell that from a second server that has gone idle.
    let older = without_servers_and_contexts(&records);
    let unsure = size(&older, 6, 1.0, None);
    assert_eq!((unsure.fleet_users, unsure.holds), (4, None));
    assert!(unsure.notes.concat().contains("old. To say which"), "{:?}", unsure.notes);
    assert_eq!(size(&older[..50], 6, 1.0, None).fleet_users, 4);
    let demand = Demand { users: 6, speed: 1.0, think_time: None, busy_hour: None };
    assert_eq!(Sizing::new(demand, Fleet::of_all(&older).unwrap()).unwrap().fleet_users, 8);
}

#[test]
fn the_journal_tells_the_think_time_and_the_people_of_its_busy_hour() {
    let mut usage = Usage::default();
    // Each waits 5 s for a reply, and thinks for 25 s. Forty work in the second of three hours.
    for second in (0..3 * 3600).step_by(30) {
        for person in 0..if second / 3600 == 1 { 40 } else { 3 } {
            let arrived = UNIX_EPOCH + Duration::from_millis(second * 1000 + person * 100);
            usage.add(&Record {
                conversation: Some(person),
                outcome: Outcome::Ok,
                e2e: Duration::from_secs(5),
                prompt_tokens: Some(TokenCount { tokens: 9, estimated: false }),
                ..Record::new("r".into(), arrived, Endpoint::Chat, Slo::default())
            });
        }
        if second == 0 {
            assert!(usage.think_time().is_none() && usage.busy_hour().is_none());
        }
    }
    let (think_time, hour) = (usage.think_time().unwrap(), usage.busy_hour().unwrap());
    assert_eq!((think_time.as_secs(), hour.start), (25, UNIX_EPOCH + Duration::from_secs(3600)));
    assert_eq!(hour.people(think_time).round(), 40.0);
}

/// A result file's records, of replies that all take as long. Each client pauses for `gap_ms`
/// before it sends again, and from `fails_from` clients on every reply misses the SLO.
fn benchmark(levels: &[u32], gap_ms: u64, fails_from: u32) -> Vec<Record> {
    let count = |tokens| Some(TokenCount { tokens, estimated: false });
    let mut records = Vec::new();
    for (&clients, run) in levels.iter().zip(0..) {
        for (turn, client) in (0..16).flat_map(|turn| (0..clients).map(move |it| (turn, it))) {
            let start = run * 100_000 + turn * (1000 + gap_ms) + u64::from(client) / 8;
            let arrived = UNIX_EPOCH + Duration::from_millis(start);
            records.push(Record {
                backend: Some("a".into()),
                streamed: true,
                outcome: Outcome::Ok,
                verdict: if clients < fails_from { Verdict::Met } else { Verdict::Missed },
                concurrency: Some(clients),
                dispatched_after: Some(Duration::ZERO),
                ttft: Some(Duration::from_millis(10)),
                tpot: Some(Duration::from_millis(10)),
                e2e: Duration::from_secs(1),
                prompt_tokens: count(100),
                output_tokens: count(100),
                ..Record::new("r".into(), arrived, Endpoint::Chat, Slo::default())
            });
        }
    }
    records
}

fn size_bench(records: &[Record], users: u32, speed: f64, think_time: Option<Duration>) -> Sizing {
    let demand = Demand { users, speed, think_time, busy_hour: None };
    Sizing::new(demand, Fleet::of_bench(records).unwrap()).unwrap()
}

#[test]
fn a_benchmarks_levels_decide_however_its_requests_were_spaced() {
    for gap_ms in [0, 2, 400] {
        let records = benchmark(&[1, 2, 4, 8, 16, 32], gap_ms, 16);
        let holds = [8, 12, 16, 32].map(|users| size_bench(&records, users, 5.0, None).holds);
        assert_eq!(holds, [Some(true), None, Some(false), Some(false)], "{gap_ms}");
    }
    // Far apart, they tell what fails but not how many backends would do.
    let wide = size_bench(&benchmark(&[1, 64], 0, 64), 64, 5.0, None);
    assert_eq!((wide.holds, wide.backends[0].alone), (Some(false), None));
    assert!(wide.backends[0].settle_with.is_some());
}

#[test]
fn a_benchmarks_level_that_narrowly_failed_neither_holds_nor_sets_a_limit() {
    let mut records = benchmark(&[1, 2, 4], 0, u32::MAX);
    records.last_mut().unwrap().verdict = Verdict::Missed;
    let sizing = size_bench(&records, 4, 5.0, None);
    assert_eq!(
        (sizing.holds, sizing.fleet_users, sizing.backends[0].failed_at),
        (None, 2, Some(4))
    );
}

#[test]
fn a_benchmarks_limit_by_speed_is_what_the_engine_really_holds() {
    let (fleet, levels) = (fleet_of(&[VLLM]), [1, 2, 4, 8, 16, 32, 64]);
    let run = |clients: &u32| {
        let label = |record| Record { concurrency: Some(*clients), ..record };
        sweep(&fleet, &[*clients]).into_iter().map(label).collect::<Vec<_>>()
    };
    let sizing = size_bench(&levels.iter().flat_map(run).collect::<Vec<_>>(), 5000, 45.0, None);
    let [least, most] = [sizing.fleet_users, sizing.fleet_users_at_most.unwrap()].map(f64::from);
    assert!(really_holds(&fleet, least * 0.85, 45.0, None), "at least {least}");
    assert!(!really_holds(&fleet, most * 1.15 + 1.0, 45.0, None), "at most {most}");
}

/// Every request has 133 tokens in and 32 out, so that they move through the engine in waves.
fn alike(requests: u32) -> Trace {
    let call = Call { at: Duration::ZERO, input_tokens: 133, output_tokens: 32, block_ids: vec![] };
    Trace { block_tokens: 512, calls: vec![call; requests as usize] }
}

/// A sweep of such requests, whose tokens are each read up to 2 ms late.
fn sweep_in_waves(fleet: &Scenario) -> Vec<Record> {
    let (mut rng, mut records) = (fastrand::Rng::with_seed(0), Vec::new());
    for clients in [1, 2, 4, 8, 16] {
        let mut fleet = with_clients(fleet, clients, Some(Duration::from_millis(2)));
        fleet.rules.policy = Policy::RoundRobin;
        for mut record in journal(&fleet, &alike(clients * 24)) {
            let mut late = || Duration::from_micros(rng.u64(..2000));
            (record.ttft, record.e2e) = (record.ttft.map(|it| it + late()), record.e2e + late());
            record.arrived_at += Duration::from_secs(1000) * clients;
            records.push(Record { concurrency: Some(clients), ..record });
        }
    }
    records
}

#[test]
fn prompts_that_are_prefilled_in_one_step_do_not_make_the_fit_too_fast() {
    let (fleet, think_time) = (Scenario::new(vec![Profile::ALL[4]]), Some(Duration::from_secs(5)));
    let records = sweep_in_waves(&fleet);
    let fitted = fit("a", &records.iter().collect::<Vec<_>>()).unwrap().profile;
    assert!((5400.0..6600.0).contains(&fitted.prefill_tokens_per_s), "{fitted:?}");
    let holds = |people: u32| {
        with_clients(&fleet, people, think_time).run(&alike(2000)).unwrap().attainment() >= 0.99
    };
    for size in [size_bench, size] {
        let people = size(&records, 200, 0.0, think_time).fleet_users;
        assert!(holds(people * 105 / 100) && !holds(people * 125 / 100), "{people}");
    }
}

#[test]
fn a_fit_is_slowed_to_the_slowest_level_or_not_used() {
    // Only the first token is late, and only under load, which no term of the fit explains.
    let with_late_starts = |ms: u64| {
        let mut records = benchmark(&[1, 2, 4, 8], 400, u32::MAX);
        for record in records.iter_mut().filter(|record| record.concurrency == Some(8)) {
            let late = Duration::from_millis(ms);
            (record.ttft, record.e2e) = (record.ttft.map(|it| it + late), record.e2e + late);
        }
        records
    };
    let fitted = fit("a", &with_late_starts(100).iter().collect::<Vec<_>>()).unwrap();
    let call =
        Call { at: Duration::ZERO, input_tokens: 100, output_tokens: 100, block_ids: vec![] };
    let fleet = Scenario { delays: vec![fitted.delay], ..Scenario::new(vec![fitted.profile]) };
    let replayed = journal(&fleet, &Trace { block_tokens: 512, calls: vec![call; 8] });
    assert!((1080..1130).contains(&replayed[7].e2e.as_millis()), "{:?}", replayed[7].e2e);

    let sizing = size_bench(&with_late_starts(350), 100, 0.0, THINK_TIME);
    assert_eq!((sizing.holds, sizing.fleet_users), (None, 8));
}

#[test]
fn no_simulation_holds_a_load_that_was_measured_to_fail() {
    // The times fit an engine that holds any load, so only the verdicts tell of the failure.
    let sweep = benchmark(&[1, 2, 4, 8, 16, 32], 400, 16);
    // With a second's thought for each second of reply, 32 people keep 16 requests in flight.
    let people = size_bench(&sweep, 32, 5.0, Some(Duration::from_secs(1)));
    assert!((8..32).contains(&people.fleet_users), "{}", people.fleet_users);

    let at_rates = sweep.iter().map(|record| Record { concurrency: None, ..record.clone() });
    for sizing in
        [size_bench(&at_rates.collect::<Vec<_>>(), 16, 5.0, None), size(&sweep, 16, 5.0, None)]
    {
        assert!(sizing.fleet_users < 16 && sizing.holds != Some(true), "{}", sizing.fleet_users);
    }
}
