//! Cases whose truth is known, through the real scheduler.

use tailwise_analysis::experiment::Standing;
use tailwise_core::Metric;

use super::fleet::{Arm, Case, Load};
use super::{is_ever_stopped, peek_at, report, usual};

const RUNS: u64 = 21;
const VLLM: &str = "vllm-4090";
const LLAMACPP: &str = "llamacpp-4090";
const HALF: Arm = Arm { backends: 1, share: 0.5, slowness: 1.0, verbosity: 1.0 };
const EVEN: Case = Case {
    profile: LLAMACPP,
    arms: [HALF; 2],
    load: Load::Open(12.0),
    requests: 1200,
    max_copies: None,
    drained: 0..0,
};

fn split(backends: [usize; 2], share: f64, load: Load) -> Case {
    let arm = |backends, share| Arm { backends, share, ..HALF };
    Case { arms: [arm(backends[0], share), arm(backends[1], 1.0 - share)], load, ..EVEN }
}

fn shadow(share: f64, max_copies: usize, load: Load) -> Case {
    let arms = [Arm { share: 1.0, ..HALF }, Arm { share, ..HALF }];
    Case { profile: VLLM, arms, load, max_copies: Some(max_copies), requests: 600, ..EVEN }
}

fn slowed(mut case: Case, arm: usize) -> Case {
    case.arms[arm].slowness = 1.2;
    case
}

/// For each metric, the runs that each arm won. Then the runs in which the guardrail acted.
fn outcomes(name: &str, case: &Case) -> ([[u64; 2]; 4], u64) {
    let (mut wins, mut stops) = ([[0; 2]; 4], 0);
    for seed in 0..RUNS {
        let (epoch, records) = case.run(seed);
        for (wins, &metric) in wins.iter_mut().zip(Metric::ALL) {
            if let Some(winner) = peek_at(&epoch, &records, usual(metric)).winner {
                wins[usize::from(winner == "1")] += 1;
            }
        }
        stops += u64::from(is_ever_stopped(&records));
    }
    println!("{name}: of {RUNS} runs, wins {wins:?} on {:?}, {stops} stopped", Metric::ALL);
    (wins, stops)
}

#[test]
fn identical_engines_have_a_winner_in_under_one_run_in_twenty() {
    use Load::{Closed, Open, Sessions};
    let cases = [
        ("50/50, heavy", Case { load: Open(16.0), ..EVEN }),
        ("50/50, 24 clients", Case { load: Closed(24), ..EVEN }),
        ("50/50, lasting sessions", Case { load: Sessions(160), ..EVEN }),
        ("80/20", split([1, 1], 0.8, Open(9.0))),
        ("80/20, 24 clients", split([1, 1], 0.8, Closed(24))),
        ("45/55, heavy", split([1, 1], 0.45, Open(16.0))),
        ("2 backends against 1, 50/50", split([2, 1], 0.5, Open(14.0))),
        ("4 backends against 1, 80/20", split([4, 1], 0.8, Open(36.0))),
        ("1 against 3, 25/75, vLLM", Case { profile: VLLM, ..split([1, 3], 0.25, Closed(24)) }),
        ("drained", Case { drained: 200..700, ..EVEN }),
        ("drained, 24 clients", Case { drained: 100..900, load: Closed(24), ..EVEN }),
        ("1 of 2 drained", Case { drained: 200..700, ..split([2, 2], 0.5, Open(24.0)) }),
        ("shadow of 8, 24 clients", shadow(1.0, 8, Closed(24))),
        ("shadow of half", shadow(0.5, 64, Open(9.0))),
        ("shadow of all", shadow(1.0, 64, Closed(24))),
    ];
    let (mut stops, mut wrong) = (0, Vec::<&str>::new());
    for (name, case) in &cases {
        let (wins, stopped) = outcomes(name, case);
        // An arm that its share overloads does harm its users.
        let [control, other] = case.arms.map(|arm| arm.share / arm.backends as f64);
        stops += if other <= control { stopped } else { 0 };
        wrong.extend(wins.iter().any(|[a, b]| (a + b) * 20 >= RUNS).then_some(*name));
    }
    assert!(wrong.is_empty(), "{wrong:?}");
    assert!(stops * 100 < RUNS * cases.len() as u64);
}

#[test]
fn a_slower_arm_loses_although_it_runs_at_a_higher_concurrency() {
    use Load::{Closed, Open};
    // Each with the runs, over the four metrics, in which a bare comparison of the arms' scores
    // finds it. The tests of fairness must cost next to none of those.
    let cases = [
        ("50/50, light", slowed(Case { load: Open(3.0), ..EVEN }, 1), 63),
        ("50/50", slowed(EVEN, 1), 59),
        ("50/50, the control", slowed(EVEN, 0), 65),
        ("50/50, 24 clients", slowed(Case { load: Closed(24), ..EVEN }, 1), 59),
        (
            "50/50, 24 clients, vLLM",
            slowed(Case { load: Closed(24), profile: VLLM, ..EVEN }, 1),
            68,
        ),
        ("2 backends against 1, 67/33", slowed(split([2, 1], 0.67, Open(18.0)), 1), 75),
        ("1 backend against 2, 33/67", slowed(split([1, 2], 0.33, Open(18.0)), 1), 35),
        ("80/20, light", slowed(split([1, 1], 0.8, Open(1.0)), 1), 46),
        ("drained", slowed(Case { drained: 200..400, ..EVEN }, 1), 1),
        ("shadow of all", slowed(shadow(1.0, 64, Open(6.0)), 1), 84),
        ("shadow of 8", slowed(shadow(1.0, 8, Open(6.0)), 1), 84),
    ];
    let (mut found, mut expected) = (0, 0);
    for (name, case, bare) in &cases {
        let slower = usize::from(case.arms[1].slowness > 1.0);
        let (wins, _) = outcomes(name, case);
        assert!(wins.iter().all(|wins| wins[slower] * 20 < RUNS), "{name}");
        found += wins.iter().map(|wins| wins[1 - slower]).sum::<u64>();
        expected += bare;
    }
    println!("the slower arm was found in {found} runs, and by its score alone in {expected}");
    assert!(found >= expected);
}

#[test]
fn shorter_replies_win_nothing() {
    for (slowness, verbosity) in [(2.0, 0.1), (1.0, 0.5), (1.0, 0.92)] {
        let case = Case { arms: [HALF, Arm { slowness, verbosity, ..HALF }], ..EVEN };
        let name = format!("{slowness} times as slow, replies {verbosity} times as long");
        assert!(outcomes(&name, &case).0.iter().all(|[_, shorter]| shorter * 20 < RUNS), "{name}");
    }
}

#[test]
fn unlike_load_gets_no_verdict_and_the_shares_that_would_be_fair() {
    for (case, advice) in [
        (split([1, 1], 0.8, Load::Closed(24)), "Fair shares are 0.5 for 0 and 0.5 for 1."),
        (split([3, 1], 0.5, Load::Closed(24)), "Fair shares are 0.75 for 0 and 0.25 for 1."),
        (shadow(0.5, 64, Load::Closed(24)), "set shadow = 1."),
        (shadow(1.0, 8, Load::Closed(24)), "Raise its max_concurrency"),
    ] {
        let (epoch, records) = case.run(0);
        let report = report(epoch, &records, Metric::Tpot);
        assert!(report.decision.summary.contains(advice), "{}", report.decision.summary);
        assert_eq!((report.unfair, report.decision.winner), (true, None));
        assert_eq!(report.arms[1].comparison.unwrap().standing, Standing::Undecided);
    }
}
