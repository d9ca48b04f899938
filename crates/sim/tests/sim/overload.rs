use tailwise_core::{OnOverload, Outcome, Verdict};
use tailwise_sim::{Fate, capacity};
use tailwise_workload::{Pattern, Trace};

use crate::{run, scenario, share};

#[test]
fn at_twice_the_sustainable_rate_goodput_holds_and_long_prompts_get_through() {
    for pattern in [Pattern::NoReuse, Pattern::Chat] {
        let mut fleet = scenario("mixed");
        let sustainable = capacity(&fleet, &Trace::generate(pattern, 1200, 0), 15.0).unwrap();
        for &on_overload in OnOverload::ALL {
            fleet.on_overload = on_overload;
            let results = run(&fleet, pattern, 5000, 2.0 * sustainable);
            let case = format!("{pattern:?} {on_overload} at 2 x {sustainable}");
            assert!(results.goodput() >= 0.85 * sustainable, "{case}: {}", results.goodput());

            // Only what started while the overload lasted.
            let end = results.fates.last().unwrap().arrived;
            let is_long = |fate: &&Fate| fate.prompt_tokens > 6000;
            let long: Vec<_> = results.fates[1000..2500].iter().filter(is_long).cloned().collect();
            let served =
                share(&long, |fate| fate.outcome == Outcome::Ok && fate.arrived + fate.held < end);
            assert!(served > 0.1, "{case}: {served}");

            if on_overload == OnOverload::Reject {
                let (admitted, shed): (Vec<_>, Vec<_>) =
                    results.scored().iter().cloned().partition(|fate| fate.outcome == Outcome::Ok);
                let met = share(&admitted, |fate| fate.verdict == Verdict::Met);
                assert!(met >= 0.99 && !shed.is_empty(), "{case}: {met}");
            }
        }
    }
}

#[test]
fn a_burst_that_can_be_cleared_in_time_is_never_refused() {
    let results = run(&scenario("mixed"), Pattern::NoReuse, 600, 60.0);
    assert!(results.attainment() < 0.9);
    assert_eq!(share(&results.fates, |fate| fate.outcome == Outcome::Ok), 1.0);
}
