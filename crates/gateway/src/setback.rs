//! Why an attempt failed, and whose fault that is.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use tailwise_engines::{Blame, Overflow, blame};
use tailwise_protocol::{ApiError, EngineError, ErrorCode};
use tailwise_scheduler::{Failure, Lack};

use crate::attempt::{Attempt, Tried};
use crate::backend::Backend;
use crate::guard::Guard;
use crate::headers;
use crate::respond::Answer;
use crate::upstream::SendError;

/// A failure that another backend may make good.
pub(crate) struct Setback {
    pub failure: Failure,
    /// For the client, if none does.
    pub answer: Answer,
    /// The engine had the request when it failed.
    pub may_have_crashed: bool,
    pub overflow: Option<Overflow>,
    /// In the gateway's words alone, since an engine's may quote the prompt.
    cause: String,
}

impl Setback {
    fn new(failure: Failure, answer: Answer, cause: String) -> Box<Self> {
        Box::new(Self { failure, answer, may_have_crashed: false, overflow: None, cause })
    }

    /// The backend is well, and cannot take this request.
    pub fn is_mismatch(&self) -> bool {
        matches!(self.failure, Failure::Lacks(_) | Failure::Declined)
    }

    pub fn report(&self, guard: &Guard, backend: &Backend) {
        guard.gateway.metrics.attempt_failed(&backend.name, self.failure);
        if self.failure != Failure::Busy && self.overflow.is_none() {
            let (request, backend) = (&*guard.record.id, &*backend.name);
            tracing::warn!(request, backend, cause = self.cause, "attempt failed");
        }
    }
}

impl Attempt<'_> {
    /// Some engines send a 200 and then the error; it gets the status that it names.
    pub fn judge_error_after_200(&self, error: &EngineError) -> Tried {
        let status = error.status.and_then(|status| StatusCode::from_u16(status).ok());
        if status.is_none() && !error.body.trim_ascii_start().starts_with(b"{") {
            return Err(self.fault("answered with something that is not JSON".into()));
        }
        let mut response = Response::new(error.body.clone());
        *response.status_mut() = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        response.headers_mut().insert(CONTENT_TYPE, headers::JSON);
        self.judge_error(error, response, None)
    }

    pub fn judge_error(
        &self,
        error: &EngineError,
        mut response: Response<Bytes>,
        retry_after: Option<Duration>,
    ) -> Tried {
        let (status, endpoint) = (response.status().as_u16(), self.call.endpoint);
        let cause = format!("answered with status {status}");
        let is_private = self.backend.keeps_errors_private(self.has_tenants);
        let said = if is_private { "" } else { &error.message };
        let own_error = |failure, code| self.setback(failure, code, cause.clone(), said);
        self.backend.heed(error);
        if status == 404 {
            self.backend.seen.resurvey.notify_one();
        }
        let failure = match blame(self.backend.engine(), endpoint, status, error) {
            // The engine's words about the backend's key or account are not for the client.
            Blame::Account => {
                return Err(self.fault(format!("{cause}; check its api_key and credit")));
            }
            Blame::Overflow(overflow) if self.call.max_output() != Some(0) => {
                return Err(self.overflowed(overflow));
            }
            Blame::Request | Blame::Overflow(_) => return Ok(Answer::EngineRefused(response)),
            Blame::Busy => {
                return Err(
                    self.pause(own_error(Failure::Busy, ErrorCode::Overloaded), retry_after)
                );
            }
            Blame::Backend => return Err(own_error(Failure::Erred, ErrorCode::BackendError)),
            Blame::Output => {
                let (failure, code) = (Failure::BadOutput, ErrorCode::BackendError);
                let mut setback = self.setback(failure, code, cause, &error.message);
                setback.may_have_crashed = false;
                return Err(setback);
            }
            Blame::NoEndpoint => {
                // LM Studio's comes as a 200.
                if status == 500 {
                    *response.status_mut() = StatusCode::NOT_FOUND;
                }
                Failure::Lacks(Lack::Endpoint(endpoint))
            }
            Blame::NoTools => Failure::Lacks(Lack::Tools),
            Blame::NoMedia => Failure::Lacks(Lack::Media),
            Blame::Mismatch => Failure::Declined,
        };
        Err(Setback::new(failure, Answer::EngineRefused(response), cause))
    }

    /// Engines' own words for this are not ones that agents act on.
    pub fn overflowed(&self, overflow: Overflow) -> Box<Setback> {
        let context = overflow.context.or(self.placement.context.known());
        let failure = context.map_or(Failure::Declined, |it| Failure::Lacks(Lack::Context(it)));
        // vLLM stops counting one token past the context.
        let tokens = overflow.prompt.filter(|it| Some(it.saturating_sub(1)) != context);
        let answer = Answer::Refused(ApiError::overflow(tokens, context));
        let mut setback = Setback::new(failure, answer, "has too short a context".into());
        setback.overflow = Some(overflow);
        setback
    }

    fn pause(&self, mut setback: Box<Setback>, time: Option<Duration>) -> Box<Setback> {
        if let (Some(time), Answer::Refused(error)) = (time, &mut setback.answer) {
            error.retry_after = time;
            self.gateway
                .dispatcher
                .with(|scheduler, now| scheduler.pause(now, self.backend.id, time));
        }
        setback
    }

    pub fn unsent(&self, error: &SendError) -> Box<Setback> {
        let (failure, code) = match error {
            SendError::Connect(_) | SendError::Died(_) => {
                (Failure::Unreachable, ErrorCode::BackendError)
            }
            SendError::Exhausted(_) => (Failure::Declined, ErrorCode::Overloaded),
            // A burst can fill a live engine's accept queue, so a timeout does not prove it gone.
            _ => (Failure::Fault, ErrorCode::BackendError),
        };
        let mut setback = self.setback(failure, code, format!("failed: {error}"), "");
        setback.may_have_crashed = matches!(error, SendError::Broken(_) | SendError::Died(_));
        setback
    }

    pub fn too_large(&self) -> Box<Setback> {
        self.fault(format!("sent over {} bytes (limits.max_reply)", self.limits.max_reply))
    }

    pub fn fault(&self, cause: String) -> Box<Setback> {
        self.setback(Failure::Fault, ErrorCode::BackendError, cause, "")
    }

    pub fn setback(
        &self,
        failure: Failure,
        code: ErrorCode,
        cause: String,
        engine_said: &str,
    ) -> Box<Setback> {
        let colon = if engine_said.is_empty() { "" } else { ": " };
        let message = format!("backend {} {cause}{colon}{engine_said}", self.backend.shown_name);
        let mut setback = Setback::new(failure, Answer::Refused(code.because(message)), cause);
        setback.may_have_crashed = code == ErrorCode::BackendError;
        setback
    }
}
