use std::time::Duration;

use tailwise_core::{Policy, Slo, Verdict};
use tailwise_emulator::Profile;
use tailwise_sim::{Cause, Results, Scenario, capacity, ceiling, misses};
use tailwise_workload::{Call, Pattern, Trace};

use crate::{run, scenario, share};

/// Each floor is about 5% under the capacity that was found, so that noise does not cross it.
#[test]
fn the_slo_holds_at_the_rates_that_it_held_before() {
    let floors = [("mixed", [15.0, 43.5, 15.0, 13.8]), ("uniform", [20.7, 63.5, 22.0, 16.4])];
    for (fleet, rates) in floors {
        for (pattern, rate) in Pattern::ALL.into_iter().zip(rates) {
            let attainment =
                run(&Scenario { seed: 1, ..scenario(fleet) }, pattern, 2000, rate).attainment();
            assert!(attainment >= 0.99, "{fleet} {pattern:?} at {rate}: {attainment}");
        }
    }
}

#[test]
fn capacity_is_under_the_ceiling_and_near_it() {
    let fleet = Scenario::new(Profile::fleet("mixed").unwrap());
    let trace = Trace::generate(Pattern::NoReuse, 2000, 1);
    let ceiling = ceiling(&fleet.fleet, fleet.rules.slo, &trace).unwrap();
    let share = capacity(&fleet, &trace, 0.8 * ceiling).unwrap() / ceiling;
    assert!((0.8..1.0).contains(&share), "{share} of {ceiling}");
}

#[test]
fn the_ceiling_of_prompts_alone_is_the_fleets_prefill_rate() {
    let call =
        |id| Call { at: Duration::ZERO, input_tokens: 900, output_tokens: 0, block_ids: vec![id] };
    let trace = Trace { block_tokens: 900, calls: (0..1000).map(call).collect() };
    let slo = Slo { tpot: None, percentile: 100.0, ..Slo::default() };
    let fleet = Profile::fleet("mixed").unwrap();
    let exact: f64 = fleet.iter().map(|profile| 1.0 / profile.prefill_seconds(0, 900)).sum();
    assert!((ceiling(&fleet, slo, &trace).unwrap() / exact - 1.0).abs() < 0.02);
    assert_eq!(ceiling(&[Profile { context: 100, ..fleet[0] }], slo, &trace), None);
}

#[test]
fn replies_that_do_not_stream_fare_as_well_from_a_cold_start_as_under_least_requests() {
    for (fleet, pattern, rate) in
        [("uniform", Pattern::NoReuse, 14.0), ("mixed", Pattern::Chat, 8.0)]
    {
        let missed = |policy| {
            let of_seed = |seed| {
                let mut cold = Scenario { seed, streaming: 0.0, warm_up: 0, ..scenario(fleet) };
                cold.rules.policy = policy;
                let records = run(&cold, pattern, 200, rate).records();
                records.iter().filter(|record| record.verdict == Verdict::Missed).count()
            };
            (0..8).map(of_seed).sum::<usize>()
        };
        let (ours, theirs) = (missed(Policy::Slo), missed(Policy::LeastRequests));
        // Two of the 1,600 are noise.
        assert!(ours <= theirs + 2, "{fleet}: {ours} against {theirs}");
    }
}

#[test]
fn past_capacity_most_misses_are_from_queueing_and_few_from_wrong_predictions() {
    let (mixed, trace) =
        (scenario("mixed"), Trace::generate(Pattern::NoReuse, 1500, 1).at_rate(19.0));
    let results = mixed.run(&trace).unwrap();
    let causes = misses(&mixed.fleet, &trace, &results);
    let all = results.scored().iter().filter(|fate| fate.verdict == Verdict::Missed).count();
    assert_eq!(causes.values().sum::<usize>(), all);
    assert!(
        causes[&Cause::Queue] > all / 2 && !causes.contains_key(&Cause::CacheMiss),
        "{causes:?}"
    );
    assert!(causes.get(&Cause::Prediction).is_none_or(|count| *count < all / 10), "{causes:?}");
}

#[test]
fn with_spare_capacity_there_is_no_delay_and_lower_latency() {
    let mean_ttft =
        |results: &Results| results.scored().iter().filter_map(|fate| fate.ttft).sum::<Duration>();
    let mut plain = scenario("mixed");
    plain.rules.policy = Policy::LeastRequests;
    let [steered, plain] = [scenario("mixed"), plain].map(|it| run(&it, Pattern::Chat, 700, 0.3));
    assert!(share(steered.scored(), |fate| fate.held.is_zero()) > 0.97);
    assert!(mean_ttft(&steered) < mean_ttft(&plain) / 2);
}

#[test]
fn an_open_loop_of_short_prompts_loses_under_15_points_of_cache_hits_when_memory_is_short() {
    let roomy = run(&scenario("uniform"), Pattern::Agent, 1500, 10.0).cache_hit_rate();
    let mut tight = scenario("uniform");
    tight.fleet.iter_mut().for_each(|profile| profile.kv_tokens = 130_000);
    let results = run(&tight, Pattern::Agent, 1500, 30.0);
    assert!(results.cache_hit_rate() > roomy - 0.15, "{} of {roomy}", results.cache_hit_rate());
}

#[test]
fn a_thousand_backends_hold_the_slo_and_keep_conversations_on_their_caches() {
    let mut small = Scenario { warm_up: 0, ..scenario("uniform") };
    small.fleet.truncate(5);
    let large = Scenario { fleet: vec![small.fleet[0]; 1000], ..small.clone() };
    let run = |fleet: &Scenario, traces| {
        fleet.run(&Trace::generate_many(Pattern::Chat, traces, 120, 9.0)).unwrap()
    };
    let (small, large) = (run(&small, 1), run(&large, 200));
    assert!(large.attainment() >= 0.99, "{}", large.attainment());
    assert!(large.cache_hit_rate() > 0.8 * small.cache_hit_rate(), "{}", large.cache_hit_rate());
}
