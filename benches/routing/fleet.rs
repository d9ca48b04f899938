//! The scheduler's time for each request, in simulated fleets of up to a thousand backends.

use std::sync::LazyLock;
use std::time::Instant;

use tailwise_emulator::Profile;
use tailwise_sim::{Scenario, capacity};
use tailwise_workload::{Pattern, Trace};

/// How many times the standard fleet of six, and its traffic, are repeated.
const COPIES: [usize; 3] = [1, 17, 167];
/// For each copy: about half a minute of traffic.
const REQUESTS: usize = 600;
/// Of one copy's capacity.
const LOAD: f64 = 0.9;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn main() -> anyhow::Result<()> {
    println!("Emulated engines, at {LOAD} of the capacity that six of them have.\n");
    println!(
        "| Fleet, traffic | Backends | Requests a second | Inside the SLO | Cache hits | Scheduling, µs |"
    );
    println!("{}|", "|---".repeat(6));
    for (name, pattern) in
        [("uniform", Pattern::Chat), ("mixed", Pattern::Chat), ("uniform", Pattern::Agent)]
    {
        let six =
            Scenario { stopwatch: || START.elapsed(), ..Scenario::new(Profile::fleet(name)?) };
        let rate = LOAD * capacity(&six, &Trace::generate(pattern, 2000, 0), 15.0)?;
        for copies in COPIES {
            let trace = Trace::generate_many(pattern, copies as u64, REQUESTS, rate);
            let (fleet, requests) = (six.fleet.repeat(copies), trace.calls.len());
            let scenario = Scenario { fleet, warm_up: requests / 10, ..six.clone() };
            let results = scenario.run(&trace)?;
            println!(
                "| {name}, {} | {} | {:.0} | {:.1}% | {:.0}% | {:.0} |",
                pattern.name(),
                scenario.fleet.len(),
                rate * copies as f64,
                results.attainment() * 100.0,
                results.cache_hit_rate() * 100.0,
                results.scheduling_time.as_secs_f64() * 1e6 / requests as f64,
            );
        }
    }
    Ok(())
}
