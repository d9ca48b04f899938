//! Learns an engine's token count from its usage reports: the chat template's overhead and,
//! without a tokenizer, what each kind of character costs.

use tailwise_core::Regression;

use crate::Prompt;
use crate::shape::{FEATURES, Feature, PRIOR};

/// The standard deviation that the features cannot explain, as a share of the token count.
const TOKENIZED_NOISE: f64 = 0.005;
const ESTIMATED_NOISE: f64 = 0.06;
/// Extra noise for tools, which templates rewrite, and for media, as a share of their tokens.
const UNEVEN_PARTS: [(Feature, f64); 2] = [(Feature::ToolTokens, 0.05), (Feature::Media, 0.25)];
/// How far a weight may move between two samples, as a share of its prior spread.
const DRIFT: f64 = 0.02;
/// After this many close predictions in a row, only one sample in this many is learnt from.
const STABLE_STREAK: u32 = 16;
/// An offset added to the template's weights. The regression clamps weights at zero, which biases
/// it when a true weight is zero, as these often are. The offset keeps them clear of the clamp.
const OFFSET: [f64; FEATURES] = {
    let mut offset = [0.0; FEATURES];
    let mut feature = Feature::ToolTokens as usize;
    while feature < FEATURES {
        offset[feature] = 3.0 * PRIOR[feature].1;
        feature += 1;
    }
    offset
};

/// The most that each weight can be, offset included. A count that needs more came from input that
/// the gateway does not see, or from a faulty engine, and is not learnt from.
const CEILING: [f64; FEATURES] = {
    let mut ceiling = [0.0; FEATURES];
    let mut feature = 0;
    while feature < FEATURES {
        ceiling[feature] = OFFSET[feature] + PRIOR[feature].0 + 8.0 * PRIOR[feature].1;
        feature += 1;
    }
    // A configured tokenizer may be another model's, and a letter can be a token.
    ceiling[Feature::Tokens as usize] = 4.0;
    ceiling[Feature::Lowercase as usize] = 1.5;
    // Templates put whole instructions around a chat, and around its tools.
    ceiling[Feature::IsChat as usize] = 1024.0;
    ceiling[Feature::HasTools as usize] = 2048.0;
    ceiling
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub tokens: u32,
    /// Two standard deviations: the engine's count is very likely within this many tokens.
    pub margin: u32,
}

#[derive(Clone, Debug)]
pub struct Calibration {
    model: Regression<FEATURES>,
    /// The features that were in an outlier when last seen. An outlier with none of them is
    /// ignored.
    in_last_outlier: [bool; FEATURES],
    /// Samples in a row that were predicted closely.
    close_streak: u32,
}

impl Default for Calibration {
    fn default() -> Self {
        Self::starting_at(std::array::from_fn(|i| PRIOR[i].0 + OFFSET[i]))
    }
}

impl Calibration {
    /// From what [`Self::weights`] gave. `None` if no engine could have taught them.
    pub fn restored(weights: &[f64]) -> Option<Self> {
        let is_possible =
            weights.iter().zip(CEILING).all(|(weight, most)| (0.0..=most).contains(weight));
        weights.try_into().ok().filter(|_| is_possible).map(Self::starting_at)
    }

    fn starting_at(weights: [f64; FEATURES]) -> Self {
        let model = Regression::new(weights, PRIOR.map(|(_, spread)| spread));
        Self { model, in_last_outlier: [true; FEATURES], close_streak: 0 }
    }

    pub fn weights(&self) -> &[f64] {
        self.model.weights()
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
        let tokens = (self.model.predict(&prompt.shape.0) - offset(prompt)).max(0.0);
        let variance = self.model.variance(&prompt.shape.0) + self.noise(prompt, tokens).powi(2);
        Count { tokens: tokens.round() as u32, margin: (2.0 * variance.sqrt()).ceil() as u32 }
    }

    /// The count that a tenant is charged or told. Other tenants' prompts train the weights, so it
    /// is capped at twice the rough count, and media never count for more than the prior.
    pub fn count_for_tenant(&self, prompt: &Prompt) -> u32 {
        let media = Feature::Media as usize;
        let excess = (self.model.weights()[media] - OFFSET[media] - PRIOR[media].0).max(0.0);
        let tokens = f64::from(self.count(prompt).tokens) - excess * prompt.shape[Feature::Media];
        (tokens.min(2.0 * prompt.shape.rough_tokens()) as u32).max(prompt.token_ids)
    }

    pub fn learn(&mut self, prompt: &Prompt, reported_tokens: u32) {
        if prompt.token_ids > 0 || prompt.has_unseen_parts || reported_tokens == 0 {
            return;
        }
        let (features, reported) = (&prompt.shape.0, f64::from(reported_tokens));
        let noise = self.noise(prompt, reported);
        let with_offset = reported + offset(prompt);
        if with_offset > weigh(prompt, CEILING) {
            return;
        }
        let residual = (with_offset - self.model.predict(features)).abs();
        self.close_streak = if residual <= noise { self.close_streak.wrapping_add(1) } else { 0 };
        if self.close_streak > STABLE_STREAK && !self.close_streak.is_multiple_of(STABLE_STREAK) {
            return;
        }
        let fits = residual <= 3.0 * (self.model.variance(features) + noise * noise).sqrt();
        let mut loose = features.map(|amount| amount > 0.0);
        for (is_loose, was_outlier) in loose.iter_mut().zip(&mut self.in_last_outlier) {
            if *is_loose {
                *is_loose = std::mem::replace(was_outlier, !fits) || fits;
            }
        }
        let spreads: [f64; FEATURES] = std::array::from_fn(|i| PRIOR[i].1 * f64::from(loose[i]));
        let reach = features
            .iter()
            .zip(spreads)
            .map(|(x, spread)| (x * spread).powi(2))
            .sum::<f64>()
            .sqrt();
        if reach == 0.0 {
            return;
        }
        // A second outlier means that these weights are wrong: widen their variance to fit it.
        let drift = if fits { DRIFT } else { residual / reach.max(1.0) };
        self.model.drift(spreads.map(|spread| spread * drift));
        self.model.observe(features, with_offset, noise);
        self.model.cap(CEILING);
    }

    fn noise(&self, prompt: &Prompt, tokens: f64) -> f64 {
        let share = if prompt.shape.is_estimate() { ESTIMATED_NOISE } else { TOKENIZED_NOISE };
        let uneven = UNEVEN_PARTS.iter().map(|&(feature, share)| {
            let weight = self.model.weights()[feature as usize] - OFFSET[feature as usize];
            share * prompt.shape[feature] * weight.abs()
        });
        1.0 + tokens * share + uneven.sum::<f64>()
    }
}

fn offset(prompt: &Prompt) -> f64 {
    weigh(prompt, OFFSET)
}

fn weigh(prompt: &Prompt, weights: [f64; FEATURES]) -> f64 {
    prompt.shape.0.iter().zip(weights).map(|(amount, weight)| amount * weight).sum()
}
