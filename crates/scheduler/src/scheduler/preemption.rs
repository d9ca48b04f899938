//! Cancelling batch work for interactive requests, and queueing it again.

use tailwise_core::{Moment, Priority};

use super::Scheduler;
use crate::id::{PoolId, Ticket};
use crate::job::Job;
use crate::policy::slo;
use crate::request::{Ending, Request};

impl Scheduler {
    /// Whether the request or its tenant has batch priority, and so may be preempted.
    pub fn is_batch(&self, request: &Request) -> bool {
        self.tenants.share_for(request).priority == Priority::Batch
    }

    /// A batch request whose attempt should be cancelled, and then [requeued](Self::requeue). It
    /// keeps its place on the backend until then, and may still finish instead.
    pub fn next_preemption(&mut self) -> Option<Ticket> {
        self.preemptions.pop_front()
    }

    /// Whether [`Self::next_preemption`] meant the request's present attempt.
    pub fn is_preempted(&self, ticket: Ticket) -> bool {
        let backend = self.jobs.get(&ticket).and_then(Job::backend);
        backend.is_some_and(|id| self.fleet.backend(id).ledger.is_preempted(ticket))
    }

    /// A preempted attempt has been cancelled. The request returns to its place in the queue, with
    /// its time limit, and a new decision follows.
    pub fn requeue(&mut self, now: Moment, ticket: Ticket) {
        let Some(job) = self.jobs.get(&ticket) else { return };
        let (Some(backend), queued_until) = (job.backend(), job.queued_until) else { return };
        self.fleet.backend_mut(backend).ledger.cancel_prefill(now, ticket);
        self.release(now, ticket, Ending::Unused);
        if let Some(job) = self.jobs.get_mut(&ticket) {
            job.queued_until = queued_until;
        }
        self.enqueue(now, ticket, None);
        self.serve_backend(now, backend);
    }

    pub(super) fn preempt_for(&mut self, now: Moment, pool: PoolId) {
        if self.fleet.backfilling == 0 {
            return;
        }
        for ticket in slo::to_preempt(self.view(now, pool)) {
            if let Some(backend) = self.jobs.get(&ticket).and_then(Job::backend) {
                let backend = self.fleet.backend_mut(backend);
                backend.ledger.preempt(ticket);
                backend.preempted_at = Some(now);
                self.preemptions.push_back(ticket);
            }
        }
    }
}
