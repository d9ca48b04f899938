//! Keeps a tenant from seeing that another's prompt was cached, on an engine that takes no salt.
//!
//! The reply loses its counts of cache hits, and comes no sooner than it would with only the
//! tenant's own prefixes cached. That needs no knowledge of what other tenants have sent, so it
//! holds across restarts and replicas.
//!
//! A prefill also holds a slot and stalls the engine's other replies, and a tenant could watch for
//! that. So every request keeps its slot until its reply is passed on, and its tenant's other
//! replies from that backend stall for its predicted prefill. Doing that only for likely hits would
//! mark them out, and a prompt can be written so that the gateway does not see a hit coming.

mod masked;
mod shared_cache;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tailwise_core::{EngineKind, Record};
use tailwise_engines::quirks;
use tailwise_protocol::WholeReply;
use tailwise_scheduler::TenantId;

use super::answer::Answer;
use super::attempt::Attempt;
use crate::request::Charge;
use crate::tenants::Meter;
pub(super) use masked::Masked;
pub(super) use shared_cache::SharedCaches;
use shared_cache::{SharedCache, StallPart};

/// A smaller share of a prompt makes little difference to its time.
const MIN_SHARE_OF_PROMPT: f32 = 0.1;

/// How one attempt's reply is to hide cache hits.
#[derive(Clone)]
pub(super) struct Mask {
    /// Such a hit would be learnt as a quick prefill, and shorten the delay that is to hide it.
    pub may_hit_anothers_prefix: bool,
    /// How much of the prompt its tenant's own earlier requests should have left cached.
    pub own_cached_tokens: u32,
    cache: Arc<SharedCache>,
    tenant: TenantId,
    stall: Arc<StallPart>,
    /// The prefill time that hits had saved its tenant when it was sent.
    saved_before: Duration,
    /// The time of one decode step.
    step: Duration,
    /// How much later the client gets the reply.
    delay: Duration,
    /// It holds nothing. The reply's delayed parts are charged to the same tenant.
    charge: Arc<Charge>,
    /// How long other requests' stalls have paused the reply since it began, in microseconds.
    paused: Arc<AtomicU64>,
    /// The request's, which charges each part of the reply when it is passed on.
    meter: Option<Arc<Meter>>,
}

impl Mask {
    /// For an attempt that is about to be sent. `None` if it has nothing to hide, or a salt keeps
    /// its prompt apart.
    pub fn begin(
        caches: &SharedCaches,
        attempt: &Attempt<'_>,
        meter: &Option<Arc<Meter>>,
    ) -> Option<Self> {
        let Attempt { caller, backend, call, placement, .. } = attempt;
        let engine = caller.snapshot.tenants.has_several_caches.then(|| backend.engine())?;
        if !call.endpoint.generates() || quirks(engine).takes_cache_salt.contains(&call.endpoint) {
            return None;
        }
        let (cache, tenant, predicted) =
            (caches.of(backend.identity), caller.id(), placement.prediction);
        let own_cached = predicted.cached_tokens as f32 / predicted.prompt_tokens.max(1) as f32;
        // A provider serves requests on many machines, so one does not stall another.
        let stall =
            if engine == EngineKind::Hosted { Duration::ZERO } else { placement.interference };
        Some(Self {
            may_hit_anothers_prefix: cache.share_sent_by_others(&call.prompt)
                > own_cached + MIN_SHARE_OF_PROMPT,
            own_cached_tokens: predicted.cached_tokens,
            stall: cache.stall_for(tenant, stall.min(attempt.limits().first_token_timeout)).into(),
            saved_before: cache.stall_of(tenant).map_or(Duration::ZERO, |stall| stall.saved),
            cache,
            tenant,
            step: placement.idle_step,
            delay: Duration::ZERO,
            charge: call.charge.another().into(),
            paused: Arc::default(),
            meter: meter.clone(),
        })
    }

    /// Sets the delay from the attempt's answer. `None` for an error, which had no prefill to hide.
    pub fn fit(
        mut self,
        attempt: &Attempt<'_>,
        answer: Option<&Answer>,
        took: Duration,
    ) -> Option<Self> {
        let Attempt { placement, .. } = attempt;
        // Under load a miss would take longer than on an idle backend. Predictions of load are
        // rough, so only a likely hit is made to wait for one.
        let under_load =
            if self.may_hit_anothers_prefix { placement.prediction.ttft } else { Duration::ZERO };
        // A miss would have added no more than its own prefill to whatever it waited for.
        let under_load = under_load.min(took + placement.idle_prefill);
        let first_token = under_load.max(self.stall.wait + placement.idle_prefill);
        let (own_delay, stalled) = match answer {
            Some(Answer::Streamed(_)) => (first_token.saturating_sub(took), Duration::ZERO),
            Some(Answer::Whole(response)) => {
                let saved = self.cache.stall_of(self.tenant).map(|stall| stall.saved);
                let stalled = saved.unwrap_or_default().saturating_sub(self.saved_before);
                let is_behind_another = !self.stall.wait.is_zero();
                (
                    delay_of_whole(attempt, response.body(), first_token, took, is_behind_another),
                    stalled,
                )
            }
            _ => {
                Arc::into_inner(self.stall)?.withdraw();
                return None;
            }
        };
        self.cache.add_saved(self.tenant, own_delay.min(self.stall.length));
        let longest = attempt.limits().first_token_timeout.saturating_sub(took);
        self.delay = own_delay.saturating_add(stalled).min(longest);
        Some(self)
    }

    /// Makes the record's times those that the client saw.
    pub fn add_delays_to(&self, record: &mut Record, replies: u32) {
        let paused = Duration::from_micros(self.paused.load(Ordering::Relaxed));
        let later_tokens =
            record.output_tokens.map_or(0, |count| (count.tokens / replies).saturating_sub(1));
        record.ttft = record.ttft.map(|ttft| ttft + self.delay);
        record.tpot = record.tpot.map(|tpot| tpot + paused / later_tokens.max(1));
        record.e2e += self.delay + paused;
    }
}

fn delay_of_whole(
    attempt: &Attempt<'_>,
    whole: &WholeReply,
    first_token: Duration,
    took: Duration,
    is_behind_another: bool,
) -> Duration {
    let Attempt { placement, .. } = attempt;
    let least = first_token.saturating_add(attempt.idle_decode_time(whole)).saturating_sub(took);
    let Some(cached) = whole.usage.cached else { return least };
    // The engine has told how much it skipped, so that time is added however long it took.
    let own = placement.prediction.cached_tokens;
    let expected =
        whole.usage.prompt.unwrap_or(placement.prediction.prompt_tokens).saturating_sub(own);
    match cached.saturating_sub(own).min(expected) {
        // With an earlier prompt of its tenant's still ahead, that one may have been the hit.
        0 if !is_behind_another => Duration::ZERO,
        skipped => placement
            .idle_prefill
            .mul_f64(f64::from(skipped) / f64::from(expected.max(1)))
            .max(least),
    }
}
