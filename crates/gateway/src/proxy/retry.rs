//! When a request is tried again, and which error its client hears of if no attempt succeeds.
//!
//! An attempt that ends in an [`AttemptError`] is retried on another backend unless
//! [`Retries::after`] stops it, or the router has no backend, attempt or retry budget left.
//! `attempt/error.rs` decides which of an engine's answers are such errors.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use tailwise_core::Failover;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::{BackendId, Failure, Lack, Refusal};

use super::answer::Answer;
use super::attempt::AttemptError;
use super::quarantine::Quarantine;
use crate::request::Call;
use crate::snapshot::Backend;

/// One request's attempts so far.
#[derive(Default)]
pub(super) struct Retries {
    /// Of the body that the client sent, once an attempt has failed.
    body_hash: Option<u128>,
    /// The backends on which it has had a model loaded, to read its context.
    loaded_on: Vec<BackendId>,
    /// The backends that had the request when they failed, and so may have died of it.
    may_have_crashed: Vec<Arc<Backend>>,
    /// The identities of the servers that have failed it, where they are split into ranks.
    failed_servers: Vec<u64>,
    /// With the time that the longest of its attempts took.
    failover: Option<(Failover, Duration)>,
    /// The error for the client, and the name of the backend that it is from.
    error: Option<Box<(Answer, HeaderValue)>>,
    /// That error says that the prompt is too long.
    is_overflow: bool,
    /// The gravest thing that has gone wrong.
    worst: Option<Severity>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Severity {
    /// A backend's context is too short.
    Overflow,
    /// A backend is well, and cannot take the request for another reason.
    Mismatch,
    /// A backend that could have served it did not.
    Failed,
}

pub(super) enum Next {
    Retry(Failure),
    Stop(ApiError),
}

impl Retries {
    pub async fn after(
        &mut self,
        error: AttemptError,
        backend: &Arc<Backend>,
        took: Duration,
        call: &Call,
        quarantine: &Quarantine,
    ) -> Next {
        if !error.is_mismatch() {
            self.add_to_failover(backend, took);
        }
        if error.is_of_server {
            self.rule_out_other_ranks(backend);
        }
        let is_new = self.may_have_crashed.iter().all(|other| other.id != backend.id);
        if error.may_have_crashed && is_new {
            self.may_have_crashed.push(backend.clone());
            let hash = self.remember_body(call);
            if Box::pin(quarantine.add_if_deadly(hash, &self.may_have_crashed)).await {
                let message =
                    "several backends died while they had this request, so no other gets it";
                return Next::Stop(ErrorCode::BackendError.because(message));
            }
        }
        let failure = error.failure;
        self.keep_if_most_useful(error, backend, call.fell_back);
        Next::Retry(failure)
    }

    /// The ranks of a server die together, and then look idle. They would use up the attempts that
    /// another server could make good.
    pub fn rule_out_other_ranks(&mut self, failed: &Backend) {
        self.failed_servers.extend(failed.rank.as_ref().map(|_| failed.server_identity));
    }

    pub fn is_ruled_out(&self, backend: &Backend) -> bool {
        self.failed_servers.contains(&backend.server_identity)
    }

    /// The error of an attempt, unless the router's own refusal says more.
    pub fn error_instead_of(&mut self, refusal: Refusal) -> Option<(Answer, HeaderValue)> {
        let is_more_useful = match refusal {
            // If only contexts were too short, a backend with a longer one is down, and the client
            // need not shorten anything.
            Refusal::NoBackend => self.worst > Some(Severity::Overflow),
            Refusal::Context { .. } => self.is_overflow || self.worst == Some(Severity::Failed),
            Refusal::NoRetry | Refusal::Endpoint | Refusal::PromptForm => true,
            _ => false,
        };
        self.error.take().filter(|_| is_more_useful).map(|error| *error)
    }

    /// True only once for a backend, so that a context which keeps changing cannot make a loop.
    pub fn may_load_model_on(&mut self, backend: BackendId) -> bool {
        let is_first = !self.loaded_on.contains(&backend);
        self.loaded_on.extend(is_first.then_some(backend));
        is_first
    }

    pub fn failover(&self) -> Option<Failover> {
        self.failover.as_ref().map(|(failover, _)| failover.clone())
    }

    /// Call it before the call is replaced by its continuation, which no client would send again.
    pub fn remember_body(&mut self, call: &Call) -> u128 {
        *self.body_hash.get_or_insert_with(|| Quarantine::hash(&call.body))
    }

    /// A backend has answered, and the errors are of no more use.
    pub fn forget_errors(&mut self) {
        (self.error, self.worst, self.is_overflow) = (None, None, false);
        self.may_have_crashed.clear();
    }

    pub fn add_to_failover(&mut self, backend: &Backend, took: Duration) {
        let this = Failover { backend: backend.name.clone(), engine: backend.engine(), time: took };
        self.failover = Some(match self.failover.take() {
            None => (this, took),
            Some((earlier, longest)) => {
                let time = earlier.time + took;
                let slowest = if took > longest { this } else { earlier };
                (Failover { time, ..slowest }, longest.max(took))
            }
        });
    }

    /// A failure replaces any earlier error, since "not served here" would blame the client for
    /// it. Among mismatches the first is kept, or an overflow, which agents can act on. A mismatch
    /// of the fallback model is nothing that the client asked for.
    fn keep_if_most_useful(&mut self, error: AttemptError, backend: &Backend, fell_back: bool) {
        let severity = match error.failure {
            Failure::Lacks(Lack::Context(_)) => Severity::Overflow,
            _ if error.is_mismatch() => Severity::Mismatch,
            _ => Severity::Failed,
        };
        self.worst = self.worst.max(Some(severity));
        let is_kept = match severity {
            Severity::Failed => true,
            _ if fell_back => false,
            Severity::Overflow if self.worst < Some(Severity::Failed) => true,
            _ => self.error.is_none(),
        };
        if is_kept {
            self.is_overflow = severity == Severity::Overflow;
            self.error = Some(Box::new((error.answer, backend.name_header.clone())));
        }
    }
}
