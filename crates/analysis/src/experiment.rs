//! Which arm of an experiment won. `docs/internals/statistics.md` has the method.

mod answers;
mod arm;
mod busy_time;
mod caveats;
mod chart;
mod compare;
mod estimate;
mod evidence;
mod fairness;
mod headline;
mod kept;
mod lead;
mod levels;
mod load;
mod mismatch;
mod overlap;
mod page;
mod percentile;
mod rollout;
mod sample;
mod scores;
mod service;
mod speed;
mod verdict;

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::Serialize;
use tailwise_store::state::Log;
pub use tailwise_store::state::Question;

use crate::{Finding, Missing};
use answers::Answers;
pub use arm::ArmReport;
pub use compare::{Comparison, Standing};
pub use estimate::Interval;
pub use evidence::Evidence;
pub use levels::Level;
pub use rollout::{Rollout, RolloutState};
use sample::Sample;
use utoipa::ToSchema;
use verdict::Judgement;
pub use verdict::{Decision, Ruling};

/// Serializes as the JSON of `tailwise experiment report`.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ExperimentReport {
    pub name: String,
    #[serde(flatten)]
    pub decision: Decision,
    #[serde(flatten)]
    pub question: Question,
    /// What the verdict rests on, and what it says nothing about, in short phrases.
    pub compared: Vec<String>,
    pub not_compared: Vec<String>,
    pub rollout: Option<Rollout>,
    pub epoch: u32,
    pub started_at: u64,
    /// The figures are of one conversation in this many.
    pub sampled_one_in: u64,
    /// How many replicas' journals the figures are from.
    pub journals: u32,
    /// The control first.
    pub arms: Vec<ArmReport>,
    pub stopped: Vec<Stopped>,
    pub by_concurrency: Vec<Level>,
    /// There is no verdict, as the arms differed in more than their speed. The findings say in what.
    pub unfair: bool,
    /// By arm, those that offer every backend the same load.
    pub fair_shares: BTreeMap<String, f64>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Stopped {
    pub arm: String,
    pub at: u64,
    pub reason: String,
}

impl Evidence {
    pub fn decide(&self, question: Question, now: SystemTime) -> Decision {
        let sample = Sample::of(self);
        verdict::decide(&sample, question, &Answers::of(&sample, question), now).decision
    }

    pub fn report(&self, question: Question, log: &Log, now: SystemTime) -> ExperimentReport {
        let sample = Sample::of(self);
        let answers = Answers::of(&sample, question);
        let Judgement { decision, comparisons, fairness } =
            verdict::decide(&sample, question, &answers, now);
        let arm = |(at, comparison)| ArmReport::of(&sample, at, comparison, &answers.worse_on(at));
        let arms: Vec<_> = (0..).zip(comparisons).map(arm).collect();
        let [compared, not_compared] = answers.scope(page::metric_name(question.metric), &arms);
        let rollout = log.ramp().map(Rollout::of);
        let mut by_concurrency = levels::compare(&sample, question);
        let (unfair, reversals) =
            (!fairness.unfair.is_empty(), caveats::reversals(&by_concurrency));
        if unfair {
            let arms = by_concurrency.iter_mut().flat_map(|level| &mut level.arms);
            arms.flat_map(|arm| &mut arm.comparison).for_each(Comparison::withhold);
        }
        let stopped = log.stopped.iter().map(|(arm, stop)| Stopped {
            arm: arm.clone(),
            at: stop.at,
            reason: stop.reason.clone(),
        });
        let stopped: Vec<_> = stopped.collect();
        let mut findings: Vec<_> = stopped.iter().map(|it| caveats::stop(it, log)).collect();
        findings.extend(rollout.as_ref().map(Rollout::finding));
        findings.extend(self.missing.iter().map(Missing::finding));
        findings
            .extend(fairness.unfair.into_iter().chain(fairness.doubts).chain(fairness.harmless));
        findings.extend(caveats::left_out(&sample).into_iter().chain(caveats::concurrency(&arms)));
        findings.extend(caveats::spilled(&arms).chain(caveats::batch(&sample)));
        findings.extend(reversals.into_iter().filter(|_| !unfair));
        findings.extend(caveats::agreement(&arms).into_iter().chain(caveats::same_host(&arms)));
        ExperimentReport {
            name: self.experiment.clone(),
            decision,
            question,
            compared,
            not_compared,
            rollout,
            epoch: self.epoch.number,
            started_at: self.epoch.started_at,
            sampled_one_in: self.one_in,
            journals: self.journals,
            arms,
            stopped,
            by_concurrency,
            unfair,
            fair_shares: load::fair_shares(&sample),
            findings,
        }
    }
}
