//! Two arms, on the metric that decides.

use serde::{Deserialize, Serialize};
use tailwise_core::Metric;
use utoipa::ToSchema;

use super::Question;
use super::estimate::{ALPHA, Difference, Interval, Mean, share};
use super::sample::{Point, Sample};

/// With fewer in either arm, the variance is itself too uncertain to decide on.
pub(super) const LEAST_CONVERSATIONS: f64 = 50.0;
/// On a latency, a failure counts as this many typical requests, or as the slowest if that is more.
const FAILURE_COST: f64 = 10.0;
/// On a latency, an arm that clearly fails this much more often loses, however fast it is.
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
    /// The difference in attainment, or in a latency as a share of the other's.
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
    metric: Option<Mean>,
    failures: Option<Mean>,
    unanswered: Option<Mean>,
}

pub(super) struct Judge {
    question: Question,
    alpha: f64,
    /// The logarithm of the latency that a failure counts as.
    penalty: Option<f64>,
}

impl Judge {
    /// The chance of a wrong answer is shared among every test that goes into the verdict.
    pub fn new(sample: &Sample, question: Question) -> Self {
        let pairs = (sample.points.len() * sample.points.len().saturating_sub(1) / 2).max(1) as f64;
        if question.metric == Metric::SloAttainment {
            return Self { question, alpha: ALPHA / pairs, penalty: None };
        }
        let mut all: Vec<_> =
            sample.all().filter_map(|it| it.latency_ms(question.metric)).collect();
        let penalty = all.len().checked_sub(1).map(|last| {
            let mut at = |rank| *all.select_nth_unstable_by(rank, f64::total_cmp).1;
            (FAILURE_COST * at(last / 2)).max(at(last * 99 / 100)).max(LEAST_MS).ln()
        });
        Self { question, alpha: ALPHA / pairs / 2.0, penalty }
    }

    pub fn score(&self, sample: &Sample, arm: usize, counts: impl Fn(&Point) -> bool) -> Score {
        let failed = |it: &Point| it.has_failed().filter(|_| counts(it)).map(share);
        Score {
            metric: Mean::of(sample, arm, |it| self.term(it).filter(|_| counts(it))),
            failures: self.is_latency().then(|| Mean::of(sample, arm, failed)).flatten(),
            unanswered: Mean::of(sample, arm, |it| counts(it).then(|| share(it.is_unanswered()))),
        }
    }

    /// Attainment, or the geometric mean in milliseconds.
    pub fn value(&self, score: &Score) -> Option<f64> {
        score.metric.as_ref().map(|it| if self.is_latency() { it.value.exp() } else { it.value })
    }

    pub fn term(&self, point: &Point) -> Option<[f64; 2]> {
        if !self.is_latency() {
            return point.has_met().map(share);
        }
        point.has_failed()?;
        let logarithm = match point.is_served() {
            true => point.latency_ms(self.question.metric)?.max(LEAST_MS).ln(),
            false => self.penalty?,
        };
        Some([logarithm, 1.0])
    }

    pub fn compare(&self, arm: &Score, other: &Score) -> Comparison {
        let between =
            |a: &Option<Mean>, b: &Option<Mean>| Some(a.as_ref()?.minus(b.as_ref()?, 1.0));
        let difference = between(&arm.metric, &other.metric);
        let (margin, gain) = match self.is_latency() {
            true => (self.question.margin.ln_1p(), -1.0),
            false => (self.question.margin, 1.0),
        };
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
        let shown = |it: f64| if self.is_latency() { it.exp_m1() } else { it.clamp(-1.0, 1.0) };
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

    fn is_latency(&self) -> bool {
        self.question.metric != Metric::SloAttainment
    }
}
