//! Receives a request's body, within the limits on its size, its time and the memory of all bodies.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::EXPECT;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tailwise_config::Limits;
use tailwise_engines::client::{ReadError, read_whole};
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::time::timeout;

use super::ParseError;
use super::buffers::Charge;

/// How long a refused body is read and dropped, so that its sender sees the error and not a reset.
const LINGER: Duration = Duration::from_secs(5);

pub(super) async fn receive(
    headers: &HeaderMap,
    mut body: Incoming,
    limits: &Limits,
    charge: &mut Charge,
) -> Result<Bytes, ParseError> {
    let reading = read_whole(&mut body, limits.max_body, |bytes| charge.grow_to(bytes));
    let error = match timeout(limits.client_timeout, reading).await {
        Ok(Ok(bytes)) => return Ok(bytes),
        Ok(Err(ReadError::Broken(_))) => return Err(ParseError::BodyBroken),
        Ok(Err(ReadError::TooLarge)) => too_large("body", limits.max_body),
        Ok(Err(ReadError::NoRoom)) => no_room(),
        Err(_) => {
            let limit = limits.client_timeout;
            let message =
                format!("the body did not arrive within {limit:?} (limits.client_timeout)");
            return Err(ErrorCode::RequestTimeout.because(message).into());
        }
    };
    discard_body(headers, body);
    Err(error.into())
}

/// A client that sent `Expect` is waiting to be asked for its body, so there is none to read.
pub(crate) fn discard_body(headers: &HeaderMap, mut body: Incoming) {
    if !headers.contains_key(EXPECT) && !body.is_end_stream() {
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}

pub(super) fn too_large(what: &str, limit: u64) -> ApiError {
    ErrorCode::RequestTooLarge
        .because(format!("the {what} is over {limit} bytes (limits.max_body)"))
}

pub(super) fn no_room() -> ApiError {
    ErrorCode::Overloaded
        .because("the gateway holds as many bodies as it may, in all or for this tenant (limits.max_buffered)")
}
