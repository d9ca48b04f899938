use std::time::Duration;

use tailwise_core::Policy;
use tailwise_sim::{Results, capacity};
use tailwise_workload::{Pattern, Trace};

use crate::{run, scenario, share};

#[test]
fn slo_holds_wherever_least_requests_does_and_at_a_higher_rate() {
    for fleet in ["mixed", "uniform"] {
        for pattern in Pattern::ALL {
            let (trace, steered) = (Trace::generate(pattern, 2000, 1), scenario(fleet));
            let mut plain = steered.clone();
            plain.rules.policy = Policy::LeastRequests;
            let rate = capacity(&plain, &trace, 8.0).unwrap().max(1.0) * 1.05;
            let attainment = steered.run(&trace.at_rate(rate)).unwrap().attainment();
            assert!(attainment >= 0.99, "{fleet} {pattern:?} at {rate}: {attainment}");
        }
    }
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

/// This says nothing of agents in a closed loop whose long prompts outgrow the fleet's memory.
#[test]
fn an_open_loop_of_short_prompts_loses_under_15_points_of_cache_hits_when_memory_is_short() {
    let roomy = run(&scenario("uniform"), Pattern::Agent, 1500, 10.0).cache_hit_rate();
    let mut tight = scenario("uniform");
    tight.fleet.iter_mut().for_each(|profile| profile.kv_tokens = 130_000);
    let results = run(&tight, Pattern::Agent, 1500, 30.0);
    assert!(results.cache_hit_rate() > roomy - 0.15, "{} of {roomy}", results.cache_hit_rate());
}
