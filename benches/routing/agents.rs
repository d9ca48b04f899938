//! Agents in a closed loop, in simulation: the `slo` rule, the rule with each parameter of its working
//! set changed, and the `prefix` policy. The argument is a trace; without one, agents are generated.

use std::time::Duration;

use tailwise_core::Policy;
use tailwise_emulator::Profile;
use tailwise_sim::{Agents, Scenario, Tenant};
use tailwise_workload::{Conversations, Trace};

const AGENTS: [usize; 6] = [12, 16, 20, 32, 64, 128];
/// The traces of agents that the manual names are scaled to one eighth.
const SCALE: u32 = 8;

type Variant = (&'static str, fn(&mut Scenario));

const VARIANTS: [Variant; 7] = [
    ("slo", |_| {}),
    ("no holding", |scenario| scenario.settings.max_hold = Duration::ZERO),
    ("max_resident_share = 0.8", |scenario| scenario.settings.tuning.max_resident_share = 0.8),
    ("max_resident_share = 1", |scenario| scenario.settings.tuning.max_resident_share = 1.0),
    ("turns_per_hold = 5", |scenario| scenario.settings.tuning.turns_per_hold = 5.0),
    ("price_pooling = 0", |scenario| scenario.settings.tuning.price_pooling = 0.0),
    ("prefix", |scenario| scenario.rules.policy = Policy::Prefix),
];

fn main() -> anyhow::Result<()> {
    let mut scenario = Scenario::new(Profile::fleet("h100")?);
    scenario.reports_cached_tokens = false;
    scenario.rules.slo.ttft = Some(Duration::from_secs(15));
    let context = scenario.fleet[0].context;
    let conversations = match std::env::args().skip(1).find(|argument| argument != "--bench") {
        Some(path) => Conversations::of(&Trace::read(path.as_ref())?, SCALE, context),
        None => Conversations::generate(300, context, 0),
    };

    println!("Emulated. Turns a second, cache hits, and the share inside the SLO.\n");
    println!("| agents | {} |", AGENTS.map(|count| count.to_string()).join(" | "));
    println!("{}|", "|---".repeat(AGENTS.len() + 1));
    for (name, change) in VARIANTS {
        let mut variant = scenario.clone();
        change(&mut variant);
        let cells =
            AGENTS.map(|count| measure(&variant, Agents::new(count, conversations.clone())));
        let cells: anyhow::Result<Vec<_>> = cells.into_iter().collect();
        println!("| {name} | {} |", cells?.join(" | "));
    }
    Ok(())
}

/// The first quarter of the run is warm-up.
fn measure(scenario: &Scenario, agents: Agents) -> anyhow::Result<String> {
    let period = agents.duration / 4..agents.duration;
    let results = scenario.run_tenants(&[Tenant::of_agents(agents)])?;
    let steady = results.during(period.clone());
    let [hits, met] = [steady.cache_hit_rate(), steady.attainment()].map(|share| share * 100.0);
    Ok(format!("{:.2}, {hits:.0}%, {met:.0}%", results.throughput(period)))
}
