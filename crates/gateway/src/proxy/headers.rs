//! The headers of a reply: which of a backend's reach the client, and those that the gateway adds.

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::request::end_to_end;

pub(super) const BACKEND: HeaderName = HeaderName::from_static("x-tailwise-backend");
pub(super) const ARM: HeaderName = HeaderName::from_static("x-tailwise-arm");
const BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");

const BODY_HEADERS: [&str; 5] = [
    "content-type",
    "content-disposition",
    "content-language",
    "content-encoding",
    "cache-control",
];
/// How the names begin of headers that are about the backend, and would pass for the gateway's.
const BACKEND_HEADERS: [&str; 7] = [
    "access-control-",
    "x-tailwise-",
    "alt-svc",
    "set-cookie",
    "x-ratelimit-",
    "openai-",
    "anthropic-",
];

/// Any header may tell of the operator's account, its machines or another tenant's traffic, so
/// tenants get only those that describe the body.
pub(super) fn for_client(backend: &HeaderMap, has_tenants: bool) -> HeaderMap {
    if has_tenants {
        end_to_end(backend, |name| !BODY_HEADERS.contains(&name))
    } else {
        end_to_end(backend, |name| BACKEND_HEADERS.iter().any(|start| name.starts_with(start)))
    }
}

pub(super) fn mark_as_stream(headers: &mut HeaderMap) {
    headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/event-stream"));
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-cache"));
    forbid_buffering(headers);
}

/// Asks proxies in front not to hold the reply back.
pub(super) fn forbid_buffering(headers: &mut HeaderMap) {
    headers.insert(BUFFERING, HeaderValue::from_static("no"));
}
