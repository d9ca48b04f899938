//! SLO capacity of several replicas against one gateway's, in simulation. The arguments are traces;
//! without any, the generated workloads are used.

use std::path::Path;

use tailwise_emulator::Profile;
use tailwise_sim::{Replicas, Scenario, capacity};
use tailwise_workload::{Pattern, Trace};

const REQUESTS: usize = 2000;
const CONTEXT: u32 = 16_000;
const REPLICAS: [usize; 3] = [2, 3, 5];
/// A single burst can decide a capacity, so each figure is a mean.
const SEEDS: u64 = 3;

fn main() -> anyhow::Result<()> {
    let mut workloads = Vec::new();
    for path in std::env::args().skip(1).filter(|argument| argument != "--bench") {
        let name = Path::new(&path).file_stem().unwrap_or_default().display().to_string();
        workloads.push((name, Trace::read(path.as_ref())?.first_fitting(REQUESTS, CONTEXT)));
    }
    if workloads.is_empty() {
        let generate = |it: Pattern| (it.name().into(), Trace::generate(it, REQUESTS, 0));
        workloads.extend(Pattern::ALL.map(generate));
    }

    println!("Emulated. One gateway's requests a second at 99% attainment, and replicas' share.\n");
    println!("| case | 1 | {} |", REPLICAS.map(|count| count.to_string()).join(" | "));
    println!("{}|", "|---".repeat(REPLICAS.len() + 2));
    for fleet in ["mixed", "uniform"] {
        for (name, trace) in &workloads {
            let alone = mean_capacity(fleet, trace, 1, 10.0)?;
            let mut cells = vec![format!("{alone:.1}")];
            for count in REPLICAS {
                let share = mean_capacity(fleet, trace, count, alone)? / alone;
                cells.push(format!("{:.0}%", share * 100.0));
            }
            println!("| {fleet}, {name} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}

fn mean_capacity(fleet: &str, trace: &Trace, replicas: usize, guess: f64) -> anyhow::Result<f64> {
    let scenario = Scenario::new(Profile::fleet(fleet)?);
    let of_seed = |seed| {
        let scenario = Scenario { replicas: Replicas::of(replicas), seed, ..scenario.clone() };
        Ok(capacity(&scenario, &trace.clone().scattered(seed), guess)?)
    };
    Ok((0..SEEDS).map(of_seed).sum::<anyhow::Result<f64>>()? / SEEDS as f64)
}
