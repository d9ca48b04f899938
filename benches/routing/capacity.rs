//! SLO capacity in simulation: the whole `slo` rule, the rule without each of its parts, and the
//! other policies, beside the ceiling and the causes of misses. The arguments are traces; without
//! any, the generated workloads are used.

use std::path::Path;

use tailwise_core::{OnOverload, Outcome, Policy, Verdict};
use tailwise_emulator::Profile;
use tailwise_sim::{Cause, Scenario, capacity, ceiling};
use tailwise_workload::{Pattern, Trace};

const REQUESTS: usize = 2000;
const CONTEXT: u32 = 16_000;
/// Long enough for deferred requests to reach the queue's time limit.
const OVERLOAD_REQUESTS: usize = 5000;

type Variant = (&'static str, fn(&mut Scenario));

/// The variants that are the `slo` rule, whole or without one part.
const PARTS: usize = 6;
const VARIANTS: [Variant; 8] = [
    ("slo", |_| {}),
    ("no holding", |scenario| scenario.settings.tuning.late_binding = false),
    ("no interference", |scenario| scenario.settings.tuning.charge_interference = false),
    ("no price", |scenario| scenario.settings.tuning.price_weight = 0.0),
    ("no KV room", |scenario| scenario.settings.tuning.wait_for_kv = false),
    ("no yielding", |scenario| scenario.settings.tuning.yielding = false),
    ("prefix", |scenario| scenario.rules.policy = Policy::Prefix),
    ("least-requests", |scenario| scenario.rules.policy = Policy::LeastRequests),
];

fn main() -> anyhow::Result<()> {
    let mut workloads = Vec::new();
    for path in std::env::args().skip(1).filter(|argument| argument != "--bench") {
        let name = Path::new(&path).file_stem().unwrap_or_default().display().to_string();
        workloads.push((
            name,
            Trace::read(path.as_ref())?.first_fitting(OVERLOAD_REQUESTS, CONTEXT).scattered(0),
        ));
    }
    if workloads.is_empty() {
        workloads.extend(Pattern::ALL.map(|pattern| {
            (pattern.name().into(), Trace::generate(pattern, OVERLOAD_REQUESTS, 0))
        }));
    }

    println!("Emulated. Requests a second at 99% attainment; then, at twice that rate, goodput");
    println!(
        "under defer and under reject, and the share of reject's admitted that met the SLO.\n"
    );
    println!(
        "| case | {} | defer | reject | admitted | ceiling |",
        VARIANTS.map(|(name, _)| name).join(" | ")
    );
    println!("{}|", "|---".repeat(VARIANTS.len() + 5));
    let (mut past_capacity, mut by_cause) = (Vec::new(), Vec::new());
    for fleet in ["mixed", "uniform"] {
        let scenario = Scenario::new(Profile::fleet(fleet)?);
        for (name, trace) in &workloads {
            let (sustainable, cells) = measure(&scenario, trace)?;
            println!("| {fleet}, {name} | {} |", cells.join(" | "));
            let misses = misses(&scenario, trace, 1.25 * sustainable)?;
            past_capacity.push(format!("| {fleet}, {name} | {} |", misses.join(" | ")));
            let causes = causes(&scenario, trace, 1.1 * sustainable)?;
            by_cause.push(format!("| {fleet}, {name} | {} |", causes.join(" | ")));
        }
    }
    println!("\nMisses at 1.25 times that rate, for the first {PARTS} columns:\n");
    println!("{}", past_capacity.join("\n"));
    println!("\nMisses at 1.1 times that rate, by cause:\n");
    println!("| case | {} |", Cause::ALL.map(Cause::name).join(" | "));
    println!("{}|\n{}", "|---".repeat(Cause::ALL.len() + 1), by_cause.join("\n"));
    Ok(())
}

fn measure(scenario: &Scenario, long_trace: &Trace) -> anyhow::Result<(f64, Vec<String>)> {
    let trace = long_trace.clone().first_fitting(REQUESTS, CONTEXT);
    let mut rates = Vec::new();
    for (_, change) in VARIANTS {
        let mut variant = scenario.clone();
        change(&mut variant);
        rates.push(capacity(&variant, &trace, rates.first().copied().unwrap_or(10.0))?);
    }
    let mut cells: Vec<_> = rates.iter().map(|rate| format!("{rate:.1}")).collect();

    let ceiling = ceiling(&scenario.fleet, scenario.rules.slo, &trace);
    let (mut overloaded, trace) = (scenario.clone(), long_trace.at_rate(2.0 * rates[0]));
    cells.push(format!("{:.1}", overloaded.run(&trace)?.goodput()));
    overloaded.on_overload = OnOverload::Reject;
    let results = overloaded.run(&trace)?;
    let admitted = || results.scored().iter().filter(|fate| fate.outcome == Outcome::Ok);
    let met = admitted().filter(|fate| fate.verdict == Verdict::Met).count() as f64
        / admitted().count() as f64;
    cells.extend([format!("{:.1}", results.goodput()), format!("{:.1}%", met * 100.0)]);
    cells.push(ceiling.map_or("-".into(), |rate| format!("{rate:.1}")));
    Ok((rates[0], cells))
}

fn causes(scenario: &Scenario, long_trace: &Trace, rate: f64) -> anyhow::Result<[String; 5]> {
    let trace = long_trace.clone().first_fitting(REQUESTS, CONTEXT).at_rate(rate);
    let counts = tailwise_sim::misses(&scenario.fleet, &trace, &scenario.run(&trace)?);
    Ok(Cause::ALL.map(|cause| counts.get(&cause).unwrap_or(&0).to_string()))
}

/// Over the whole trace and three seeds, as a single burst can decide a capacity.
fn misses(scenario: &Scenario, trace: &Trace, rate: f64) -> anyhow::Result<Vec<String>> {
    let trace = trace.at_rate(rate);
    let of_variant = |(_, change): &Variant| {
        let mut variant = scenario.clone();
        change(&mut variant);
        let attainments =
            (0..3).map(|seed| Ok(Scenario { seed, ..variant.clone() }.run(&trace)?.attainment()));
        Ok(format!("{:.1}%", 100.0 - attainments.sum::<anyhow::Result<f64>>()? * 100.0 / 3.0))
    };
    VARIANTS[..PARTS].iter().map(of_variant).collect()
}
