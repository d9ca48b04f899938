use tailwise_core::{EngineKind, OnOverload, Outcome, Policy, Priority};
use tailwise_scheduler::{Share, TenantRules};
use tailwise_sim::{Incident, Replicas, Scenario, Tenant};
use tailwise_workload::{Pattern, Trace};

use crate::{run, scenario};

fn chaotic(seed: u64) -> Scenario {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut chaos = Scenario { seed, streaming: 0.7, cancelling: 0.1, ..scenario("mixed") };
    chaos.rules.policy = Policy::ALL[if seed.is_multiple_of(2) { 0 } else { rng.usize(1..4) }];
    chaos.on_overload = if seed.is_multiple_of(4) { OnOverload::Reject } else { OnOverload::Defer };
    chaos.settings.max_queue = rng.usize(..300);
    chaos.fleet[0].kv_tokens = 30_000;
    for _ in 0..6 {
        let (at, backend) = (rng.usize(..450), rng.usize(..6));
        chaos.incidents.extend([
            (at, Incident::Crash { backend }),
            (at + rng.usize(1..100), Incident::Restart { backend }),
            (at / 2, Incident::Draining { backend: 5 - backend, draining: true }),
            (at, Incident::Draining { backend: 5 - backend, draining: false }),
            (rng.usize(..600), Incident::Slowdown { backend, factor: 0.5 + 4.0 * rng.f64() }),
            (rng.usize(..600), Incident::OutsideTraffic { backend, share: rng.f64() / 10.0 }),
        ]);
    }
    chaos
}

#[test]
fn through_any_fault_each_request_ends_once_and_no_slot_leaks_or_overflows() {
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..16 {
        let replicas = Replicas::of([1, 1, 3][(seed as usize / 2) % 3]);
        let chaos = Scenario { replicas, ..chaotic(seed) };
        let results =
            run(&chaos, Pattern::ALL[seed as usize / 4], 600, [8.0, 20.0, 60.0][seed as usize % 3]);
        assert_eq!((results.stray_decisions, results.leaked), (0, 0), "seed {seed}");
        for (profile, peak) in chaos.fleet.iter().zip(&results.peak_in_flight) {
            assert!(
                profile.engine != EngineKind::LlamaCpp || *peak <= profile.slots,
                "seed {seed}"
            );
        }
        outcomes.extend(results.fates.iter().map(|fate| fate.outcome));
    }
    assert!(
        [Outcome::Ok, Outcome::Error, Outcome::Rejected, Outcome::Cancelled]
            .iter()
            .all(|it| outcomes.contains(it))
    );
}

#[test]
fn through_any_fault_no_tenant_passes_its_cap_or_keeps_a_place() {
    let mut caps_reached = 0;
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let tenant = |nth| Tenant {
            rules: TenantRules {
                max_concurrency: Some(rng.u32(1..40)),
                max_queue: Some(rng.u32(..50)),
                requests_per_minute: rng.bool().then(|| rng.u32(50..500)),
                tokens_per_minute: rng.bool().then(|| rng.u32(10_000..900_000)),
                share: Share {
                    weight: 0.1 + 5.0 * rng.f64(),
                    priority: Priority::ALL[rng.usize(..2)],
                },
            },
            on_overload: Some(OnOverload::ALL[rng.usize(..2)]),
            ..Tenant::new(Trace::generate(Pattern::ALL[nth], 150, seed).at_rate(12.0))
        };
        let tenants: Vec<_> = (0..4).map(tenant).collect();
        let results = chaotic(seed).run_tenants(&tenants).unwrap();
        assert_eq!((results.stray_decisions, results.leaked), (0, 0), "seed {seed}");
        for (tenant, peak) in tenants.iter().zip(results.tenant_peaks) {
            assert!(Some(peak) <= tenant.rules.max_concurrency, "seed {seed}");
            caps_reached += u32::from(Some(peak) == tenant.rules.max_concurrency);
        }
    }
    assert!(caps_reached > 12, "{caps_reached}");
}

#[test]
fn a_crash_fails_only_the_streams_that_had_begun() {
    let crash =
        Scenario { incidents: vec![(300, Incident::Crash { backend: 0 })], ..scenario("mixed") };
    let results = run(&crash, Pattern::Chat, 600, 6.0);
    let failed: Vec<_> = results.fates.iter().filter(|fate| fate.outcome != Outcome::Ok).collect();
    assert!(
        !failed.is_empty()
            && failed.iter().all(|fate| fate.backend == Some(0) && fate.ttft.is_some())
    );
}

#[test]
fn a_seed_gives_one_result() {
    let once = || run(&chaotic(2), Pattern::Agent, 600, 20.0);
    assert!(once() == once());
}
