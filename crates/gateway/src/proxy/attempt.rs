//! One try on one backend, up to the point where its reply can be trusted.

mod error;
mod output_limit;
mod translation;
mod truncation;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{Method, Response};
use http_body_util::BodyExt;
use tailwise_config::Limits;
use tailwise_core::{Endpoint, EngineKind};
use tailwise_engines::client::{Prober, ReadError, Reply, retry_after};
use tailwise_engines::{OutputLimit, Quirks, quirks};
use tailwise_protocol::{
    Dialect, EngineError, ErrorCode, Seam, StreamEnd, StreamObserver, StreamOptions, WholeReply,
    is_translatable,
};
use tailwise_scheduler::{Failure, Placement};
use tokio::time::{Instant, timeout_at};

use super::answer::{Answer, Source};
use super::headers;
use super::pipe::Pipe;
use super::relay::Relay;
use super::stall::{CHECK_PERIOD, FROZEN, StallCheck};
use crate::fleet::{Fleet, Loading};
use crate::request::Call;
use crate::snapshot::Backend;
use crate::tenants::Caller;
pub(super) use error::{AttemptError, NO_ROOM, is_of_server};
use error::{Classifier, Tried};
use output_limit::OutputCeiling;
pub(super) use translation::can_continue;
use truncation::TruncationCheck;

#[derive(Clone, Copy)]
pub(super) struct Attempt<'a> {
    pub fleet: &'a Arc<Fleet>,
    pub caller: &'a Caller,
    pub call: &'a Call,
    pub backend: &'a Arc<Backend>,
    pub placement: &'a Placement,
    pub stall_check: StallCheck<'a>,
    /// Says whether it was last sent as a chat completion, also if it is dropped before its answer.
    pub is_translated: &'a AtomicBool,
}

impl Attempt<'_> {
    pub fn limits(&self) -> &Limits {
        &self.caller.snapshot.config.limits
    }

    /// The text of a backend's own failures may name the operator's account and machines, or quote
    /// another tenant's prompt.
    pub fn keeps_errors_private(&self) -> bool {
        self.caller.snapshot.has_tenants() || self.backend.engine() == EngineKind::Hosted
    }

    /// What the tokens after a whole reply's first would take with the backend to itself.
    pub fn idle_decode_time(&self, whole: &WholeReply) -> Duration {
        let output = self.call.plausible(whole.usage, self.placement.context.known()).output;
        let tokens = output.or(whole.rough_output_tokens).unwrap_or(0) / self.call.replies();
        self.placement.idle_step.saturating_mul(tokens.saturating_sub(1))
    }

    pub async fn run(&self) -> Tried {
        let loading = Loading::of(self.backend, self.placement);
        if self.backend.must_be_woken(self.placement) {
            self.timed(Box::pin(self.wake()), true).await?;
        }
        let answer = match is_translatable(self.call.endpoint) {
            true => self.timed(Box::pin(self.exchange_in_either_api()), false).await?,
            false => self.timed(pin!(self.exchange()), false).await?,
        };
        if let Some(loading) = loading.filter(|_| answer.status().is_success()) {
            loading.succeeded(self.limits().first_token_timeout);
        }
        let is_continued = match &answer {
            _ if self.call.seam.is_none() => true,
            // An engine that waits for the end of the model's reasoning takes the rest for that.
            Answer::Streamed(response) => {
                matches!(response.body(), Source::Events(relay) if !relay.observer.has_reasoning)
            }
            _ => false,
        };
        if is_continued { Ok(answer) } else { Err(self.errors().cannot_continue()) }
    }

    pub fn must_verify_context(&self) -> bool {
        TruncationCheck::of(self).is_some_and(|check| check.must_verify_context())
    }

    /// Has the model loaded, which is when Ollama tells its context.
    pub async fn verify_context(self) -> Result<(), Box<AttemptError>> {
        let (model, is_for_embeddings) = (&self.placement.model, !self.call.endpoint.generates());
        let loading = async {
            let verified = self
                .fleet
                .verify_context(self.backend, &self.slow_prober(), model, is_for_embeddings)
                .await;
            verified
                .map_err(|error| self.errors().fault(format!("could not load the model: {error}")))
        };
        let load = Loading::of(self.backend, self.placement);
        self.timed(pin!(loading), true).await?;
        load.into_iter().for_each(|load| load.succeeded(self.limits().first_token_timeout));
        Ok(())
    }

    async fn wake(&self) -> Result<(), Box<AttemptError>> {
        self.fleet.wake(self.backend).await.map_err(|error| {
            let cause = format!("failed: {error}");
            let mut error =
                self.errors().own(Failure::Unreachable, ErrorCode::BackendError, cause, "");
            error.may_have_crashed = false;
            error
        })
    }

    /// As with a server error, the backend is blamed once another has served the request.
    pub fn gave_no_token(&self, waited: Duration) -> Box<AttemptError> {
        let cause = format!("gave no token in {waited:.0?}, and seems to hang");
        self.errors().own(Failure::Erred, ErrorCode::BackendTimeout, cause, "")
    }

    /// For pages that may have to wait for a model to load.
    fn slow_prober(&self) -> Prober<'_> {
        Prober { client: &self.backend.client, timeout: self.limits().first_token_timeout }
    }

    fn errors(&self) -> Classifier<'_> {
        Classifier::of(self)
    }

    /// Waits for the backend, until `first_token_timeout` or until it has plainly stalled.
    async fn timed<T>(
        &self,
        mut exchange: impl Future<Output = Result<T, Box<AttemptError>>> + Unpin,
        is_loading: bool,
    ) -> Result<T, Box<AttemptError>> {
        let (began, timeout) = (Instant::now(), self.limits().first_token_timeout);
        let (backend, check, mut is_alarm_raised) = (self.backend, self.stall_check, false);
        let (failure, cause) = loop {
            let next_check = (Instant::now() + CHECK_PERIOD).min(began + timeout);
            if let Ok(outcome) = timeout_at(next_check, &mut exchange).await {
                return outcome;
            }
            let waited = began.elapsed();
            if waited >= timeout {
                let cause =
                    format!("gave no token within {timeout:?} (limits.first_token_timeout)");
                break (Failure::Fault, cause);
            } else if check.is_frozen(backend) && check.can_move(Failure::Fault) {
                break (Failure::Fault, FROZEN.into());
            } else if !is_loading && check.is_overdue(backend) {
                if !std::mem::replace(&mut is_alarm_raised, true) {
                    check.raise_alarm(backend, waited);
                }
                if check.can_start_elsewhere(Failure::Erred, &[]) {
                    return Err(self.gave_no_token(waited));
                }
            }
        };
        Err(self.errors().own(failure, ErrorCode::BackendTimeout, cause, ""))
    }

    /// Sends the request, and again with a lower output limit if the engine refuses the one it has.
    async fn exchange(&self) -> Tried {
        let (Self { call, placement, backend, .. }, quirks) = (self, quirks(self.backend.engine()));
        let has_empty_prompt = call.endpoint == Endpoint::Completions
            && call.prompt.filled_inputs < call.prompt.inputs;
        if quirks.dies_of_empty_prompt && has_empty_prompt {
            let cause = "cannot take an empty prompt".into();
            return Err(self.errors().own(Failure::Declined, ErrorCode::InvalidRequest, cause, ""));
        }
        // The router was told which backends cannot, but this one may be newer than that.
        if call.seam.is_some() && !can_continue(backend, self.stall_check.record.endpoint) {
            return Err(self.errors().cannot_continue());
        }
        let truncation = quirks.truncates.then(|| TruncationCheck::of(self)).flatten();
        if let Some(check) = &truncation {
            Box::pin(check.before_sending()).await?;
        }
        // A context that the operator set is one that the engine does not keep to by itself.
        let is_engines_own =
            backend.server.context_of(&placement.model) == placement.context.known();
        let takes = match if is_engines_own { quirks.output_limit } else { OutputLimit::Room } {
            // How much of the prompt the engine will keep is not known.
            OutputLimit::Room if call.allows_truncation => OutputLimit::Context,
            takes => takes,
        };
        let mut ceiling = OutputCeiling::new(call.max_output(), takes, placement);
        loop {
            match self.send(quirks, ceiling.limit, truncation.as_ref()).await {
                Err(error) if error.overflow.is_some_and(|overflow| ceiling.lower(overflow)) => {}
                tried => return tried,
            }
        }
    }

    async fn send(
        &self,
        quirks: &Quirks,
        most_output: Option<u32>,
        truncation: Option<&TruncationCheck<'_>>,
    ) -> Tried {
        let (Self { call, backend, .. }, errors) = (self, self.errors());
        let dialect = Dialect {
            model: Some(&*self.placement.model).filter(|name| *name != call.model),
            parameters: Some(&call.route.parameters),
            most_output,
            needs_max_tokens: quirks.ignores_max_completion_tokens,
            takes_one_limit: quirks.takes_one_limit,
            takes_cache_salt: quirks.takes_cache_salt.contains(&call.endpoint),
        };
        let (body, headers) = (call.rewrite.apply(&call.body, dialect), call.headers_for(backend));
        let sent = backend.client.send(Method::POST, call.endpoint.path(), &headers, body).await;
        let (head, mut reply) = sent.map_err(|error| errors.unsent(&error))?.into_parts();
        if let Some(error) = errors.unreadable(head.status, &head.headers) {
            return Err(error);
        }
        let mut response = Response::new(());
        *response.status_mut() = head.status;
        *response.headers_mut() =
            headers::for_client(&head.headers, self.caller.snapshot.has_tenants());

        let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let content_type = content_type.unwrap_or_default();
        let is_json = content_type.contains("json");
        let streams = content_type.starts_with("text/event-stream") || (call.stream && !is_json);
        if streams && quirks.closes_after_stream {
            reply.forbid_reuse();
        }
        if head.status.is_success() && call.endpoint.is_opaque() && !is_json {
            return self.await_first_bytes(response, reply).await;
        } else if head.status.is_success() && streams {
            let cut_count = truncation.and_then(TruncationCheck::count_of_cut_prompt);
            return self.await_first_token(response, reply, cut_count).await;
        }
        let mut charge = call.charge.another();
        let reading =
            reply.read_within(self.limits().max_reply, |bytes| charge.grow_reply_to(bytes));
        let body = reading.await.map_err(|error| match error {
            ReadError::TooLarge => errors.too_large(),
            ReadError::NoRoom => errors.no_room(),
            ReadError::Broken(error) => errors.fault(format!("broke off its reply ({error})")),
        })?;
        if !head.status.is_success() {
            let error = EngineError::read(&body);
            let response = response.map(|()| charge.hold(body));
            return errors.classify(&error, response, retry_after(&head.headers));
        }
        let mut whole = match WholeReply::read(call.endpoint, body, call.model_in_reply()) {
            Ok(whole) => whole,
            Err(error) => return errors.classify_after_200(&error),
        };
        whole.body = charge.hold(whole.body);
        if let Some(check) = truncation {
            check.after_reply(whole.usage).await?;
        }
        Ok(Answer::Whole(response.map(|()| whole)))
    }

    async fn await_first_bytes(&self, mut response: Response<()>, mut reply: Reply) -> Tried {
        let frame = reply.body.frame().await.transpose();
        let frame =
            frame.map_err(|error| self.errors().fault(format!("broke off its reply ({error})")))?;
        let opening = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
        let pipe = Pipe::new(reply, opening, self.limits().stream_idle_timeout);
        headers::forbid_buffering(response.headers_mut());
        Ok(Answer::Streamed(response.map(|()| Source::Opaque(pipe))))
    }

    /// Holds the stream's opening back until a token or a finish shows that it is real.
    async fn await_first_token(
        &self,
        mut response: Response<()>,
        mut reply: Reply,
        cut_count: Option<u32>,
    ) -> Tried {
        let (max_reply, errors) = (self.limits().max_reply as usize, self.errors());
        let mut observer = StreamObserver::new(&StreamOptions {
            endpoint: self.call.endpoint,
            public_model: self.call.model_in_reply(),
            keep_usage: self.call.wants_usage,
            choices: self.call.choices.saturating_mul(self.call.prompt.inputs),
            max_event_bytes: max_reply,
            cut_count,
        });
        if self.call.is_resumable {
            observer.keep_transcript();
        }
        if let Some(seam) = &self.call.seam {
            observer.continue_at(Seam::clone(seam));
        }
        let (mut opening, mut held) = (Vec::new(), self.call.charge.another());
        while !observer.has_begun() && observer.end != Some(StreamEnd::Complete) {
            match &observer.end {
                None if !held.grow_reply_to(opening.len() + observer.held_bytes()) => {
                    return Err(errors.no_room());
                }
                None if opening.len() <= max_reply => {}
                Some(StreamEnd::Failed(error)) => return errors.classify_after_200(error),
                Some(StreamEnd::PromptCut) => return Err(errors.prompt_cut()),
                Some(StreamEnd::Truncated) => {
                    return Err(errors.fault("ended its stream before any token".into()));
                }
                _ => return Err(errors.too_large()),
            }
            let frame = reply.body.frame().await.transpose();
            let frame =
                frame.map_err(|error| errors.fault(format!("broke off its stream ({error})")))?;
            let now = self.fleet.router.clock().now();
            opening.extend_from_slice(&match frame {
                Some(frame) => observer.feed(now, frame.into_data().unwrap_or_default()),
                None => observer.close(now),
            });
        }
        let relay = Relay::new(self, reply, observer, opening.into(), held);
        headers::mark_as_stream(response.headers_mut());
        Ok(Answer::Streamed(response.map(|()| Source::Events(relay))))
    }
}
