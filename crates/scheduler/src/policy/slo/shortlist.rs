//! Keeps a decision cheap in a large pool: a request that is safe on one of a few promising backends
//! is not estimated on the rest.

use std::cmp::Reverse;

use super::backend_plan::Planner;
use super::cost::{self, Demand};
use super::select::cheapest;
use crate::fleet::{Candidate, Pool, candidates, eligible_among};
use crate::job::Job;
use crate::policy::{Choice, PoolView, Selection};
use crate::request::Request;

/// `None` unless the pool is large, nobody waits, and the request can safely start at once.
pub(super) fn select(view: PoolView<'_>, job: &Job) -> Option<Selection> {
    /// Up to this many deployments, a shortlist would save too little to be worth a worse choice.
    const MAX_SMALL_POOL: usize = 32;
    /// The misses that it may expect for itself and others: half of what a 99% SLO allows.
    const MAX_MISSES: f64 = 0.005;

    let (PoolView { now, pool, backends, .. }, request) = (view, &job.request);
    if pool.deployments.len() <= MAX_SMALL_POOL || !view.queue.is_empty() {
        return None;
    }
    let mut few = shortlist(pool, request);
    few.retain(|deployment| view.has_memory_for(job, *deployment));
    let eligibility =
        eligible_among(few.into_iter(), now, pool, backends, request, &job.attempts).ok()?;
    if eligibility.has_drawbacks {
        return None;
    }
    let demand = Demand::of(view, job, eligibility.deployments.first()?.count.tokens);
    let mut planner = Planner::new(view);
    let choice = |candidate: Candidate| {
        let estimate = cost::estimate(&planner.plan(candidate.deployment), &candidate, demand);
        Choice { candidate, estimate }
    };
    let candidates = candidates(now, pool, backends, request, &eligibility.deployments);
    cheapest(view, candidates.into_iter().map(choice).collect()).filter(|selection| {
        let estimate = &selection.choice.estimate;
        estimate.starts_now && estimate.risk + estimate.interference < MAX_MISSES
    })
}

/// The indexes of the deployments that cache most of the prompt, the session's, and an even sample
/// that moves on with each request.
fn shortlist(pool: &Pool, request: &Request) -> Vec<usize> {
    /// More than one of each kind, so that some are likely to be free.
    const WARMEST: usize = 4;
    const SAMPLED: usize = 8;

    let size = pool.deployments.len();
    let offset = pool.dispatches as usize % size;
    let cached_blocks =
        |index: usize| pool.deployments[index].index.overlap(&request.prompt.blocks, 0).blocks;
    let mut warm: Vec<_> = (offset..size)
        .chain(0..offset)
        .map(|index| (cached_blocks(index), index))
        .filter(|(blocks, _)| *blocks > 0)
        .collect();
    warm.sort_by_key(|(blocks, _)| Reverse(*blocks));
    let warmest = warm.into_iter().take(WARMEST).map(|(_, index)| index);
    let sample = (0..SAMPLED).map(|nth| (offset + nth * size / SAMPLED) % size);
    let mut few: Vec<_> =
        warmest.chain(pool.affinities.of_session(request)).chain(sample).collect();
    few.sort_unstable();
    few.dedup();
    few
}
