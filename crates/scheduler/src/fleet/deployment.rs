//! One model on one backend, and what has been learnt about it.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Endpoint, Moment};
use tailwise_prompt::Calibration;

use super::backend::Backend;
use super::lacks::Lacks;
use super::ledger::Ledger;
use crate::cache::{Bounds, CacheScale, CacheSize, PrefixIndex};
use crate::decision::Context;
use crate::id::BackendId;
use crate::model::{Completion, Performance, RecentWork, Speed, Timing};
use crate::request::Lack;

/// A model as one backend serves it, according to probes and the config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedModel {
    /// The backend's name for it.
    pub model: Arc<str>,
    pub context: Context,
    pub cache: CacheSize,
    /// The KV memory that running requests share, if running out of it makes them wait.
    pub kv_tokens: Option<u32>,
    /// The engine cuts a prompt that is too long instead of refusing it.
    pub truncates: bool,
    /// The engine sends nothing while the model writes a tool call.
    pub buffers_tool_calls: bool,
    /// The engine takes neither token ids nor a batch as a completion's prompt.
    pub text_prompts_only: bool,
    /// The endpoints that the engine does not have.
    pub lacks: &'static [Endpoint],
    /// A request would have to wait for the model to be loaded or woken.
    pub unloaded: bool,
    /// It counts towards the backend's [`ModelLimit`](crate::ModelLimit), unlike one that the server
    /// only forwards requests for.
    pub is_swappable: bool,
}

#[derive(Debug)]
pub(crate) struct Deployment {
    pub backend: BackendId,
    pub model: ServedModel,
    /// The backend no longer lists the model. What was learnt is kept in case it returns.
    pub withdrawn: bool,
    pub index: PrefixIndex,
    /// The prompt tokens of its running requests that are in the index.
    pub(super) running_tokens: u64,
    pub(super) cache_scale: CacheScale,
    pub performance: Performance,
    pub recent_work: RecentWork,
    /// Kept apart, since it stops when others need the room.
    pub recent_backfill: RecentWork,
    /// How it counts tokens. The pool's stands in until it has reported a count.
    pub(super) calibration: Option<Box<Calibration>>,
    pub(super) lacks: Lacks,
    /// The pool's count of dispatches when it was last chosen.
    pub last_used: u64,
    pub(super) last_started: Option<Moment>,
    /// A moving average of the time that it takes to load; zero until that is measured.
    pub(super) load_time: Duration,
    /// Set while its backend is another model's to use: about how many seconds that will last.
    pub swap_wait: Option<f64>,
}

impl Deployment {
    pub(super) fn new(backend: BackendId, model: ServedModel) -> Self {
        // A load balancer over several engines would not state a KV size.
        let is_one_engine = model.kv_tokens.is_some();
        Self {
            backend,
            model,
            withdrawn: false,
            index: PrefixIndex::default(),
            running_tokens: 0,
            cache_scale: CacheScale::AS_STATED,
            performance: Performance::new(is_one_engine),
            recent_work: RecentWork::default(),
            recent_backfill: RecentWork::default(),
            calibration: None,
            lacks: Lacks::default(),
            last_used: 0,
            last_started: None,
            load_time: Duration::ZERO,
            swap_wait: None,
        }
    }

    pub fn speed(&self) -> &Speed {
        &self.performance.speed
    }

    pub(super) fn update(&mut self, model: ServedModel) {
        let has_lost_cache =
            model.model != self.model.model || (model.unloaded && !self.model.unloaded);
        if has_lost_cache {
            self.index = PrefixIndex::default();
        }
        self.model = model;
        self.withdrawn = false;
    }

    pub(super) fn unload(&mut self) {
        (self.model.unloaded, self.index) = (true, PrefixIndex::default());
    }

    /// The engine's process may have been replaced: its cache is empty, and its flags may differ.
    pub(super) fn restarted(&mut self) {
        self.index = PrefixIndex::default();
        self.lacks = Lacks::default();
        self.performance.speed.mark_stale();
    }

    /// Whether it can count a prompt's tokens without loading the model.
    pub(super) fn can_count(&self, now: Moment) -> bool {
        !self.model.unloaded
            && !self.model.lacks.contains(&Endpoint::CountTokens)
            && !self.lacks.contains(now, Lack::Endpoint(Endpoint::CountTokens))
    }

    pub(super) fn cache_tokens(&self) -> Option<u64> {
        self.cache_scale.tokens(self.model.cache)
    }

    /// The tokens that running requests leave of `share` of the KV memory; infinite if its size is
    /// unknown.
    pub fn kv_free(&self, ledger: &Ledger, share: f64) -> f64 {
        let Some(stated) = self.model.kv_tokens else { return f64::INFINITY };
        self.real_size(stated) * share - self.kv_used(ledger)
    }

    /// The tokens that running requests hold on its backend, under any model name.
    pub fn kv_used(&self, ledger: &Ledger) -> f64 {
        // Without a prefix cache, requests share no memory.
        let has_cache = self.model.cache != CacheSize::Tokens(0);
        let shared = self.running_tokens.saturating_sub(self.index.pinned_tokens());
        ledger.context() - if has_cache { shared as f64 } else { 0.0 }
    }

    /// How many tokens of conversations it can keep cached, unless that is only presumed.
    pub fn memory(&self, backends: &[Backend]) -> Option<f64> {
        /// llama.cpp also keeps prompts in 8 GiB of host memory, which is this many tokens of an 8B
        /// model. Hits there raise the size that is learnt, so a larger cache is found step by step.
        const BEYOND_SLOTS: f64 = 65_536.0;

        match self.model.cache {
            CacheSize::Tokens(0) => None,
            CacheSize::PRESUMED if self.model.kv_tokens.is_none() => None,
            CacheSize::Tokens(stated) if self.model.kv_tokens.is_none() => {
                Some(self.real_size(stated) + BEYOND_SLOTS)
            }
            // Outside requests take their share of it, as far as missed hits bear that out.
            CacheSize::Tokens(stated) => {
                let own_share = 1.0 - backends[self.backend.0].outside_share.get();
                Some(f64::from(stated) * self.cache_scale.get().max(own_share))
            }
            CacheSize::PerSlot => {
                let slots = backends[self.backend.0].parallelism.slots()?;
                Some(f64::from(slots) * f64::from(self.model.context.known()?))
            }
        }
    }

    /// A cache that holds more than was stated shows that there is more memory.
    fn real_size(&self, stated: u32) -> f64 {
        f64::from(stated) * self.cache_scale.get().max(1.0)
    }

    /// `blocks` is the gateway's own limit on the index.
    pub(super) fn index_bounds(&self, backend: &Backend, blocks: usize) -> Bounds {
        match self.cache_tokens() {
            Some(0) => Bounds { tokens: 0, prompts: 0, blocks },
            // Replies under way take memory from the cache.
            Some(tokens) => Bounds {
                tokens: tokens.saturating_sub(backend.ledger.output_tokens()),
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

    /// Learns its speed and the size of its cache.
    pub(super) fn learn(&mut self, completion: &Completion<'_>) {
        let cached = self.performance.learn_completion(completion);
        let Timing { prompt_tokens, expected_cached, .. } = *completion.timing;
        self.cache_scale.learn(
            self.model.cache,
            &self.index,
            prompt_tokens,
            expected_cached,
            cached,
        );
        if completion.served.cached_tokens.is_none() {
            self.cache_scale.recover();
        }
    }
}
