//! How fast one model runs on one backend, learnt from the requests that it serves.
//!
//! `seconds = overhead + prefill × uncached tokens + (step + crowding × neighbours) × output`
//!
//! A first token is a sample of the first two terms, the rest of a stream of the last two, and a
//! reply that does not stream of their sum.

use std::time::Duration;

use tailwise_core::Regression;

/// A mid-range GPU with a model of 8B parameters.
const PRIOR: [f64; 4] = [0.02, 1.0 / 5000.0, 0.012, 0.0003];
/// A sample's error, as a share of the prediction.
const NOISE: f64 = 0.2;
/// How far a weight may move between samples, as a share of itself.
const DRIFT: f64 = 0.04;
/// A sample counts as at most this many times the prediction, or this many times less.
const OUTLIER: f64 = 4.0;
const LONGEST: f64 = 86_400.0;

#[derive(Clone, Debug)]
pub(crate) struct Speed {
    model: Regression<4>,
    /// Keeps a weight that has fallen to zero able to rise again.
    floor: [f64; 4],
    pub measured: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    /// `None` if the sample starts after the first token.
    pub uncached_tokens: Option<u32>,
    pub output_tokens: u32,
    pub neighbours: f64,
}

impl Work {
    pub fn prefill(uncached_tokens: u32) -> Self {
        Self { uncached_tokens: Some(uncached_tokens), ..Self::default() }
    }

    fn features(self) -> [f64; 4] {
        let output = f64::from(self.output_tokens);
        let uncached = self.uncached_tokens.map_or(0.0, f64::from);
        [f64::from(self.uncached_tokens.is_some()), uncached, output, output * self.neighbours]
    }
}

impl Default for Speed {
    fn default() -> Self {
        Self::around(PRIOR, false)
    }
}

impl Speed {
    fn around(weights: [f64; 4], measured: bool) -> Self {
        let model = Regression::new(weights, weights.map(|weight| weight * 2.0));
        Self { model, floor: weights.map(|weight| weight / 10.0), measured }
    }

    pub fn time(&self, work: Work) -> Duration {
        seconds(self.model.predict(&work.features()))
    }

    /// The part of a prefill that holds up the requests behind it.
    pub fn busy_time(&self, uncached_tokens: u32) -> Duration {
        seconds(self.model.weights()[1] * f64::from(uncached_tokens))
    }

    pub fn learn(&mut self, work: Work, took: Duration) {
        let (features, took) = (work.features(), took.as_secs_f64().max(1e-5));
        if !self.measured {
            // Engines differ a thousandfold, so the first sample sets the scale of everything.
            let scale = took / self.model.predict(&features).max(1e-6);
            *self = Self::around(PRIOR.map(|weight| weight * scale), true);
        }
        let weights = self.model.weights();
        let step = |i: usize| DRIFT * weights[i].max(self.floor[i]) * f64::from(features[i] > 0.0);
        self.model.drift(std::array::from_fn(step));
        let predicted = self.model.predict(&features).max(1e-5);
        let took = took.clamp(predicted / OUTLIER, predicted * OUTLIER);
        self.model.observe(&features, took, predicted * NOISE);
    }

    /// What was learnt is old: the next sample should count for much.
    pub fn doubt(&mut self) {
        self.model.drift(*self.model.weights());
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(LONGEST)).unwrap_or_default()
}
