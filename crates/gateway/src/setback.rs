//! Why an attempt failed, and whose fault that is.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use tailwise_engines::{Blame, quirks};
use tailwise_protocol::{EngineError, ErrorCode};
use tailwise_scheduler::Failure;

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
    /// In the gateway's words alone, since an engine's may quote the prompt.
    cause: String,
}

impl Setback {
    pub fn report(&self, guard: &Guard, backend: &Backend) {
        guard.gateway.metrics.attempt_failed(&backend.name, self.failure);
        if self.failure != Failure::Busy {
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
        self.judge_error(error, response)
    }

    pub fn judge_error(&self, error: &EngineError, response: Response<Bytes>) -> Tried {
        let status = response.status().as_u16();
        let cause = format!("answered with status {status}");
        self.backend.heed(error);
        let blame = (quirks(self.backend.engine()).blame)(status, &error.message);
        let failure = match (blame, status) {
            // The engine's words about the backend's key are not for the client.
            (None, 401 | 403 | 407) => {
                return Err(self.fault(format!("{cause}; check its api_key")));
            }
            (None, 404 | 405 | 501) => {
                self.backend.seen.resurvey.notify_one();
                Failure::Unsupported
            }
            (Some(Blame::Mismatch), _) => Failure::Declined,
            (Some(Blame::Busy), _) | (None, 429 | 503) => {
                return Err(self.setback(
                    Failure::Busy,
                    ErrorCode::Overloaded,
                    cause,
                    &error.message,
                ));
            }
            (Some(Blame::Request), _) | (None, 400..=499) => {
                return Ok(Answer::EngineRefused(response));
            }
            _ => {
                return Err(self.setback(
                    Failure::Erred,
                    ErrorCode::BackendError,
                    cause,
                    &error.message,
                ));
            }
        };
        let answer = Answer::EngineRefused(response);
        Err(Box::new(Setback { failure, answer, may_have_crashed: false, cause }))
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
        let message = format!("backend {} {cause}{colon}{engine_said}", self.backend.name);
        let (answer, may_have_crashed) =
            (Answer::Refused(code.because(message)), code == ErrorCode::BackendError);
        Box::new(Setback { failure, answer, may_have_crashed, cause })
    }
}
