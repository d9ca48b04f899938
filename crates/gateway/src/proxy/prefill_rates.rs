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

/// In a shorter prefill, the fixed time of a request hides the rate.
const MIN_TOKENS: u32 = 512;
/// Honest rates on one backend differ by up to this factor, with the length of the prompt.
const MAX_SPREAD: f64 = 2.0;
/// How long one tenant's rate can hold back another's, if the backend has really become faster.
const LIFETIME: Duration = Duration::from_secs(3600);
/// With two, there is another tenant's rate to compare with, whoever is asking.
const TENANTS_KEPT: usize = 2;

/// For each server and model, the highest rates that two different tenants have seen.
#[derive(Default)]
pub(super) struct PrefillRates(DashMap<(u64, Arc<str>), Vec<Seen>>);

#[derive(Clone, Copy)]
struct Seen {
    tenant: TenantId,
    tokens_per_s: f64,
    at: Instant,
}

impl PrefillRates {
    /// Whether this prefill was much quicker than any other tenant's on the same backend.
    pub fn is_implausible(&self, attempt: &Attempt<'_>, answer: &Answer, took: Duration) -> bool {
        let Attempt { caller, placement, backend, .. } = attempt;
        let tokens =
            placement.prediction.prompt_tokens.saturating_sub(placement.prediction.cached_tokens);
        if !caller.snapshot.has_tenants() || tokens < MIN_TOKENS {
            return false;
        }
        let prefill = match answer {
            Answer::Streamed(_) => took,
            Answer::Whole(response) => {
                took.saturating_sub(attempt.idle_decode_time(response.body()))
            }
            _ => return false,
        };
        let (tenant, tokens_per_s) = (caller.id(), f64::from(tokens) / prefill.as_secs_f64());
        let mut best = self.0.entry((backend.identity, placement.model.clone())).or_default();
        best.retain(|seen| seen.at.elapsed() < LIFETIME);
        let of_others = best.iter().find(|seen| seen.tenant != tenant);
        let is_implausible =
            of_others.is_some_and(|seen| tokens_per_s > MAX_SPREAD * seen.tokens_per_s);
        // One that waited for other requests, or for its model to load, shows no rate.
        if placement.concurrency == 1 && prefill < placement.idle_prefill.mul_f64(MAX_SPREAD) {
            best.retain(|seen| seen.tenant != tenant || seen.tokens_per_s > tokens_per_s);
            if best.iter().all(|seen| seen.tenant != tenant) {
                best.push(Seen { tenant, tokens_per_s, at: Instant::now() });
            }
            best.sort_by(|a, b| b.tokens_per_s.total_cmp(&a.tokens_per_s));
            best.truncate(TENANTS_KEPT);
        }
        is_implausible
    }

    pub fn retain(&self, is_known: impl Fn(u64) -> bool) {
        self.0.retain(|(server, _), _| is_known(*server));
    }
}
