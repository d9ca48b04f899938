//! A deployment that may take a request, with its load and what it has cached of the prompt.

use std::cmp::Reverse;

use tailwise_core::Moment;
use tailwise_prompt::Count;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::backend::Backend;
use super::eligibility::Eligible;
use super::pool::Pool;
use crate::cache::Overlap;
use crate::model::Work;
use crate::request::Request;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    /// Its index in the pool.
    pub deployment: usize,
    /// The prompt's tokens, as this deployment counts them.
    pub count: Count,
    pub overlap: Overlap,
    pub load: u32,
    /// The KV tokens that the request would reserve, which matters if the backend has a hard limit.
    pub reserved_kv: u32,
    pub has_kv_limit: bool,
    /// The prompt tokens that are not charged for: those cached here, or all of a popular prefix,
    /// since later requests repay the cost of caching that.
    pub credited_tokens: u32,
    /// The request's conversation belongs here, and the backend is not overloaded.
    pub has_affinity: bool,
    /// The cached blocks that count in breaking a tie.
    warmth: usize,
    /// For a prefix that is cached nowhere: its rendezvous hash with this backend, so that all
    /// gateways send it to the same one. Zero otherwise.
    rendezvous_hash: u32,
}

impl Candidate {
    pub fn uncached(&self) -> u32 {
        self.count.tokens - self.overlap.tokens
    }

    pub fn prefill(&self) -> Work {
        Work::prefill(self.overlap.tokens, self.uncached())
    }

    pub fn charged_prefill(&self) -> Work {
        Work::prefill(self.credited_tokens, self.count.tokens - self.credited_tokens)
    }
}

pub(crate) fn candidates(
    now: Moment,
    pool: &Pool,
    backends: &[Backend],
    request: &Request,
    eligible: &[Eligible],
) -> Vec<Candidate> {
    let kv_for_replies = pool.kv_for_replies(request);
    let candidate = |&Eligible { deployment: index, count }: &Eligible| {
        let deployment = &pool.deployments[index];
        let backend = &backends[deployment.backend.0];
        let overlap = deployment.index.overlap(&request.prompt.blocks, count.tokens);
        let rendezvous_hash = match (backend.identity, request.prompt.blocks.first()) {
            (Some(identity), Some(block)) => xxh3_64_with_seed(&block.hash.to_le_bytes(), identity),
            _ => 0,
        };
        Candidate {
            deployment: index,
            count,
            overlap,
            load: backend.load(now),
            reserved_kv: count.tokens.saturating_add(count.margin).saturating_add(kv_for_replies),
            has_kv_limit: backend.kv_limit.is_some(),
            credited_tokens: overlap.tokens,
            has_affinity: false,
            warmth: overlap.blocks,
            rendezvous_hash: rendezvous_hash as u32,
        }
    };
    let mut candidates: Vec<_> = eligible.iter().map(candidate).collect();
    if candidates.len() > 1 {
        apply_affinity(pool, request, &mut candidates);
    }
    candidates
}

fn apply_affinity(pool: &Pool, request: &Request, candidates: &mut [Candidate]) {
    /// Affinity lapses above this many times the least load, plus this many requests, so that busy
    /// conversations cannot swamp one backend. The sum leaves it in force at low loads.
    const MAX_LOAD_FACTOR: u32 = 2;
    const MAX_LOAD_EXCESS: u32 = 4;

    let by_warmth = |candidate: &&Candidate| (Reverse(candidate.overlap.blocks), candidate.load);
    let Some(&warmest) = candidates.iter().min_by_key(by_warmth) else { return };
    let least_load = candidates.iter().map(|candidate| candidate.load).min().unwrap_or(0);
    let max_load = least_load.saturating_mul(MAX_LOAD_FACTOR).saturating_add(MAX_LOAD_EXCESS);
    let cached_blocks = warmest.overlap.blocks;
    let affinity =
        pool.affinities.of(request, warmest.deployment, cached_blocks, pool.deployments.len());
    for candidate in candidates {
        candidate.has_affinity =
            affinity.deployment == Some(candidate.deployment) && candidate.load <= max_load;
        if cached_blocks > 0 {
            candidate.rendezvous_hash = 0;
        }
        if affinity.is_popular {
            let credited = candidate.count.tokens.saturating_sub(warmest.uncached());
            candidate.credited_tokens = candidate.credited_tokens.max(credited);
        }
        if affinity.should_spread {
            candidate.warmth = 0;
        }
    }
}

/// Picks the least loaded; then the warmest; then by rendezvous hash; then the least used of late.
pub(crate) fn break_tie<T>(
    pool: &Pool,
    among: impl Iterator<Item = T>,
    candidate_of: impl Fn(&T) -> &Candidate,
) -> Option<T> {
    let rank = |candidate: &Candidate| {
        (candidate.load, Reverse(candidate.warmth), candidate.rendezvous_hash)
    };
    let recent_use = |&Candidate { deployment, .. }: &Candidate| {
        (pool.affinities.recent_dispatches_to(deployment), pool.deployments[deployment].last_used)
    };
    among.min_by(|one, other| {
        let (one, other) = (candidate_of(one), candidate_of(other));
        rank(one).cmp(&rank(other)).then_with(|| recent_use(one).cmp(&recent_use(other)))
    })
}
