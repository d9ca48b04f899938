//! Keeps a decision cheap in a large pool. A request that is safe on one of a few promising backends
//! is not estimated on the rest, and is not planned with the other requests.
//!
//! If it has to wait for that backend, it is looked at again when it could start. Two requests seldom
//! wait for the same one, and the second then finds another.

use super::Arrival;
use super::backend_plan::Planner;
use super::cost::{self, Demand};
use super::overload;
use super::select::cheapest;
use crate::fleet::{Candidate, Pool, candidates, eligible_among};
use crate::job::Job;
use crate::model::duration;
use crate::policy::{Choice, PoolView};
use crate::request::Request;

/// `None` if the pool is small, or the request is to be planned with the rest of the queue.
pub(crate) fn try_few(view: PoolView<'_>, job: &Job) -> Option<Arrival> {
    /// How many deployments are sampled at first, and if none of those is safe.
    const SAMPLES: [usize; 2] = [8, 32];
    /// The misses that it may expect at first, for itself and others: half of what a 99% SLO allows.
    const SAFE: f64 = 0.005;

    let (PoolView { pool, queue, .. }, request) = (view, &job.request);
    if !pool.is_large() {
        return None;
    }
    // A tenant with a backlog takes turns with the others that wait.
    let own = queue.tenant(request.queues_as())?;
    if queue.is_flooding(pool, own) && queue.waiting_tenants() > usize::from(own.len() > 0) {
        return None;
    }
    let most = overload::max_risk(view, request.rejects() || request.spills());
    let mut tries = SAMPLES.into_iter().zip([SAFE, most]);
    tries.find_map(|(size, misses)| try_among(view, job, shortlist(pool, request, size), misses))
}

fn try_among(
    view: PoolView<'_>,
    job: &Job,
    mut few: Vec<usize>,
    max_misses: f64,
) -> Option<Arrival> {
    /// In TTFT targets. Another backend may have come free by then.
    const MAX_WAIT: f64 = 0.1;

    let (PoolView { now, pool, backends, .. }, request) = (view, &job.request);
    few.retain(|deployment| view.has_memory_for(job, *deployment));
    let eligibility =
        eligible_among(few.into_iter(), now, pool, backends, request, &job.attempts).ok()?;
    if eligibility.has_drawbacks {
        return None;
    }
    let demand = Demand::of(view, job, eligibility.deployments.first()?.count.tokens);
    let mut planner = Planner::new(view);
    // When a slot will free is too uncertain to wait for, while another backend may have one.
    let choice = |candidate: Candidate| {
        let plan = planner.plan(candidate.deployment);
        plan.has_slot()
            .then(|| Choice { candidate, estimate: cost::estimate(&plan, &candidate, demand) })
    };
    let candidates = candidates(now, pool, backends, request, &eligibility.deployments);
    let selection = cheapest(view, candidates.into_iter().filter_map(choice).collect())?;
    let estimate = selection.choice.estimate;
    if estimate.risk + estimate.interference >= max_misses {
        return None;
    } else if estimate.starts_now {
        return Some(Arrival::Now(overload::start(view, selection, false)));
    }
    let wait = estimate.start.clamp(pool.negligible_wait(), MAX_WAIT * pool.time_scale());
    let spare = demand.ttft_left - (estimate.ttft - estimate.start);
    Some(Arrival::Queue {
        latest_start: Some(now + duration(spare)),
        wakes_at: Some(now + duration(wait)),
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
