use std::time::Duration;

use tailwise_core::{EngineKind, Outcome, Verdict};
use tailwise_sim::{Fate, Incident, Scenario};
use tailwise_workload::{Call, Pattern, Trace};

use crate::{run, scenario, share};

fn slower_by(factor: f64, backends: usize) -> Vec<(usize, Incident)> {
    (0..backends).map(|backend| (0, Incident::Slowdown { backend, factor })).collect()
}

#[test]
fn it_learns_engines_a_hundred_times_slower_or_twenty_times_faster() {
    for factor in [100.0, 1.0, 0.05] {
        let mut scaled = Scenario { incidents: slower_by(factor, 6), ..scenario("mixed") };
        let slo = &mut scaled.rules.slo;
        (slo.ttft, slo.tpot) =
            (slo.ttft.map(|it| it.mul_f64(factor)), slo.tpot.map(|it| it.mul_f64(factor)));
        scaled.settings.queue_timeout = scaled.settings.queue_timeout.mul_f64(factor);
        let results = run(&scaled, Pattern::Chat, 1000, 9.0 / factor);
        assert!(results.attainment() >= 0.99, "{factor}: {}", results.attainment());
        let is_close = |fate: &Fate| {
            fate.ttft
                .zip(fate.predicted_ttft)
                .is_some_and(|(a, b)| a.abs_diff(b).as_secs_f64() < 0.15 * factor)
        };
        assert!(share(results.scored(), is_close) > 0.85, "{factor}");
    }
}

#[test]
fn a_fleet_that_cannot_meet_the_slo_still_serves_everything() {
    let cpus = Scenario { incidents: slower_by(100.0, 6), ..scenario("uniform") };
    let results = run(&cpus, Pattern::SharedPrefix, 500, 0.05);
    assert_eq!(share(results.scored(), |fate| fate.outcome == Outcome::Ok), 1.0);
    assert!(share(results.scored(), |fate| fate.held.is_zero()) > 0.8);
}

#[test]
fn it_learns_without_streams_or_reports_of_cache_hits() {
    let blind = Scenario { streaming: 0.0, reports_cached_tokens: false, ..scenario("mixed") };
    let results = run(&blind, Pattern::Chat, 1200, 6.0);
    let prompt = share(results.scored(), |fate| fate.ttft.is_some_and(|ttft| ttft.as_secs() < 3));
    assert!(prompt >= 0.98, "{prompt}");
}

#[test]
fn outside_traffic_on_an_engine_is_steered_around() {
    let incidents = vec![(0, Incident::OutsideTraffic { backend: 0, share: 0.3 })];
    let results = run(&Scenario { incidents, ..scenario("uniform") }, Pattern::NoReuse, 1200, 9.0);
    assert!(results.attainment() >= 0.99, "{}", results.attainment());
    assert!(share(results.scored(), |fate| fate.backend == Some(0)) < 0.06);
}

/// Their metrics show the queue, where replies of one length that do not stream show nothing.
#[test]
fn an_engine_with_few_hidden_slots_is_not_sent_more_than_it_runs() {
    for streaming in [0.0, 1.0] {
        let mut two = Scenario { streaming, warm_up: 0, ..scenario("uniform") };
        two.fleet.truncate(2);
        two.fleet[0].slots = 4;
        let call = |nth: u64| Call {
            at: Duration::from_secs(nth) / 6,
            input_tokens: 50,
            output_tokens: 1500,
            block_ids: vec![nth],
        };
        let results =
            two.run(&Trace { block_tokens: 64, calls: (0..180).map(call).collect() }).unwrap();
        assert_eq!(results.believed_slots, [Some(4), None], "{streaming}");
        assert!(results.peak_in_flight[0] <= 12, "{streaming}: {:?}", results.peak_in_flight);
    }
}

#[test]
fn slots_that_an_engine_does_not_tell_are_found() {
    for (engine, slots) in
        [(EngineKind::Vllm, 3), (EngineKind::Generic, 2), (EngineKind::Ollama, 6)]
    {
        let mut single = scenario("uniform");
        single.fleet.truncate(1);
        (single.fleet[0].engine, single.fleet[0].slots) = (engine, slots);
        let results = run(&single, Pattern::NoReuse, 400, 0.3 * f64::from(slots));
        assert_eq!(results.believed_slots, [Some(slots)], "{engine}");
    }
}

#[test]
fn traffic_leaves_a_backend_whose_speed_halves_and_returns_with_it() {
    let incidents = vec![
        (1000, Incident::Slowdown { backend: 0, factor: 2.0 }),
        (3000, Incident::Slowdown { backend: 0, factor: 1.0 }),
    ];
    let results = run(&Scenario { incidents, ..scenario("uniform") }, Pattern::NoReuse, 5000, 13.0);
    let on_it = |fate: &Fate| fate.backend == Some(0);
    let noticed = results.fates.iter().position(|fate| fate.backend_slowed).unwrap();
    assert!(
        noticed > 1000
            && results.fates[1000..noticed].iter().filter(|fate| on_it(fate)).count() < 100
    );

    let work_share = |fates: &[Fate]| {
        let tokens = |test: &dyn Fn(&Fate) -> bool| {
            fates.iter().filter(|it| test(it)).map(|it| f64::from(it.prompt_tokens)).sum::<f64>()
        };
        tokens(&on_it) / tokens(&|_| true)
    };
    let [before, during, after] =
        [200..1000, noticed..3000, 4200..5000].map(|range| work_share(&results.fates[range]));
    assert!(during < before * 0.6 && after > before * 0.75, "{before} {during} {after}");
    assert!(results.fates[4500..].iter().all(|fate| !fate.backend_slowed));
    assert!(share(results.scored(), |fate| fate.verdict == Verdict::Met) >= 0.985);
}
