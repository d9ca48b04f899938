//! What the attempts of a request come to.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Response, StatusCode};
use tailwise_protocol::{ApiError, ErrorCode, WholeReply};
use tailwise_router::Router;
use tailwise_scheduler::Failure;

use super::ReplyBody;
use super::pipe::Pipe;
use super::relay::Relay;
use crate::observe::Recording;
use crate::request::ParseError;

pub(super) enum Answer {
    /// The gateway's own error.
    Refused(ApiError),
    /// An engine's answer to a bad request.
    EngineRefused(Response<Bytes>),
    Whole(Response<WholeReply>),
    /// A reply that has begun, and is passed on as it comes.
    Streamed(Response<Source>),
}

pub(super) enum Source {
    Events(Box<Relay>),
    /// Bytes that the gateway does not understand, such as audio.
    Opaque(Box<Pipe>),
}

pub(super) enum Relayed {
    Bytes(Bytes),
    End,
    Broke(Breakage),
}

/// Why a reply that had begun cannot be finished.
pub(super) struct Breakage {
    pub failure: Failure,
    pub code: ErrorCode,
    /// For the log, in the gateway's own words.
    pub cause: String,
    /// What tells the client so. `None` if the reply's format has no way to.
    pub event: Option<Bytes>,
    /// The cause lies in the backend, so another may be able to finish the reply.
    pub may_resume: bool,
}

impl Answer {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Refused(error) => error.code.status(),
            Self::EngineRefused(response) => response.status(),
            Self::Whole(response) => response.status(),
            Self::Streamed(response) => response.status(),
        }
    }
}

impl Source {
    pub fn poll(&mut self, cx: &mut Context<'_>, router: &Router) -> Poll<Relayed> {
        match self {
            Self::Events(relay) => relay.poll(cx, router),
            Self::Opaque(pipe) => pipe.poll(cx),
        }
    }

    /// Closes the connection to the backend.
    pub fn break_off(&mut self, failure: Failure, code: ErrorCode, cause: &str) -> Breakage {
        match self {
            Self::Events(relay) => relay.break_off(failure, code, cause),
            Self::Opaque(pipe) => pipe.break_off(failure, code, cause),
        }
    }

    /// How many it has read, whether or not they were passed on.
    pub fn events(&self) -> u32 {
        match self {
            Self::Events(relay) => relay.observer.events,
            Self::Opaque(_) => 0,
        }
    }

    /// The whole reply has come from the backend.
    pub fn is_complete(&self) -> bool {
        match self {
            Self::Events(relay) => relay.is_complete(),
            Self::Opaque(pipe) => pipe.is_complete,
        }
    }
}

/// The reply to a request that could not be read.
pub(super) fn not_understood(error: ParseError, recording: Box<Recording>) -> Response<ReplyBody> {
    match error {
        ParseError::Refused(error) => refused(&error, recording),
        // Most likely nobody is there to hear this, so it is recorded as cancelled.
        ParseError::BodyBroken => ErrorCode::InvalidRequest
            .because("the body ended early or was badly framed")
            .to_response_on(recording.record.endpoint)
            .map(ReplyBody::whole),
    }
}

/// The reply to a request that is refused before it has a lease.
pub(super) fn refused(error: &ApiError, mut recording: Box<Recording>) -> Response<ReplyBody> {
    recording.record.status = Some(error.code.status().as_u16());
    recording.fail(error.code);
    error.to_response_on(recording.record.endpoint).map(|bytes| ReplyBody::owned(bytes, recording))
}
