//! Turns the timings of requests into samples of a deployment's speed.
//!
//! A timing misleads if the request queued in the engine, hit a cache that the gateway did not
//! expect it to, or had its reply buffered. This file decides which timings count, and for what work.

use tailwise_core::Moment;

use super::prefill_mode::PrefillMode;
use super::slowdown::Slowdown;
use super::speed::{Speed, Work};
use crate::request::Served;

/// Up to this many samples, predictions are too rough to infer a cache hit or miss from a time.
const SAMPLES_TO_INFER_CACHING: u32 = 20;
/// A prefill must take this many times as long as a cache hit for the two to be told apart.
const MIN_MISS_TO_HIT: f64 = 2.0;
/// A reply with fewer decode steps than this is too short to time.
const MIN_DECODE_STEPS: u32 = 4;
/// How many very quick prefills in a row pass for cache hits, on an engine that does not report its
/// hits. After that, it is the engine that has become faster.
const UNREPORTED_HITS: u32 = 4;

/// What has been measured of one attempt so far.
#[derive(Debug, Default)]
pub(crate) struct Timing {
    pub started: Moment,
    pub prompt_tokens: u32,
    /// The prompt tokens that the prefix index expected the engine to have cached.
    pub expected_cached: u32,
    /// It had a slot and a loaded model, so its times tell the engine's speed.
    pub is_representative: bool,
    /// Other requests' prefill that was still to do at its start.
    pub prefill_ahead: Work,
    /// The batch that it joined: its requests, and their tokens.
    pub batch_size: u32,
    pub batch_context: f64,
    pub first_token: Option<Moment>,
    /// The chunks that another stream got between this one's start and its first token.
    pub chunks_during_prefill: Option<u32>,
    /// The cached tokens that its TTFT suggests. It is set once the TTFT has been learnt from.
    pub inferred_cached: Option<u32>,
}

impl Timing {
    pub fn prefill(&self) -> Work {
        Work::prefill(self.expected_cached, self.prompt_tokens - self.expected_cached)
    }

    fn batch_steps(&self, steps: f64) -> Work {
        Work::decode(steps, self.batch_size.into(), self.batch_context)
    }
}

/// What an engine did while one request decoded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DecodePeriod {
    pub seconds: f64,
    pub mean_step: Work,
    /// Of other requests.
    pub prefill: Work,
}

/// An attempt that was served whole.
pub(crate) struct Completion<'a> {
    pub ended: Moment,
    pub timing: &'a Timing,
    pub served: Served,
    pub chunks: u32,
    pub decode: DecodePeriod,
}

impl Completion<'_> {
    /// Whether all of its tokens came at once. Its first then says nothing of when the engine began.
    pub fn was_buffered(&self) -> bool {
        /// No engine decodes a reply in under this share of its TTFT.
        const INSTANT: f64 = 0.01;
        let is_instant = |first: Moment| {
            self.ended.seconds_after(first) < INSTANT * first.seconds_after(self.timing.started)
        };
        self.served.output_tokens.is_some_and(|tokens| tokens > MIN_DECODE_STEPS)
            && self.timing.first_token.is_some_and(is_instant)
    }
}

/// The time from an attempt's start to its first output, in which the engine prefilled the prompt
/// and then did `decode`. That is nothing for a stream, and the whole reply otherwise.
#[derive(Clone, Copy)]
struct Wait<'a> {
    timing: &'a Timing,
    took: f64,
    decode: Work,
}

impl<'a> Wait<'a> {
    fn until(end: Moment, timing: &'a Timing, decode: Work) -> Self {
        Self { timing, took: end.seconds_after(timing.started), decode }
    }
}

/// All that is learnt from one deployment's timings.
#[derive(Debug)]
pub(crate) struct Performance {
    pub speed: Speed,
    pub prefill_mode: PrefillMode,
    pub slowdown: Slowdown,
    /// How many more very quick prefills pass for cache hits.
    unreported_hits_left: u32,
    /// For how many more replies a first token is suspected of having been buffered.
    buffering_suspected_for: u32,
}

impl Performance {
    pub fn new(is_one_engine: bool) -> Self {
        Self {
            speed: Speed::default(),
            prefill_mode: PrefillMode::new(is_one_engine),
            slowdown: Slowdown::default(),
            unreported_hits_left: UNREPORTED_HITS,
            buffering_suspected_for: 0,
        }
    }

    /// Starts from the speed that an earlier gateway process learnt.
    pub fn restore(&mut self, speed: Speed) {
        /// The engine still caches what that process sent: about this many long prompts.
        const UNREPORTED_HITS_AFTER_RESTART: u32 = 64;
        self.speed = speed;
        self.unreported_hits_left = UNREPORTED_HITS_AFTER_RESTART;
    }

    /// The seconds for which a prefill holds up other replies, or zero if that is only a guess.
    pub fn interference(&self, cached: u32, uncached: u32) -> f64 {
        let work = self.prefill_mode.blocking(Work::prefill(cached, uncached));
        if self.speed.has_timed_prefill { self.speed.seconds(work) } else { 0.0 }
    }

    /// The prefill rate, once it is sure enough to tell a cache hit from a quick engine.
    pub fn settled_prefill_rate(&self) -> Option<f64> {
        self.speed.prefill_rate().filter(|_| self.speed.samples > SAMPLES_TO_INFER_CACHING)
    }

    /// Learns from a stream's TTFT at once, so that a cold start is short. A stream that may have
    /// been buffered, or may be an unexpected cache hit, is left until its end, which will tell.
    pub fn learn_first_token(&mut self, now: Moment, timing: &mut Timing) {
        let wait = Wait::until(now, timing, Work::default());
        if self.buffering_suspected_for > 0 || self.is_too_quick(wait) == Some(true) {
            return;
        }
        let cached = self.learn_wait(wait, None);
        timing.inferred_cached = Some(cached);
        if let Some(chunks) = timing.chunks_during_prefill.filter(|_| timing.is_representative) {
            let steps = f64::from(chunks) * self.speed.tokens_per_chunk;
            self.speed.learn_step_tokens(timing.prompt_tokens.saturating_sub(cached), steps);
        }
    }

    /// Learns from a stream that has got `chunks` and still runs. After a cold start, no stream
    /// has ended yet, so those that run are the only source of the decode speed.
    pub fn learn_running(&mut self, chunks: u32, period: DecodePeriod) {
        /// By this many samples, streams that have ended supply enough.
        const COLD_START_SAMPLES: u32 = 200;
        if self.speed.is_measured() && self.speed.samples < COLD_START_SAMPLES {
            let steps = f64::from(chunks - 1) * self.speed.tokens_per_chunk;
            self.speed.learn(self.decode_work(period, steps), period.seconds);
        }
    }

    /// Returns the prompt tokens that were cached, as reported or as the time suggests.
    pub fn learn_completion(&mut self, completion: &Completion<'_>) -> u32 {
        /// In replies. An engine that buffered one, as for a tool call, is likely to do it again.
        const BUFFERING_MEMORY: u32 = 16;

        let Completion { ended, timing, served, chunks, .. } = *completion;
        let steps = served.output_tokens.unwrap_or(0).saturating_sub(1);
        let decode = self.decode_work(completion.decode, steps.into());
        let was_buffered = completion.was_buffered();
        let inferred_cached = timing.inferred_cached.unwrap_or_else(|| {
            let wait = match timing.first_token.filter(|_| !was_buffered) {
                Some(first_token) => Wait::until(first_token, timing, Work::default()),
                None => Wait::until(ended, timing, decode),
            };
            self.learn_wait(wait, served.cached_tokens)
        });
        self.buffering_suspected_for = if was_buffered {
            BUFFERING_MEMORY
        } else {
            self.buffering_suspected_for.saturating_sub(1)
        };
        let is_timed = self.speed.is_measured() && steps >= MIN_DECODE_STEPS && !was_buffered;
        if let Some(took) = served.decode_time.filter(|_| is_timed) {
            self.slowdown.observe(&self.speed, decode, took.as_secs_f64());
            self.speed.learn(decode, took.as_secs_f64());
            self.speed.learn_chunk_size(f64::from(steps) + 1.0, chunks);
        }
        served.cached_tokens.unwrap_or(inferred_cached)
    }

    /// Returns the prompt tokens that were cached: those `reported`, or else as the time suggests.
    fn learn_wait(&mut self, wait: Wait<'_>, reported: Option<u32>) -> u32 {
        let Wait { timing, took, .. } = wait;
        let cached = reported
            .unwrap_or_else(|| if self.looks_like_miss(wait) { 0 } else { timing.expected_cached });
        let is_unreported_hit = reported.is_none() && self.passes_for_hit(wait);
        if timing.is_representative && !is_unreported_hit {
            let work = self.learn_scheduling(wait, cached);
            self.slowdown.observe(&self.speed, work, took);
            self.speed.learn_first_token(work, took);
        }
        cached
    }

    /// Learns what a new request waits for in the engine: decode steps, and other prefills. Returns
    /// the work that this wait was for.
    fn learn_scheduling(&mut self, wait: Wait<'_>, cached: u32) -> Work {
        /// With fewer samples there is no prediction to compare a time with.
        const SAMPLES_TO_COMPARE: u32 = 2;
        /// With fewer samples, each one still moves the weights far.
        const SAMPLES_TO_SETTLE: u32 = 60;

        let Wait { timing, took, .. } = wait;
        if self.speed.samples < SAMPLES_TO_COMPARE {
            return self.work(wait, cached);
        }
        if wait.decode == Work::default() {
            self.speed.learn_opening_steps(timing.batch_steps(1.0), took);
        }
        let own_work = self.work(wait, cached) - self.prefill_mode.blocking(timing.prefill_ahead);
        let [alone, ahead] = [own_work, timing.prefill_ahead].map(|work| self.speed.seconds(work));
        // While the mode is in question, the time is put down to whichever mode it is nearer to.
        // Otherwise the weights would bend to fit the wrong mode, and then seem to confirm it.
        let is_untested = self.prefill_mode.is_test_due() && self.speed.samples < SAMPLES_TO_SETTLE;
        let looks_concurrent =
            (is_untested || self.prefill_mode.is_uncertain()) && took < alone + ahead / 2.0;
        self.prefill_mode.observe(took, alone, ahead, self.speed.error);
        if looks_concurrent { own_work } else { self.work(wait, cached) }
    }

    /// Whether the time is nearer to that of a cache miss than to that of the expected hit.
    fn looks_like_miss(&self, wait: Wait<'_>) -> bool {
        /// A wait of over this many times a miss's had some other cause.
        const MAX_SLOWNESS: f64 = 1.5;
        let Wait { timing, took, .. } = wait;
        let [hit, miss] =
            [timing.expected_cached, 0].map(|cached| self.speed.seconds(self.work(wait, cached)));
        self.can_infer_caching(timing)
            && miss > MIN_MISS_TO_HIT * hit
            && took > (hit + miss) / 2.0
            && took < MAX_SLOWNESS * miss
    }

    /// Whether to put the time down to a cache hit that was neither expected nor reported.
    fn passes_for_hit(&mut self, wait: Wait<'_>) -> bool {
        let Some(is_too_quick) = self.is_too_quick(wait) else { return false };
        let passes = is_too_quick && self.unreported_hits_left > 0;
        let least = if is_too_quick { 0 } else { UNREPORTED_HITS };
        self.unreported_hits_left = self.unreported_hits_left.saturating_sub(1).max(least);
        passes
    }

    /// Whether the time is nearer to that of a wholly cached prompt than to that of the expected
    /// prefill. `None` if the two cannot be told apart.
    fn is_too_quick(&self, wait: Wait<'_>) -> Option<bool> {
        let Wait { timing, took, .. } = wait;
        let expected = self.work(wait, timing.expected_cached);
        let whole_hit = self.speed.seconds(self.work(wait, timing.prompt_tokens));
        let prefill = self.speed.seconds(expected) - whole_hit;
        (self.can_infer_caching(timing) && prefill >= MIN_MISS_TO_HIT * whole_hit)
            .then(|| took < whole_hit + prefill / 2.0 && !self.speed.is_uncertain_about(expected))
    }

    fn can_infer_caching(&self, timing: &Timing) -> bool {
        timing.is_representative && self.speed.samples > SAMPLES_TO_INFER_CACHING
    }

    /// The engine's work during a wait, if it had `cached` tokens of the prompt.
    fn work(&self, Wait { timing, decode, .. }: Wait<'_>, cached: u32) -> Work {
        let uncached = timing.prompt_tokens.saturating_sub(cached);
        let steps = timing.batch_steps(self.speed.steps_to_first_token(uncached));
        let ahead = self.prefill_mode.blocking(timing.prefill_ahead);
        Work::REQUEST + ahead + Work::prefill(cached, uncached) + steps + decode
    }

    /// The engine's work during a period of `steps` decode steps.
    fn decode_work(&self, period: DecodePeriod, steps: f64) -> Work {
        period.mean_step.scaled(steps) + self.prefill_mode.blocking(period.prefill)
    }
}
