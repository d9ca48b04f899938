//! Keeps one tenant from teaching the scheduler a false prefill speed.
//!
//! A tenant can send a prompt that is new to the gateway and cached to the engine, by changing
//! only what the chat template ignores. Where the engine reports no hits, that reads as a very
//! quick prefill, which would draw other tenants' requests to the backend and shorten the delay
//! that hides their cache hits.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tailwise_scheduler::TenantId;
use tokio::time::Instant;

use super::answer::Answer;
use super::attempt::Attempt;

/// In a shorter prefill, the fixed time of a request makes the rate too low to compare with.
const MIN_TOKENS: u32 = 512;
/// Honest rates on one backend differ by up to this factor, with the length of the prompt.
const MAX_SPREAD: f64 = 2.0;
/// How long one tenant's rate can hold back another's, if the backend has really become faster.
const LIFETIME: Duration = Duration::from_secs(3600);
/// With two, there is another tenant's rate to compare with, whoever is asking.
const TENANTS_KEPT: usize = 2;

/// By server and model.
#[derive(Default)]
pub(super) struct PrefillRates(DashMap<(u64, Arc<str>), Rates>);

#[derive(Default)]
struct Rates {
    /// The highest that different tenants have seen, highest first.
    best: Vec<Seen>,
    /// What had been learnt, and when, as one tenant came to be the only one with a rate.
    learnt: Option<(f64, Instant)>,
}

#[derive(Clone, Copy)]
struct Seen {
    tenant: TenantId,
    tokens_per_s: f64,
    at: Instant,
}

impl Rates {
    /// The highest rate that is believed of this tenant.
    fn limit(&mut self, tenant: TenantId, learnt: Option<f64>) -> Option<f64> {
        self.best.retain(|seen| seen.at.elapsed() < LIFETIME);
        if self.best.len() == TENANTS_KEPT {
            self.learnt = None;
        }
        if let Some(seen) = self.best.iter().find(|seen| seen.tenant != tenant) {
            return Some(seen.tokens_per_s * MAX_SPREAD);
        }
        self.learnt = self.learnt.or(learnt.map(|rate| (rate, Instant::now())));
        // The limit rises, or a backend that has really become faster would never be believed.
        let (rate, since) = self.learnt?;
        Some(rate * MAX_SPREAD.powf(1.0 + since.elapsed().div_duration_f64(LIFETIME)))
    }

    fn note(&mut self, tenant: TenantId, tokens_per_s: f64) {
        self.best.retain(|seen| seen.tenant != tenant || seen.tokens_per_s > tokens_per_s);
        if self.best.iter().all(|seen| seen.tenant != tenant) {
            self.best.push(Seen { tenant, tokens_per_s, at: Instant::now() });
        }
        self.best.sort_by(|a, b| b.tokens_per_s.total_cmp(&a.tokens_per_s));
        self.best.truncate(TENANTS_KEPT);
    }
}

impl PrefillRates {
    /// Whether this prefill was much quicker than any other tenant's on the same backend. It is not
    /// for a prompt that may have hit another tenant's prefix, whose rate must not be remembered.
    pub fn is_implausible(&self, attempt: &Attempt<'_>, answer: &Answer, took: Duration) -> bool {
        let Attempt { caller, placement, backend, .. } = attempt;
        if !caller.snapshot.has_tenants() {
            return false;
        }
        let prefill = match answer {
            Answer::Streamed(_) => took,
            Answer::Whole(response) => {
                took.saturating_sub(attempt.idle_decode_time(response.body()))
            }
            _ => return false,
        };
        let tokens =
            placement.prediction.prompt_tokens.saturating_sub(placement.prediction.cached_tokens);
        let (tenant, tokens_per_s) = (caller.id(), f64::from(tokens) / prefill.as_secs_f64());
        let learnt = placement.prefill_rate.filter(|_| caller.snapshot.tenants.has_several_caches);
        let mut rates = self.0.entry((backend.identity, placement.model.clone())).or_default();
        let is_implausible = rates.limit(tenant, learnt).is_some_and(|limit| tokens_per_s > limit);
        // One that waited for other requests, or for its model to load, shows no rate.
        let ran_alone =
            placement.concurrency == 1 && prefill < placement.idle_prefill.mul_f64(MAX_SPREAD);
        if ran_alone && tokens >= MIN_TOKENS {
            rates.note(tenant, tokens_per_s);
        }
        is_implausible
    }

    pub fn retain(&self, is_known: impl Fn(u64) -> bool) {
        self.0.retain(|(server, _), _| is_known(*server));
    }
}
