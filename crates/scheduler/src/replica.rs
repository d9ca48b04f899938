//! One model on one backend, and what has been learnt about it.

use std::time::Duration;

use tailwise_core::{Endpoint, Moment};
use tailwise_prompt::Calibration;

use crate::backend::{Backend, Run};
use crate::belief::{Belief, Bounds};
use crate::speed::{Speed, Work};
use crate::{BackendId, CacheSize, Offer, Request, Served};

/// How long an endpoint that was refused is avoided.
const UNSUPPORTED_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Replica {
    pub backend: BackendId,
    pub offer: Offer,
    /// The backend no longer lists the model. What was learnt is kept for its return.
    pub withdrawn: bool,
    pub belief: Belief,
    pub speed: Speed,
    /// `None` until it has reported usage; the pool's stands in.
    pub calibration: Option<Box<Calibration>>,
    /// The pool's dispatch count when it was last chosen.
    pub last_used: u64,
    unsupported_until: [Moment; Endpoint::ALL.len()],
}

impl Replica {
    pub fn new(backend: BackendId, offer: Offer) -> Self {
        Self {
            backend,
            offer,
            withdrawn: false,
            belief: Belief::default(),
            speed: Speed::default(),
            calibration: None,
            last_used: 0,
            unsupported_until: Default::default(),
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
        self.unsupported_until = Default::default();
        self.speed.doubt();
    }

    pub fn refused(&mut self, now: Moment, endpoint: Endpoint) {
        self.unsupported_until[endpoint as usize] = now + UNSUPPORTED_PAUSE;
    }

    pub fn lately_refused(&self, now: Moment, endpoint: Endpoint) -> bool {
        now < self.unsupported_until[endpoint as usize]
    }

    pub fn bounds(&self, backend: &Backend, blocks: usize) -> Bounds {
        match self.offer.cache {
            CacheSize::Tokens(0) => Bounds { tokens: 0, prompts: 0, blocks },
            CacheSize::Tokens(tokens) => {
                Bounds { tokens: tokens.into(), prompts: u64::MAX, blocks }
            }
            CacheSize::PerSlot => {
                let prompts = backend.parallelism.slots().unwrap_or(1).into();
                Bounds { tokens: u64::MAX, prompts, blocks }
            }
        }
    }

    pub fn learn_speed(&mut self, now: Moment, run: &Run, served: Served, neighbours_now: u32) {
        let cached = served.cached_tokens.unwrap_or(run.overlap.tokens);
        let uncached = served.prompt_tokens.unwrap_or(run.prompt_tokens).saturating_sub(cached);
        let steps = Work {
            uncached_tokens: None,
            output_tokens: served.output_tokens.unwrap_or(0).saturating_sub(1),
            neighbours: f64::from(run.neighbours + neighbours_now) / 2.0,
        };
        if run.unhindered {
            let work = match run.first_token {
                Some(_) => Work::prefill(uncached),
                None => Work { uncached_tokens: Some(uncached), ..steps },
            };
            self.speed.learn(work, run.first_token.unwrap_or(now).since(run.started));
        }
        if let Some(took) =
            served.decode_time.filter(|_| self.speed.measured && steps.output_tokens > 0)
        {
            self.speed.learn(steps, took);
        }
    }

    /// Proof of parallelism that needs no stream: this run overtook older ones, or ended too
    /// soon after another to have started only then.
    pub fn ran_beside(&self, now: Moment, run: &Run, served: Served, backend: &Backend) -> u32 {
        let alone = Work { output_tokens: served.output_tokens.unwrap_or(0), ..Work::default() };
        let too_soon = self.speed.measured
            && !run.streams
            && run.started < backend.last_finish
            && now.since(backend.last_finish) < self.speed.time(alone) / 4;
        backend.runs_started_before(run.started).max(if too_soon { run.neighbours } else { 0 })
    }

    pub fn learn_count(&mut self, pool: &mut Calibration, request: &Request, reported: u32) {
        let own = self.calibration.get_or_insert_with(|| Box::new(pool.as_prior()));
        own.learn(&request.prompt, reported);
        pool.learn(&request.prompt, reported);
    }
}
