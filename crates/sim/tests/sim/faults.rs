use tailwise_core::{EngineKind, OnOverload, Outcome, Policy};
use tailwise_sim::{Incident, Scenario};
use tailwise_workload::Pattern;

use crate::{run, scenario};

fn chaotic(seed: u64) -> Scenario {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut chaos = Scenario { seed, streaming: 0.7, cancelling: 0.1, ..scenario("mixed") };
    chaos.rules.policy = Policy::ALL[if seed.is_multiple_of(2) { 0 } else { rng.usize(1..4) }];
    chaos.rules.on_overload =
        if seed.is_multiple_of(4) { OnOverload::Reject } else { OnOverload::Defer };
    chaos.settings.max_queue = rng.usize(..300);
    chaos.fleet[0].kv_tokens = 30_000;
    for _ in 0..6 {
        let (at, backend) = (rng.usize(..450), rng.usize(..6));
        chaos.incidents.extend([
            (at, Incident::Crash { backend }),
            (at + rng.usize(1..100), Incident::Restart { backend }),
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
        let chaos = chaotic(seed);
        let results =
            run(&chaos, Pattern::ALL[seed as usize / 4], 600, [8.0, 20.0, 60.0][seed as usize % 3]);
        assert!(results.fates.iter().all(|fate| fate.endings == 1), "seed {seed}");
        assert_eq!(results.leaked, 0, "seed {seed}");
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
