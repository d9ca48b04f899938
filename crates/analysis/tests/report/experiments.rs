//! Verdicts on answers, scores, tails, throughput and cost, from seeded records.

use std::time::{Duration, SystemTime};

use fastrand::Rng;
use tailwise_analysis::Report;
use tailwise_analysis::experiment::{Evidence, ExperimentReport, Question, Ruling};
use tailwise_core::signs::{Reading, Tally};
use tailwise_core::{
    EngineKind, FinishReason, Metric, Outcome, Quality, Record, Role, Sign, Trial, Verdict,
};
use tailwise_store::state::{Epoch, EpochArm, Log};

use crate::support::{reported, request};

const ARMS: [&str; 2] = ["old", "new"];

/// One request of an idle, healthy engine, which has each fault at this rate.
fn healthy(nth: u64, arm: usize, faults: f64, rng: &mut Rng) -> Record {
    let (bytes, time) = (rng.u32(40..400), Duration::from_secs_f64(0.1 * (1.0 + rng.f64())));
    let mut fault = || Some(rng.f64() < faults);
    let quality = Quality {
        empty: fault(),
        malformed: fault(),
        looped: fault(),
        prompt_bytes: Some(bytes),
        agreement: None,
    };
    let is_cut = rng.f64() < 0.15;
    Record {
        id: nth.to_string().into(),
        conversation: Some(rng.u64(..)),
        model: Some("m".into()),
        arm: Some(ARMS[arm].into()),
        backend: Some(ARMS[arm].into()),
        trial: Some(Trial { experiment: "x".into(), epoch: 1, role: Role::Member, pair: None }),
        finish_reason: Some(if is_cut { FinishReason::Length } else { FinishReason::Stop }),
        quality,
        attempts: 1,
        concurrency: Some(1),
        dispatched_after: Some(Duration::ZERO),
        ttft: Some(time),
        e2e: time * 2,
        gpu_time: Some(time * 2),
        cost_per_hour: Some(2.0),
        prompt_tokens: reported(10 + bytes / 4 + rng.u32(..bytes / 16)),
        output_tokens: reported(20),
        ..request(nth, Outcome::Ok, Verdict::Met)
    }
}

fn speed_up(record: &mut Record, times: u32) {
    record.ttft = record.ttft.map(|time| time / times);
    (record.e2e, record.gpu_time) = (record.e2e / times, Some(record.e2e / times));
}

struct Run {
    evidence: Evidence,
    rng: Rng,
    requests: u64,
}

impl Run {
    fn new(seed: u64) -> Self {
        let arm = |name: &str| EpochArm {
            name: name.into(),
            backends: vec![name.into()],
            share: 0.5,
            ..EpochArm::default()
        };
        let epoch = Epoch { number: 1, arms: ARMS.map(arm).into(), ..Epoch::default() };
        Self { evidence: Evidence::new("x", epoch), rng: Rng::with_seed(seed), requests: 0 }
    }

    /// `change` is told whether the record is the new arm's, and may return a score.
    fn add(&mut self, count: u64, change: impl Fn(&mut Record, bool, &mut Rng) -> Option<f32>) {
        for nth in self.requests..self.requests + count {
            let arm = self.rng.usize(..2);
            let mut record = healthy(nth, arm, 0.01, &mut self.rng);
            if let Some(score) = change(&mut record, arm == 1, &mut self.rng) {
                self.evidence.add_score(&record, score);
            }
            self.evidence.add(&record);
        }
        self.requests += count;
    }

    fn report(&self, metric: Metric) -> ExperimentReport {
        self.evidence.report(Question { metric, margin: 0.05 }, &Log::default(), SystemTime::now())
    }

    fn winner(&self, metric: Metric) -> Option<String> {
        self.evidence.decide(Question { metric, margin: 0.05 }, SystemTime::now()).winner
    }
}

#[test]
fn a_faster_arm_with_broken_answers_never_wins_however_often_one_looks() {
    let wrong_template: fn(&mut Record) = |record| {
        record.prompt_tokens = record.prompt_tokens.and_then(|count| reported(count.tokens - 7));
    };
    type Fault = fn(&mut Record);
    let faults: [(&str, Fault); 7] = [
        ("unlike_template", wrong_template),
        ("worse_answers", |record| record.quality.empty = Some(true)),
        ("worse_answers", |record| record.quality.malformed = Some(true)),
        ("worse_answers", |record| record.quality.looped = Some(true)),
        ("unlike_finish", |record| record.finish_reason = Some(FinishReason::Length)),
        ("unlike_output", |record| record.output_tokens = reported(12)),
        ("unlike_output", |record| record.output_tokens = reported(0)),
    ];
    for (nth, (kind, fault)) in faults.into_iter().enumerate() {
        for seed in 0..5 {
            let mut run = Run::new(seed);
            for _ in 0..30 {
                run.add(10, |record, is_new, _| {
                    is_new.then(|| (speed_up(record, 3), fault(record))).and(None)
                });
                assert_eq!(run.winner(Metric::E2e), None, "fault {nth}, seed {seed}");
            }
            let report = run.report(Metric::E2e);
            assert!(
                report.unfair && report.findings[0].kind == kind,
                "{nth}: {:?}",
                report.findings
            );
        }
    }
    let mut run = Run::new(1);
    run.add(300, |record, is_new, _| {
        is_new.then(|| (speed_up(record, 2), wrong_template(record))).and(None)
    });
    run.evidence.epoch.may_differ.insert("template".into());
    let report = run.report(Metric::E2e);
    let headline = &report.decision.headline;
    assert!(headline.starts_with("new wins on end-to-end time, which is "), "{headline}");
    assert!(headline.ends_with("% lower than with old."), "{headline}");
    assert!(report.compared.contains(&"empty replies".into()));
    assert!(report.not_compared.contains(&"clients' scores".into()));
}

/// The guardrail, the verdict and the pool's alert all start from this test.
#[test]
fn healthy_twins_are_flagged_in_under_one_run_in_a_hundred() {
    const RUNS: u64 = 300;
    let is_flagged = |seed: &u64| {
        let mut rng = Rng::with_seed(*seed);
        let (faults, share) =
            ([0.002, 0.03, 0.3][*seed as usize % 3], [0.5, 0.1][*seed as usize % 2]);
        let mut readings = [Vec::new(), Vec::new()];
        (0..1500).any(|nth| {
            let arm = usize::from(rng.f64() < share);
            readings[arm].extend(Reading::of(&healthy(nth, arm, faults, &mut rng)));
            let is_clear = |sign: &Sign| {
                let latest = readings.each_ref().map(|all| &all[all.len().saturating_sub(256)..]);
                let [old, new] = latest.map(|readings| Tally::of(*sign, readings));
                new.against(&old).is_some_and(|contrast| contrast.is_clear())
            };
            nth % 20 == 0 && Sign::ALL.iter().any(is_clear)
        })
    };
    let flagged = (0..RUNS).filter(is_flagged).count() as u64;
    println!("{flagged} of {RUNS} runs were flagged");
    assert!(flagged * 100 < RUNS);
}

#[test]
fn each_metric_finds_the_better_arm_and_seldom_a_winner_among_twins() {
    type Gain = fn(&mut Record, &mut Rng);
    // One request in twelve is slow, which leaves the median as it is.
    let slow_tail = |record: &mut Record, rng: &mut Rng| {
        record.ttft = record.ttft.map(|time| time * if rng.u8(..12) == 0 { 5 } else { 1 });
    };
    let cases: [(Metric, Gain); 5] = [
        (Metric::TtftP99, |record, _| record.ttft = record.ttft.min(Some(record.e2e / 2))),
        (Metric::TtftP95, |record, _| record.ttft = record.ttft.min(Some(record.e2e / 2))),
        (Metric::Throughput, |record, _| record.verdict = Verdict::Met),
        (Metric::Cost, |record, _| record.cost_per_hour = Some(1.5)),
        (Metric::Feedback, |record, _| record.user = Some("pleased".into())),
    ];
    for (metric, gain) in cases {
        // A p99 is bounded only once dozens of each arm's requests lie beyond it.
        let counts: &[u64] =
            if metric == Metric::TtftP99 { &[8000] } else { &[120, 80, 200, 400, 800] };
        let winners = |seed, is_better: bool| {
            let mut run = Run::new(seed);
            let look = |count| {
                run.add(count, |record, is_new, rng| {
                    slow_tail(record, rng);
                    record.verdict = if rng.f64() < 0.2 { Verdict::Missed } else { Verdict::Met };
                    if is_new && is_better {
                        gain(record, rng);
                    }
                    let chance = if record.user.is_some() { 0.8 } else { 0.6 };
                    Some(f32::from(rng.f64() < chance)).filter(|_| rng.bool())
                });
                run.winner(metric)
            };
            counts.iter().copied().map(look).collect::<Vec<_>>()
        };
        assert_eq!(winners(0, true).last().unwrap().as_deref(), Some("new"), "{metric}");
        let wrong =
            (0..40).filter(|seed| winners(*seed, false).iter().any(Option::is_some)).count();
        println!("{metric}: {wrong} of 40 runs of twins had a winner");
        assert!(wrong <= 2, "{metric}");
    }
}

#[test]
fn throughput_and_cost_are_withheld_with_the_cause_where_more_traffic_would_not_help() {
    type Change = fn(&mut Record);
    let one_is_hosted: Change = |record| {
        (record.backend, record.engine) = (Some("api".into()), Some(EngineKind::Hosted));
        record.gpu_time = Some(Duration::ZERO);
    };
    let one_is_unpriced: Change =
        |record| (record.backend, record.cost_per_hour) = (Some("spare".into()), None);
    // Each with the share of the new arm's requests that it changes, and its figure.
    let cases: [(Metric, Change, f64, &str, Option<f64>); 6] = [
        (Metric::Throughput, one_is_hosted, 0.5, "new has a hosted backend", None),
        (Metric::Cost, one_is_hosted, 0.5, "new has a hosted backend", None),
        (Metric::Cost, one_is_unpriced, 0.5, "new has no cost_per_hour", None),
        (Metric::Cost, one_is_unpriced, 1.0, "new has no cost_per_hour", None),
        (Metric::Cost, |it| it.cost_per_hour = Some(0.0), 1.0, "new costs nothing", Some(0.0)),
        (Metric::Throughput, |it| it.verdict = Verdict::Missed, 1.0, "no tokens within", Some(0.0)),
    ];
    for (metric, change, share, cause, figure) in cases {
        let mut run = Run::new(1);
        run.add(400, |record, is_new, rng| {
            (is_new && rng.f64() < share).then(|| change(record)).and(None)
        });
        let ExperimentReport { decision, arms, .. } = run.report(metric);
        assert!(decision.summary.contains(cause), "{decision:?}");
        assert_eq!((decision.verdict, decision.more_conversations), (Ruling::Undecided, None));
        let name = if metric == Metric::Cost { "cost_per_request" } else { "goodput_tokens_per_s" };
        assert_eq!(arms[1].mean(name), figure, "{cause}");
    }
}

#[test]
fn the_page_has_the_figures_of_busy_time_and_charts_that_can_be_saved() {
    let mut run = Run::new(1);
    run.add(40, |record, _, _| {
        record.gpu_time = Some(Duration::from_millis(250));
        record.cost_per_hour = Some(3.6);
        None
    });
    let html = run.report(Metric::Cost).to_page().to_html();
    for part in [
        "tok/s within the SLO</td><td>80.0<",
        "cost of a million requests</td><td>250<",
        "download=\"ttft.svg\"",
        "download=\"e2e.svg\"",
    ] {
        assert!(html.contains(part), "{part}");
    }
}

#[test]
fn a_percentile_that_too_few_requests_reach_has_no_interval_and_no_winner() {
    let mut run = Run::new(1);
    run.add(300, |record, is_new, _| is_new.then(|| speed_up(record, 3)).and(None));
    let report = run.report(Metric::TtftP99);
    assert_eq!(report.decision.verdict, Ruling::Undecided);
    assert_eq!(report.arms[1].comparison.unwrap().effect.unwrap().high, None);
}

#[test]
fn a_tenants_scores_count_for_its_share_of_the_traffic_however_many_it_sends() {
    let scored = |others_rate: f64| {
        let mut run = Run::new(1);
        run.add(6000, |record, is_new, rng| {
            let is_eager = rng.f64() < 0.1;
            record.tenant = Some(if is_eager { "eager" } else { "others" }.into());
            match is_eager {
                true => Some(f32::from(!is_new)),
                false => (rng.f64() < others_rate).then_some(if is_new { 0.9 } else { 0.5 }),
            }
        });
        run.report(Metric::Feedback)
    };
    let report = scored(0.04);
    let effect = report.arms[1].comparison.unwrap().effect.unwrap().estimate;
    assert!((effect - (0.9 * 0.4 - 0.1)).abs() < 0.03, "{effect}");
    assert_eq!(report.decision.winner.as_deref(), Some("new"));
    let alone = scored(0.0).decision;
    assert!(alone.winner.is_none() && alone.summary.contains("it takes half"), "{alone:?}");
}

#[test]
fn a_faster_arm_that_clients_score_lower_does_not_win() {
    let mut run = Run::new(1);
    run.add(400, |record, is_new, _| {
        Some(is_new.then(|| speed_up(record, 3)).map_or(0.9, |()| 0.2))
    });
    let report = run.report(Metric::E2e);
    assert_eq!((report.decision.winner, report.findings[0].kind), (None, "unlike_scores"));
}

#[test]
fn the_pool_member_that_differs_is_named_unless_only_one_tenant_sees_it() {
    let blamed = |backends: usize, fault: &dyn Fn(&mut Record)| {
        let mut rng = Rng::with_seed(1);
        let record = |nth: u64| {
            let (backend, mut record) = (nth as usize % backends, healthy(nth, 0, 0.01, &mut rng));
            record.tenant = Some(["a", "b"][rng.usize(..2)].into());
            (record.trial, record.arm, record.backend) =
                (None, None, Some(backend.to_string().into()));
            if backend == 1 {
                fault(&mut record);
            }
            record
        };
        let findings = Report::from_records((0..600).map(record), &[]).unwrap().findings;
        let named = findings.iter().filter(|finding| finding.kind == "unlike_peers");
        named.map(|finding| &finding.text[..1]).collect::<String>()
    };
    let longer = |record: &mut Record| {
        record.prompt_tokens = record.prompt_tokens.and_then(|count| reported(count.tokens + 21));
    };
    assert_eq!(blamed(3, &|_| {}), "");
    assert_eq!(blamed(3, &|record| record.quality.empty = Some(true)), "1");
    assert_eq!((blamed(3, &longer), blamed(2, &longer)), ("1".into(), "01".into()));
    let of_one =
        |record: &mut Record| record.quality.looped = Some(record.tenant == Some("a".into()));
    assert_eq!(blamed(3, &of_one), "");
}

#[test]
fn an_arm_gains_nothing_by_spilling_its_slow_requests() {
    let mut run = Run::new(1);
    run.add(2000, |record, is_new, _| {
        if is_new && record.ttft > Some(Duration::from_millis(180)) {
            speed_up(record, 10);
            (record.spilled_from, record.backend) = (record.model.clone(), Some("paid".into()));
            record.trial.as_mut().unwrap().role = Role::Diverted;
        }
        None
    });
    for metric in [Metric::SloAttainment, Metric::Ttft, Metric::E2e, Metric::Cost] {
        let report = run.report(metric);
        assert_ne!(report.decision.winner.as_deref(), Some("new"), "{metric}");
        let [old, new] = [&report.arms[0], &report.arms[1]];
        assert!(new.spilled > 150 && new.failovers == 0 && new.mean("slo_attainment") < Some(0.85));
        assert!(old.ttft_ms.p99.is_some() && !new.differences.contains_key("ttft_ms.p99"));
        assert_eq!([new.ttft_ms.mean, new.ttft_ms.p50, new.ttft_ms.p99], [None; 3]);
        assert!(report.findings.iter().any(|finding| finding.kind == "arm_spilled"));
    }
}

#[test]
fn the_hours_that_batch_work_waits_decide_nothing() {
    let mut run = Run::new(1);
    run.add(2000, |_, _, _| None);
    let before = run.report(Metric::E2e);
    run.add(500, |record, is_new, _| {
        let wait = Duration::from_hours(if is_new { 2 } else { 1 });
        (record.batch, record.dispatched_after) = (true, Some(wait));
        (record.ttft, record.e2e) = (record.ttft.map(|time| time + wait), record.e2e + wait);
        None
    });
    let report = run.report(Metric::E2e);
    assert_eq!(report.decision.summary, before.decision.summary);
    assert_eq!(report.arms[1].e2e_ms, before.arms[1].e2e_ms);
    assert_eq!(report.arms[0].requests + report.arms[1].requests, 2000);
    assert!(report.findings.iter().any(|finding| finding.text.starts_with("500 batch requests")));
}
