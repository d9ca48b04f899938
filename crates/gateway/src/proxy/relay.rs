//! Reads a stream of events after its first token, and tells a whole one from a broken one.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::Body;
use tailwise_config::Limits;
use tailwise_core::{Endpoint, Moment};
use tailwise_engines::client::Reply;
use tailwise_engines::{Blame, blame, quirks};
use tailwise_protocol::{
    ApiError, Encoder, ErrorCode, SequenceNumber, StreamEnd, StreamObserver, Transcript,
};
use tailwise_router::Router;
use tailwise_scheduler::{Failure, Health};
use tokio::time::{Instant, Sleep, sleep};

use super::answer::{Breakage, Relayed};
use super::attempt::{Attempt, NO_ROOM};
use super::body::keep_alive_for;
use super::measurements::Measurements;
use crate::request::Charge;
use crate::snapshot::{Backend, Snapshot};

/// How long after `[DONE]` the engine's body gets to end, so that its connection can be reused.
const LINGER: Duration = Duration::from_millis(250);
/// A longer pause between two polls is the client's doing.
const SLOW_CLIENT: Duration = Duration::from_millis(100);

pub(super) const NO_PREFILL: &str = "its request cannot be continued from a prefill";

pub(super) struct Relay {
    pub observer: StreamObserver,
    /// `None` once there is nothing more to read.
    reply: Option<Reply>,
    /// The bytes that were held back until the first token.
    opening: Bytes,
    /// The client's API.
    endpoint: Endpoint,
    /// Set if the backend streams a chat in its place.
    encoder: Option<Box<Encoder>>,
    /// Of the backend's own events. An encoder has its own.
    next_number: SequenceNumber,
    /// When a translated stream last had bytes for the client.
    encoded_at: Moment,
    backend: Arc<Backend>,
    snapshot: Arc<Snapshot>,
    context: Option<u32>,
    /// The engine says nothing while the model writes a tool call, and this request has tools.
    may_be_silent: bool,
    keeps_errors_private: bool,
    max_events: u32,
    /// For the opening, and then for an event that has not ended yet.
    held: Charge,
    /// For the transcript.
    kept: Charge,
    /// For the log, if there is no transcript.
    why_not_kept: &'static str,
    /// Moved only when it rings, so a chunk costs no timer work.
    alarm: Pin<Box<Sleep>>,
    yielded_at: Option<Moment>,
    has_slow_client: bool,
}

impl Relay {
    pub fn new(
        attempt: &Attempt<'_>,
        reply: Reply,
        observer: StreamObserver,
        opening: Bytes,
        held: Charge,
    ) -> Box<Self> {
        let (Attempt { backend, call, .. }, limits) = (attempt, attempt.limits());
        let is_complete = observer.end == Some(StreamEnd::Complete);
        let first_alarm =
            if is_complete { LINGER } else { limits.stream_idle_timeout.min(limits.keep_alive) };
        let mut next_number = SequenceNumber::default();
        next_number.follow(call.endpoint, &opening);
        let mut relay = Box::new(Self {
            observer,
            reply: Some(reply),
            opening,
            endpoint: call.endpoint,
            encoder: None,
            next_number,
            encoded_at: Moment::ORIGIN,
            backend: Arc::clone(backend),
            snapshot: attempt.caller.snapshot.clone(),
            context: attempt.placement.context.known(),
            may_be_silent: call.prompt.has_tools() && quirks(backend.engine()).buffers_tool_calls,
            keeps_errors_private: attempt.keeps_errors_private(),
            max_events: call.max_events(),
            kept: held.another(),
            why_not_kept: match (call.route.resumes, call.is_resumable) {
                (false, _) => "its model has resume = false",
                (true, false) => NO_PREFILL,
                (true, true) => "it has sent more than plain text",
            },
            held,
            alarm: Box::pin(sleep(first_alarm)),
            yielded_at: None,
            has_slow_client: false,
        });
        relay.charge_transcript();
        relay
    }

    /// Gives the client this chat's stream in the API of `endpoint`. Call it before the first poll.
    pub fn translate(&mut self, endpoint: Endpoint, mut encoder: Box<Encoder>) {
        self.opening = encoder.follow(&mut self.observer, &self.opening);
        (self.endpoint, self.encoder) = (endpoint, Some(encoder));
        self.encoded_at = self.observer.last_event;
    }

    pub fn take_encoder(&mut self) -> Option<Box<Encoder>> {
        self.encoder.take()
    }

    pub fn is_complete(&self) -> bool {
        self.observer.end == Some(StreamEnd::Complete)
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, router: &Router) -> Poll<Relayed> {
        if !self.opening.is_empty() {
            return Poll::Ready(Relayed::Bytes(std::mem::take(&mut self.opening)));
        }
        let now = router.clock().now();
        self.note_slow_client(now);
        loop {
            if let Some(breakage) = self.reply.is_some().then(|| self.breakage()).flatten() {
                return Poll::Ready(Relayed::Broke(breakage));
            }
            let Some(reply) = &mut self.reply else { return Poll::Ready(Relayed::End) };
            let was_complete = self.observer.end.is_some();
            let bytes = match Pin::new(&mut reply.body).poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) => {
                    self.observer.feed(now, frame.into_data().unwrap_or_default())
                }
                Poll::Ready(None) if was_complete => {
                    if let Some(reply) = self.reply.take() {
                        reply.release();
                    }
                    return Poll::Ready(Relayed::End);
                }
                Poll::Ready(None) => self.observer.close(now),
                Poll::Ready(Some(Err(_))) if was_complete => return Poll::Ready(Relayed::End),
                Poll::Ready(Some(Err(error))) => {
                    let cause = format!("broke off its stream ({error})");
                    let breakage = self.break_off(Failure::Fault, ErrorCode::BackendError, &cause);
                    return Poll::Ready(Relayed::Broke(breakage));
                }
                Poll::Pending if was_complete => {
                    return self.alarm.as_mut().poll(cx).map(|()| Relayed::End);
                }
                Poll::Pending => return self.poll_silence(cx, router, now),
            };
            let bytes = self.encode(bytes, now);
            self.charge_transcript();
            if !was_complete && self.is_complete() {
                self.alarm.as_mut().reset(Instant::now() + LINGER);
            }
            if !bytes.is_empty() {
                self.yielded_at = Some(now);
                return Poll::Ready(Relayed::Bytes(bytes));
            }
        }
    }

    /// The encoder holds some tool calls back, so the client may hear nothing while chunks come.
    fn encode(&mut self, events: Bytes, now: Moment) -> Bytes {
        let Some(encoder) = &mut self.encoder else {
            self.next_number.follow(self.endpoint, &events);
            return events;
        };
        let bytes = encoder.follow(&mut self.observer, &events);
        let is_due = self.observer.end.is_none()
            && now.since(self.encoded_at) >= self.snapshot.config.limits.keep_alive;
        if bytes.is_empty() && !is_due {
            return bytes;
        }
        self.encoded_at = now;
        if bytes.is_empty() { keep_alive_for(self.endpoint, true) } else { bytes }
    }

    /// Closes the connection, unless it has gone back to the pool.
    pub fn into_measurements(mut self, now: Moment) -> Measurements {
        self.note_slow_client(now);
        Measurements::Stream {
            observer: self.observer.into(),
            has_slow_client: self.has_slow_client,
        }
    }

    /// The error says why there is none.
    pub fn take_transcript(&mut self) -> Result<Transcript, &'static str> {
        self.observer.transcript.take().ok_or(self.why_not_kept)
    }

    /// Without room for its transcript the stream goes on, and cannot be resumed.
    fn charge_transcript(&mut self) {
        /// Over twice the text of the longest reply that a model writes.
        const MAX_TRANSCRIPT_BYTES: usize = 4 << 20;
        let Some(bytes) = self.observer.transcript.as_ref().map(Transcript::held_bytes) else {
            return;
        };
        if bytes > MAX_TRANSCRIPT_BYTES {
            self.why_not_kept = "its text is too long to keep";
        } else if !self.kept.keep(bytes) {
            self.why_not_kept = "there was no room to keep it (limits.max_buffered)";
        } else {
            return;
        }
        (self.observer.transcript, self.kept) = (None, self.kept.another());
    }

    /// Why the stream must end, by what has been read so far.
    fn breakage(&mut self) -> Option<Breakage> {
        if let Some(end) = self.observer.end.take_if(|end| *end != StreamEnd::Complete) {
            return Some(self.ended_badly(&end));
        }
        let encoded = self.encoder.as_ref().map_or(0, |encoder| encoder.held_bytes());
        let (code, cause) = if self.is_complete() {
            return None;
        } else if !self.held.grow_reply_to(self.observer.held_bytes() + encoded) {
            (ErrorCode::Overloaded, NO_ROOM)
        } else if self.observer.events > self.max_events {
            (ErrorCode::BackendError, "sent far more events than its reply could have")
        } else {
            return None;
        };
        Some(self.break_off(Failure::BadOutput, code, cause))
    }

    fn note_slow_client(&mut self, now: Moment) {
        self.has_slow_client |=
            self.yielded_at.take().is_some_and(|at| now.since(at) > SLOW_CLIENT);
    }

    /// Keeps a silent stream alive, until it has been silent for too long.
    fn poll_silence(
        &mut self,
        cx: &mut Context<'_>,
        router: &Router,
        now: Moment,
    ) -> Poll<Relayed> {
        let Limits { stream_idle_timeout, first_token_timeout, keep_alive, .. } =
            self.snapshot.config.limits;
        loop {
            ready!(self.alarm.as_mut().poll(cx));
            let silence = now.since(self.observer.last_event);
            // While its probes pass, a tool call gets as long as a first token would.
            let may_write_tool_call = self.may_be_silent
                && stream_idle_timeout < first_token_timeout
                && router.status().health(self.backend.id) != Health::Down;
            let (limit, setting, failure) = if may_write_tool_call {
                (first_token_timeout, "first_token_timeout", Failure::BadOutput)
            } else {
                (stream_idle_timeout, "stream_idle_timeout", Failure::Fault)
            };
            if silence >= limit {
                let cause = format!("was silent for {limit:?} (limits.{setting})");
                return Poll::Ready(Relayed::Broke(self.break_off(
                    failure,
                    ErrorCode::BackendTimeout,
                    &cause,
                )));
            }
            // Events with nothing in them are not progress for ever.
            let longest = first_token_timeout.max(stream_idle_timeout);
            if self.observer.first_token.is_some() && now.since(self.observer.last_token) >= longest
            {
                let cause = format!("sent only empty events for {longest:?}");
                let breakage = self.break_off(Failure::Fault, ErrorCode::BackendTimeout, &cause);
                return Poll::Ready(Relayed::Broke(breakage));
            }
            let until_filler = keep_alive.checked_sub(silence).filter(|time| !time.is_zero());
            self.alarm
                .as_mut()
                .reset(Instant::now() + until_filler.unwrap_or(keep_alive).min(limit - silence));
            if until_filler.is_none() {
                return Poll::Ready(Relayed::Bytes(keep_alive_for(self.endpoint, true)));
            }
        }
    }

    fn ended_badly(&mut self, end: &StreamEnd) -> Breakage {
        let code = ErrorCode::BackendError;
        let error = match end {
            StreamEnd::Failed(error) => error,
            StreamEnd::PromptCut => {
                let error = ApiError::overflow(None, self.context);
                let breakage = self.break_off(
                    Failure::Declined,
                    error.code,
                    "cut the prompt to fit its context",
                );
                return Breakage {
                    event: Some(self.error_event(&error)),
                    may_resume: false,
                    ..breakage
                };
            }
            StreamEnd::Untranslatable(cause) => {
                return self.break_off(Failure::BadOutput, code, cause);
            }
            StreamEnd::EventTooLarge => {
                return self.break_off(Failure::Fault, code, "sent an event over limits.max_reply");
            }
            StreamEnd::Truncated | StreamEnd::Complete => {
                return self.break_off(
                    Failure::Fault,
                    code,
                    "ended its stream before the reply was finished",
                );
            }
        };
        self.backend.learn_from(error);
        let blame = blame(self.backend.engine(), self.endpoint, error.status.unwrap_or(500), error);
        let failure = match blame {
            Blame::Backend | Blame::Account => Failure::Fault,
            Blame::Busy => Failure::Busy,
            _ => Failure::BadOutput,
        };
        let mut breakage = self.break_off(failure, code, "sent an error in its stream");
        // A tool call that the engine could not parse has not been sent, and can be written again.
        breakage.may_resume |= blame == Blame::Output;
        // An error about what the model wrote is the client's own business.
        if failure == Failure::BadOutput || !self.keeps_errors_private {
            breakage.event = Some(self.numbered(error.to_event(self.endpoint, self.response_id())));
        }
        breakage
    }

    pub fn break_off(&mut self, failure: Failure, code: ErrorCode, cause: &str) -> Breakage {
        self.reply = None;
        let error = code.because(format!("backend {} {cause}", self.backend.shown_name));
        let event = Some(self.error_event(&error));
        Breakage {
            failure,
            code,
            cause: cause.into(),
            event,
            may_resume: failure != Failure::BadOutput,
        }
    }

    /// What ends the stream here with this error.
    pub fn error_event(&self, error: &ApiError) -> Bytes {
        self.numbered(error.to_event(self.endpoint, self.response_id()))
    }

    fn numbered(&self, events: Bytes) -> Bytes {
        let next = self.encoder.as_ref().map_or(self.next_number, |it| it.next_sequence_number());
        next.add_to(self.endpoint, events)
    }

    pub fn response_id(&self) -> Option<&str> {
        match &self.encoder {
            Some(encoder) => (self.endpoint == Endpoint::Responses).then(|| encoder.id()),
            None => self.observer.response_id.as_deref(),
        }
    }
}
