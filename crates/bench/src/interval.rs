//! Intervals over the repeats of a benchmark.
//!
//! A whole run is one sample, as its requests share a queue and the machine's state. Figures are
//! averaged as logarithms, since noise scales them.

use distrs::StudentsT;
use serde::Serialize;
use tailwise_analysis::present::figure;

/// The significance level of one figure's confidence interval.
const ALPHA: f64 = 0.05;

/// The estimate is the geometric mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Interval {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

/// How much the logarithm of a ratio varies between repeats, judged from all levels together.
pub(crate) struct Noise {
    variance: f64,
    /// How many independent levels would tell as much about the variance.
    independent_levels: f64,
    /// For each interval.
    alpha: f64,
}

impl Interval {
    /// `None` unless there are two values or more, all above zero.
    pub fn of(values: impl IntoIterator<Item = Option<f64>>) -> Option<Self> {
        let logarithm = |value: Option<f64>| value.filter(|value| *value > 0.0).map(f64::ln);
        let logs: Vec<_> = values.into_iter().map(logarithm).collect::<Option<_>>()?;
        Self::of_logs(&logs, ALPHA)
    }

    pub fn of_logs(logs: &[f64], alpha: f64) -> Option<Self> {
        Noise::of(&[logs], alpha).interval(logs)
    }

    pub fn inverse(self) -> Self {
        Self { estimate: self.estimate.recip(), low: self.high.recip(), high: self.low.recip() }
    }

    pub fn ends(&self) -> String {
        format!("{}-{}", figure(Some(self.low)), figure(Some(self.high)))
    }
}

impl Noise {
    /// Each level has a logarithm for each repeat, in order.
    pub fn of(levels: &[&[f64]], alpha: f64) -> Self {
        let repeated = || levels.iter().filter(|logs| logs.len() > 1);
        let repeats = repeated().map(|logs| logs.len()).min().unwrap_or(0);
        let levels: Vec<_> = repeated().map(|logs| &logs[..repeats]).collect();
        let count = levels.len().max(1) as f64;
        let total: f64 = levels.iter().map(|logs| covariance(logs, logs)).sum();
        let pairs = levels.iter().flat_map(|a| levels.iter().map(|b| covariance(a, b)));
        // Levels that move together, or one that is far noisier than the rest, count as fewer.
        // This is Greenhouse and Geisser's count, with Huynh and Feldt's correction of its bias.
        let biased = total.powi(2) / pairs.map(|pair| pair.powi(2)).sum::<f64>();
        let corrected = (repeats as f64 * biased - 2.0) / (repeats as f64 - 1.0 - biased).max(1e-3);
        Self { variance: total / count, independent_levels: corrected.max(1.0).min(count), alpha }
    }

    pub fn interval(&self, logs: &[f64]) -> Option<Interval> {
        (logs.len() > 1).then(|| {
            let (mean, half_width) = (mean(logs), self.half_width(logs, logs.len()));
            let [low, estimate, high] = [mean - half_width, mean, mean + half_width].map(f64::exp);
            Interval { estimate, low, high }
        })
    }

    /// What it would be with this many repeats, as a logarithm.
    pub fn half_width(&self, logs: &[f64], repeats: usize) -> f64 {
        // A level whose few repeats happen to agree is taken to be as noisy as the others.
        let variance = covariance(logs, logs).max(self.variance);
        let freedom = (self.independent_levels * (repeats - 1) as f64).floor();
        StudentsT::ppf(1.0 - self.alpha / 2.0, freedom) * (variance / repeats as f64).sqrt()
    }
}

pub(crate) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn covariance(a: &[f64], b: &[f64]) -> f64 {
    let (mean_a, mean_b) = (mean(a), mean(b));
    let products = a.iter().zip(b).map(|(a, b)| (a - mean_a) * (b - mean_b));
    products.sum::<f64>() / (a.len() - 1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_repeats_give_students_interval_of_their_logarithms() {
        let interval = Interval::of([50.0, 100.0, 200.0].map(Some)).unwrap();
        let factor = 2f64.powf(4.302_653 / 3f64.sqrt());
        assert!((interval.estimate - 100.0).abs() < 1e-9);
        assert!((interval.high - 100.0 * factor).abs() < 1e-3);
        assert!((interval.low - 100.0 / factor).abs() < 1e-3);
        assert_eq!(Interval::of([Some(1.0)]).or(Interval::of([Some(1.0), Some(0.0)])), None);
    }
}
