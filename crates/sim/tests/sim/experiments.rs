mod fairness;
mod fleet;
mod traffic;

use std::time::Duration;

use tailwise_analysis::experiment::{Decision, Evidence, ExperimentReport, Question, Ruling};
use tailwise_core::{Metric, Outcome, Record, Role, Trial, Verdict};
use tailwise_scheduler::{Harm, Harms};
use tailwise_store::state::{Epoch, Log};
use traffic::{Arm, EVEN, epoch, records};

/// So small that only the interval stands between noise and a winner.
const NO_MARGIN: f64 = 1e-9;
const SLOWER: Arm = Arm { slowness: 1.2, ..EVEN };

fn usual(metric: Metric) -> Question {
    Question { metric, margin: if metric == Metric::SloAttainment { 0.01 } else { 0.05 } }
}

fn peek(arms: &[Arm], records: &[Record], question: Question) -> Decision {
    peek_at(&epoch(arms), records, question)
}

/// Looks each time that the traffic has grown by 3%, until there is a verdict.
fn peek_at(epoch: &Epoch, records: &[Record], question: Question) -> Decision {
    let (mut evidence, mut next_look) = (Evidence::new("x", epoch.clone()), 100);
    for (count, record) in (1..).zip(records) {
        evidence.add(record);
        if count >= next_look || count == records.len() {
            next_look = count * 103 / 100;
            let decision = evidence.decide(question, record.arrived_at + record.e2e);
            if decision.verdict != Ruling::Undecided || count == records.len() {
                return decision;
            }
        }
    }
    unreachable!()
}

fn report(epoch: Epoch, records: &[Record], metric: Metric) -> ExperimentReport {
    let mut evidence = Evidence::new("x", epoch);
    records.iter().for_each(|record| evidence.add(record));
    evidence.report(usual(metric), &Log::default(), std::time::SystemTime::now())
}

fn is_ever_stopped(records: &[Record]) -> bool {
    let mut harms = [Harms::default(), Harms::default()];
    let served_at_home = records.iter().filter(|record| record.has_role(Role::Member));
    served_at_home.filter_map(|record| Some((record, Harm::of(record)?))).any(|(record, harm)| {
        let arm = usize::from(record.arm.as_deref() == Some("1"));
        harms[arm].note(0, record.conversation.unwrap(), harm);
        harms[1].exceeds(&harms[0], 0.1).is_some()
    })
}

#[test]
fn at_most_one_in_twenty_of_a_thousand_a_a_runs_ever_has_a_winner() {
    let (arms, runs) = ([EVEN; 2], 1000);
    let (mut winners, mut invalid, mut stops, mut attainment) = ([0; 4], 0, 0, 0.0);
    for seed in 0..runs {
        let records = records(&arms, 1000, seed);
        for (winners, &metric) in winners.iter_mut().zip(Metric::ALL) {
            let verdict = peek(&arms, &records, Question { metric, margin: NO_MARGIN }).verdict;
            *winners += u64::from(verdict == Ruling::Winner);
            invalid += u64::from(verdict == Ruling::Invalid && metric == Metric::Ttft);
        }
        stops += u64::from(is_ever_stopped(&records));
        let met = records.iter().filter(|it| it.verdict == Verdict::Met).count();
        attainment += met as f64 / records.len() as f64 / runs as f64;
    }
    println!(
        "{runs} A/A runs, {attainment:.3} in the SLO: winners {winners:?} on {:?}, \
         {invalid} invalid, {stops} stopped",
        Metric::ALL
    );
    assert!(winners.iter().all(|it| it * 20 < runs) && invalid * 200 <= runs && stops * 100 < runs);
}

#[test]
fn an_arm_that_is_a_fifth_slower_is_found_nine_times_in_ten() {
    let arms = [EVEN, SLOWER];
    for (metric, conversations) in [
        (Metric::Tpot, 800),
        (Metric::Ttft, 12_000),
        (Metric::E2e, 4000),
        (Metric::SloAttainment, 20_000),
    ] {
        let winner = |seed| peek(&arms, &records(&arms, conversations, seed), usual(metric)).winner;
        let found = (0..100).filter(|seed| winner(*seed).as_deref() == Some("0")).count();
        println!("{metric}: found in {found} of 100 runs of {conversations} conversations");
        assert!(found >= 90);
    }
}

#[test]
fn undecided_says_about_how_long_equivalence_takes() {
    let (arms, question) = ([EVEN; 2], Question { metric: Metric::Tpot, margin: 0.15 });
    let ratio = |seed| {
        let all = records(&arms, 10_000, seed);
        let early = peek(&arms, &all[..2000], question);
        let so_far = report(epoch(&arms), &all[..2000], Metric::Tpot).arms[0].conversations * 2;
        let foreseen = 2000.0 * (1.0 + early.more_conversations? as f64 / so_far as f64);
        let mut evidence = Evidence::new("x", epoch(&arms));
        let took = all.chunks(1000).position(|more| {
            more.iter().for_each(|record| evidence.add(record));
            let decision = evidence.decide(question, more[0].arrived_at);
            decision.verdict == Ruling::Equivalent && decision.summary.contains("to within 15%")
        });
        Some((took.unwrap() + 1) as f64 * 1000.0 / foreseen)
    };
    let mut ratios: Vec<_> = (0..15).filter_map(ratio).collect();
    ratios.sort_by(f64::total_cmp);
    assert!((0.5..2.0).contains(&ratios[ratios.len() / 2]), "{ratios:?}");
}

#[test]
fn a_quick_arm_that_fails_loses_and_is_stopped() {
    let arms = [EVEN, Arm { slowness: 0.5, failures: 0.1, ..EVEN }];
    let decision = peek(&arms, &records(&arms, 1500, 0), usual(Metric::Tpot));
    assert_ne!(decision.winner.as_deref(), Some("1"), "{}", decision.summary);
    let whole = report(epoch(&arms), &records(&arms, 1500, 0), Metric::Tpot).decision;
    assert!(whole.summary.starts_with("0 wins on TPOT. 1 fails clearly more"), "{}", whole.summary);
    assert!(is_ever_stopped(&records(&[EVEN, Arm { failures: 0.6, ..EVEN }], 150, 0)));
}

#[test]
fn the_guardrail_stops_arms_that_are_too_slow_for_their_traffic() {
    let arms = [EVEN, Arm { slowness: 3.0, ..EVEN }];
    let stops = (0..100).filter(|seed| is_ever_stopped(&records(&arms, 1000, *seed))).count();
    println!("three times as slow: stopped in {stops} of 100 runs");
    assert!(stops >= 85);
}

#[test]
fn a_quick_arm_whose_users_give_up_does_not_win() {
    let arms = [EVEN, Arm { slowness: 0.5, ..EVEN }];
    let mut all = records(&arms, 1500, 0);
    for record in all.iter_mut().filter(|it| it.arm.as_deref() == Some("1")).step_by(5) {
        (record.outcome, record.verdict) = (Outcome::Cancelled, Verdict::Excluded);
    }
    let report = report(epoch(&arms), &all, Metric::Tpot);
    assert_eq!((report.decision.winner, report.findings[0].kind), (None, "unlike_answers"));
}

#[test]
fn of_three_arms_the_winner_beats_both_others() {
    let arms = [1.0, 0.7, 1.4].map(|slowness| Arm { share: 1.0 / 3.0, slowness, failures: 0.0 });
    assert_eq!(peek(&arms, &records(&arms, 900, 0), usual(Metric::Tpot)).winner.unwrap(), "1");
}

#[test]
fn lost_records_make_it_invalid_and_an_arm_that_only_lags_does_not() {
    let arms = [EVEN, SLOWER];
    let mut kept = records(&arms, 2000, 0);
    kept.retain(|it| it.arm.as_deref() == Some("0") || it.conversation.unwrap() % 3 > 0);
    let decision = report(epoch(&arms), &kept, Metric::Tpot).decision;
    assert_eq!((decision.verdict, decision.winner), (Ruling::Invalid, None));
    let arms = [EVEN, Arm { slowness: 2.0, ..EVEN }];
    assert_eq!(peek(&arms, &records(&arms, 900, 0), usual(Metric::Tpot)).winner.unwrap(), "0");
}

#[test]
fn intervals_of_percentiles_hold_the_truth_and_exclude_zero() {
    let arms = [EVEN, SLOWER];
    let differences = |conversations, seed| {
        report(epoch(&arms), &records(&arms, conversations, seed), Metric::Tpot)
            .arms
            .remove(1)
            .differences
    };
    let truth = differences(40_000, 99);
    for seed in (0..30).step_by(3) {
        let seen = differences(1500, seed);
        for name in ["tpot_ms.p50", "tpot_ms.p95", "per_user_tokens_per_s", "mean_output_tokens"] {
            let it = seen[name];
            let (low, high) = (it.low.unwrap_or(f64::MIN), it.high.unwrap_or(f64::MAX));
            let is_held = (low..=high).contains(&truth[name].estimate);
            assert!(is_held, "{seed} {name}: {it:?} {:?}", truth[name]);
            assert!(name != "tpot_ms.p50" || low > 0.0);
        }
    }
}

#[test]
fn the_winner_at_low_concurrency_is_shown_to_lose_at_high() {
    let mut all = records(&[EVEN; 2], 3000, 0);
    for record in all.iter_mut().filter(|it| it.arm.as_deref() == Some("1")) {
        let factor = if record.concurrency > Some(8) { 1.3 } else { 0.7 };
        record.tpot = record.tpot.map(|it| it.mul_f64(factor));
    }
    let findings = report(epoch(&[EVEN; 2]), &all, Metric::Tpot).findings;
    assert_eq!(findings.iter().map(|it| it.kind).collect::<Vec<_>>(), ["depends_on_concurrency"]);
}

#[test]
fn pairs_show_a_gap_that_separate_conversations_would_hide() {
    let arms = [Arm { share: 1.0, ..EVEN }; 2];
    let shadowed = |is_copied: fn(u64) -> bool, slowness: f64| {
        let (mut epoch, mut all) = (epoch(&arms), Vec::new());
        epoch.arms[1].shadow = true;
        for (pair, mut real) in (0..).zip(records(&arms[..1], 200, 0)) {
            real.leave_out_wait(real.queued);
            let trial = Trial { pair: Some(pair), ..real.trial.clone().unwrap() };
            all.push(Record { trial: Some(trial.clone()), queued: Duration::ZERO, ..real.clone() });
            let (arm, trial) = (Some("1".into()), Some(Trial { role: Role::Shadow, ..trial }));
            let (e2e, queued) = (real.e2e.mul_f64(slowness), Duration::ZERO);
            all.extend(is_copied(pair).then_some(Record { arm, trial, e2e, queued, ..real }));
        }
        report(epoch, &all, Metric::E2e)
    };
    let whole = shadowed(|_| true, 0.9);
    assert_eq!(whole.decision.winner.unwrap(), "1");
    assert!((whole.arms[1].comparison.unwrap().effect.unwrap().estimate + 0.1).abs() < 1e-3);

    let flattered = shadowed(|pair| pair % 4 > 0, 0.9);
    assert_eq!((flattered.unfair, flattered.decision.winner), (true, None));
    assert_eq!(flattered.arms[0].requests, flattered.arms[1].requests);
    assert!(flattered.findings[0].text.starts_with("25% of the copies were skipped"));
    let slower_anyway = shadowed(|pair| pair % 4 > 0, 1.2);
    assert_eq!((slower_anyway.unfair, slower_anyway.decision.winner), (false, Some("0".into())));
}

#[test]
fn a_long_epoch_is_sampled_by_conversation() {
    let arms = [EVEN, SLOWER];
    let report = report(epoch(&arms), &records(&arms, 80_000, 0), Metric::Tpot);
    assert_eq!((report.sampled_one_in, report.decision.winner.unwrap()), (2, "0".into()));
    assert!((19_000..21_000).contains(&report.arms[1].conversations));
}
