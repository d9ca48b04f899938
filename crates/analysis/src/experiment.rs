//! Which arm of an experiment won. `docs/verdicts.md` has the method.

mod arm;
mod caveats;
mod compare;
mod estimate;
mod evidence;
mod levels;
mod mismatch;
mod page;
mod sample;
mod verdict;

use std::time::SystemTime;

use serde::Serialize;
use tailwise_core::Metric;
use tailwise_store::state::Log;

use crate::{Finding, Missing};
pub use arm::ArmReport;
pub use compare::{Comparison, Standing};
pub use estimate::Interval;
pub use evidence::Evidence;
pub use levels::Level;
use sample::Sample;
pub use verdict::{Decision, Ruling};

/// What is asked of an experiment.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Question {
    #[serde(serialize_with = "by_name")]
    pub metric: Metric,
    /// A smaller difference does not matter: in attainment, or as a share of a latency.
    pub margin: f64,
}

/// Serializes as the JSON of `tailwise experiment report`.
#[derive(Clone, Debug, Serialize)]
pub struct ExperimentReport {
    pub name: String,
    #[serde(flatten)]
    pub decision: Decision,
    #[serde(flatten)]
    pub question: Question,
    pub epoch: u32,
    pub started_at: u64,
    /// The figures are of one conversation in this many.
    pub sampled_one_in: u64,
    /// The control first.
    pub arms: Vec<ArmReport>,
    pub stopped: Vec<Stopped>,
    pub by_concurrency: Vec<Level>,
    /// The arms differed in more than their speed. The findings say in what.
    pub unfair: bool,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Stopped {
    pub arm: String,
    pub at: u64,
    pub reason: String,
}

impl Evidence {
    pub fn decide(&self, question: Question, now: SystemTime) -> Decision {
        verdict::decide(&Sample::of(self), question, now).0
    }

    pub fn report(&self, question: Question, log: &Log, now: SystemTime) -> ExperimentReport {
        let sample = Sample::of(self);
        let (decision, comparisons) = verdict::decide(&sample, question, now);
        let arms: Vec<_> =
            (0..).zip(comparisons).map(|(at, it)| ArmReport::of(&sample, at, it)).collect();
        let by_concurrency = levels::compare(&sample, question);
        let unfair = caveats::unfairness(&sample, &arms);
        let stopped = log.stopped.iter().map(|(arm, stop)| Stopped {
            arm: arm.clone(),
            at: stop.at,
            reason: stop.reason.clone(),
        });
        let stopped: Vec<_> = stopped.collect();
        let mut findings: Vec<_> = stopped.iter().map(|it| caveats::stop(it, log)).collect();
        findings.extend(self.missing.iter().map(Missing::finding));
        findings.extend(unfair.iter().cloned().chain(caveats::reversals(&by_concurrency)));
        ExperimentReport {
            name: self.experiment.clone(),
            decision,
            question,
            epoch: self.epoch.number,
            started_at: self.epoch.started_at,
            sampled_one_in: self.one_in,
            arms,
            stopped,
            by_concurrency,
            unfair: !unfair.is_empty(),
            findings,
        }
    }
}

fn by_name<S: serde::Serializer>(metric: &Metric, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(metric.as_str())
}
