//! One try on one backend, up to the point where the reply can be trusted.

use std::pin::pin;
use std::sync::{Arc, OnceLock};

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Response};
use http_body_util::BodyExt;
use tailwise_config::Limits;
use tailwise_core::Endpoint;
use tailwise_engines::{OutputLimit, Quirks, quirks};
use tailwise_protocol::{
    Dialect, EngineError, ErrorCode, StreamEnd, StreamObserver, StreamOptions, WholeReply,
};
use tailwise_scheduler::{Failure, Placement};
use tokio::time::{Instant, sleep_until};

use crate::backend::Backend;
use crate::body::ReadError;
use crate::intake::Call;
use crate::output_limit::Ceiling;
use crate::relay::Begun;
use crate::respond::Answer;
use crate::setback::Setback;
use crate::upstream::Reply;
use crate::{Gateway, headers};

pub(crate) struct Attempt<'a> {
    pub gateway: &'a Gateway,
    pub limits: &'a Limits,
    pub backend: &'a Arc<Backend>,
    pub placement: &'a Placement,
    pub call: &'a Call,
    pub headers: &'a HeaderMap,
    pub has_tenants: bool,
    /// When the request's first attempt began. The client has heard nothing since.
    pub first_dispatch: Instant,
}

pub(crate) type Tried = Result<Answer, Box<Setback>>;

impl Attempt<'_> {
    pub async fn run(&self, early_commit: &OnceLock<HeaderValue>) -> Tried {
        self.timed(pin!(self.exchange()), early_commit).await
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

    async fn exchange(&self) -> Tried {
        let quirks = quirks(self.backend.engine());
        let prompt = &self.call.prompt;
        let is_empty =
            self.call.endpoint == Endpoint::Completions && prompt.filled_inputs < prompt.inputs;
        if quirks.dies_of_empty_prompt && is_empty {
            let cause = "cannot take an empty prompt".into();
            return Err(self.setback(Failure::Declined, ErrorCode::InvalidRequest, cause, ""));
        } else if quirks.truncates {
            Box::pin(self.check_fit()).await?;
        }
        // A context that the operator set is one that the engine does not keep to by itself.
        let is_its_own =
            self.backend.seen.context_of(&self.placement.model) == self.placement.context.known();
        let takes = match if is_its_own { quirks.output_limit } else { OutputLimit::Room } {
            // What is left of the prompt is not known.
            OutputLimit::Room if self.call.allows_truncation => OutputLimit::Context,
            takes => takes,
        };
        let mut ceiling = Ceiling::new(self.call.max_output(), takes, self.placement);
        loop {
            match self.send(quirks, ceiling.limit).await {
                Err(setback) if setback.overflow.is_some_and(|it| ceiling.lower(it)) => {}
                tried => return tried,
            }
        }
    }

    async fn send(&self, quirks: &Quirks, most_output: Option<u32>) -> Tried {
        let call = self.call;
        let dialect = Dialect {
            model: Some(&*self.placement.model).filter(|name| *name != call.model),
            parameters: Some(&call.route.parameters),
            most_output,
            needs_max_tokens: quirks.ignores_max_completion_tokens,
            takes_one_limit: quirks.takes_one_limit,
            takes_cache_salt: quirks.takes_cache_salt.contains(&call.endpoint),
        };
        let body = call.rewrite.apply(&call.body, dialect);
        let (upstream, headers) = (&self.backend.upstream, self.backend.headers_from(self.headers));
        let sent = upstream.send(Method::POST, call.endpoint.path(), &headers, body).await;
        let (head, mut reply) = sent.map_err(|error| self.unsent(&error))?.into_parts();
        let mut response = Response::new(());
        *response.status_mut() = head.status;
        *response.headers_mut() = headers::for_client(&head.headers, self.has_tenants);

        let content_type =
            head.headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let streams = content_type.starts_with("text/event-stream")
            || (call.stream && !content_type.contains("json"));
        if streams && quirks.closes_after_stream {
            reply.forbid_reuse();
        }
        if head.status.is_success() && call.endpoint.is_opaque() && !content_type.contains("json") {
            let frame = reply.body.frame().await.transpose();
            let frame =
                frame.map_err(|error| self.fault(format!("broke off its reply ({error})")))?;
            let opening = frame.and_then(|it| it.into_data().ok()).unwrap_or_default();
            return Ok(Answer::Piped(response.map(|()| (reply, opening))));
        } else if head.status.is_success() && streams {
            return self.await_first_token(response, reply).await;
        }
        let body = reply.read_whole(self.limits.max_reply).await.map_err(|error| match error {
            ReadError::TooLarge | ReadError::NoRoom => self.too_large(),
            ReadError::Broken(error) => self.fault(format!("broke off its reply ({error})")),
        })?;
        if !head.status.is_success() {
            let retry_after = headers::retry_after(&head.headers);
            return self.judge_error(
                &EngineError::read(&body),
                response.map(|()| body),
                retry_after,
            );
        }
        match WholeReply::read(call.endpoint, body, call.model_in_reply()) {
            Ok(whole) => {
                self.check_reply(whole.usage).await?;
                Ok(Answer::Whole(response.map(|()| whole)))
            }
            Err(error) => self.judge_error_after_200(&error),
        }
    }

    /// Holds the stream's opening back until a token or a finish shows that it is real.
    async fn await_first_token(&self, response: Response<()>, mut reply: Reply) -> Tried {
        let max_reply = self.limits.max_reply as usize;
        let mut observer = StreamObserver::new(&StreamOptions {
            endpoint: self.call.endpoint,
            public_model: self.call.model_in_reply(),
            keep_usage: self.call.wants_usage,
            choices: self.call.choices.saturating_mul(self.call.prompt.inputs),
            max_event_bytes: max_reply,
            cut_count: self.cut_count(),
        });
        let mut opening = Vec::new();
        while !observer.has_begun() && observer.end != Some(StreamEnd::Complete) {
            match &observer.end {
                None if opening.len() <= max_reply => {}
                Some(StreamEnd::Failed(error)) => return self.judge_error_after_200(error),
                Some(StreamEnd::PromptCut) => return Err(self.truncated()),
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
        let begun = Begun {
            reply,
            observer,
            opening: opening.into(),
            backend: self.backend.clone(),
            may_be_silent: quirks(self.backend.engine()).buffers_tool_calls
                && self.call.prompt.has_tools(),
            context: self.placement.context.known(),
        };
        Ok(Answer::Stream(response.map(|()| Box::new(begun))))
    }
}
