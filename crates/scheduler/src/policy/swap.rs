//! Whose turn it is on a server that cannot keep all of its models loaded.
//!
//! The loaded models keep the server while they have work. Once a request for another model has
//! waited for a whole turn, they get no more, and that model is loaded when theirs have ended.

use std::time::Duration;

use tailwise_core::{Moment, Priority};

use crate::fleet::{Backend, Fleet};
use crate::id::{BackendId, PoolId};
use crate::job::{Jobs, State};
use crate::queue::Queues;
use crate::settings::Settings;

/// In seconds. A model that does not take its turn within this time loses it, as its requests may
/// be waiting for another backend.
const OFFER: f64 = 1.0;

pub(crate) enum Turn {
    Now,
    /// Its requests may start, and a new turn begins, as the model that was due did not come.
    Renewed,
    /// They must wait, for about so many seconds.
    After(f64),
}

/// One model on the server, under all of its public names.
struct Model<'a> {
    name: &'a str,
    /// It is loaded, or being loaded.
    is_resident: bool,
    is_running: bool,
    /// The request with the best claim, of those that wait for it.
    waiting: Option<Claim>,
    load_seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    is_batch: bool,
    arrived: Moment,
    queue_timeout: Duration,
}

/// All that the rule reads.
#[derive(Clone, Copy)]
pub(crate) struct FleetView<'a> {
    pub now: Moment,
    pub settings: &'a Settings,
    pub fleet: &'a Fleet,
    pub queues: &'a Queues,
    pub jobs: &'a Jobs,
}

/// When the pool's deployment with this index may start a request.
pub(crate) fn turn(view: FleetView<'_>, pool_id: PoolId, deployment: usize) -> Turn {
    let (now, pool) = (view.now, view.fleet.pool(pool_id));
    let deployment = &pool.deployments[deployment];
    let backend = view.fleet.backend(deployment.backend);
    let Some(limit) = backend.residency.limit() else { return Turn::Now };
    let mut models = models_on(view, deployment.backend);
    let Some(nth) = models.iter().position(|model| *model.name == *deployment.model.model) else {
        return Turn::Now;
    };
    let running = models.iter().filter(|model| model.is_running).count();
    let idle = (running == 0).then(|| now.seconds_after(backend.residency.last_end));
    let was_interactive = was_lately_interactive(now, backend, pool.time_scale());
    // A request that has just arrived is not in the queue yet. It is looked for only if it matters.
    let could_evict = was_interactive && idle.is_some() && !models[nth].is_resident;
    models[nth].waiting.get_or_insert_with(|| Claim {
        is_batch: could_evict && is_newcomer_batch(view, pool_id),
        arrived: now,
        queue_timeout: view.settings.queue_timeout,
    });
    let (own, residents) = (&models[nth], || models.iter().filter(|model| model.is_resident));
    let draining = pool.service_time.as_secs_f64().max(pool.negligible_wait());
    // This holds even if a late probe says that the model is still loaded.
    if !own.is_running && running >= limit as usize {
        return Turn::After(draining);
    }
    let absent = models.iter().filter(|model| !model.is_resident);
    let next = absent.filter_map(|it| Some((it, it.waiting?))).min_by_key(|(_, claim)| *claim);
    let Some((next, claim)) = next.filter(|_| residents().count() >= limit as usize) else {
        return Turn::Now;
    };
    let is_interactive = was_interactive
        || residents().any(|model| model.waiting.is_some_and(|claim| !claim.is_batch));
    let since = claim.arrived.max(backend.residency.turn_began);
    let due_in = match (claim.is_batch, is_interactive) {
        (true, true) => f64::INFINITY,
        (false, false) => since.seconds_after(now),
        _ => turn_seconds(view, next, claim, pool.time_scale()) - now.seconds_after(since),
    };
    let was_passed_up = idle.is_some_and(|idle| idle.min(-due_in) > OFFER);
    if own.is_resident {
        return match due_in {
            _ if was_passed_up => Turn::Renewed,
            ..=0.0 => Turn::After(draining + next.load_seconds + own.load_seconds),
            _ => Turn::Now,
        };
    }
    let has_work = residents().any(|model| model.waiting.is_some());
    let wait = match idle {
        _ if own.name != next.name && !was_passed_up => draining + next.load_seconds,
        None => draining,
        Some(_) if due_in <= 0.0 => 0.0,
        Some(_) if has_work || due_in.is_infinite() => due_in.min(draining),
        Some(idle) => linger(backend, next, claim) - idle,
    };
    if wait > 0.0 { Turn::After(wait) } else { Turn::Now }
}

/// Whether the request that is being routed is batch work.
fn is_newcomer_batch(view: FleetView<'_>, pool: PoolId) -> bool {
    let jobs = view.jobs.iter();
    jobs.filter(|(_, job)| job.request.pool == pool && matches!(job.state, State::Unrouted))
        .max_by_key(|(ticket, _)| **ticket)
        .and_then(|(_, job)| view.queues[pool].tenant(job.request.queues_as()))
        .is_some_and(|own| own.share.priority == Priority::Batch)
}

/// Whether interactive requests use the loaded models, so that batch work may not evict them.
fn was_lately_interactive(now: Moment, backend: &Backend, time_scale: f64) -> bool {
    /// They count as over after so many TTFT targets: a minute by default.
    const TARGETS: f64 = 30.0;
    let is_recent = |at: Moment| now.seconds_after(at) < time_scale * TARGETS;
    // A stream may last for longer than that after its first token.
    let is_in_use = backend.in_flight() > 0 || is_recent(backend.residency.last_end);
    backend.residency.last_interactive.is_some_and(is_recent)
        || (is_in_use && backend.starts_since_batch() > 0)
}

/// For how long the loaded models keep the server while a request waits for `next`.
fn turn_seconds(view: FleetView<'_>, next: &Model<'_>, claim: Claim, time_scale: f64) -> f64 {
    /// A turn lasts this many loads, so that loading takes a sixth of the time at most.
    const LOADS_PER_TURN: f64 = 5.0;
    /// This many turns fit in the queue's time limit, so that several models can each have one.
    const TURNS_PER_TIMEOUT: f64 = 4.0;
    let timeout = claim.queue_timeout.min(view.settings.queue_timeout);
    let longest = timeout.as_secs_f64() / TURNS_PER_TIMEOUT;
    (LOADS_PER_TURN * next.load_seconds).max(time_scale).min(longest)
}

/// For how long an idle server waits for another request to a loaded model, before it swaps.
fn linger(backend: &Backend, next: &Model<'_>, claim: Claim) -> f64 {
    /// A client often sends its next request as soon as it has a reply. Waiting for that in vain
    /// adds this share to the load.
    const SHARE_OF_LOAD: f64 = 0.05;

    if claim.arrived < backend.residency.last_end {
        SHARE_OF_LOAD * next.load_seconds
    } else {
        // The requests did not overlap, so they may be one client's, which waits for this one.
        0.0
    }
}

fn models_on(view: FleetView<'_>, id: BackendId) -> Vec<Model<'_>> {
    let (backend, mut models) = (view.fleet.backend(id), Vec::<Model<'_>>::new());
    for (pool, deployment) in view.fleet.deployments_on(id).filter(|(_, it)| it.is_swappable()) {
        let queue = &view.queues[pool];
        let waiting = queue.front().and_then(|(_, front)| {
            let request = &view.jobs.get(&front.oldest()?)?.request;
            Some(Claim {
                is_batch: front.share.priority == Priority::Batch,
                arrived: request.arrived,
                queue_timeout: request.queue_timeout(view.settings),
            })
        });
        let (name, is_running) = (&*deployment.model.model, backend.ledger.has_run_of(pool));
        let is_resident = is_running || !deployment.model.unloaded;
        if let Some(same) = models.iter_mut().find(|model| model.name == name) {
            same.is_resident |= is_resident;
            same.is_running |= is_running;
            same.waiting = same.waiting.into_iter().chain(waiting).min();
        } else {
            let load_seconds = deployment.load_seconds();
            models.push(Model { name, is_resident, is_running, waiting, load_seconds });
        }
    }
    models
}
