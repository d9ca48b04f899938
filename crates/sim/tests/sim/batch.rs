use std::time::Duration;

use tailwise_core::{Outcome, Priority, Slo};
use tailwise_sim::{Results, Scenario, Tenant, capacity};
use tailwise_workload::{Pattern, Trace};

use crate::{scenario, share};

const END: Duration = Duration::from_secs(120);

/// All of its requests arrive together.
fn batch(pattern: Pattern, requests: usize, queue_timeout: Duration) -> Tenant {
    let mut tenant = Tenant::new(Trace::generate(pattern, requests, 7));
    tenant.trace.calls.iter_mut().for_each(|call| call.at = Duration::from_secs(5));
    tenant.rules.share.priority = Priority::Batch;
    let slo = Some(Slo { ttft: None, tpot: None, ..Slo::default() });
    Tenant { slo, queue_timeout: Some(queue_timeout), streaming: Some(0.0), ..tenant }
}

fn throughput(results: &Results) -> f64 {
    results.of_tenant(0).throughput(Duration::from_secs(20)..END)
}

#[test]
fn beside_half_a_load_a_batch_gets_most_of_the_idle_half_and_costs_no_attainment() {
    for (seed, fleet) in (0..).zip(["mixed", "uniform"]) {
        let mut fleet = Scenario { seed, ..scenario(fleet) };
        let pattern = Pattern::Chat;
        let rate = capacity(&fleet, &Trace::generate(pattern, 1200, seed), 15.0).unwrap() / 2.0;
        fleet.warm_up = 0;
        let requests = (rate * END.as_secs_f64()) as usize;
        let interactive = Tenant::new(Trace::generate(pattern, requests, seed).at_rate(rate));
        let batch = batch(Pattern::NoReuse, 3000, END);
        let alone = fleet.run_tenants(std::slice::from_ref(&batch)).unwrap();
        let both = fleet.run_tenants(&[batch, interactive]).unwrap();
        let of_idle_half = throughput(&both) / (throughput(&alone) / 2.0);
        let attainment = both.of_tenant(1).attainment();
        println!("{seed}: {of_idle_half:.2} of the idle half, attainment {attainment:.3}");
        assert!(of_idle_half >= 0.7 && attainment >= 0.99, "{seed}");
        assert_eq!((both.leaked, both.stray_decisions), (0, 0));
    }
}

#[test]
fn a_batch_that_holds_every_slot_gives_way_to_a_burst_and_is_served_in_the_end() {
    let mut fleet = Scenario { warm_up: 0, ..scenario("mixed") };
    fleet.fleet = fleet.fleet[3..5].to_vec();
    let mut batch = batch(Pattern::NoReuse, 200, Duration::from_hours(1));
    batch.trace.calls.iter_mut().for_each(|call| call.output_tokens = 1500);
    let mut burst = Tenant::new(Trace::generate(Pattern::NoReuse, 12, 1).at_rate(12.0));
    for call in &mut burst.trace.calls {
        (call.at, call.input_tokens) = (call.at + END, 500);
    }
    let results = fleet.run_tenants(&[batch, burst]).unwrap();
    let batch = results.of_tenant(0).fates;
    assert_eq!(results.of_tenant(1).attainment(), 1.0);
    assert!((6..=16).contains(&batch.iter().map(|fate| fate.preemptions).sum::<u32>()));
    assert_eq!(share(&batch, |fate| fate.outcome == Outcome::Ok), 1.0);
}

#[test]
fn a_batch_is_ordered_so_that_prompts_with_a_common_prefix_hit_the_cache() {
    let mut fleet = Scenario { warm_up: 0, ..scenario("uniform") };
    fleet.fleet.truncate(2);
    // Five questions about each of 200 documents, in turn. The caches hold under half of them.
    let mut batch = batch(Pattern::NoReuse, 1000, Duration::from_hours(1));
    for (nth, call) in (0..).zip(&mut batch.trace.calls) {
        let document = (0..48).map(|block| (nth % 200) << 8 | block);
        call.block_ids = document.chain([u64::MAX - nth]).collect();
        (call.input_tokens, call.output_tokens) = (49 * batch.trace.block_tokens, 50);
    }
    let hits = fleet.run_tenants(&[batch]).unwrap().cache_hit_rate();
    assert!(hits > 0.55, "{hits}");
}
