use std::time::Duration;

use tailwise_sim::{Agents, Fate, Results, Scenario, Tenant, capacity};
use tailwise_workload::{Conversations, Pattern, Trace};

use crate::{run, scenario, share};

fn spilling(fleet: Scenario) -> Scenario {
    Scenario { spill_ttft: Some(Duration::from_millis(600)), ..fleet }
}

fn spilled(results: &Results) -> f64 {
    share(results.scored(), |fate| fate.spilled)
}

fn tokens<'a>(fates: impl Iterator<Item = &'a Fate>) -> f64 {
    fates.map(|fate| f64::from(fate.prompt_tokens + fate.output_tokens)).sum()
}

#[test]
fn a_peak_spills_and_meets_the_slo_while_the_fleet_stays_busy_and_a_trough_stays() {
    for (seed, (fleet, pattern)) in
        (0..).zip([("mixed", Pattern::NoReuse), ("mixed", Pattern::Chat)])
    {
        let fleet = Scenario { seed, ..scenario(fleet) };
        let sustainable = capacity(&fleet, &Trace::generate(pattern, 1200, seed), 15.0).unwrap();
        let needed = run(&fleet, pattern, 3000, sustainable).backends_needed.unwrap();
        assert!((0.7..1.4).contains(&(needed / fleet.fleet.len() as f64)), "{pattern:?}: {needed}");

        let fleet = spilling(fleet);
        let peak = run(&fleet, pattern, 3000, 1.5 * sustainable);
        let kept = || peak.scored().iter().filter(|fate| !fate.spilled);
        let work = 1.5 * tokens(kept()) / tokens(peak.scored().iter());
        let trough = run(&fleet, pattern, 1200, 0.5 * sustainable);
        let (attainment, in_trough) = (peak.attainment(), spilled(&trough));
        println!(
            "{pattern:?}: {attainment:.3} met, {work:.2} of the work, {:.3} and {in_trough:.3} spilled",
            spilled(&peak)
        );
        assert!(attainment >= 0.99 && work >= 0.9 && in_trough < 0.01, "{pattern:?}");
        // The longest go, so they are fewer than their part of the tokens.
        assert!(spilled(&peak) < 1.0 - work / 1.5, "{pattern:?}");
        assert!(peak.backends_needed > Some(1.2 * needed), "what spills is demand too");
        assert_eq!((peak.leaked, peak.stray_decisions), (0, 0));
    }
}

#[test]
fn agents_that_do_not_fit_spill_instead_of_being_held_and_the_rest_keep_their_caches() {
    let agents = Agents::new(40, Conversations::generate(100, 131_072, 0));
    let agents = Agents { duration: Duration::from_secs(300), ..agents };
    let mut fleet = spilling(scenario("h100"));
    fleet.rules.slo.ttft = Some(Duration::from_secs(15));
    let results = fleet.run_tenants(&[Tenant::of_agents(agents)]).unwrap();
    let kept: Vec<_> = results.scored().iter().filter(|fate| !fate.spilled).cloned().collect();
    let hits = Results { fates: kept, warm_up: 0, ..results.clone() }.cache_hit_rate();
    assert!(results.attainment() >= 0.99, "{}", results.attainment());
    assert!(hits > 0.8 && (0.05..0.9).contains(&spilled(&results)), "{hits} {}", spilled(&results));
}
