//! One model on one backend, and what has been learnt about it.

mod first_token;
mod lacks;

use tailwise_core::Moment;
use tailwise_prompt::Calibration;

use crate::backend::Backend;
use crate::belief::{Belief, Bounds};
use crate::ledger::{Ledger, Meanwhile, Run};
use crate::prefills::Prefills;
use crate::slowdown::Slowdown;
use crate::speed::{Speed, Work};
use crate::usage::Usage;
use crate::{BackendId, CacheSize, Offer, Request, Served};
pub(crate) use first_token::Luck;
use lacks::Lacks;

const SAMPLES_TO_SETTLE: u32 = 200;
/// A reply that lasts under this share of the wait for it was ready before it began.
const INSTANT: f64 = 0.01;
const HELD_BACK_MEMORY: u32 = 16;
/// How far a cache may turn out to be from its stated size, and by how much one surprise moves it.
pub(crate) const CACHE_SCALES: (f64, f64) = (0.1, 16.0);
const CACHE_STEP: f64 = 1.08;
/// Block sizes and templates explain a smaller difference in cached tokens.
const CACHE_SURPRISE_TOKENS: u32 = 512;

#[derive(Debug)]
pub(crate) struct Replica {
    pub backend: BackendId,
    pub offer: Offer,
    /// The backend no longer lists the model. What was learnt is kept for its return.
    pub withdrawn: bool,
    pub belief: Belief,
    /// The cache's real size over its stated one.
    pub cache_scale: f64,
    pub speed: Speed,
    pub prefills: Prefills,
    pub slowdown: Slowdown,
    pub usage: Usage,
    /// `None` until it has reported usage; the pool's stands in.
    pub calibration: Option<Box<Calibration>>,
    /// The pool's dispatch count when it was last chosen.
    pub last_used: u64,
    pub lacks: Lacks,
    pub luck: Luck,
    /// For how many more replies it is expected that one may be held back.
    may_hold_back: u32,
}

/// A run that has ended well.
pub(crate) struct Lesson<'a> {
    pub now: Moment,
    pub run: &'a Run,
    pub served: Served,
    pub meanwhile: Meanwhile,
}

impl Lesson<'_> {
    /// All of its tokens came at once, so its first says nothing of when the engine began.
    pub fn was_held_back(&self) -> bool {
        let is_instant = |first: Moment| {
            self.now.seconds_after(first) < INSTANT * first.seconds_after(self.run.started)
        };
        self.served.output_tokens.is_some_and(|tokens| tokens > 4)
            && self.run.seen.first_token.is_some_and(is_instant)
    }
}

impl Replica {
    pub fn new(backend: BackendId, offer: Offer) -> Self {
        Self {
            backend,
            prefills: Prefills::of(&offer),
            offer,
            withdrawn: false,
            belief: Belief::default(),
            cache_scale: 1.0,
            speed: Speed::default(),
            slowdown: Slowdown::default(),
            usage: Usage::default(),
            calibration: None,
            last_used: 0,
            lacks: Lacks::default(),
            luck: Luck::USUAL,
            may_hold_back: 0,
        }
    }

    pub fn update(&mut self, offer: Offer) {
        if offer.model != self.offer.model || (offer.unloaded && !self.offer.unloaded) {
            self.belief = Belief::default();
        }
        self.offer = offer;
        self.withdrawn = false;
    }

    /// The process may have been replaced: its cache is empty, and its flags may differ.
    pub fn restarted(&mut self) {
        self.belief = Belief::default();
        self.lacks = Lacks::default();
        self.speed.doubt();
    }

    pub fn cache_tokens(&self) -> Option<u64> {
        match self.offer.cache {
            CacheSize::Tokens(tokens) => Some((f64::from(tokens) * self.cache_scale) as u64),
            CacheSize::PerSlot => None,
        }
    }

    /// What running requests leave of `share` of the KV memory; infinite if its size is unknown.
    pub fn kv_free(&self, ledger: &Ledger, share: f64) -> f64 {
        let Some(stated) = self.offer.kv_tokens else { return f64::INFINITY };
        let used = match self.offer.cache {
            CacheSize::Tokens(0) => ledger.context(),
            _ => (self.belief.pinned_tokens() + ledger.output_tokens) as f64,
        };
        // A cache that holds more than was stated proves more memory.
        f64::from(stated) * self.cache_scale.max(1.0) * share - used
    }

    pub fn bounds(&self, backend: &Backend, blocks: usize) -> Bounds {
        match self.cache_tokens() {
            Some(0) => Bounds { tokens: 0, prompts: 0, blocks },
            // Replies under way take memory from the cache.
            Some(tokens) => Bounds {
                tokens: tokens.saturating_sub(backend.ledger.output_tokens),
                prompts: u64::MAX,
                blocks,
            },
            None => Bounds {
                tokens: u64::MAX,
                prompts: backend.parallelism.slots().unwrap_or(1).into(),
                blocks,
            },
        }
    }

    /// Until streams have begun to end, those that run are all there is to learn from.
    pub fn learn_from_running(&mut self, run: &Run, meanwhile: Meanwhile) {
        if self.speed.is_measured() && self.speed.samples < SAMPLES_TO_SETTLE {
            let steps = f64::from(run.progress.get() - 1) * self.speed.tokens_per_chunk;
            self.speed.learn(meanwhile.work(steps, &self.prefills), meanwhile.seconds);
        }
    }

    pub fn learn(&mut self, lesson: &Lesson<'_>) {
        let Lesson { run, served, meanwhile, .. } = *lesson;
        let steps = f64::from(served.output_tokens.unwrap_or(0).saturating_sub(1));
        let decode = meanwhile.work(steps, &self.prefills);
        let likely_cached =
            run.seen.likely_cached.unwrap_or_else(|| self.learn_wait_at_end(lesson, decode));
        self.learn_cache_size(run, served.cached_tokens.unwrap_or(likely_cached));
        let was_held_back = lesson.was_held_back();
        self.may_hold_back =
            if was_held_back { HELD_BACK_MEMORY } else { self.may_hold_back.saturating_sub(1) };
        let is_timed = self.speed.is_measured() && steps >= 4.0 && !was_held_back;
        if let Some(took) = served.decode_time.filter(|_| is_timed) {
            self.slowdown.observe(&self.speed, decode, took.as_secs_f64());
            self.speed.learn(decode, took.as_secs_f64());
            let per_chunk = ((steps + 1.0) / f64::from(run.progress.get().max(1))).clamp(1.0, 16.0);
            self.speed.tokens_per_chunk += (per_chunk - self.speed.tokens_per_chunk) / 16.0;
        }
    }

    fn learn_cache_size(&mut self, run: &Run, cached: u32) {
        let believed = run.overlap.tokens;
        if cached.abs_diff(believed) < CACHE_SURPRISE_TOKENS.max(run.prompt_tokens / 8) {
            return;
        }
        // Size explains a surprise only if the belief is about full.
        let is_full = self.cache_tokens().is_some_and(|size| self.belief.tokens() > size / 2);
        let step = match cached > believed {
            true if self.belief.has_evicted && is_full => CACHE_STEP,
            false if cached < believed / 2 => 1.0 / CACHE_STEP,
            _ => 1.0,
        };
        self.cache_scale = (self.cache_scale * step).clamp(CACHE_SCALES.0, CACHE_SCALES.1);
    }

    /// Proof of parallelism that needs no stream: this run overtook older ones, or ended too
    /// soon after another to have started only then.
    pub fn ran_beside(&self, lesson: &Lesson<'_>, backend: &Backend) -> u32 {
        let Lesson { now, run, served, .. } = *lesson;
        let alone =
            Work::decode(served.output_tokens.unwrap_or(0).into(), 1.0, run.prompt_tokens.into());
        let too_soon = self.speed.is_measured()
            && !run.streams
            && run.started < backend.last_finish
            && now.seconds_after(backend.last_finish) < self.speed.seconds(alone) / 4.0;
        backend.runs_started_before(run.started).max(if too_soon { run.seen.batch.0 } else { 0 })
    }

    pub fn learn_count(&mut self, pool: &mut Calibration, request: &Request, reported: u32) {
        let own = self.calibration.get_or_insert_with(|| Box::new(pool.as_prior()));
        own.learn(&request.prompt, reported);
        pool.learn(&request.prompt, reported);
    }
}
