//! From the answer that routing came to, to the client's reply and the request's outcome.

use bytes::Bytes;
use http::{HeaderValue, Response};
use tailwise_core::Outcome;
use tailwise_protocol::{ApiError, EngineError, ErrorCode, WholeReply};

use crate::body::ReplyBody;
use crate::guard::Guard;
use crate::headers;
use crate::pipe::Pipe;
use crate::private_cache::Masked;
use crate::relay::{Begun, Relay};
use crate::upstream::Reply;

pub(crate) enum Answer {
    /// The gateway's own error.
    Refused(ApiError),
    /// An engine's answer to a bad request.
    EngineRefused(Response<Bytes>),
    Whole(Response<WholeReply>),
    Stream(Response<Box<Begun>>),
    /// With its first bytes.
    Piped(Response<(Reply, Bytes)>),
}

pub(crate) fn respond(
    mut guard: Box<Guard>,
    backend: Option<HeaderValue>,
    answer: Answer,
) -> Response<ReplyBody> {
    let status = match &answer {
        Answer::Refused(error) => error.code.status(),
        Answer::EngineRefused(response) => response.status(),
        Answer::Whole(response) => response.status(),
        Answer::Stream(response) => response.status(),
        Answer::Piped(response) => response.status(),
    };
    guard.record.status = Some(status.as_u16());
    let mask = guard.mask.clone();
    let mut response = match answer {
        Answer::Refused(error) => {
            guard.fail(error.code);
            error
                .to_response_on(guard.record.endpoint)
                .map(|bytes| ReplyBody::guarded(bytes, guard))
        }
        Answer::EngineRefused(response) => {
            guard.end(Outcome::ClientError);
            response.map(|bytes| ReplyBody::guarded(bytes, guard))
        }
        Answer::Whole(response) => response.map(|whole| {
            guard.end(Outcome::Ok);
            guard.remember_response(whole.response_id.as_deref());
            (guard.usage, guard.record.finish_reason) = (whole.usage, whole.finish_reason);
            guard.rough_output_tokens = whole.rough_output_tokens;
            ReplyBody::guarded(guard.gateway.buffers.hold_reply(whole.body), guard)
        }),
        Answer::Stream(response) => {
            let mut response = response.map(|begun| relay(begun, guard));
            headers::mark_as_stream(response.headers_mut());
            response
        }
        Answer::Piped(mut response) => {
            headers::forbid_buffering(response.headers_mut());
            response.map(|(reply, opening)| ReplyBody::Pipe(Pipe::new(reply, opening, guard)))
        }
    };
    response.headers_mut().extend(backend.map(|name| (headers::BACKEND, name)));
    response.map(|body| Masked::over(body, mask))
}

/// The headers of a stream have gone out, so anything but a stream is now an error event.
pub(crate) fn continue_stream(mut guard: Box<Guard>, answer: Answer) -> ReplyBody {
    let endpoint = guard.record.endpoint;
    let error = match answer {
        Answer::Stream(response) => {
            let mask = guard.mask.clone();
            return Masked::over(relay(response.into_body(), guard), mask);
        }
        Answer::EngineRefused(response) => {
            guard.end(Outcome::ClientError);
            return ReplyBody::guarded(
                EngineError::read(response.body()).to_event(endpoint, None),
                guard,
            );
        }
        Answer::Refused(error) => error,
        _ => ErrorCode::BackendError.because("the backend did not stream its reply"),
    };
    guard.fail(error.code);
    ReplyBody::guarded(error.to_event(endpoint, None), guard)
}

fn relay(begun: Box<Begun>, guard: Box<Guard>) -> ReplyBody {
    guard.remember_response(begun.observer.response_id.as_deref());
    ReplyBody::Stream(Relay::new(begun, guard))
}
