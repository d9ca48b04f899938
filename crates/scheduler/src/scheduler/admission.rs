//! Holding turns whose conversations are not in the working set, and letting them go.

use tailwise_core::{Moment, Policy};

use super::Scheduler;
use crate::admission::{Admission, Neighbours, PoolState, Release};
use crate::decision::Refusal;
use crate::fleet::Deployment;
use crate::id::{PoolId, Ticket};
use crate::job::Job;

impl Scheduler {
    /// Whether a request waits for its conversation to get a place. That can take minutes.
    pub fn is_held(&self, ticket: Ticket) -> bool {
        self.jobs.get(&ticket).is_some_and(|job| job.claim.is_held())
    }

    /// How many of the pool's [queued](Self::queued) requests are held.
    pub fn held(&self, pool: PoolId) -> usize {
        self.working_sets[pool.0].held()
    }

    pub(super) fn held_in_all(&self) -> usize {
        self.fleet.pool_ids().map(|pool| self.held(pool)).sum()
    }

    /// Enters a new request in its conversation, if it has one.
    pub(super) fn open_turn(&mut self, now: Moment, ticket: Ticket) {
        let Some(Job { request, conversation, .. }) = self.jobs.get_mut(&ticket) else { return };
        let state = PoolState::new(now, &self.settings, &self.fleet, request.pool);
        if state.pool.rules.policy == Policy::Slo
            && request.endpoint.generates()
            && !request.scope.is_copy
        {
            let share = self.tenants.share_for(request);
            let id = self.working_sets[request.pool.0].open_turn(state, request, share);
            *conversation = id.map(|id| (request.pool, id));
        }
    }

    /// Holds a turn that has just been opened, if it must wait for a place. It then takes none of its
    /// tenant's slots, or the conversations that have places could not go on. One that can spill
    /// does that instead.
    pub(super) fn hold_if_needed(&mut self, now: Moment, ticket: Ticket) {
        let may_be_held = self.jobs.get(&ticket).is_some_and(|job| self.may_be_held(job));
        if may_be_held
            && let Some(Job { request, claim, must_spill, conversation: Some((pool, id)), .. }) =
                self.jobs.get_mut(&ticket)
        {
            let state = PoolState::new(now, &self.settings, &self.fleet, *pool);
            if self.working_sets[pool.0].admit(state, ticket, *id, request) == Admission::Admitted {
                return;
            }
            *must_spill = request.spills();
            if *must_spill {
                self.note_spill(now, ticket);
            } else {
                self.tenants.hold(claim);
            }
        }
    }

    /// Routes or refuses the held turns whose time has come.
    pub(super) fn review_working_set(&mut self, now: Moment, pool: PoolId) {
        if self.working_sets[pool.0].is_unused() {
            return;
        }
        let deployments = self.fleet.pool(pool).deployments.iter();
        let neighbours: Vec<_> = deployments.map(|it| self.neighbours(pool, it)).collect();
        let state = PoolState::new(now, &self.settings, &self.fleet, pool);
        let request_of = |ticket| Some(&self.jobs.get(&ticket)?.request);
        for (ticket, release) in self.working_sets[pool.0].review(state, &neighbours, request_of) {
            let Some(job) = self.jobs.get_mut(&ticket) else { continue };
            if release == Release::TimedOut {
                self.tenants.stop_waiting(&mut job.claim);
                self.refuse(ticket, Refusal::HoldTimeout);
                continue;
            }
            // The time that it was held counts as time in the queue, up to half of the limit.
            let limit = job.request.queue_timeout(&self.settings);
            let give_up_at = (job.request.arrived + limit).max(now + limit / 2);
            job.queued_until = Some(give_up_at);
            self.tenants.seek_slot(now, &mut job.claim, give_up_at);
            if job.claim.has_slot() {
                self.route(now, ticket);
            }
        }
    }

    /// Held turns count towards the limits on queues, and may take half of each.
    fn may_be_held(&self, Job { request, conversation, .. }: &Job) -> bool {
        let own_limit = self.tenants.rules(request.tenant).max_queue;
        conversation.is_some()
            && !request.rejects()
            && !self.settings.max_hold.is_zero()
            && self.held_in_all() < self.settings.max_queue / 2
            && own_limit.is_none_or(|limit| self.tenants.held(request.tenant) < limit / 2)
    }

    /// The residents that a deployment's backend has under other model names.
    fn neighbours(&self, own: PoolId, deployment: &Deployment) -> Neighbours {
        let others = self.fleet.backend(deployment.backend).pools.iter().filter(|it| **it != own);
        let tokens = others.filter_map(|&pool| {
            let place = self.fleet.pool(pool).index_of(deployment.backend)?;
            Some(self.working_sets[pool.0].resident_tokens(place)).filter(|tokens| *tokens > 0.0)
        });
        tokens.fold(Neighbours::default(), |sum, tokens| Neighbours {
            pools: sum.pools + 1,
            tokens: sum.tokens + tokens,
        })
    }
}
