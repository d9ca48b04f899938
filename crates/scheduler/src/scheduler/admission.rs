//! Holding turns whose conversations are not in the working set, and letting them go.

use tailwise_core::{Moment, Policy};

use super::Scheduler;
use crate::admission::{Admission, PoolState, Release};
use crate::decision::Refusal;
use crate::id::{PoolId, Ticket};
use crate::job::Job;

impl Scheduler {
    /// Whether a request waits for its conversation to get a place. That can take minutes.
    pub fn is_held(&self, ticket: Ticket) -> bool {
        let conversation = self.jobs.get(&ticket).and_then(|job| job.conversation);
        conversation.is_some_and(|(pool, id)| self.working_sets[pool.0].is_held(ticket, id))
    }

    /// How many of the pool's [queued](Self::queued) requests are held.
    pub fn held(&self, pool: PoolId) -> usize {
        self.working_sets[pool.0].held()
    }

    /// Enters a request that has just got its tenant slot in its conversation, and routes it unless
    /// it is held.
    pub(super) fn admit(&mut self, now: Moment, ticket: Ticket) {
        self.open_turn(now, ticket);
        let may_be_held = self.jobs.get(&ticket).is_some_and(|job| self.may_be_held(job));
        if may_be_held
            && let Some(Job { request, conversation: Some((pool, id)), .. }) =
                self.jobs.get(&ticket)
        {
            let state = PoolState::new(now, &self.settings, &self.fleet, *pool);
            if self.working_sets[pool.0].admit(state, ticket, *id, request) == Admission::Held {
                return;
            }
        }
        self.route(now, ticket);
    }

    pub(super) fn open_turn(&mut self, now: Moment, ticket: Ticket) {
        let Some(Job { request, conversation: conversation @ None, .. }) =
            self.jobs.get_mut(&ticket)
        else {
            return;
        };
        let state = PoolState::new(now, &self.settings, &self.fleet, request.pool);
        if state.pool.rules.policy == Policy::Slo
            && request.endpoint.generates()
            && !request.scope.is_copy
        {
            let share = self.tenants.rules(request.tenant).share;
            let id = self.working_sets[request.pool.0].open_turn(state, request, share);
            *conversation = id.map(|id| (request.pool, id));
        }
    }

    /// Routes or refuses the held turns whose time has come.
    pub(super) fn review_working_set(&mut self, now: Moment, pool: PoolId) {
        let state = PoolState::new(now, &self.settings, &self.fleet, pool);
        let request_of = |ticket| Some(&self.jobs.get(&ticket)?.request);
        for (ticket, release) in self.working_sets[pool.0].review(state, request_of) {
            if release == Release::TimedOut {
                self.refuse(ticket, Refusal::HoldTimeout);
                continue;
            }
            if let Some(job) = self.jobs.get_mut(&ticket) {
                // The time that it was held counts as time in the queue, up to half of the limit.
                let limit = self.settings.queue_timeout;
                job.queued_until = Some((job.request.arrived + limit).max(now + limit / 2));
            }
            self.route(now, ticket);
        }
    }

    /// Held turns count towards the limits on queues, and may take half of each.
    fn may_be_held(&self, Job { request, conversation, .. }: &Job) -> bool {
        let tenant_limit = self.tenants.rules(request.tenant).max_pool_queue();
        let own = || self.working_sets[request.pool.0].held_of(request.tenant);
        conversation.is_some()
            && !request.rejects()
            && !self.is_reconfiguring
            && !self.settings.max_hold.is_zero()
            && self.held_in_all() < self.settings.max_queue / 2
            && tenant_limit.is_none_or(|limit| own() < limit as usize / 2)
    }

    pub(super) fn held_in_all(&self) -> usize {
        self.fleet.pool_ids().map(|pool| self.held(pool)).sum()
    }
}
