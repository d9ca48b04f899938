//! One try on one backend, up to the point where the reply can be trusted.

use std::pin::pin;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use http_body_util::BodyExt;
use tailwise_config::Limits;
use tailwise_core::FinishReason;
use tailwise_protocol::{
    ApiError, Dialect, EngineError, ErrorCode, StreamEnd, StreamObserver, StreamOptions, Usage,
    WholeReply,
};
use tailwise_scheduler::{Failure, Placement};
use tokio::time::{Instant, sleep_until};

use crate::backend::Backend;
use crate::body::ReadError;
use crate::guard::Guard;
use crate::intake::Call;
use crate::relay::Begun;
use crate::upstream::{Reply, SendError};
use crate::{Gateway, headers};

pub(crate) enum Answer {
    /// The gateway's own error.
    Refused(ApiError),
    /// A reply that does not stream, or an engine's answer to a bad request.
    Whole {
        response: Response<Bytes>,
        usage: Usage,
        finish_reason: Option<FinishReason>,
    },
    Stream(Response<Box<Begun>>),
}

/// A failure that another backend may make good.
pub(crate) struct Setback {
    pub failure: Failure,
    /// For the client, if none does.
    pub answer: Answer,
    /// In the gateway's words alone, since an engine's may quote the prompt.
    cause: String,
}

impl Setback {
    pub fn report(&self, guard: &Guard, backend: &Backend) {
        guard.gateway.metrics.attempt_failed(&backend.name, self.failure);
        if self.failure != Failure::Busy {
            tracing::warn!(
                request = &*guard.record.id,
                backend = &*backend.name,
                cause = self.cause,
                "attempt failed"
            );
        }
    }
}

pub(crate) struct Attempt<'a> {
    pub gateway: &'a Gateway,
    pub limits: &'a Limits,
    pub backend: &'a Arc<Backend>,
    pub call: &'a Call,
    pub headers: &'a HeaderMap,
    /// When the request's first attempt began. The client has heard nothing since.
    pub first_dispatch: Instant,
}

type Tried = Result<Answer, Box<Setback>>;

impl Attempt<'_> {
    pub async fn run(&self, placement: &Placement, early_commit: &OnceLock<HeaderValue>) -> Tried {
        self.timed(pin!(self.exchange(placement)), early_commit).await
    }

    /// Waits for the backend, under the keep-alive and first-token deadlines.
    pub async fn timed<T>(
        &self,
        mut exchange: impl Future<Output = Result<T, Box<Setback>>> + Unpin,
        early_commit: &OnceLock<HeaderValue>,
    ) -> Result<T, Box<Setback>> {
        let limits = self.limits;
        let deadline = Instant::now() + limits.first_token_timeout;
        let commit_by = self.first_dispatch + limits.keep_alive;
        let first_alarm = if self.call.stream { deadline.min(commit_by) } else { deadline };
        let mut alarm = pin!(sleep_until(first_alarm));
        loop {
            tokio::select! {
                biased;
                outcome = &mut exchange => return outcome,
                () = &mut alarm => {}
            }
            if alarm.deadline() == deadline {
                let limit = limits.first_token_timeout;
                let cause = format!("gave no token within {limit:?} (limits.first_token_timeout)");
                return Err(self.setback(Failure::Fault, ErrorCode::BackendTimeout, cause, ""));
            }
            let _ = early_commit.set(self.backend.name_header.clone());
            alarm.as_mut().reset(deadline);
        }
    }

    async fn exchange(&self, placement: &Placement) -> Tried {
        let call = self.call;
        let quirks = tailwise_engines::quirks(self.backend.engine());
        let dialect = Dialect {
            model: Some(&*placement.model).filter(|name| *name != call.model),
            needs_max_tokens: quirks.ignores_max_completion_tokens,
            takes_cache_salt: quirks.takes_cache_salt,
        };
        let body = call.rewrite.apply(&call.body, dialect);
        let sent = self
            .backend
            .upstream
            .send(Method::POST, call.endpoint.path(), self.headers, body)
            .await;
        let (head, mut reply) = sent.map_err(|error| self.unsent(&error))?.into_parts();
        let mut response = Response::new(());
        *response.status_mut() = head.status;
        *response.headers_mut() = headers::for_client(&head.headers);

        let content_type =
            head.headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let streams = content_type.starts_with("text/event-stream")
            || (call.stream && !content_type.contains("json"));
        if head.status.is_success() && streams {
            if quirks.closes_after_stream {
                reply.forbid_reuse();
            }
            return self.await_first_token(response, reply).await;
        }
        let body = reply.read_whole(self.limits.max_reply).await.map_err(|error| match error {
            ReadError::TooLarge => self.too_large(),
            ReadError::Broken(error) => self.fault(format!("broke off its reply ({error})")),
        })?;
        if !head.status.is_success() {
            return self.judge_error(&EngineError::read(&body), response.map(|()| body));
        }
        match WholeReply::read(body, &call.model) {
            Ok(WholeReply { body, usage, finish_reason }) => {
                Ok(Answer::Whole { response: response.map(|()| body), usage, finish_reason })
            }
            Err(error) => self.judge_error_after_200(&error),
        }
    }

    /// Holds the stream's opening back until a token or a finish shows that it is real.
    async fn await_first_token(&self, response: Response<()>, mut reply: Reply) -> Tried {
        let max_reply = self.limits.max_reply as usize;
        let mut observer = StreamObserver::new(&StreamOptions {
            public_model: &self.call.model,
            keep_usage: self.call.wants_usage,
            choices: self.call.choices.saturating_mul(self.call.prompt.inputs),
            max_event_bytes: max_reply,
        });
        let mut opening = Vec::new();
        while !observer.has_begun() && observer.end != Some(StreamEnd::Complete) {
            match &observer.end {
                None if opening.len() <= max_reply => {}
                Some(StreamEnd::Failed(error)) => return self.judge_error_after_200(error),
                Some(StreamEnd::Truncated) => {
                    return Err(self.fault("ended its stream before any token".into()));
                }
                _ => return Err(self.too_large()),
            }
            let frame = reply.body.frame().await.transpose();
            let frame =
                frame.map_err(|error| self.fault(format!("broke off its stream ({error})")))?;
            let now = self.gateway.dispatcher.now();
            opening.extend_from_slice(&match frame {
                Some(frame) => observer.feed(now, frame.into_data().unwrap_or_default()),
                None => observer.close(now),
            });
        }
        let begun =
            Begun { reply, observer, opening: opening.into(), backend: self.backend.clone() };
        Ok(Answer::Stream(response.map(|()| Box::new(begun))))
    }

    /// Some engines send a 200 and then the error; it gets the status that it names.
    fn judge_error_after_200(&self, error: &EngineError) -> Tried {
        let status = error.status.and_then(|status| StatusCode::from_u16(status).ok());
        let mut response = Response::new(error.body.clone());
        *response.status_mut() = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        response.headers_mut().insert(CONTENT_TYPE, headers::JSON);
        self.judge_error(error, response)
    }

    fn judge_error(&self, error: &EngineError, response: Response<Bytes>) -> Tried {
        let status = response.status().as_u16();
        let cause = format!("answered with status {status}");
        let passed_on = Answer::Whole { response, usage: Usage::default(), finish_reason: None };
        self.backend.heed(error);
        Err(match status {
            // The engine's words about the backend's key are not for the client.
            401 | 403 | 407 => self.fault(format!("{cause}; check its api_key")),
            404 | 405 | 501 => {
                self.backend.seen.resurvey.notify_one();
                Box::new(Setback { failure: Failure::Unsupported, answer: passed_on, cause })
            }
            429 | 503 => self.setback(Failure::Busy, ErrorCode::Overloaded, cause, &error.message),
            400..=499 => return Ok(passed_on),
            _ => self.setback(Failure::Fault, ErrorCode::BackendError, cause, &error.message),
        })
    }

    fn unsent(&self, error: &SendError) -> Box<Setback> {
        // A burst can fill a live engine's accept queue, so a timeout does not prove it gone.
        let failure = if matches!(error, SendError::Connect(_)) {
            Failure::Unreachable
        } else {
            Failure::Fault
        };
        self.setback(failure, ErrorCode::BackendError, format!("failed: {error}"), "")
    }

    fn too_large(&self) -> Box<Setback> {
        self.fault(format!("sent over {} bytes (limits.max_reply)", self.limits.max_reply))
    }

    pub fn fault(&self, cause: String) -> Box<Setback> {
        self.setback(Failure::Fault, ErrorCode::BackendError, cause, "")
    }

    fn setback(
        &self,
        failure: Failure,
        code: ErrorCode,
        cause: String,
        engine_said: &str,
    ) -> Box<Setback> {
        let colon = if engine_said.is_empty() { "" } else { ": " };
        let message = format!("backend {} {cause}{colon}{engine_said}", self.backend.name);
        Box::new(Setback { failure, answer: Answer::Refused(code.because(message)), cause })
    }
}
