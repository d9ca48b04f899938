//! Percentiles, and intervals for their differences.

use std::rc::Rc;

use super::estimate::{Difference, Interval, Mean, share};
use super::sample::{Point, Sample};

/// One value of each of an arm's requests.
#[derive(Clone)]
pub(super) struct Sorted(Rc<[f64]>);

/// One percentile of one arm.
pub(super) struct Percentile {
    pub value: f64,
    rank: f64,
    sorted: Sorted,
    /// The share of requests that are not above it.
    under: Mean,
}

impl Sorted {
    pub fn of(sample: &Sample, arm: usize, value: impl Fn(&Point) -> Option<f64>) -> Self {
        let mut values: Vec<_> = sample.points[arm].iter().filter_map(value).collect();
        values.sort_unstable_by(f64::total_cmp);
        Self(values.into())
    }

    /// `None` outside what was seen.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let last = self.0.len().checked_sub(1).filter(|_| (0.0..=1.0).contains(&share))?;
        let rank = last as f64 * share;
        let (below, above) = (self.0[rank.floor() as usize], self.0[rank.ceil() as usize]);
        Some(below + (above - below) * rank.fract())
    }

    pub fn mean(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.iter().sum::<f64>() / self.0.len() as f64)
    }

    /// The arguments are those that it was made of.
    pub fn percentile(
        &self,
        sample: &Sample,
        arm: usize,
        value: impl Fn(&Point) -> Option<f64>,
        percent: u8,
    ) -> Option<Percentile> {
        let rank = f64::from(percent) / 100.0;
        let limit = self.quantile(rank)?;
        let under = Mean::of(sample, arm, |point| Some(share(value(point)? <= limit)))?;
        Some(Percentile { value: limit, rank, sorted: self.clone(), under })
    }
}

impl Percentile {
    /// Woodruff's method: the doubt about the share of requests under a percentile, read back as
    /// values. The two arms' doubts then add as squares.
    pub fn interval(&self, other: &Self, alpha: f64) -> Interval {
        let shares = self.under.minus(&other.under, 1.0);
        let variances = [self, other].map(|it| it.under.variance(1.0));
        let [own_doubt, other_doubt] = variances
            .map(|it| shares.half_width(alpha) * (it / (variances[0] + variances[1])).sqrt());
        let estimate = self.value - other.value;
        let end = |side: f64| {
            let own_way = self.sorted.quantile(self.rank + side * own_doubt)? - self.value;
            let other_way = other.sorted.quantile(other.rank - side * other_doubt)? - other.value;
            shares.is_bounded().then(|| estimate + side * own_way.hypot(other_way))
        };
        Interval { estimate, low: end(-1.0), high: end(1.0) }
    }

    /// As wide on both sides as the interval is on its wider one, and unbounded if either is.
    pub fn minus(&self, other: &Self, alpha: f64) -> Difference {
        let Interval { estimate, low, high } = self.interval(other, alpha);
        let shares = self.under.minus(&other.under, 1.0);
        let widest = |(low, high): (f64, f64)| (estimate - low).max(high - estimate);
        let half_width = low.zip(high).map_or(f64::INFINITY, widest);
        Difference { value: estimate, error: half_width / shares.errors_wide(alpha), ..shares }
    }
}
