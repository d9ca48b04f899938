//! Giving a request up to another model, which the caller then [transfers](Scheduler::transfer) it to.

use tailwise_core::{Moment, Policy};

use super::Scheduler;
use crate::id::{PoolId, Ticket};
use crate::job::Job;
use crate::model::duration;

impl Scheduler {
    /// Marks a new request to spill if its conversation has. Returns whether it did.
    pub(super) fn follow_spilled_conversation(&mut self, now: Moment, ticket: Ticket) -> bool {
        let Some(Job { request, must_spill, .. }) = self.jobs.get_mut(&ticket) else {
            return false;
        };
        *must_spill = request.scope.spill.is_some()
            && self.fleet.pool(request.pool).spills.includes(now, request);
        *must_spill
    }

    /// A request that has lost its time to an upload or to its tenant's cap is not late for want of
    /// room, and would be late on the other model too.
    pub(super) fn stay_if_delayed_before(&mut self, now: Moment, ticket: Ticket) {
        if let Some(Job { request, must_spill: false, .. }) = self.jobs.get_mut(&ticket)
            && now.since(request.arrived) > request.slo.allowed_wait() / 2
        {
            request.scope.spill = None;
        }
    }

    /// For a request that would miss the SLO here.
    pub(super) fn note_spill(&mut self, now: Moment, ticket: Ticket) {
        let Some(Job { request, conversation, .. }) = self.jobs.get_mut(&ticket) else { return };
        let pool = self.fleet.pool_mut(request.pool);
        let time_scale = pool.time_scale();
        pool.spills.note(now, request, time_scale);
        if let Some((pool, id)) = conversation.take() {
            self.working_sets[pool.0].leave(now, ticket, id);
        }
    }

    /// Brings a request's `latest_start` forward, so that if it spills then, it is still on time.
    pub(super) fn leave_time_to_spill(&self, ticket: Ticket, latest_start: Moment) -> Moment {
        /// The other model may take this many times as long as predicted to its first token.
        const MARGIN: f64 = 1.5;
        /// The share of the TTFT target that is left to it until it has been measured, and at most.
        const PRESUMED_SHARE: f64 = 0.5;
        const MAX_SHARE: f64 = 0.75;

        let Some(Job { request, .. }) = self.jobs.get(&ticket) else { return latest_start };
        let Some(spill) = request.scope.spill else { return latest_start };
        let tokens = self.estimate_tokens(request.pool, &request.prompt);
        let Some(target) = request.slo.ttft_target(tokens).or(request.slo.e2e) else {
            return latest_start;
        };
        let target = target.as_secs_f64();
        let needed = match self.fleet.pool(spill.pool).best_speed() {
            Some(speed) => (MARGIN * speed.idle_ttft(0, tokens)).min(MAX_SHARE * target),
            None => PRESUMED_SHARE * target,
        };
        latest_start.min(request.arrived + duration(target - needed))
    }

    /// Whether the pool can tell that a request which spills to it would be on time. If not, as
    /// with a provider's API, the request starts at once or goes back.
    pub(super) fn plans_for_spills(&self, pool: PoolId) -> bool {
        self.fleet.pool(pool).rules.policy == Policy::Slo && !self.fleet.is_hosted(pool)
    }
}
