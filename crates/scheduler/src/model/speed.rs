//! How fast one model runs on one backend.
//!
//! Every timing is modelled as a weighted sum of the terms of [`Work`], so one regression learns
//! from first tokens, from the rest of a stream and from replies that do not stream.

use std::ops::{Add, Sub};

use tailwise_core::Regression;

use super::{MICROSECOND, NANOSECOND};

const TERMS: usize = 6;
/// Where a prompt token and a decode step lie among the terms.
const PROMPT_TOKEN: usize = 1;
const STEP: usize = 3;
/// Seconds for one of each term, on a mid-range GPU with a model of 8B parameters.
const PRIOR: [f64; TERMS] = [0.01, 1.5e-4, 4e-9, 0.01, 2e-4, 6e-8];
/// The prior's standard deviation, as a multiple of each weight. It is wide, as engines differ much.
const PRIOR_UNCERTAINTY: f64 = 2.0;
/// The prompt tokens in a step until that is measured. It is large, since that stalls streams most.
const PRIOR_STEP_TOKENS: f64 = 4096.0;
/// The fewest prompt tokens that a step is taken to hold, which bounds the effect of a bad sample.
const MIN_STEP_TOKENS: f64 = 64.0;
/// The most tokens that a chunk is taken to hold, for the same reason.
const MAX_TOKENS_PER_CHUNK: f64 = 16.0;
/// The steps until a short prompt's first token: half of the step under way, then its own.
const OPENING_STEPS: f64 = 1.5;
/// In a moving average, a timing counts as at most this many times off, so one stall moves it little.
pub(super) const MAX_OUTLIER: f64 = 3.0;

/// Prefill and decode slow down as a prompt grows, so their rates are stated for this many tokens.
pub(crate) const REFERENCE_TOKENS: u32 = 1000;

/// An amount of work for an engine, as counts of:
///
/// 0. requests
/// 1. prompt tokens
/// 2. prompt tokens times their depth in the prompt
/// 3. decode steps
/// 4. streams in those steps
/// 5. tokens of context in those steps
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Work([f64; TERMS]);

impl Work {
    /// The fixed overhead of one request.
    pub const REQUEST: Self = Self([1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);

    /// Each token attends to all before it, so it costs more the deeper in the prompt it lies.
    pub fn prefill(cached: u32, uncached: u32) -> Self {
        let (cached, uncached) = (f64::from(cached), f64::from(uncached));
        let mean_depth = cached + uncached / 2.0;
        Self([0.0, uncached, uncached * mean_depth, 0.0, 0.0, 0.0])
    }

    /// Steps of a batch of `streams` that hold `context` tokens between them.
    pub fn decode(steps: f64, streams: f64, context: f64) -> Self {
        Self([0.0, 0.0, 0.0, steps, steps * streams, steps * context])
    }

    /// What one stream adds to `steps` steps, plus its share of their fixed cost among `slots`.
    pub fn share_of_decode(steps: f64, context: f64, slots: f64) -> Self {
        Self([0.0, 0.0, 0.0, steps / slots, steps, steps * context])
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self(self.0.map(|amount| amount * factor))
    }

    fn without_prefill(self) -> Self {
        let [.., steps, streams, context] = self.0;
        Self([0.0, 0.0, 0.0, steps, streams, context])
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|term| self.0[term] + other.0[term]))
    }
}

impl Sub for Work {
    type Output = Self;

    /// Saturates at zero.
    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|term| (self.0[term] - other.0[term]).max(0.0)))
    }
}

/// Predicts the seconds that [`Work`] takes.
#[derive(Clone, Debug)]
pub(crate) struct Speed {
    regression: Regression<TERMS>,
    /// A weight drifts as if it were at least this, so that one at zero can rise again.
    floor: [f64; TERMS],
    pub samples: u32,
    /// Some timing has shown the prefill rate. Until then its weights are only a guess, which is
    /// harmless for the short prompts that were seen but may be off a hundredfold.
    pub has_timed_prefill: bool,
    /// The typical error of a predicted first token, as a share of it.
    pub error: f64,
    /// The moving average of the log of observed over predicted time. Far from zero, it means that
    /// the speed has changed.
    bias: f64,
    /// The prompt tokens that the engine prefills between two tokens of its running streams.
    pub step_tokens: f64,
    pub tokens_per_chunk: f64,
    /// [`OPENING_STEPS`], or fewer on a backend where a new request waits for no step.
    opening_steps: f64,
}

impl Default for Speed {
    fn default() -> Self {
        Self::new(PRIOR, PRIOR_UNCERTAINTY)
    }
}

impl Speed {
    /// `uncertainty` is each weight's standard deviation, as a share of it.
    fn new(weights: [f64; TERMS], uncertainty: f64) -> Self {
        /// The floor is the prior, scaled to this engine and divided by this.
        const FLOOR_DIVISOR: f64 = 10.0;
        /// Keeps the floor above zero even if every weight is zero.
        const MIN_SCALE: f64 = 1e-4;
        /// Until errors are measured, a prediction is taken to be off by a quarter.
        const PRIOR_ERROR: f64 = 0.25;

        let implied_by_step = weights[STEP] * PRIOR[PROMPT_TOKEN] / PRIOR[STEP];
        let scale = weights[PROMPT_TOKEN].max(implied_by_step) / PRIOR[PROMPT_TOKEN];
        let floor = PRIOR.map(|weight| weight * scale.max(MIN_SCALE) / FLOOR_DIVISOR);
        let spreads = std::array::from_fn(|term| weights[term].max(floor[term]) * uncertainty);
        Self {
            regression: Regression::new(weights, spreads),
            floor,
            samples: 0,
            has_timed_prefill: false,
            error: PRIOR_ERROR,
            bias: 0.0,
            step_tokens: PRIOR_STEP_TOKENS,
            tokens_per_chunk: 1.0,
            opening_steps: OPENING_STEPS,
        }
    }

    /// Starts from stored figures, each forced into the range that could have been learnt.
    pub fn restored(
        weights: [f64; TERMS],
        samples: u32,
        error: f64,
        step_tokens: f64,
        tokens_per_chunk: f64,
    ) -> Self {
        /// Weights from this many samples are trusted to within this share, which is loose enough
        /// to notice a changed machine soon. Those from fewer may be off by their whole size.
        const SAMPLES_TO_TRUST: u32 = 50;
        const TRUSTED_UNCERTAINTY: f64 = 0.15;
        /// A stored error of zero would claim perfect predictions.
        const MIN_ERROR: f64 = 0.02;
        /// More than any engine prefills in a step.
        const MAX_STEP_TOKENS: f64 = 1e6;

        // Unlike `clamp`, this turns NaN into `least`.
        let bounded = |value: f64, least: f64, most: f64| value.max(least).min(most);
        Self {
            samples,
            error: bounded(error, MIN_ERROR, 1.0),
            step_tokens: bounded(step_tokens, MIN_STEP_TOKENS, MAX_STEP_TOKENS),
            tokens_per_chunk: bounded(tokens_per_chunk, 1.0, MAX_TOKENS_PER_CHUNK),
            ..Self::new(weights, if samples < SAMPLES_TO_TRUST { 1.0 } else { TRUSTED_UNCERTAINTY })
        }
    }

    pub fn weights(&self) -> &[f64; TERMS] {
        self.regression.weights()
    }

    pub fn is_measured(&self) -> bool {
        self.samples > 0
    }

    pub fn seconds(&self, work: Work) -> f64 {
        self.regression.predict(&work.0)
    }

    /// In tokens a second, if some timing has shown it.
    pub fn prefill_rate(&self) -> Option<f64> {
        let seconds = self.seconds(Work::prefill(0, REFERENCE_TOKENS)).max(MICROSECOND);
        self.has_timed_prefill.then(|| f64::from(REFERENCE_TOKENS) / seconds)
    }

    /// Whether the prediction for `work` is too rough to hold a request for.
    pub fn is_uncertain_about(&self, work: Work) -> bool {
        /// The most standard deviation, as a share of the prediction. Following drift always
        /// leaves some, so more is accepted once there are [`MATURE_SAMPLES`].
        const MAX_DEVIATION: f64 = 1.0 / 3.0;
        const MAX_MATURE_DEVIATION: f64 = 2.0 / 3.0;
        const MATURE_SAMPLES: u32 = 100;
        let most = if self.samples < MATURE_SAMPLES { MAX_DEVIATION } else { MAX_MATURE_DEVIATION };
        self.regression.variance(&work.0).sqrt() >= most * self.seconds(work)
    }

    /// The decode steps that run between a request's dispatch and its first token.
    pub fn steps_to_first_token(&self, uncached: u32) -> f64 {
        self.opening_steps + self.steps_during_prefill(uncached)
    }

    pub fn steps_during_prefill(&self, uncached: u32) -> f64 {
        f64::from(uncached) / self.step_tokens * self.opening_steps / OPENING_STEPS
    }

    /// The time to the first token on a backend that runs nothing else.
    pub fn idle_ttft(&self, cached: u32, uncached: u32) -> f64 {
        let steps = Work::decode(self.steps_to_first_token(uncached), 0.0, 0.0);
        self.seconds(Work::REQUEST + Work::prefill(cached, uncached) + steps)
    }

    /// The decode step of a stream with `context` tokens that has the backend to itself.
    pub fn idle_step(&self, context: u32) -> f64 {
        self.idle_decode(1.0, context)
    }

    /// The same for `steps` steps.
    pub fn idle_decode(&self, steps: f64, context: u32) -> f64 {
        self.seconds(Work::decode(steps, 1.0, context.into()))
    }

    /// A first token that came sooner than a `step` cannot have waited for one. If the model
    /// assumed that it had, the step would be learnt too short.
    pub(super) fn learn_opening_steps(&mut self, step: Work, took: f64) {
        /// The moving average's gains. A wait of under a step is proof, so it counts for much. A
        /// longer one may have had other causes.
        const GAIN_ON_PROOF: f64 = 0.5;
        const GAIN: f64 = 0.05;
        let seen = (took / self.seconds(step).max(NANOSECOND)).min(OPENING_STEPS);
        let gain = if seen < self.opening_steps.min(1.0) { GAIN_ON_PROOF } else { GAIN };
        self.opening_steps += (seen - self.opening_steps) * gain;
    }

    pub(super) fn learn_first_token(&mut self, work: Work, took: f64) {
        /// The error is averaged over 5 samples at first, and over about 33 in the end.
        const MAX_GAIN: f64 = 0.2;
        const MIN_GAIN: f64 = 0.03;
        if self.is_measured() {
            let missed_by = (took / self.seconds(work).max(MICROSECOND) - 1.0).abs().min(1.0);
            let gain = (1.0 / f64::from(self.samples)).clamp(MIN_GAIN, MAX_GAIN);
            self.error += (missed_by - self.error) * gain;
        }
        self.learn(work, took);
    }

    pub(super) fn learn(&mut self, work: Work, took: f64) {
        /// Shorter times are below what the gateway can measure, and zero has no logarithm.
        const MIN_SECONDS: f64 = 1e-5;
        let took = took.max(MIN_SECONDS);
        if !self.is_measured() {
            // Engines differ a thousandfold, so the first sample scales the whole prior.
            let scale = took / self.seconds(work).max(MICROSECOND);
            *self = Self::new(PRIOR.map(|weight| weight * scale), PRIOR_UNCERTAINTY);
            // One sample cannot rule out that all of its time was fixed overhead.
            self.regression.drift(Work::REQUEST.scaled(took).0);
        }
        self.samples = self.samples.saturating_add(1);
        let predicted = self.seconds(work).max(MIN_SECONDS);
        self.drift(work, took / predicted);
        self.regression.observe(&work.0, took, self.noise(work, predicted, took));
        self.has_timed_prefill = self.has_timed_prefill || self.shows_prefill_rate(work, took);
    }

    /// Whether a timing is mostly the prefill of a long prompt, and the weights account for it.
    fn shows_prefill_rate(&self, work: Work, took: f64) -> bool {
        /// With fewer prompt tokens, a fixed delay passes for prefill too easily.
        const MIN_TOKENS: f64 = 256.0;
        /// Prefill must be this share of the time, and the whole prediction off by no more than this
        /// share. The rate is then right to within a factor of about two.
        const MIN_PREFILL_SHARE: f64 = 0.5;
        const MAX_ERROR: f64 = 0.25;

        let [_, tokens, depth, ..] = work.0;
        let prefill = self.seconds(Work([0.0, tokens, depth, 0.0, 0.0, 0.0]));
        tokens >= MIN_TOKENS
            && prefill >= MIN_PREFILL_SHARE * took
            && (self.seconds(work) - took).abs() <= MAX_ERROR * took
    }

    /// Makes old samples count for less, and for much less while predictions keep erring one way.
    /// `ratio` is the latest observed over predicted time.
    fn drift(&mut self, work: Work, ratio: f64) {
        /// How far each weight, and their common scale, may move between samples, as a share.
        const DRIFT: f64 = 0.01;
        /// The bias is averaged over this many samples, so a change shows within some ten.
        const BIAS_WINDOW: f64 = 8.0;
        /// A bias of up to about 10% is noise.
        const BIAS_TOLERANCE: f64 = 0.1;
        /// A change of speed mostly affects all weights alike, so each alone gets this share of it.
        const CHANGE_PER_WEIGHT: f64 = 0.5;

        self.bias += (ratio.clamp(1.0 / MAX_OUTLIER, MAX_OUTLIER).ln() - self.bias) / BIAS_WINDOW;
        let change = (self.bias.abs() - BIAS_TOLERANCE).max(0.0);
        let weights = *self.weights();
        self.regression.drift(std::array::from_fn(|term| {
            let is_in_sample = f64::from(work.0[term] > 0.0);
            (DRIFT + change * CHANGE_PER_WEIGHT)
                * weights[term].max(self.floor[term])
                * is_in_sample
        }));
        self.regression.drift_in_scale(DRIFT + change);
    }

    /// The standard deviation to assume for one sample, in seconds.
    fn noise(&self, work: Work, predicted: f64, took: f64) -> f64 {
        /// Bounds on the share of a timing that is noise, so none is fully trusted or ignored.
        const MIN_NOISE: f64 = 0.08;
        const MAX_NOISE: f64 = 0.3;
        /// An outlier is given enough noise to be this many standard deviations off, which bounds
        /// its pull on the weights.
        const OUTLIER_DEVIATIONS: f64 = 2.0;

        // A request arrives at a random point in a step, which matters most for short timings.
        let half_step = self.seconds(work.without_prefill()) / work.0[STEP].max(1.0) / 2.0;
        let usual = predicted * self.error.clamp(MIN_NOISE, MAX_NOISE) + half_step;
        let unexplained =
            ((took - predicted) / OUTLIER_DEVIATIONS).powi(2) - self.regression.variance(&work.0);
        usual.max(unexplained.max(0.0).sqrt())
    }

    /// A running stream got `steps` tokens while `uncached` prompt tokens were prefilled. A prompt
    /// that fits in one step says nothing of the step's size.
    pub(super) fn learn_step_tokens(&mut self, uncached: u32, steps: f64) {
        /// The gain of a geometric moving average, as step sizes span orders of magnitude.
        const GAIN: f64 = 0.1;
        /// A floor for the divisor: the stream may have got no token beyond the opening steps.
        const MIN_STEPS: f64 = 0.5;
        if f64::from(uncached) >= self.step_tokens.min(PRIOR_STEP_TOKENS) {
            let seen = f64::from(uncached) / (steps - OPENING_STEPS).max(MIN_STEPS);
            self.step_tokens *= (seen.max(MIN_STEP_TOKENS) / self.step_tokens).powf(GAIN);
        }
    }

    /// A reply of `tokens` came in `chunks`.
    pub(super) fn learn_chunk_size(&mut self, tokens: f64, chunks: u32) {
        /// In replies. It is short, as an engine chunks all of its replies alike.
        const WINDOW: f64 = 16.0;
        let seen = (tokens / f64::from(chunks.max(1))).clamp(1.0, MAX_TOKENS_PER_CHUNK);
        self.tokens_per_chunk += (seen - self.tokens_per_chunk) / WINDOW;
    }

    /// What was learnt may be out of date, so the next samples should count for much.
    pub fn mark_stale(&mut self) {
        /// The share by which the speed may have changed unseen.
        const POSSIBLE_CHANGE: f64 = 0.5;
        self.regression.drift_in_scale(POSSIBLE_CHANGE);
    }
}
