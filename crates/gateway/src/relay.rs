//! Passes a stream on after its first token, and makes sure that a broken one ends in an error.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::Body;
use tailwise_core::{Moment, Outcome};
use tailwise_engines::{Blame, blame};
use tailwise_protocol::{ApiError, ErrorCode, StreamEnd, StreamObserver};
use tailwise_scheduler::{Failure, Health};
use tokio::time::{Instant, Sleep, sleep};

use crate::backend::Backend;
use crate::body::keep_alive_for;
use crate::guard::Guard;
use crate::upstream::Reply;

/// How long after `[DONE]` the engine's body gets to end, so that its connection can be reused.
const LINGER: Duration = Duration::from_millis(250);
/// A longer pause between two polls is the client's doing.
const SLOW_CLIENT: Duration = Duration::from_millis(100);

/// A stream that has shown a token or a finish.
pub(crate) struct Begun {
    pub reply: Reply,
    pub observer: StreamObserver,
    /// The bytes that were held back until then.
    pub opening: Bytes,
    pub backend: Arc<Backend>,
    /// The engine says nothing while the model writes a tool call, and this one may.
    pub may_be_silent: bool,
    pub context: Option<u32>,
}

pub(crate) struct Relay {
    /// `None` once there is nothing more to send. It is dropped before the guard frees the slot.
    reply: Option<Reply>,
    guard: Box<Guard>,
    backend: Arc<Backend>,
    opening: Bytes,
    may_be_silent: bool,
    context: Option<u32>,
    /// Moved only when it rings, so a chunk costs no timer work.
    alarm: Pin<Box<Sleep>>,
    yielded_at: Option<Moment>,
}

impl Relay {
    pub fn new(begun: Box<Begun>, mut guard: Box<Guard>) -> Box<Self> {
        let Begun { reply, observer, opening, backend, may_be_silent, context } = *begun;
        guard.first_token();
        guard.stream = Some(observer);
        let limits = &guard.live.config.limits;
        let alarm = Box::pin(sleep(limits.stream_idle_timeout.min(limits.keep_alive)));
        let mut relay = Box::new(Self {
            reply: Some(reply),
            guard,
            backend,
            opening,
            may_be_silent,
            context,
            alarm,
            yielded_at: None,
        });
        relay.note_progress();
        relay
    }

    pub fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        if !self.opening.is_empty() {
            return Poll::Ready(Some(std::mem::take(&mut self.opening)));
        }
        let now = self.guard.gateway.dispatcher.now();
        self.note_slow_client(now);
        loop {
            let (Some(reply), Some(observer)) = (&mut self.reply, &mut self.guard.stream) else {
                return Poll::Ready(None);
            };
            if let Some(end) = observer.end.take_if(|end| *end != StreamEnd::Complete) {
                return Poll::Ready(Some(self.end_badly(&end)));
            }
            let is_complete = observer.end.is_some();
            let bytes = match Pin::new(&mut reply.body).poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) => {
                    observer.feed(now, frame.into_data().unwrap_or_default())
                }
                Poll::Ready(None) if is_complete => {
                    self.reply.take().into_iter().for_each(Reply::release);
                    return Poll::Ready(None);
                }
                Poll::Ready(None) => observer.close(now),
                Poll::Ready(Some(Err(_))) if is_complete => return Poll::Ready(None),
                Poll::Ready(Some(Err(error))) => {
                    let cause = format!("broke off its stream ({error})");
                    return Poll::Ready(Some(self.break_off(
                        Failure::Fault,
                        ErrorCode::BackendError,
                        &cause,
                    )));
                }
                Poll::Pending => {
                    let silence = now.since(observer.last_event);
                    return self.poll_alarm(cx, silence, is_complete);
                }
            };
            if !is_complete {
                self.note_progress();
            }
            if !bytes.is_empty() {
                self.yielded_at = Some(now);
                return Poll::Ready(Some(bytes));
            }
        }
    }

    fn note_slow_client(&mut self, now: Moment) {
        self.guard.held_back |=
            self.yielded_at.take().is_some_and(|at| now.since(at) > SLOW_CLIENT);
    }

    /// SDKs hang up as soon as they see `[DONE]`, so the request is a success from that moment.
    fn note_progress(&mut self) {
        let Some(observer) = &self.guard.stream else { return };
        self.guard.progress.set(observer.chunks);
        if observer.end == Some(StreamEnd::Complete) {
            self.guard.end(Outcome::Ok);
            self.guard.closing();
            self.alarm.as_mut().reset(Instant::now() + LINGER);
        }
    }

    fn poll_alarm(
        &mut self,
        cx: &mut Context<'_>,
        silence: Duration,
        is_complete: bool,
    ) -> Poll<Option<Bytes>> {
        let limits = &self.guard.live.config.limits;
        let (mut limit, keep_alive) = (limits.stream_idle_timeout, limits.keep_alive);
        let (mut setting, mut failure) = ("stream_idle_timeout", Failure::Fault);
        loop {
            ready!(self.alarm.as_mut().poll(cx));
            if is_complete {
                return Poll::Ready(None);
            }
            // While its probes pass, a tool call gets as long as a first token would.
            let health = || self.guard.gateway.status_of(&self.backend).health;
            if self.may_be_silent && limit < limits.first_token_timeout && health() != Health::Down
            {
                (limit, setting) = (limits.first_token_timeout, "first_token_timeout");
                failure = Failure::BadOutput;
            }
            if silence >= limit {
                let cause = format!("was silent for {limit:?} (limits.{setting})");
                return Poll::Ready(Some(self.break_off(
                    failure,
                    ErrorCode::BackendTimeout,
                    &cause,
                )));
            }
            let until_filler = keep_alive.checked_sub(silence).filter(|it| !it.is_zero());
            self.alarm
                .as_mut()
                .reset(Instant::now() + until_filler.unwrap_or(keep_alive).min(limit - silence));
            if until_filler.is_none() {
                return Poll::Ready(Some(keep_alive_for(self.guard.record.endpoint, true)));
            }
        }
    }

    fn end_badly(&mut self, end: &StreamEnd) -> Bytes {
        let (endpoint, code) = (self.guard.record.endpoint, ErrorCode::BackendError);
        let error = match end {
            StreamEnd::Failed(error) => error,
            StreamEnd::PromptCut => {
                let error = ApiError::overflow(None, self.context);
                self.break_off(Failure::Declined, error.code, "cut the prompt to fit its context");
                return error.to_event(endpoint, self.response_id());
            }
            StreamEnd::EventTooLarge => {
                return self.break_off(Failure::Fault, code, "sent an event over limits.max_reply");
            }
            StreamEnd::Truncated | StreamEnd::Complete => {
                let cause = "ended its stream before the reply was finished";
                return self.break_off(Failure::Fault, code, cause);
            }
        };
        self.backend.heed(error);
        let status = error.status.unwrap_or(500);
        let failure = match blame(self.backend.engine(), endpoint, status, error) {
            Blame::Backend | Blame::Account => Failure::Fault,
            Blame::Busy => Failure::Busy,
            _ => Failure::BadOutput,
        };
        let own_event = self.break_off(failure, code, "sent an error in its stream");
        // As before the first token, tenants do not get a backend's words about itself.
        let has_tenants = !self.guard.live.config.tenants.is_empty();
        if failure != Failure::BadOutput && self.backend.keeps_errors_private(has_tenants) {
            return own_event;
        }
        error.to_event(endpoint, self.response_id())
    }

    fn break_off(&mut self, failure: Failure, code: ErrorCode, cause: &str) -> Bytes {
        self.reply = None;
        self.guard.break_off(failure, code, cause);
        code.because(format!("backend {} {cause}", self.backend.shown_name))
            .to_event(self.guard.record.endpoint, self.response_id())
    }

    fn response_id(&self) -> Option<&str> {
        self.guard.stream.as_ref()?.response_id.as_deref()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.note_slow_client(self.guard.gateway.dispatcher.now());
    }
}
