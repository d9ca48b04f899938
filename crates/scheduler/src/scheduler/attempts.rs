//! What happens to a request between its placement and its end.

use tailwise_core::Moment;

use super::Scheduler;
use crate::decision::Refusal;
use crate::id::{PoolId, Ticket};
use crate::job::{Job, State};
use crate::request::{Ending, Failure, Scope};

impl Scheduler {
    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        let Some(job) = self.jobs.get_mut(&ticket) else { return };
        let backend = job.backend();
        self.fleet.assign_blame(now, &mut job.attempts, backend, true);
        if let Some(backend) = backend {
            self.fleet.first_token(now, ticket, backend, &job.request);
            self.serve_backend(now, backend);
        }
    }

    /// The engine may have cached more of this prompt than its tenant has sent, so the wait for its
    /// first token says nothing of speed.
    pub fn ignore_wait(&mut self, ticket: Ticket) {
        if let Some(backend) = self.jobs.get(&ticket).and_then(Job::backend) {
            self.fleet.backend_mut(backend).ledger.ignore_wait(ticket);
        }
    }

    /// An attempt failed before its first token. A new decision follows.
    pub fn retry(&mut self, now: Moment, ticket: Ticket, failure: Failure) {
        let Some(backend) = self.release(now, ticket, Ending::Broken(failure)) else { return };
        let Some(Job { request, attempts, .. }) = self.jobs.get_mut(&ticket) else { return };
        if self.fleet.may_retry(request, attempts, backend, failure, &self.settings) {
            self.route(now, ticket);
        } else {
            self.refuse(ticket, Refusal::NoRetry);
        }
        self.serve_backend(now, backend);
    }

    /// Takes back a placement that was not sent, as the facts have changed. A new decision follows.
    pub fn reconsider(&mut self, now: Moment, ticket: Ticket) {
        if let Some(backend) = self.release(now, ticket, Ending::Unused) {
            self.route(now, ticket);
            self.serve_backend(now, backend);
        }
    }

    /// Moves a request that its pool has refused to another pool. A new decision follows.
    pub fn transfer(&mut self, now: Moment, ticket: Ticket, pool: PoolId, scope: Scope) {
        let is_refused =
            |job: &&mut Job| matches!(job.state, State::Unrouted) && !job.claim.is_waiting();
        let Some(Job { request, .. }) = self.jobs.get_mut(&ticket).filter(is_refused) else {
            return self.decisions.push_back((ticket, Err(Refusal::NoBackend)));
        };
        (request.pool, request.scope) = (pool, scope);
        self.queues[pool].enrol(request.tenant, self.tenants.rules(request.tenant).share);
        self.route(now, ticket);
    }
}
