//! Sweeps the parameters of the `slo` rule in simulation, each to a lower and a higher value.
#![allow(clippy::unwrap_used)]

use tailwise_emulator::{Curve, Profile};
use tailwise_scheduler::Tuning;
use tailwise_sim::{Scenario, Tenant};
use tailwise_workload::{Pattern, Trace};

/// A single burst can decide one run.
const SEEDS: u64 = 3;
/// Long enough for deferred requests to reach the queue's time limit.
const SECONDS: f64 = 100.0;

/// Each case has a name and its tenants' traffic, in requests a second. The last tenant is scored.
/// The rates are at or over the mixed fleet's capacity, since below it nothing misses.
const CASES: [(&str, &[(Pattern, f64)]); 4] = [
    ("chat", &[(Pattern::Chat, 20.0)]),
    ("agent", &[(Pattern::Agent, 14.0)]),
    ("flood", &[(Pattern::NoReuse, 40.0)]),
    ("beside a flood", &[(Pattern::NoReuse, 40.0), (Pattern::Chat, 5.0)]),
];

type Parameter = (&'static str, fn(&mut Tuning) -> &mut f64, [f64; 2]);

const PARAMETERS: [Parameter; 12] = [
    ("price_weight", |tuning| &mut tuning.price_weight, [0.005, 0.08]),
    ("price_pooling", |tuning| &mut tuning.price_pooling, [0.0, 1.0]),
    ("latency_weight", |tuning| &mut tuning.latency_weight, [0.0025, 0.04]),
    ("decode_latency_weight", |tuning| &mut tuning.decode_latency_weight, [0.05, 0.8]),
    ("affinity_bonus", |tuning| &mut tuning.affinity_bonus, [0.025, 0.4]),
    ("max_step_share", |tuning| &mut tuning.max_step_share, [0.4, 0.95]),
    ("max_kv_share", |tuning| &mut tuning.max_kv_share, [0.5, 1.0]),
    ("max_utilization", |tuning| &mut tuning.max_utilization, [0.7, 0.98]),
    ("headroom", |tuning| &mut tuning.headroom, [0.0, 0.6]),
    ("yield_risk", |tuning| &mut tuning.yield_risk, [0.25, 0.75]),
    ("reserved_share", |tuning| &mut tuning.reserved_share, [0.1, 0.5]),
    ("max_deferral", |tuning| &mut tuning.max_deferral, [2.5, 15.0]),
];

fn main() {
    println!("Emulated. The share of requests that miss the SLO.\n");
    println!("| parameter | {} |", CASES.map(|(name, _)| name).join(" | "));
    println!("{}|", "|---".repeat(CASES.len() + 1));
    print_row("defaults", Tuning::DEFAULT);
    for (name, field, values) in PARAMETERS {
        for value in values {
            let mut tuning = Tuning::DEFAULT;
            *field(&mut tuning) = value;
            print_row(&format!("{name} = {value}"), tuning);
        }
    }
}

fn print_row(name: &str, tuning: Tuning) {
    let cells = CASES.map(|(_, traffic)| {
        let attainment: f64 = (0..SEEDS).map(|seed| attainment(tuning, traffic, seed)).sum();
        format!("{:.1}%", 100.0 * (1.0 - attainment / SEEDS as f64))
    });
    println!("| {name} | {} |", cells.join(" | "));
}

fn attainment(tuning: Tuning, traffic: &[(Pattern, f64)], seed: u64) -> f64 {
    let roofline = |profile| Profile { curve: Curve::Roofline, ..profile };
    let fleet = Profile::fleet("mixed").unwrap().into_iter().map(roofline).collect();
    let mut scenario = Scenario { seed, ..Scenario::new(fleet) };
    scenario.settings.tuning = tuning;
    let tenant = |&(pattern, rate): &(Pattern, f64)| {
        Tenant::new(Trace::generate(pattern, (rate * SECONDS) as usize, seed).at_rate(rate))
    };
    let tenants: Vec<_> = traffic.iter().map(tenant).collect();
    scenario.run_tenants(&tenants).unwrap().of_tenant(tenants.len() - 1).attainment()
}
