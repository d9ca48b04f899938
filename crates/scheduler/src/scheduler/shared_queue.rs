//! The requests that wait at other gateways.
//!
//! If each gateway planned only its own queue, all would send a request whenever a backend came free,
//! and none would leave it to a more urgent one elsewhere. So each also queues the others' requests,
//! for as long as those have deadlines. All then make about the same plan, and carry out their own
//! part of it.

use tailwise_core::{Moment, Policy};

use super::Scheduler;
use crate::id::{PoolId, Ticket};
use crate::job::Job;
use crate::model::duration;
use crate::policy::{Step, slo};
use crate::request::Request;

impl Scheduler {
    /// Whether a request waits for a backend and can still be on time. Other gateways should then
    /// plan for it.
    pub fn waits_with_deadline(&self, ticket: Ticket) -> bool {
        let entry = self.jobs.get(&ticket).and_then(Job::entry);
        entry.is_some_and(|entry| entry.latest_start.is_some() && entry.wakes_at.is_none())
    }

    /// Queues a request that waits at another gateway. It gets no decision, and counts towards no
    /// limit. [`Self::finish`] it when it stops waiting, after [`Self::adopt`] if it has been sent.
    ///
    /// It may be dropped before that, and needs no `finish` once [`Self::waits_with_deadline`] is false.
    pub fn adopt_waiting(&mut self, now: Moment, request: Request) -> Option<Ticket> {
        let pool = request.pool;
        if self.fleet.pool(pool).rules.policy != Policy::Slo {
            return None;
        }
        let ticket = self.open_adopted(now, self.under_known_tenant(request), None);
        let Some(latest_start) = slo::latest_start(self.view(now, pool), ticket) else {
            self.drop_if_adopted(now, ticket);
            return None;
        };
        self.enqueue(now, ticket, Some(latest_start));
        self.serve_pool(now, pool);
        Some(ticket)
    }

    /// Takes the starts of other gateways' requests out of a round, which keeps their places free.
    ///
    /// A gateway may see the fleet differently, or have died. If one does not use its place in time,
    /// the step stays in the round, which drops its request.
    pub(super) fn leave_to_peers(&mut self, now: Moment, pool: PoolId, round: &mut slo::Outcome) {
        /// In negligible waits, and so 2% of the TTFT target. That covers the other gateway's timer
        /// and the news of its start.
        const PLACE_KEPT: f64 = 4.0;

        let negligible_wait = self.fleet.pool(pool).negligible_wait();
        let due_before = std::mem::take(&mut self.queues[pool].due_elsewhere);
        let mut due = Vec::new();
        round.steps.retain(|(ticket, step)| {
            let is_adopted = self.jobs.get(ticket).is_some_and(|job| job.is_adopted);
            if !(is_adopted && matches!(step, Step::Start { .. })) {
                return true;
            }
            let before = due_before.iter().find(|(other, _)| other == ticket);
            let since = before.map_or(now, |(_, since)| *since);
            due.push((*ticket, since));
            now.seconds_after(since) > PLACE_KEPT * negligible_wait
        });
        if round.steps.is_empty() && !due.is_empty() {
            // The round asked for another at once, but nothing has left the queue.
            round.replan_at = now + duration(negligible_wait / 2.0);
        }
        self.queues[pool].due_elsewhere = due;
    }

    /// Stops planning for a waiting request if it is another gateway's, and returns whether it was.
    /// Only that gateway can start, defer or refuse it.
    pub(super) fn drop_if_adopted(&mut self, now: Moment, ticket: Ticket) -> bool {
        let Some(job) = self.jobs.get_mut(&ticket).filter(|job| job.is_adopted) else {
            return false;
        };
        job.dequeue(&mut self.queues);
        self.tenants.depart(now, &job.claim);
        let tenant = job.request.tenant;
        self.jobs.remove(&ticket);
        self.forget_tenant_if_gone(tenant);
        true
    }
}
