/// Online linear regression with a prior and weights that cannot be negative: a Kalman filter
/// whose state is the weights.
#[derive(Clone, Debug)]
pub struct Regression<const N: usize> {
    weights: [f64; N],
    covariance: [[f64; N]; N],
}

impl<const N: usize> Regression<N> {
    /// `spreads` are the standard deviations of the prior `weights`.
    pub fn new(weights: [f64; N], spreads: [f64; N]) -> Self {
        let mut regression = Self { weights, covariance: [[0.0; N]; N] };
        regression.drift(spreads);
        regression
    }

    pub fn weights(&self) -> &[f64; N] {
        &self.weights
    }

    pub fn predict(&self, features: &[f64; N]) -> f64 {
        dot(&self.weights, features)
    }

    /// The variance of a prediction that comes from uncertainty in the weights.
    pub fn variance(&self, features: &[f64; N]) -> f64 {
        let rows = self.covariance.iter().zip(features).filter(|(_, x)| **x != 0.0);
        rows.map(|(row, x)| x * dot(row, features)).sum::<f64>().max(0.0)
    }

    /// Adds process noise: each weight may have moved by about its step, so old samples count less.
    pub fn drift(&mut self, steps: [f64; N]) {
        for (i, step) in steps.iter().enumerate() {
            self.covariance[i][i] += step * step;
        }
    }

    /// Adds process noise that scales all weights together, by about `share` of themselves.
    pub fn drift_in_scale(&mut self, share: f64) {
        for (row, weight) in self.covariance.iter_mut().zip(self.weights) {
            for (cell, other) in row.iter_mut().zip(self.weights) {
                *cell += share * share * weight * other;
            }
        }
    }

    pub fn cap(&mut self, most: [f64; N]) {
        self.weights = std::array::from_fn(|i| self.weights[i].min(most[i]));
    }

    /// Learns from one sample whose own error has the standard deviation `noise`.
    pub fn observe(&mut self, features: &[f64; N], value: f64, noise: f64) {
        let pull: [f64; N] = std::array::from_fn(|i| dot(&self.covariance[i], features));
        let variance = dot(&pull, features) + noise * noise;
        let surprise = value - self.predict(features);
        if !(variance > 0.0 && variance.is_finite() && surprise.is_finite()) {
            return;
        }
        for i in 0..N {
            let gain = pull[i] / variance;
            self.weights[i] = (self.weights[i] + gain * surprise).max(0.0);
            for (cell, other) in self.covariance[i].iter_mut().zip(pull) {
                *cell -= gain * other;
            }
        }
    }
}

fn dot<const N: usize>(a: &[f64; N], b: &[f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_line_through_noise() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut line = Regression::new([0.0, 1.0], [50.0, 5.0]);
        for _ in 0..200 {
            let x = rng.f64() * 100.0;
            line.observe(&[1.0, x], 20.0 + 3.0 * x + rng.f64() - 0.5, 0.3);
        }
        let [intercept, slope] = *line.weights();
        assert!((intercept - 20.0).abs() < 0.2 && (slope - 3.0).abs() < 0.01, "{line:?}");
        assert!(line.variance(&[1.0, 50.0]) < 0.01);
    }

    #[test]
    fn ignores_samples_that_are_not_numbers() {
        let mut line = Regression::new([1.0], [1.0]);
        line.observe(&[1.0], f64::NAN, 1.0);
        line.observe(&[f64::INFINITY], 1.0, 1.0);
        assert_eq!(line.weights(), &[1.0]);
    }
}
