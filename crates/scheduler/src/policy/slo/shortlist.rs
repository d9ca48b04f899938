//! Keeps a decision cheap in a large pool: a request that is safe on one of a few promising backends
//! is not estimated on the rest.

use super::backend_plan::Planner;
use super::cost::{self, Demand};
use super::select::cheapest;
use crate::fleet::{Candidate, Pool, candidates, eligible_among};
use crate::job::Job;
use crate::policy::{Choice, PoolView, Selection};
use crate::request::Request;

/// `None` unless the pool is large, few wait, and the request can safely be sent at once.
pub(super) fn select(view: PoolView<'_>, job: &Job) -> Option<Selection> {
    /// How many deployments are sampled at first, and if none of those will do.
    const SAMPLES: [usize; 2] = [8, 32];
    /// With one waiting request for this many deployments, those wait for particular backends, and
    /// lose nothing by being overtaken.
    const DEPLOYMENTS_PER_WAITER: usize = 64;

    let most_waiting = view.pool.deployments.len() / DEPLOYMENTS_PER_WAITER;
    if !view.pool.is_large() || view.queue.interactive().nth(most_waiting).is_some() {
        return None;
    }
    let mut shortlists = SAMPLES.into_iter().map(|size| shortlist(view.pool, &job.request, size));
    shortlists.find_map(|few| select_among(view, job, few))
}

fn select_among(view: PoolView<'_>, job: &Job, mut few: Vec<usize>) -> Option<Selection> {
    /// The misses that it may expect for itself and others: half of what a 99% SLO allows.
    const MAX_MISSES: f64 = 0.005;
    /// It may wait in the engine for this share of the TTFT target. Holding it back at the gateway
    /// would gain little, since the next request has other backends to go to.
    const LEAD: f64 = 0.5;

    let (PoolView { now, pool, backends, .. }, request) = (view, &job.request);
    few.retain(|deployment| view.has_memory_for(job, *deployment));
    let eligibility =
        eligible_among(few.into_iter(), now, pool, backends, request, &job.attempts).ok()?;
    if eligibility.has_drawbacks {
        return None;
    }
    let demand = Demand::of(view, job, eligibility.deployments.first()?.count.tokens);
    let mut planner = Planner::new(view);
    let choice = |candidate: Candidate| {
        let mut plan = planner.plan(candidate.deployment);
        plan.lead = plan.lead.max(LEAD * pool.time_scale());
        Choice { candidate, estimate: cost::estimate(&plan, &candidate, demand) }
    };
    let candidates = candidates(now, pool, backends, request, &eligibility.deployments);
    cheapest(view, candidates.into_iter().map(choice).collect()).filter(|selection| {
        let estimate = &selection.choice.estimate;
        estimate.starts_now && estimate.risk + estimate.interference < MAX_MISSES
    })
}

/// The indexes of the deployments that got the prompt's longest prefixes, the session's, and an even
/// sample that moves on with each request.
fn shortlist(pool: &Pool, request: &Request, sampled: usize) -> Vec<usize> {
    /// More than one, so that some are likely to be free.
    const WARMEST: usize = 4;

    let mut few: Vec<_> = pool.directory.lookup(&request.prompt.blocks).collect();
    few.dedup();
    few.drain(..few.len().saturating_sub(WARMEST));
    let size = pool.deployments.len();
    let offset = pool.dispatches as usize % size;
    few.extend((0..sampled).map(|nth| (offset + nth * size / sampled) % size));
    few.extend(pool.affinities.of_session(request));
    few.sort_unstable();
    few.dedup();
    few
}
