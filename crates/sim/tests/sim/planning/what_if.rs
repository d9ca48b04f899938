use tailwise_core::{OnOverload, Policy};
use tailwise_sim::capacity;
use tailwise_sim::plan::{Change, Forecast, History, fit};
use tailwise_workload::Pattern;

use super::*;
use crate::scenario;

fn forecast_with(records: &[Record], measured: &[Record], change: &Change) -> Forecast {
    let history = History {
        records: records.into(),
        is_fleet_named: false,
        measured: measured.into(),
        policy: Policy::Slo,
        on_overload: OnOverload::Defer,
    };
    history.forecast(change).unwrap()
}

fn forecast(records: &[Record], change: &Change) -> Forecast {
    forecast_with(records, &[], change)
}

fn unchanged(fleet: &Scenario) -> Change {
    Change { scale: 1.0, add: vec![], remove: vec![], contexts: [].into(), slo: fleet.rules.slo }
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

#[test]
fn a_distant_backends_delay_is_replayed() {
    let delays = vec![Duration::from_secs(4)];
    let fleet = Scenario { delays, ..Scenario::new(vec![Profile::ALL[1]]) };
    let records = journal(&fleet, &traffic(100, 0).at_rate(0.3));
    let forecast = forecast(&records, &unchanged(&fleet));
    assert!(forecast.errors["ttft_p50"].unwrap().abs() < 0.1, "{:?}", forecast.errors);
    assert_eq!((forecast.capacity, forecast.ceiling), (Some(0.0), None));
    assert!(forecast.to_page().findings[1].evidence.contains("SLO attainment +0 points"));
}

#[test]
fn the_capacity_of_a_changed_mixed_fleet_is_within_15_percent() {
    let (fleet, trace) = (scenario("mixed"), Trace::generate(Pattern::NoReuse, 2000, 3));
    let change =
        Change { add: vec![("1".into(), 2)], remove: vec!["2".into()], ..unchanged(&fleet) };
    let forecast = forecast(&journal(&fleet, &trace.at_rate(13.0)), &change);
    let changed = [0, 1, 1, 1, 3, 4, 5].map(|at| fleet.fleet[at]).into();
    let real = capacity(&Scenario { fleet: changed, ..fleet }, &trace, 20.0).unwrap();
    assert!((real..1.6 * real).contains(&forecast.ceiling.unwrap()), "{:?}", forecast.ceiling);
    assert!(
        (forecast.capacity.unwrap() / real - 1.0).abs() < 0.15,
        "{:?} for {real}",
        forecast.capacity
    );
    assert!(forecast.errors["e2e_p50"].unwrap().abs() < 0.15, "{:?}", forecast.errors);
}

#[test]
fn a_forecast_is_right_near_the_records_and_withheld_far_from_them() {
    for (seed, engine) in (0..).zip([VLLM, CAPPED_VLLM]) {
        let fleet = fleet_of(&[engine]);
        let real = capacity(&fleet, &traffic(2000, 50), 8.0).unwrap();
        let [light, heavy] =
            [0.04, 0.85].map(|load| journal(&fleet, &traffic(600, seed).at_rate(load * real)));
        // Both ask for 1.3 times what the fleet holds.
        let near = forecast(&heavy, &Change { scale: 1.3 / 0.85, ..unchanged(&fleet) });
        assert!(
            (near.capacity.unwrap() / real - 1.0).abs() < 0.15,
            "{:?} for {real}",
            near.capacity
        );
        assert_eq!(near.holds, Some(false));
        let change = Change { scale: 1.3 / 0.04, ..unchanged(&fleet) };
        let far = forecast(&light, &change);
        assert!(far.capacity.is_none() && far.forecast.is_none() && far.holds != Some(true));
        assert!((0.04 * real..real).contains(&far.capacity_at_least.unwrap()));
        assert!(far.withheld[0].contains("tailwise bench --url 0=URL"), "{:?}", far.withheld);
        if engine == CAPPED_VLLM {
            let settled = forecast_with(&light, &heavy, &change).capacity.unwrap();
            assert!((settled / real - 1.0).abs() < 0.15, "{settled} for {real}");
        }
    }
}

#[test]
fn whole_replies_are_judged_and_the_capacity_does_not_depend_on_the_scale() {
    let fleet = Scenario { streaming: 0.0, ..Scenario::new(vec![VLLM]) };
    let records = journal(&fleet, &traffic(200, 0));
    let [light, crushing] =
        [1.0, 1000.0].map(|scale| forecast(&records, &Change { scale, ..unchanged(&fleet) }));
    assert_eq!([light.holds, crushing.holds], [Some(true), Some(false)]);
    assert_eq!(light.capacity_at_least, crushing.capacity_at_least);
}

#[test]
fn a_loose_slo_over_few_requests_does_not_hide_a_growing_queue() {
    let mut fleet = fleet_of(&[LLAMACPP]);
    let real = capacity(&fleet, &traffic(2000, 50), 8.0).unwrap();
    fleet.rules.slo.ttft = Some(Duration::from_secs(50));
    let records = journal(&fleet, &traffic(80, 0).at_rate(real));
    let forecast = forecast(&records, &Change { scale: 2.0, ..unchanged(&fleet) });
    assert!(forecast.capacity.unwrap() < 1.3 * real, "{:?} for {real}", forecast.capacity);
    assert_eq!(forecast.holds, Some(false));
}

#[test]
fn prompts_that_fit_only_a_removed_backend_are_refused() {
    let (fleet, mut trace) =
        (fleet_of(&[LLAMACPP, Profile { context: 2048, ..VLLM }]), traffic(200, 0));
    trace.calls.iter_mut().step_by(2).for_each(|call| call.input_tokens += 2500);
    let records = journal(&fleet, &trace);
    let without = |name: &str| Change { remove: vec![name.into()], ..unchanged(&fleet) };
    let refused =
        |forecast: Forecast| (forecast.holds, forecast.forecast.map(|row| row.client_errors));
    let known = forecast(&records, &without("0"));
    assert_eq!(known.to_page().findings[1].text, "90 of 180 requests would be refused.");
    assert_eq!((known.capacity, refused(known)), (Some(0.0), (Some(false), Some(90))));

    // These prompts fit, though some of their replies would not.
    let tight = Change { contexts: [("1".into(), 901)].into(), ..without("0") };
    assert_eq!(refused(forecast(&records, &tight)), (Some(false), Some(90)));

    let older = without_servers_and_contexts(&records);
    let unsure = forecast(&older, &without("0"));
    assert!(unsure.withheld.concat().contains("Give --context 1=TOKENS"), "{:?}", unsure.withheld);
    assert_eq!((unsure.capacity, refused(unsure)), (None, (None, None)));
    let told = Change { contexts: [("1".into(), 2048)].into(), ..without("0") };
    assert_eq!(refused(forecast(&older, &told)), (Some(false), Some(90)));
    assert_eq!(refused(forecast(&older, &without("1"))), (Some(true), Some(0)));
}

#[test]
fn a_record_that_the_replay_cannot_repeat_gives_no_forecast() {
    let fleet = fleet_of(&[LLAMACPP]);
    let outage = Scenario {
        incidents: vec![(100, tailwise_sim::Incident::Crash { backend: 0 })],
        ..fleet.clone()
    };
    let forecast = forecast(&journal(&outage, &traffic(200, 0)), &unchanged(&fleet));
    assert_eq!((forecast.holds, forecast.capacity_at_least), (None, None));
    assert!(forecast.withheld[0].contains("too far from the record"));
}

#[test]
fn backends_that_were_renamed_or_replaced_count_once() {
    let fleet = fleet_of(&[LLAMACPP]);
    let steady = journal(&fleet, &traffic(450, 0).at_rate(5.0));
    let older = without_servers_and_contexts(&steady);
    let one = forecast(&steady, &unchanged(&fleet)).capacity.unwrap();
    for (records, note) in [
        (renamed(&steady, |nth| format!("gpu{}", nth % 3)), "are one server"),
        (renamed(&older, |nth| format!("pods/a:{}", nth / 150)), "silent: pods/a:0, pods/a:1."),
        (renamed(&older, |nth| format!("gpu{}", nth / 150)), "same time: gpu0, gpu1."),
    ] {
        let forecast = forecast(&records, &unchanged(&fleet));
        assert!(forecast.notes.concat().contains(note), "{:?}", forecast.notes);
        assert!(
            (forecast.capacity.unwrap() / one - 1.0).abs() < 0.15,
            "{:?} for {one}",
            forecast.capacity
        );
    }
}

#[test]
fn a_benchmark_that_no_engine_is_slow_enough_for_gives_no_forecast() {
    let fleet = fleet_of(&[VLLM]);
    let records = journal(&fleet, &traffic(200, 0));
    // Two by two, and the second waits long for a first token that costs the engine nothing.
    let mut measured = renamed(&records, |_| "new".into());
    for (nth, record) in (0..).zip(&mut measured) {
        let late = Duration::from_secs(2) * (nth % 2);
        record.arrived_at = records[0].arrived_at + Duration::from_secs(10) * (nth / 2);
        (record.ttft, record.e2e) = (record.ttft.map(|it| it + late), record.e2e + late);
    }
    let change = Change { add: vec![("new".into(), 1)], ..unchanged(&fleet) };
    let forecast = forecast_with(&records, &measured, &change);
    assert_eq!((forecast.capacity_at_least, forecast.holds), (None, None));
    assert!(forecast.withheld[0].contains("new was slower"), "{:?}", forecast.withheld);
}

#[test]
fn spilled_requests_are_demand_and_batch_work_is_not() {
    let fleet = fleet_of(&[VLLM]);
    let mut records = journal(&fleet, &traffic(100, 0));
    let alone = forecast(&records, &unchanged(&fleet));
    let unserved = |record: &Record| Record { backend: None, ..record.clone() };
    let spilled = |record| Record { spilled_from: Some("m".into()), ..unserved(record) };
    let batch = |record| Record { batch: true, e2e: Duration::from_hours(2), ..unserved(record) };
    let more: Vec<_> = records.iter().flat_map(|it| [spilled(it), batch(it), batch(it)]).collect();
    records.extend(more);
    let with_spill = forecast(&records, &unchanged(&fleet));
    let [alone, with_spill] = [alone, with_spill].map(|forecast| serde_json::json!(forecast));
    let rate = |forecast: &serde_json::Value| forecast["recorded_rate"].as_f64().unwrap();
    assert!((rate(&with_spill) / rate(&alone) - 2.0).abs() < 0.05);
    for row in ["recorded", "replayed"] {
        assert_eq!(with_spill[row]["requests"], alone[row]["requests"].as_u64().unwrap());
    }
}
