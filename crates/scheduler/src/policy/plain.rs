//! The policies other than `slo`: each tenant's requests start in order, wherever there is a slot.

use std::collections::BTreeSet;

use tailwise_core::Policy;

use super::slo::{Waiter, backend_plans};
use super::{PoolView, Selection};
use crate::decision::{Reason, Refusal};
use crate::fleet::{Candidate, Pool, break_tie};
use crate::id::{BackendId, Ticket};
use crate::model::Room;

/// Why a request cannot start now.
pub(crate) enum Blocked {
    Refused(Refusal),
    /// It must wait. The backends that are `short_of_kv` have a slot for it, but not the KV room.
    Full {
        short_of_kv: Vec<BackendId>,
    },
}

/// Picks among the backends that have room for the request now. The `slo` policy uses this too, for
/// requests that it cannot hold or whose cost is unknown.
pub(crate) fn select(view: PoolView<'_>, ticket: Ticket) -> Result<Selection, Blocked> {
    let job = view.job(ticket).map_err(Blocked::Refused)?;
    let mut waiter = Waiter::new(view, ticket, job).map_err(Blocked::Refused)?;
    let deployment = |candidate: &Candidate| &view.pool.deployments[candidate.deployment];
    let room = |candidate: &Candidate| view.backend(candidate.deployment).room(view.now);

    let mut short_of_kv = Vec::new();
    waiter.candidates.retain(|candidate| {
        let backend = deployment(candidate).backend;
        if room(candidate) == Room::Full
            || deployment(candidate).swap_wait.is_some()
            || view.queue.saved_backends.contains(&backend)
        {
            return false;
        }
        let fits = candidate.reserved_kv <= view.backend(candidate.deployment).kv_left();
        if !fits {
            short_of_kv.push(backend);
        }
        fits
    });
    let rank = |candidate: &Candidate| (room(candidate), deployment(candidate).model.unloaded);
    let best = waiter.candidates.iter().map(rank).min();
    waiter.candidates.retain(|candidate| Some(rank(candidate)) == best);

    let is_opaque = job.request.endpoint.is_opaque();
    let policy = if is_opaque { Policy::LeastRequests } else { view.pool.rules.policy };
    let Some(chosen) = pick(view.pool, policy, &waiter.candidates) else {
        return Err(Blocked::Full { short_of_kv });
    };
    let among = waiter.choices(&backend_plans(view));
    Ok(Selection { choice: among[chosen], reason: Reason::Policy, among })
}

/// Returns an index into `candidates`.
fn pick(pool: &Pool, policy: Policy, candidates: &[Candidate]) -> Option<usize> {
    let last_used = |candidate: &Candidate| pool.deployments[candidate.deployment].last_used;
    let among = || candidates.iter().enumerate();
    let (index, _) = match policy {
        Policy::RoundRobin => among().min_by_key(|(_, candidate)| last_used(candidate)),
        Policy::LeastRequests => {
            among().min_by_key(|(_, candidate)| (candidate.load, last_used(candidate)))
        }
        Policy::Prefix | Policy::Slo => among()
            .find(|(_, candidate)| candidate.has_affinity)
            .or_else(|| break_tie(pool, among(), |(_, candidate)| candidate)),
    }?;
    Some(index)
}

/// One pass over a pool's queue, in which each request that can start does.
#[derive(Default)]
pub(crate) struct Pass {
    /// The requests that could not start.
    blocked: BTreeSet<Ticket>,
}

impl Pass {
    /// The request whose turn it is. Each start changes the order, so ask again after each.
    pub fn next(&self, view: PoolView<'_>) -> Option<Ticket> {
        let tenants = view.queue.batch_owed_a_turn().into_iter().chain(view.queue.in_order());
        let mut tickets = tenants
            .filter_map(|id| view.queue.tenant(id))
            .flat_map(|own| own.deferred().iter().copied().chain(own.backlog.in_order()));
        tickets.find(|ticket| !self.blocked.contains(ticket))
    }

    /// Skips a request that cannot start. Returns whether it is worth looking further.
    pub fn skip(&mut self, view: PoolView<'_>, ticket: Ticket) -> bool {
        /// Bounds the cost of a pass, however long the queue is.
        const MAX_SKIPPED: usize = 64;
        self.blocked.insert(ticket);
        self.blocked.len() < MAX_SKIPPED && has_room(view)
    }
}

fn has_room(view: PoolView<'_>) -> bool {
    view.pool.listed().any(|deployment| {
        let backend = &view.backends[deployment.backend.0];
        !view.queue.saved_backends.contains(&deployment.backend)
            && backend.may_be_tried()
            && deployment.swap_wait.is_none()
            && backend.room(view.now) != Room::Full
    })
}
