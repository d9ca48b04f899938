//! How fast one model runs on one backend, learnt from the requests that it serves.
//!
//! Every timing is taken as a sum of the terms of [`Work`], so one regression learns from first
//! tokens, from the rest of a stream and from replies that do not stream.

use std::ops::{Add, Sub};

use tailwise_core::Regression;

pub(crate) const TERMS: usize = 6;
/// Seconds for one of each term, on a mid-range GPU with a model of 8B parameters.
const PRIOR: [f64; TERMS] = [0.01, 1.5e-4, 4e-9, 0.01, 2e-4, 6e-8];
/// How far each weight, and their common scale, may move between samples, as shares.
const DRIFT: f64 = 0.01;
const SCALE_DRIFT: f64 = 0.01;
/// Towards the bias, a sample counts as at most this many times off.
const OUTLIER: f64 = 3.0;
/// The step size assumed until one is seen: large, since that stalls streams most.
const PRIOR_STEP_TOKENS: f64 = 4096.0;
/// From dispatch to a short prompt's first token: half of the step under way, then its own.
const OPENING_STEPS: f64 = 1.5;

/// An amount of work for an engine.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Work([f64; TERMS]);

impl Work {
    /// What any request costs before the engine works on it.
    pub const REQUEST: Self = Self([1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);

    /// A token costs more the deeper in the prompt it lies.
    pub fn prefill(cached: u32, uncached: u32) -> Self {
        let (cached, uncached) = (f64::from(cached), f64::from(uncached));
        Self([0.0, uncached, uncached * (cached + uncached / 2.0), 0.0, 0.0, 0.0])
    }

    /// Steps of a batch of `streams` that hold `context` tokens between them.
    pub fn decode(steps: f64, streams: f64, context: f64) -> Self {
        Self([0.0, 0.0, 0.0, steps, steps * streams, steps * context])
    }

    /// What one stream adds to `steps` steps, and its share of them if `slots` streams fill one.
    pub fn share_of_decode(steps: f64, context: f64, slots: f64) -> Self {
        Self([0.0, 0.0, 0.0, steps / slots, steps, steps * context])
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self(self.0.map(|amount| amount * factor))
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] + other.0[i]))
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| (self.0[i] - other.0[i]).max(0.0)))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Speed {
    model: Regression<TERMS>,
    /// Keeps a weight that has fallen to zero able to rise again.
    floor: [f64; TERMS],
    pub samples: u32,
    /// The typical error of a predicted first token, as a share of it.
    pub error: f64,
    /// The mean log of observed over predicted, lately. Far from zero, the speed has changed.
    bias: f64,
    /// Prompt tokens that the engine takes in between two tokens of its running streams.
    pub step_tokens: f64,
    pub tokens_per_chunk: f64,
    opening_steps: f64,
}

impl Default for Speed {
    fn default() -> Self {
        Self::around(PRIOR, 2.0)
    }
}

impl Speed {
    /// `doubt` is each weight's standard deviation, as a share of it.
    pub fn around(weights: [f64; TERMS], doubt: f64) -> Self {
        let scale = weights[1].max(weights[3] * PRIOR[1] / PRIOR[3]) / PRIOR[1];
        let floor = PRIOR.map(|weight| weight * scale.max(1e-4) / 10.0);
        Self {
            model: Regression::new(
                weights,
                std::array::from_fn(|i| weights[i].max(floor[i]) * doubt),
            ),
            floor,
            samples: 0,
            error: 0.25,
            bias: 0.0,
            step_tokens: PRIOR_STEP_TOKENS,
            tokens_per_chunk: 1.0,
            opening_steps: OPENING_STEPS,
        }
    }

    pub fn weights(&self) -> &[f64; TERMS] {
        self.model.weights()
    }

    pub fn is_measured(&self) -> bool {
        self.samples > 0
    }

    pub fn seconds(&self, work: Work) -> f64 {
        self.model.predict(&work.0)
    }

    /// Too unsure of [`Self::seconds`] to hold a request for it. Following drift keeps some doubt
    /// alive, so the bar is higher for a backend that is well known.
    pub fn is_in_doubt_about(&self, work: Work) -> bool {
        let bar = if self.samples < 100 { 1.0 / 3.0 } else { 2.0 / 3.0 };
        self.model.variance(&work.0).sqrt() >= bar * self.seconds(work)
    }

    pub fn steps_to_first_token(&self, uncached: u32) -> f64 {
        self.opening_steps + self.steps_of_prefill(uncached)
    }

    pub fn steps_of_prefill(&self, uncached: u32) -> f64 {
        f64::from(uncached) / self.step_tokens * self.opening_steps / OPENING_STEPS
    }

    /// A first token that comes sooner than a step did not wait for one. If the model said that it
    /// had, the step would be learnt too short.
    pub fn learn_opening(&mut self, step: Work, took: f64) {
        let seen = (took / self.seconds(step).max(1e-9)).min(OPENING_STEPS);
        let pace = if seen < self.opening_steps.min(1.0) { 0.5 } else { 0.05 };
        self.opening_steps += (seen - self.opening_steps) * pace;
    }

    pub fn learn_first_token(&mut self, work: Work, took: f64) {
        if self.is_measured() {
            let missed_by = (took / self.seconds(work).max(1e-6) - 1.0).abs().min(1.0);
            self.error +=
                (missed_by - self.error) * (1.0 / f64::from(self.samples)).clamp(0.03, 0.2);
        }
        self.learn(work, took);
    }

    pub fn learn(&mut self, work: Work, took: f64) {
        let took = took.max(1e-5);
        if !self.is_measured() {
            // Engines differ a thousandfold, so the first sample sets the scale of everything.
            let scale = took / self.seconds(work).max(1e-6);
            *self = Self::around(PRIOR.map(|weight| weight * scale), 2.0);
            // For all that one sample says, the whole of it was a fixed delay.
            self.model.drift(Work::REQUEST.scaled(took).0);
        }
        self.samples = self.samples.saturating_add(1);
        let predicted = self.seconds(work).max(1e-5);
        self.bias += ((took / predicted).clamp(1.0 / OUTLIER, OUTLIER).ln() - self.bias) / 8.0;
        let change = (self.bias.abs() - 0.1).max(0.0);

        let weights = *self.weights();
        self.model.drift(std::array::from_fn(|i| {
            (DRIFT + change / 2.0) * weights[i].max(self.floor[i]) * f64::from(work.0[i] > 0.0)
        }));
        self.model.drift_in_scale(SCALE_DRIFT + change);
        // Where in a step a request arrives is chance, which matters most for short timings.
        let one_step = self.seconds(Work([0.0, 0.0, 0.0, work.0[3], work.0[4], work.0[5]]))
            / work.0[3].max(1.0);
        let noise = predicted * self.error.clamp(0.08, 0.3) + one_step / 2.0;
        // An outlier is given the noise that makes it a two-sigma event, which bounds its pull.
        let outlying = ((took - predicted) / 2.0).powi(2) - self.model.variance(&work.0);
        self.model.observe(&work.0, took, noise.max(outlying.max(0.0).sqrt()));
    }

    /// A running stream got `steps` tokens while `uncached` prompt tokens were computed.
    pub fn learn_step_tokens(&mut self, uncached: u32, steps: f64) {
        if f64::from(uncached) >= self.step_tokens.min(PRIOR_STEP_TOKENS) {
            let seen = (f64::from(uncached) / (steps - OPENING_STEPS).max(0.5)).max(64.0);
            self.step_tokens *= (seen / self.step_tokens).powf(0.1);
        }
    }

    /// What was learnt is old: the next samples should count for much.
    pub fn doubt(&mut self) {
        self.model.drift_in_scale(0.5);
    }
}
