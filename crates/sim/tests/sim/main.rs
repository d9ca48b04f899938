//! Seeded simulations. Their engines follow another cost curve than the scheduler's model.

#![allow(clippy::unwrap_used)]

mod agents;
mod batch;
mod decisions;
mod experiments;
mod faults;
mod learning;
mod overload;
mod planning;
mod policies;
mod replicas;
mod spill;
mod tenants;

use tailwise_emulator::{Curve, Profile};
use tailwise_sim::{Fate, Results, Scenario};
use tailwise_workload::{Pattern, Trace};

fn scenario(fleet: &str) -> Scenario {
    let roofline = |profile| Profile { curve: Curve::Roofline, noise: 0.2, ..profile };
    Scenario::new(Profile::fleet(fleet).unwrap().into_iter().map(roofline).collect())
}

fn run(scenario: &Scenario, pattern: Pattern, requests: usize, rate: f64) -> Results {
    scenario.run(&Trace::generate(pattern, requests, scenario.seed).at_rate(rate)).unwrap()
}

fn share(fates: &[Fate], test: impl Fn(&Fate) -> bool) -> f64 {
    fates.iter().filter(|fate| test(fate)).count() as f64 / fates.len() as f64
}
