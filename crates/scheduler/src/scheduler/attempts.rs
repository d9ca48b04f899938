//! What happens to a request between its placement and its end.

use std::sync::Arc;

use tailwise_core::{Moment, OnOverload};
use tailwise_prompt::Prompt;

use super::Scheduler;
use crate::decision::Refusal;
use crate::fleet::Alternatives;
use crate::id::{BackendId, PoolId, Ticket};
use crate::job::{Job, State};
use crate::request::{Ending, Failure, Scope};

impl Scheduler {
    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        let Some(job) = self.jobs.get_mut(&ticket) else { return };
        let backend = job.backend();
        job.claim.used_tokens -= std::mem::take(&mut job.attempts.resumed_tokens);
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
        self.try_again(now, ticket, backend, failure);
    }

    /// A stream broke after its first token, and the request is now for the rest of it: a longer
    /// `prompt` with a lower limit, which the `excluded` cannot take. A new decision follows.
    pub fn resume(
        &mut self,
        now: Moment,
        ticket: Ticket,
        failure: Failure,
        prompt: Arc<Prompt>,
        max_output: Option<u32>,
        excluded: &[BackendId],
    ) {
        let spent = self.gpu_time(now, ticket);
        let Some(backend) = self.release(now, ticket, Ending::Broken(failure)) else { return };
        let Some(Job { request, attempts, claim, gpu_seconds, .. }) = self.jobs.get_mut(&ticket)
        else {
            return;
        };
        *gpu_seconds = spent.as_secs_f64();
        attempts.rule_out(excluded);
        attempts.resumed_tokens = claim.used_tokens;
        request.progress.set(0);
        (request.prompt, request.max_output) = (prompt, max_output);
        // Its client waits from now, and would rather have the rest late than never.
        (request.arrived, request.on_overload) = (now, OnOverload::Defer);
        (request.scope.spill, request.scope.is_spilled) = (None, false);
        self.try_again(now, ticket, backend, failure);
    }

    /// Whether the request's backend is down or ejected, and sends nothing to anyone.
    pub fn has_gone_silent(&self, now: Moment, ticket: Ticket) -> bool {
        let backend = self.jobs.get(&ticket).and_then(Job::backend);
        backend.is_some_and(|backend| self.fleet.has_gone_silent(now, backend))
    }

    /// Whether the request's first output is so late that its backend seems to hang.
    pub fn is_overdue(&mut self, now: Moment, ticket: Ticket) -> bool {
        let Some(job) = self.jobs.get(&ticket) else { return false };
        job.backend().is_some_and(|id| self.fleet.is_overdue(now, ticket, id, &job.request))
    }

    /// Whether another backend would get the request, if its attempt were given up now.
    pub fn has_alternative(&self, now: Moment, ticket: Ticket, among: Alternatives<'_>) -> bool {
        let Some(job @ Job { request, attempts, .. }) = self.jobs.get(&ticket) else {
            return false;
        };
        job.backend().is_some_and(|current| {
            self.fleet.has_alternative(now, request, attempts, current, among, &self.settings)
        })
    }

    fn try_again(&mut self, now: Moment, ticket: Ticket, backend: BackendId, failure: Failure) {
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
        let Some(Job { request, must_spill, .. }) = self.jobs.get_mut(&ticket).filter(is_refused)
        else {
            return self.decisions.push_back((ticket, Err(Refusal::NoBackend)));
        };
        (request.pool, request.scope, *must_spill) = (pool, scope, false);
        let share = self.tenants.share_for(request);
        self.queues[pool].enrol(request.queues_as(), share);
        self.route(now, ticket);
    }
}
