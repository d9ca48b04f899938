use std::time::Duration;

use tailwise_analysis::Report;
use tailwise_core::{OnOverload, Policy, Record};
use tailwise_emulator::{Curve, Profile};
use tailwise_sim::plan::{Change, Forecast, History, Sizing, fit, keep_present};
use tailwise_sim::{Scenario, capacity};
use tailwise_workload::{Pattern, Trace};

use crate::scenario;

fn journal(fleet: &Scenario, trace: &Trace) -> Vec<Record> {
    let mut records = Scenario { warm_up: 0, ..fleet.clone() }.run(trace).unwrap().records();
    for record in &mut records {
        let Some(index) = record.backend.as_ref().map(|it| it.parse::<usize>().unwrap()) else {
            continue;
        };
        let profile = fleet.fleet[index];
        record.engine = Some(profile.engine);
        record.engine_state.kv_tokens = Some(profile.kv_tokens);
        record.engine_state.slots = Some(profile.slots).filter(|slots| *slots == 8);
    }
    records
}

fn forecast(records: &[Record], change: &Change) -> Forecast {
    let (policy, on_overload) = (Policy::Slo, OnOverload::Defer);
    let history = History { records: records.into(), measured: Vec::new(), policy, on_overload };
    history.forecast(change).unwrap()
}

fn unchanged(fleet: &Scenario) -> Change {
    Change { scale: 1.0, add: vec![], remove: vec![], slo: fleet.rules.slo }
}

#[test]
fn a_fit_recovers_the_engine_from_streams_or_from_whole_replies() {
    let truth = Profile { curve: Curve::Sum, ..Profile::ALL[1] };
    for streaming in [1.0, 0.0] {
        let fleet = Scenario { streaming, ..Scenario::new(vec![truth]) };
        let records = journal(&fleet, &Trace::generate(Pattern::NoReuse, 1000, 0).at_rate(1.5));
        let fitted = fit("a", &records.iter().collect::<Vec<_>>()).unwrap().profile;
        let step =
            |it: Profile| it.base_ms + 5.0 * it.per_sequence_ms + 12.0 * it.per_1k_context_ms;
        for ratio in
            [step(fitted) / step(truth), fitted.prefill_tokens_per_s / truth.prefill_tokens_per_s]
        {
            assert!((0.9..1.1).contains(&ratio), "{streaming}: {fitted:?}");
        }
    }
}

/// The engines follow another cost curve than the one that is fitted.
#[test]
fn the_forecast_capacity_is_within_15_percent_also_of_a_changed_fleet() {
    let (fleet, trace) = (scenario("mixed"), Trace::generate(Pattern::NoReuse, 1500, 3));
    let records = journal(&fleet, &trace.at_rate(10.0));
    let changed = [0, 1, 1, 1, 3, 4, 5].map(|at| fleet.fleet[at]).into();
    for (add, remove, truth) in
        [(vec![], vec![], fleet.fleet.clone()), (vec![("1".into(), 2)], vec!["2".into()], changed)]
    {
        let forecast = forecast(&records, &Change { add, remove, ..unchanged(&fleet) });
        let real = capacity(&Scenario { fleet: truth, ..fleet.clone() }, &trace, 15.0).unwrap();
        println!("forecast {:.1}, simulated {real:.1}, {:?}", forecast.capacity, forecast.errors);
        assert!((forecast.capacity / real - 1.0).abs() < 0.15, "{} for {real}", forecast.capacity);
        assert!(forecast.errors["e2e_p50"].unwrap().abs() < 0.15, "{:?}", forecast.errors);
    }
}

#[test]
fn whole_replies_are_judged_and_the_capacity_does_not_depend_on_the_scale() {
    let fleet = Scenario { streaming: 0.0, ..Scenario::new(vec![Profile::ALL[1]]) };
    let records = journal(&fleet, &Trace::generate(Pattern::NoReuse, 200, 0).at_rate(0.3));
    let [light, crushing] =
        [1.0, 1000.0].map(|scale| forecast(&records, &Change { scale, ..unchanged(&fleet) }));
    assert_eq!(
        [&light, &crushing].map(|it| it.to_page().findings[0].kind),
        ["slo_held", "slo_failed"]
    );
    assert!(light.capacity > 0.3 && light.capacity == crushing.capacity);
}

#[test]
fn sizing_holds_more_users_at_a_lower_speed_and_none_above_the_engines_own() {
    let fleet = Scenario::new(vec![Profile::ALL[1]]);
    let records = journal(&fleet, &Trace::generate(Pattern::NoReuse, 3000, 0).at_rate(2.0));
    let curves = Report::from_records(records, &[]).unwrap().curves;
    let [slow, fast, impossible] = [50.0, 75.0, 500.0].map(|speed| Sizing::new(20, speed, &curves));
    assert!(slow.fleet_users > fast.fleet_users && fast.fleet_users > 0);
    assert_eq!(fast.backends[0].alone, Some(20u32.div_ceil(fast.fleet_users)));
    assert_eq!(fast.backends[0].to_add, fast.backends[0].alone.map(|count| count - 1));
    assert_eq!((impossible.fleet_users, impossible.backends[0].alone), (0, None));
}

#[test]
fn a_distant_backends_delay_is_replayed() {
    let delays = vec![Duration::from_secs(4)];
    let fleet = Scenario { delays, ..Scenario::new(vec![Profile::ALL[1]]) };
    let records = journal(&fleet, &Trace::generate(Pattern::NoReuse, 200, 0).at_rate(0.1));
    let forecast = forecast(&records, &unchanged(&fleet));
    assert!(forecast.errors["ttft_p50"].unwrap().abs() < 0.1, "{:?}", forecast.errors);
    assert_eq!(forecast.capacity, 0.0);
    assert!(forecast.to_page().findings[2].evidence.contains("SLO attainment +0 points"));
}

#[test]
fn members_that_were_replaced_are_not_counted_and_other_backends_are_doubted() {
    let fleet = Scenario::new(vec![Profile::ALL[1]]);
    let steady = journal(&fleet, &Trace::generate(Pattern::NoReuse, 300, 0).at_rate(1.5));
    let served_by = |name: fn(usize) -> String| -> Vec<_> {
        let rename = |(nth, record): (_, &Record)| Record {
            backend: Some(name(nth).into()),
            ..record.clone()
        };
        steady.iter().enumerate().map(rename).collect()
    };
    let present = |records: &[Record]| {
        let mut curves = Report::from_records(records, &[]).unwrap().curves;
        let notes = keep_present(&mut curves).concat();
        (curves.len(), notes)
    };
    let in_turn = served_by(|nth| format!("pods/a:{}", nth / 100));
    let (count, notes) = present(&in_turn);
    assert!(count == 1 && notes.ends_with("silent: pods/a:0, pods/a:1."), "{notes}");
    assert_eq!(present(&served_by(|nth| format!("pods/a:{}", nth % 3))), (3, String::new()));
    let (count, notes) = present(&served_by(|nth| format!("rack/gpu{}", nth / 100)));
    assert!(count == 3 && notes.contains("gpu0"), "{notes}");

    let [one, replaced] = [&steady, &in_turn].map(|it| forecast(it, &unchanged(&fleet)).capacity);
    assert!((replaced / one - 1.0).abs() < 0.15, "{replaced} for {one}");
}
