//! The arms at the same concurrency, as the winner at 8 may be the loser at 64.

use std::collections::BTreeSet;

use serde::Serialize;
use utoipa::ToSchema;

use super::arm::PER_USER;
use super::compare::Judge;
use super::estimate::Mean;
use super::sample::{Point, Sample};
use super::{Comparison, Question};

/// An arm with fewer at a level is not shown there.
const LEAST_REQUESTS: usize = 10;

/// The requests that found from `from` to `to` on their backend, themselves included.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Level {
    pub from: u32,
    pub to: u32,
    /// The control, and at least one other.
    pub arms: Vec<ArmAtLevel>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ArmAtLevel {
    pub name: String,
    pub requests: usize,
    /// The metric's. A latency is in milliseconds, and a geometric mean unless it is a percentile.
    pub value: Option<f64>,
    pub per_user_tokens_per_s: Option<f64>,
    pub comparison: Option<Comparison>,
}

pub(super) fn compare(sample: &Sample, question: Question) -> Vec<Level> {
    let judge = Judge::new(sample, question);
    let top = |it: &Point| it.concurrency?.checked_next_power_of_two();
    let level = |to: u32| {
        let is_here = |it: &Point| top(it) == Some(to);
        let control = judge.score(sample, 0, is_here);
        let arm = |at: usize| {
            let requests = sample.points[at].iter().filter(|it| is_here(it)).count();
            let score = (requests >= LEAST_REQUESTS).then(|| judge.score(sample, at, is_here))?;
            let per_user = Mean::of(sample, at, |it| PER_USER(it).filter(|_| is_here(it)));
            Some(ArmAtLevel {
                name: sample.name(at).into(),
                requests,
                value: judge.value(&score),
                per_user_tokens_per_s: per_user.map(|it| it.value),
                comparison: (at > 0).then(|| judge.compare(&score, &control)),
            })
        };
        let arms: Vec<_> =
            [arm(0)?].into_iter().chain((1..sample.points.len()).filter_map(arm)).collect();
        (arms.len() > 1).then_some(Level { from: to / 2 + 1, to, arms })
    };
    sample.all().filter_map(top).collect::<BTreeSet<_>>().into_iter().filter_map(level).collect()
}

impl Level {
    pub fn range(&self) -> String {
        if self.from == self.to {
            self.to.to_string()
        } else {
            format!("{}-{}", self.from, self.to)
        }
    }
}
