//! Two arms, on the metric that decides.

use serde::{Deserialize, Serialize};
use tailwise_core::Metric;
use utoipa::ToSchema;

use super::Question;
use super::estimate::{ALPHA, Difference, Interval, Mean, share};
use super::percentile::{Percentile, Sorted};
use super::sample::{Point, Sample};
use super::scores::Scores;

/// With fewer in either arm, the variance is itself too uncertain to decide on.
pub(super) const LEAST_CONVERSATIONS: f64 = 50.0;
/// On a latency, a failure counts as this many typical requests, or as the slowest if that is more.
const FAILURE_COST: f64 = 10.0;
/// An arm that clearly fails this much more often loses, however good the rest of its replies are.
const NOTABLE_FAILURES: f64 = 0.01;
/// An arm with this much more of its requests cancelled or refused cannot win on the rest.
pub(super) const NOTABLY_UNANSWERED: f64 = 0.05;
/// Of a tenth each, when looking for the traffic that would decide.
const MOST_GROWTH_STEPS: i32 = 400;
pub(super) const LEAST_MS: f64 = 1e-3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Better,
    Worse,
    Equivalent,
    Undecided,
}

/// Of an arm with another, which is usually the control.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, ToSchema)]
pub struct Comparison {
    pub standing: Standing,
    /// The difference in attainment or score, or in any other metric as a share of the other's.
    pub effect: Option<Interval>,
    /// The standing comes from failures, and not from the effect.
    pub by_failures: bool,
    /// How many times the traffic so far it is likely to need in all.
    #[serde(skip)]
    pub(super) needs: Option<f64>,
}

impl Comparison {
    pub(super) fn withhold(&mut self) {
        self.standing = Standing::Undecided;
    }
}

/// An arm's figures that are compared.
pub(super) struct Score {
    metric: Option<Estimate>,
    failures: Option<Mean>,
    unanswered: Option<Mean>,
}

/// A share, or the logarithm of any other metric.
enum Estimate {
    Mean(Mean),
    Percentile(Percentile),
}

pub(super) struct Judge<'a> {
    pub scores: Scores<'a>,
    question: Question,
    alpha: f64,
    /// The logarithm of the latency that a failure counts as.
    penalty: Option<f64>,
}

impl<'a> Judge<'a> {
    /// The chance of a wrong answer is shared among every test that goes into the verdict.
    pub fn new(sample: &Sample<'a>, question: Question) -> Self {
        let pairs = (sample.points.len() * sample.points.len().saturating_sub(1) / 2).max(1) as f64;
        let tests = if question.metric == Metric::SloAttainment { 1.0 } else { 2.0 };
        let penalty = question.metric.latency().and_then(|latency| {
            let mut all: Vec<_> = sample.all().filter_map(|it| it.latency_ms(latency)).collect();
            let last = all.len().checked_sub(1)?;
            // A failure must not pull a percentile down.
            let slow = if question.metric == latency { last * 99 / 100 } else { last };
            let mut at = |rank| *all.select_nth_unstable_by(rank, f64::total_cmp).1;
            Some((FAILURE_COST * at(last / 2)).max(at(slow)).max(LEAST_MS).ln())
        });
        Self { scores: Scores::of(sample), question, alpha: ALPHA / pairs / tests, penalty }
    }

    pub fn score(&self, sample: &Sample, arm: usize, counts: impl Fn(&Point) -> bool) -> Score {
        let metric = self.question.metric;
        let term = |it: &Point| self.term(it).filter(|_| counts(it));
        let failed = |it: &Point| it.has_failed().filter(|_| counts(it)).map(share);
        let mean = || Mean::of(sample, arm, term);
        Score {
            metric: match (metric, metric.percentile()) {
                (_, Some((_, percent))) => {
                    let value = |it: &Point| Some(term(it)?[0]);
                    let sorted = Sorted::of(sample, arm, value);
                    sorted.percentile(sample, arm, value, percent).map(Estimate::Percentile)
                }
                (Metric::Throughput | Metric::Cost, _) => {
                    mean().and_then(Mean::logarithm).map(Estimate::Mean)
                }
                _ => mean().map(Estimate::Mean),
            },
            // Attainment has the failures in it.
            failures: (metric != Metric::SloAttainment)
                .then(|| Mean::of(sample, arm, failed))
                .flatten(),
            unanswered: Mean::of(sample, arm, |it| counts(it).then(|| share(it.is_unanswered()))),
        }
    }

    /// In the metric's own unit. For a latency that is no percentile, it is the geometric mean.
    pub fn value(&self, score: &Score) -> Option<f64> {
        let (Estimate::Mean(Mean { value, .. }) | Estimate::Percentile(Percentile { value, .. })) =
            score.metric.as_ref()?;
        Some(if self.is_ratio() { value.exp() } else { *value })
    }

    pub fn term(&self, point: &Point) -> Option<[f64; 2]> {
        let latency = match self.question.metric {
            Metric::SloAttainment => return point.has_met().map(share),
            Metric::Feedback => return self.scores.term(point),
            Metric::Throughput => return point.goodput(),
            Metric::Cost => return point.cost_of_serving(),
            metric => metric.latency()?,
        };
        point.has_failed()?;
        let logarithm = match point.is_served() {
            true => point.latency_ms(latency)?.max(LEAST_MS).ln(),
            false => self.penalty?,
        };
        Some([logarithm, 1.0])
    }

    pub fn compare(&self, arm: &Score, other: &Score) -> Comparison {
        let between =
            |a: &Option<Mean>, b: &Option<Mean>| Some(a.as_ref()?.minus(b.as_ref()?, 1.0));
        let difference = match (&arm.metric, &other.metric) {
            (Some(Estimate::Mean(own)), Some(Estimate::Mean(other))) => Some(own.minus(other, 1.0)),
            (Some(Estimate::Percentile(own)), Some(Estimate::Percentile(other))) => {
                Some(own.minus(other, self.alpha))
            }
            _ => None,
        };
        let Question { metric, margin } = self.question;
        let margin = if self.is_ratio() { margin.ln_1p() } else { margin };
        let gain = if metric.is_share() || metric == Metric::Throughput { 1.0 } else { -1.0 };
        let failures = between(&arm.failures, &other.failures);
        let unanswered = between(&arm.unanswered, &other.unanswered);
        // Speed wins nothing for an arm that may turn out to fail more, or to answer less.
        let seems_to_fail_more = |side: f64| {
            failures.is_some_and(|it| side * it.value > NOTABLE_FAILURES)
                || unanswered.is_some_and(|it| side * it.value > NOTABLY_UNANSWERED)
        };
        let on_metric =
            difference.map(|it| self.standing(it, margin, gain)).filter(|it| match it {
                Standing::Better => !seems_to_fail_more(1.0),
                Standing::Worse => !seems_to_fail_more(-1.0),
                _ => !seems_to_fail_more(1.0) && !seems_to_fail_more(-1.0),
            });
        let on_failures = failures
            .map(|it| self.standing(it, NOTABLE_FAILURES, -1.0))
            .filter(|it| matches!(it, Standing::Better | Standing::Worse));
        let shown = |it: f64| if self.is_ratio() { it.exp_m1() } else { it.clamp(-1.0, 1.0) };
        let needs = |it: Difference| {
            let size = it.value.abs();
            let wanted = if size >= margin { size } else { (margin - size).max(margin / 2.0) };
            let is_enough = |times: &f64| {
                let later = it.after(*times);
                later.conversations >= LEAST_CONVERSATIONS && later.half_width(self.alpha) < wanted
            };
            (0..MOST_GROWTH_STEPS).map(|step| 1.1f64.powi(step)).find(is_enough)
        };
        Comparison {
            standing: on_failures.or(on_metric).unwrap_or(Standing::Undecided),
            effect: difference.map(|it| it.interval(self.alpha, shown)),
            by_failures: on_failures.is_some() && on_failures != on_metric,
            needs: difference.filter(Difference::is_bounded).and_then(needs),
        }
    }

    /// `gain` is 1 if more is better, and -1 if less is.
    fn standing(&self, difference: Difference, margin: f64, gain: f64) -> Standing {
        let (size, doubt) = (difference.value.abs(), difference.half_width(self.alpha));
        match () {
            () if difference.conversations < LEAST_CONVERSATIONS => Standing::Undecided,
            () if size + doubt < margin => Standing::Equivalent,
            () if size <= doubt || size < margin => Standing::Undecided,
            () if difference.value * gain > 0.0 => Standing::Better,
            () => Standing::Worse,
        }
    }

    fn is_ratio(&self) -> bool {
        !self.question.metric.is_share()
    }
}
