//! Learns an engine's token count from its usage reports: the chat template's overhead and,
//! without a tokenizer, what each kind of character costs.

use tailwise_core::Regression;

use crate::Prompt;
use crate::shape::{FEATURES, PRIOR};

/// What the features cannot explain, as a share of the count.
const TOKENIZED_NOISE: f64 = 0.005;
const ESTIMATED_NOISE: f64 = 0.06;
/// How far a weight may move between two samples, as a share of its prior spread.
const DRIFT: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub tokens: u32,
    /// Two standard deviations: the engine's count is very likely within this many tokens.
    pub margin: u32,
}

#[derive(Clone, Debug)]
pub struct Calibration {
    model: Regression<FEATURES>,
    /// The last sample fitted, so one that does not is taken for a fluke.
    settled: bool,
}

impl Default for Calibration {
    fn default() -> Self {
        Self::starting_at(PRIOR.map(|(weight, _)| weight))
    }
}

impl Calibration {
    fn starting_at(weights: [f64; FEATURES]) -> Self {
        Self { model: Regression::new(weights, PRIOR.map(|(_, spread)| spread)), settled: false }
    }

    /// The same counts with none of the confidence, for an engine whose template may differ.
    pub fn as_prior(&self) -> Self {
        Self::starting_at(*self.model.weights())
    }

    /// The count that no engine has corrected.
    pub fn rough_count(prompt: &Prompt) -> u32 {
        prompt.shape.rough_tokens().round() as u32
    }

    pub fn count(&self, prompt: &Prompt) -> Count {
        if prompt.token_ids > 0 {
            return Count { tokens: prompt.token_ids, margin: 0 };
        }
        let tokens = self.model.predict(&prompt.shape.0);
        let variance = self.model.variance(&prompt.shape.0) + noise(prompt, tokens).powi(2);
        Count { tokens: tokens.round() as u32, margin: (2.0 * variance.sqrt()).ceil() as u32 }
    }

    pub fn learn(&mut self, prompt: &Prompt, reported_tokens: u32) {
        if prompt.token_ids > 0 || reported_tokens == 0 {
            return;
        }
        let (features, reported) = (&prompt.shape.0, f64::from(reported_tokens));
        let noise = noise(prompt, reported);
        let surprise = (reported - self.model.predict(features)).abs();
        let fits = surprise <= 3.0 * (self.model.variance(features) + noise * noise).sqrt();
        if std::mem::replace(&mut self.settled, fits) && !fits {
            return;
        }
        // Two misfits running mean that the weights are wrong: loosen them enough to explain it.
        let prior_spread = features.iter().zip(PRIOR).map(|(x, (_, spread))| (x * spread).powi(2));
        let drift = if fits { DRIFT } else { surprise / prior_spread.sum::<f64>().sqrt().max(1.0) };
        self.model
            .drift(std::array::from_fn(|i| PRIOR[i].1 * drift * f64::from(features[i] > 0.0)));
        self.model.observe(features, reported, noise);
    }
}

fn noise(prompt: &Prompt, tokens: f64) -> f64 {
    1.0 + tokens * if prompt.shape.is_estimate() { ESTIMATED_NOISE } else { TOKENIZED_NOISE }
}
