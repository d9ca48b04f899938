//! Pins what the scheduler decides in whole simulations, so that a refactoring can show that it
//! changed nothing. The scheduler's own `decisions` test covers the events that no simulation has.
//!
//! A deliberate change to routing, the emulator or the generated traffic changes the digests. The
//! failure then prints the command that renews `decisions.txt`.

use std::time::Duration;

use tailwise_core::{OnOverload, Policy, Priority, Slo};
use tailwise_scheduler::{Share, TenantRules};
use tailwise_sim::{Agents, Incident, Results, Scenario, Tenant};
use tailwise_workload::{Conversations, Pattern, Trace};
use xxhash_rust::xxh3::xxh3_64;

use crate::{run, scenario};

/// Where each request went, when, and what was predicted for it. Verdicts are left out.
fn digest(results: &Results) -> u64 {
    let mut decisions = format!("{:?}", results.believed_slots);
    for fate in &results.fates {
        let decision = (fate.backend, fate.held, fate.predicted_ttft, fate.backend_slowed);
        decisions += &format!("{decision:?} {} {:?}\n", fate.cached_tokens, fate.e2e);
    }
    xxh3_64(decisions.as_bytes())
}

fn with_faults(seed: u64) -> Scenario {
    let incidents = vec![
        (100, Incident::OutsideTraffic { backend: 1, share: 0.1 }),
        (200, Incident::Slowdown { backend: 0, factor: 3.0 }),
        (250, Incident::Crash { backend: 1 }),
        (300, Incident::Draining { backend: 2, draining: true }),
        (350, Incident::Restart { backend: 1 }),
        (400, Incident::Draining { backend: 2, draining: false }),
    ];
    Scenario { seed, incidents, streaming: 0.7, cancelling: 0.1, ..scenario("mixed") }
}

/// One floods, one is batch, one has a cap and rate limits, and the rest are quiet.
fn tenants(count: u64, seed: u64) -> Vec<Tenant> {
    let tenant = |nth: u64| {
        let (requests, rate) = if nth < 3 { (400, 20.0) } else { (30, 1.5) };
        let trace = Trace::generate(Pattern::ALL[nth as usize % 4], requests, seed + nth);
        let priority = if nth == 1 { Priority::Batch } else { Priority::Interactive };
        let rules = TenantRules {
            max_concurrency: (nth == 2).then_some(8),
            max_queue: (nth == 2).then_some(20),
            requests_per_minute: (nth == 2).then_some(200),
            tokens_per_minute: (nth == 2).then_some(900_000),
            share: Share { weight: 1.0 + (nth % 2) as f64, priority },
        };
        Tenant { rules, ..Tenant::new(trace.at_rate(rate)) }
    };
    (0..count).map(tenant).collect()
}

#[test]
fn the_same_seeds_give_the_stored_decisions() {
    let mut digests = String::new();
    let mut note = |case: String, results: Results| {
        digests += &format!("{:016x} {case}\n", digest(&results));
    };
    for (seed, &policy) in (0..).zip(Policy::ALL) {
        let mut faulty = with_faults(seed);
        faulty.rules.policy = policy;
        note(format!("{policy}, faults"), run(&faulty, Pattern::Chat, 600, 12.0));
        note(format!("{policy}, 4 tenants"), faulty.run_tenants(&tenants(4, seed)).unwrap());
    }
    for (seed, pattern) in (10..).zip(Pattern::ALL) {
        let calm = Scenario { seed, reports_cached_tokens: seed % 2 == 0, ..scenario("mixed") };
        note(format!("{pattern:?}, calm"), run(&calm, pattern, 800, 6.0));
        for &on_overload in OnOverload::ALL {
            let mut overloaded = Scenario { seed, on_overload, ..scenario("mixed") };
            overloaded.settings.queue_timeout = Duration::from_secs(15);
            note(format!("{pattern:?}, {on_overload}"), run(&overloaded, pattern, 1200, 40.0));
        }
    }
    for (seed, &on_overload) in (20..).zip(OnOverload::ALL) {
        let mut crowded = Scenario { seed, on_overload, ..scenario("uniform") };
        crowded.settings.max_queue = 150;
        crowded.fleet.truncate(3);
        note(
            format!("14 tenants, {on_overload}"),
            crowded.run_tenants(&tenants(14, seed)).unwrap(),
        );

        let mut end_to_end = Scenario { seed, on_overload, streaming: 0.5, ..scenario("mixed") };
        let e2e = Some(Duration::from_secs(12));
        end_to_end.rules.slo = Slo { ttft: None, e2e, ..Slo::default() };
        note(format!("end to end, {on_overload}"), run(&end_to_end, Pattern::Chat, 600, 20.0));
    }
    let agents = Agents::new(40, Conversations::generate(100, 131_072, 0));
    note("40 agents".into(), scenario("h100").run_tenants(&[Tenant::of_agents(agents)]).unwrap());
    let mut large = scenario("uniform");
    large.fleet = vec![large.fleet[0]; 40];
    note("40 backends".into(), run(&large, Pattern::Chat, 1000, 100.0));

    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sim/decisions.txt");
    let renewed = concat!(env!("CARGO_TARGET_TMPDIR"), "/sim-decisions.txt");
    std::fs::write(renewed, &digests).unwrap();
    let expected = std::fs::read_to_string(stored).unwrap();
    let changed: Vec<_> = digests.lines().filter(|line| !expected.contains(line)).collect();
    assert!(digests == expected, "{changed:#?}\nIf that is intended: cp {renewed} {stored}");
}
