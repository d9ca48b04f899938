//! Why an attempt failed, and whose fault that is. An `Err` from here is retried on another
//! backend, and an `Ok` goes to the client.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, Response, StatusCode};
use tailwise_engines::client::{JSON, SendError};
use tailwise_engines::{Blame, Overflow, blame};
use tailwise_protocol::{ApiError, EngineError, ErrorCode};
use tailwise_router::Report;
use tailwise_scheduler::{Failure, Lack};

use super::Attempt;
use crate::observe::Metrics;
use crate::proxy::answer::Answer;
use crate::snapshot::Backend;

pub(in crate::proxy) const NO_ROOM: &str =
    "sent a reply that the gateway has no room for (limits.max_buffered)";

pub(super) type Tried = Result<Answer, Box<AttemptError>>;

/// A failure that another backend may make good.
pub(in crate::proxy) struct AttemptError {
    pub failure: Failure,
    /// For the client, if no other backend serves it.
    pub answer: Answer,
    /// The engine had the request when it failed.
    pub may_have_crashed: bool,
    /// See [`is_of_server`].
    pub is_of_server: bool,
    pub(super) overflow: Option<Overflow>,
    /// In the gateway's words alone, since an engine's may quote the prompt.
    cause: String,
}

impl AttemptError {
    fn new(failure: Failure, answer: Answer, cause: String) -> Box<Self> {
        let (may_have_crashed, is_of_server) = (false, false);
        Box::new(Self { failure, answer, may_have_crashed, is_of_server, overflow: None, cause })
    }

    /// The backend is well, and cannot take this request.
    pub fn is_mismatch(&self) -> bool {
        matches!(self.failure, Failure::Lacks(_) | Failure::Declined)
    }

    pub fn shows_model_is_up(&self) -> bool {
        self.is_mismatch() || self.failure == Failure::Busy
    }

    pub fn report(&self, metrics: &Metrics, request: &str, backend: &Backend) {
        metrics.attempt_failed(&backend.name, self.failure);
        backend.server.condition.attempt_failed(self.failure, &self.cause);
        if self.failure != Failure::Busy && self.overflow.is_none() {
            tracing::warn!(request, backend = &*backend.name, cause = self.cause, "attempt failed");
        }
    }
}

/// Whether the server's other ranks would fail alike. One that is busy or hangs may be alone in that.
pub(in crate::proxy) fn is_of_server(failure: Failure, code: ErrorCode) -> bool {
    code == ErrorCode::BackendError
        && matches!(failure, Failure::Unreachable | Failure::Fault | Failure::Erred)
}

/// Makes the errors of one attempt.
#[derive(Clone, Copy)]
pub(super) struct Classifier<'a> {
    attempt: &'a Attempt<'a>,
}

impl<'a> Classifier<'a> {
    pub fn of(attempt: &'a Attempt<'a>) -> Self {
        Self { attempt }
    }

    pub fn classify(
        self,
        error: &EngineError,
        mut response: Response<Bytes>,
        retry_after: Option<Duration>,
    ) -> Tried {
        let Attempt { backend, call, .. } = self.attempt;
        let status = response.status().as_u16();
        let cause = format!("answered with status {status}");
        let said = if self.attempt.keeps_errors_private() { "" } else { &error.message };
        backend.learn_from(error);
        // It may no longer have the model.
        if status == 404 {
            backend.server.refresh_facts.notify_one();
        }
        let failure = match blame(backend.engine(), call.endpoint, status, error) {
            // The engine's words about the backend's key or account are not for the client.
            Blame::Account => {
                return Err(self.fault(format!("{cause}; check its api_key and credit")));
            }
            Blame::Overflow(overflow) if call.max_output() != Some(0) => {
                return Err(self.overflowed(overflow));
            }
            // The gateway named the rank, so the client is not to blame.
            Blame::NoRank if backend.rank.is_some() => return Err(self.lacks_rank()),
            Blame::Request | Blame::Overflow(_) | Blame::NoRank => {
                return Ok(Answer::EngineRefused(response));
            }
            Blame::Busy => return Err(self.busy(cause, said, retry_after)),
            Blame::Backend => {
                return Err(self.own(Failure::Erred, ErrorCode::BackendError, cause, said));
            }
            Blame::Output => return Err(self.bad_output(cause, &error.message)),
            Blame::NoEndpoint => {
                // LM Studio's comes as a 200 with no status of its own, and so was taken for a 500.
                if status == 500 {
                    *response.status_mut() = StatusCode::NOT_FOUND;
                }
                Failure::Lacks(Lack::Endpoint(call.endpoint))
            }
            Blame::NoTools => Failure::Lacks(Lack::Tools),
            Blame::NoMedia => Failure::Lacks(Lack::Media),
            Blame::Mismatch => Failure::Declined,
        };
        Err(AttemptError::new(failure, Answer::EngineRefused(response), cause))
    }

    /// Some engines send a 200 and then the error. It gets the status that it names.
    pub fn classify_after_200(self, error: &EngineError) -> Tried {
        let status = error.status.and_then(|status| StatusCode::from_u16(status).ok());
        if status.is_none() && !error.body.trim_ascii_start().starts_with(b"{") {
            return Err(self.fault("answered with something that is not JSON".into()));
        }
        let mut response = Response::new(error.body.clone());
        *response.status_mut() = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        response.headers_mut().insert(CONTENT_TYPE, JSON);
        self.classify(error, response, None)
    }

    pub fn unsent(self, error: &SendError) -> Box<AttemptError> {
        let (failure, code) = match error {
            SendError::Connect(_) | SendError::Died(_) => {
                (Failure::Unreachable, ErrorCode::BackendError)
            }
            SendError::Exhausted(_) => (Failure::Declined, ErrorCode::Overloaded),
            // A burst can fill a live engine's accept queue, so a timeout does not prove it gone.
            _ => (Failure::Fault, ErrorCode::BackendError),
        };
        let mut unsent = self.own(failure, code, format!("failed: {error}"), "");
        unsent.may_have_crashed = matches!(error, SendError::Broken(_) | SendError::Died(_));
        unsent
    }

    /// For a reply whose headers show that its body is of no use.
    pub fn unreadable(self, status: StatusCode, headers: &HeaderMap) -> Option<Box<AttemptError>> {
        /// Enough for any sensible value, in a log line.
        const MAX_QUOTED_CHARS: usize = 200;
        // A query may hold a token.
        let text = |name| {
            let value = headers.get(name)?.to_str().ok()?.split('?').next()?;
            Some(value.chars().take(MAX_QUOTED_CHARS).collect::<String>())
        };
        if status.is_redirection() {
            let cause = format!("answered with status {}, a redirect", status.as_u16());
            let to = text(LOCATION).map_or_else(String::new, |to| format!(" to {to}"));
            let told = format!("{cause}{to}; correct its url");
            let mut error =
                self.fault(if self.attempt.keeps_errors_private() { cause } else { told.clone() });
            (error.cause, error.may_have_crashed) = (told, false);
            return Some(error);
        }
        let is_parsed = status.is_success() && !self.attempt.call.endpoint.is_opaque();
        let coding = text(CONTENT_ENCODING)
            .filter(|it| is_parsed && !it.eq_ignore_ascii_case("identity"))?;
        Some(self.fault(format!("compressed its reply with {coding}, though it was asked not to")))
    }

    /// The reply may be sound, so the backend is not blamed.
    pub fn no_room(self) -> Box<AttemptError> {
        self.own(Failure::BadOutput, ErrorCode::Overloaded, NO_ROOM.into(), "")
    }

    /// The model wrote something that cannot be passed on, and may not do so again.
    pub fn bad_output(self, cause: String, engine_said: &str) -> Box<AttemptError> {
        let mut error = self.own(Failure::BadOutput, ErrorCode::BackendError, cause, engine_said);
        error.may_have_crashed = false;
        error
    }

    /// The server may have restarted with fewer ranks since the last probe.
    fn lacks_rank(self) -> Box<AttemptError> {
        self.attempt.backend.server.refresh_facts.notify_one();
        let cause = "does not have this data-parallel rank".into();
        let mut error = self.own(Failure::Declined, ErrorCode::BackendError, cause, "");
        error.may_have_crashed = false;
        error
    }

    pub fn cannot_continue(self) -> Box<AttemptError> {
        let cause = "cannot continue a reply".into();
        self.own(Failure::Declined, ErrorCode::InvalidRequest, cause, "")
    }

    pub fn prompt_cut(self) -> Box<AttemptError> {
        self.overflowed(Overflow::default())
    }

    pub fn too_large(self) -> Box<AttemptError> {
        self.fault(format!(
            "sent over {} bytes (limits.max_reply)",
            self.attempt.limits().max_reply
        ))
    }

    pub fn fault(self, cause: String) -> Box<AttemptError> {
        self.own(Failure::Fault, ErrorCode::BackendError, cause, "")
    }

    /// An error that the client would get in the gateway's own shape.
    pub fn own(
        self,
        failure: Failure,
        code: ErrorCode,
        cause: String,
        engine_said: &str,
    ) -> Box<AttemptError> {
        let colon = if engine_said.is_empty() { "" } else { ": " };
        let message =
            format!("backend {} {cause}{colon}{engine_said}", self.attempt.backend.shown_name);
        let mut error = AttemptError::new(failure, Answer::Refused(code.because(message)), cause);
        error.may_have_crashed = code == ErrorCode::BackendError;
        error.is_of_server = is_of_server(failure, code);
        error
    }

    /// The client gets the gateway's words for this, since agents do not act on the engines' own.
    fn overflowed(self, overflow: Overflow) -> Box<AttemptError> {
        let context = overflow.context.or(self.attempt.placement.context.known());
        let failure =
            context.map_or(Failure::Declined, |tokens| Failure::Lacks(Lack::Context(tokens)));
        // vLLM stops counting one token past the context, so that count is not the prompt's.
        let tokens = overflow.prompt.filter(|tokens| Some(tokens.saturating_sub(1)) != context);
        let answer = Answer::Refused(ApiError::overflow(tokens, context));
        let mut error = AttemptError::new(failure, answer, "has too short a context".into());
        error.overflow = Some(overflow);
        error
    }

    fn busy(
        self,
        cause: String,
        engine_said: &str,
        retry_after: Option<Duration>,
    ) -> Box<AttemptError> {
        let mut busy = self.own(Failure::Busy, ErrorCode::Overloaded, cause, engine_said);
        if let (Some(time), Answer::Refused(error)) = (retry_after, &mut busy.answer) {
            error.retry_after = time;
            self.attempt.fleet.router.report(self.attempt.backend.id, Report::RetryAfter(time));
        }
        busy
    }
}
