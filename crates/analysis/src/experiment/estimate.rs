//! Means and their differences, with intervals that hold however often one looks.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sample::{Point, Sample};

/// The chance that an interval ever leaves out the truth.
pub(super) const ALPHA: f64 = 0.05;
/// A queue ties neighbouring requests together, so the variance is also taken over this many
/// stretches of time, and over a quarter as many longer ones.
pub(super) const BLOCKS: usize = 32;
/// A queue grows faster than its load, so what a straight line says of that effect is doubled.
const STEEPNESS: f64 = 2.0;
/// Intervals are at their narrowest, for their sample, at about 500 conversations.
const RHO_SQUARED: f64 = 8.0 / 500.0;

/// An end is `None` while there is too little to bound it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct Interval {
    pub estimate: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

/// A ratio of two sums, with how far each conversation and each stretch of time pulls it.
pub(super) struct Mean {
    pub value: f64,
    /// The count of equal conversations that would tell as much.
    pub conversations: f64,
    by_cluster: Vec<f64>,
    by_block: Vec<f64>,
    /// As in [`Sample`].
    imbalance: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Difference {
    pub value: f64,
    pub error: f64,
    /// Those of the arm that has fewer.
    pub conversations: f64,
}

impl Mean {
    /// `term` gives what a request adds above the line and below it. `None` if nothing is added.
    pub fn of(
        sample: &Sample,
        arm: usize,
        term: impl Fn(&Point) -> Option<[f64; 2]>,
    ) -> Option<Self> {
        let mut clusters = vec![[0.0; 2]; sample.conversations.len()];
        let (mut blocks, mut total) = ([[0.0; 2]; BLOCKS], [0.0; 2]);
        for point in &sample.points[arm] {
            let Some([amount, weight]) = term(point) else { continue };
            for sums in [&mut clusters[point.cluster], &mut blocks[point.block], &mut total] {
                *sums = [sums[0] + amount, sums[1] + weight];
            }
        }
        let [amount, all] = total;
        let value = (all > 0.0).then(|| amount / all)?;
        // The change from leaving it out, which a large one cannot hide by setting the mean.
        let pull = |[amount, weight]: &[f64; 2]| match all - weight {
            rest if rest > all * 1e-9 => (amount - value * weight) / rest,
            _ => 0.0,
        };
        Some(Self {
            value,
            conversations: all * all / sum_of_squares(clusters.iter().map(|it| it[1])),
            by_cluster: clusters.iter().map(pull).collect(),
            imbalance: sample.imbalance,
            by_block: blocks.iter().map(pull).collect(),
        })
    }

    /// On a logarithmic scale, where a difference is a ratio. `None` for zero.
    pub fn logarithm(mut self) -> Option<Self> {
        let value = Some(self.value).filter(|value| *value > 0.0)?;
        self.by_cluster.iter_mut().chain(&mut self.by_block).for_each(|pull| *pull /= value);
        Some(Self { value: value.ln(), ..self })
    }

    /// `scale` is how far off a conversation could plausibly be: 1 for a share or a logarithm.
    pub fn variance(&self, scale: f64) -> f64 {
        sum_of_squares(self.by_cluster.iter().copied()) + self.unseen(scale)
    }

    /// Conversations that both arms have, as in pairs, cancel what they share.
    pub fn minus(&self, other: &Self, scale: f64) -> Difference {
        let apart = |own: &[f64], others: &[f64], joined: usize| {
            let sums = |pulls: &[f64]| pulls.iter().sum::<f64>();
            let pairs = own.chunks(joined).zip(others.chunks(joined));
            sum_of_squares(pairs.map(|(own, other)| sums(own) - sums(other)))
        };
        let by_cluster = apart(&self.by_cluster, &other.by_cluster, 1);
        let over_time = [1, 4].map(|joined| apart(&self.by_block, &other.by_block, joined));
        // How far both arms move together over time shows how much load matters.
        let together: f64 = self.by_block.iter().zip(&other.by_block).map(|(a, b)| a * b).sum();
        let from_load = (together * BLOCKS as f64).max(0.0) * self.imbalance;
        let variance = by_cluster.max(over_time[0]).max(over_time[1]) + STEEPNESS * from_load;
        Difference {
            value: self.value - other.value,
            error: (variance + self.unseen(scale) + other.unseen(scale)).sqrt(),
            conversations: self.conversations.min(other.conversations),
        }
    }

    /// Two conversations unlike any so far, or a run without a miss would look certain.
    fn unseen(&self, scale: f64) -> f64 {
        2.0 * (scale / self.conversations).powi(2)
    }
}

impl Difference {
    /// What takes the place of 1.96 in an asymptotic confidence sequence.
    pub fn errors_wide(&self, alpha: f64) -> f64 {
        let time = self.conversations * RHO_SQUARED;
        ((1.0 + 1.0 / time) * ((time + 1.0) / (alpha * alpha)).ln()).sqrt()
    }

    pub fn half_width(&self, alpha: f64) -> f64 {
        self.errors_wide(alpha) * self.error
    }

    /// `shown` puts a value in the reader's terms.
    pub fn interval(&self, alpha: f64, shown: impl Fn(f64) -> f64) -> Interval {
        let end = |side: f64| {
            let end = shown(self.value + side * self.half_width(alpha));
            (self.is_bounded() && end.is_finite()).then_some(end)
        };
        Interval { estimate: shown(self.value), low: end(-1.0), high: end(1.0) }
    }

    /// What it would be with `times` the traffic. The allowance for unseen conversations shrinks
    /// faster than the rest.
    pub fn after(&self, times: f64) -> Self {
        let unseen = (2.0 / self.conversations).min(self.error).powi(2);
        let variance = (self.error.powi(2) - unseen) / times + unseen / (times * times);
        Self { error: variance.sqrt(), conversations: self.conversations * times, ..*self }
    }

    pub fn is_bounded(&self) -> bool {
        self.conversations >= 10.0 && self.error.is_finite()
    }
}

pub(super) fn share(is_so: bool) -> [f64; 2] {
    [is_so.into(), 1.0]
}

fn sum_of_squares(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|it| it * it).sum()
}
