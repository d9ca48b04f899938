//! What a client's headers say, and which of them go on to a backend.

use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};
use tailwise_core::Priority;
use tailwise_engines::client::JSON;
use tailwise_protocol::{ApiError, ErrorCode};

use super::RequestId;

/// The gateway's own, then those of Claude Code, Codex (two spellings), OpenCode and Open WebUI.
static SESSION_HEADERS: [HeaderName; 6] = [
    HeaderName::from_static("x-session-id"),
    HeaderName::from_static("x-claude-code-session-id"),
    HeaderName::from_static("session-id"),
    HeaderName::from_static("session_id"),
    HeaderName::from_static("x-session-affinity"),
    HeaderName::from_static("x-openwebui-chat-id"),
];
/// How the names begin of headers that pick a place in an engine's queue, a rank or a worker.
const STEERING_HEADERS: [&str; 7] = [
    "x-vllm-",
    "x-data-parallel-",
    "x-sglang-",
    "x-smg-",
    "x-override-",
    "x-dynamo-",
    "x-prefiller-",
];
const PROVIDER_HEADERS: [&str; 6] = [
    "content-type",
    "accept",
    "x-request-id",
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
];

/// The name that a client has given its conversation.
pub(super) fn session(client: &HeaderMap) -> Option<&HeaderValue> {
    SESSION_HEADERS.iter().find_map(|name| client.get(name).filter(|value| !value.is_empty()))
}

pub(crate) fn priority(client: &HeaderMap) -> Result<Priority, ApiError> {
    let Some(asked) = client.get("x-tailwise-priority") else { return Ok(Priority::Interactive) };
    asked.to_str().ok().and_then(|name| name.parse().ok()).ok_or_else(|| {
        ErrorCode::InvalidRequest.because("x-tailwise-priority must be batch or interactive")
    })
}

/// The official SDKs' stream helpers raise on any event before `response.created`.
pub(super) fn is_official_sdk(client: &HeaderMap) -> bool {
    client.contains_key(const { HeaderName::from_static("x-stainless-lang") })
}

/// Its `Content-Type`, if it is a multipart form.
pub(super) fn form_type(client: &HeaderMap) -> Option<&HeaderValue> {
    let is_form = |kind: &&HeaderValue| {
        kind.as_bytes().to_ascii_lowercase().starts_with(b"multipart/form-data")
    };
    client.get(CONTENT_TYPE).filter(is_form)
}

pub(super) fn for_backend(
    client: &HeaderMap,
    form_type: Option<&HeaderValue>,
    may_steer: bool,
) -> HeaderMap {
    let mut headers = end_to_end(client, |name| {
        if !may_steer && STEERING_HEADERS.iter().any(|start| name.starts_with(start)) {
            return true;
        }
        matches!(
            name,
            // The client's credentials stay here.
            "authorization" | "x-api-key" | "api-key" | "cookie"
                // Ollama refuses a foreign host or origin.
                | "host" | "origin" | "referer"
                // Replies must come uncompressed to be observed, and the body has been read.
                | "accept-encoding" | "content-encoding" | "expect"
                // A proxy before the engine might take these for the route.
                | "x-original-url" | "x-rewrite-url" | "x-http-method-override"
        )
    });
    headers.insert(CONTENT_TYPE, form_type.cloned().unwrap_or(JSON));
    RequestId::stamped_on(client).stamp(&mut headers);
    headers
}

pub(super) fn for_provider(headers: &HeaderMap, forwarded: &[HeaderName]) -> HeaderMap {
    end_to_end(headers, |name| {
        !PROVIDER_HEADERS.contains(&name) && forwarded.iter().all(|other| other != name)
    })
}

/// Without the headers that are for one hop alone (RFC 9110, section 7.6.1).
pub(crate) fn end_to_end(from: &HeaderMap, also_drop: impl Fn(&str) -> bool) -> HeaderMap {
    let named_by_connection = |name: &str| {
        let lists = from.get_all(CONNECTION).into_iter().filter_map(|list| list.to_str().ok());
        lists.flat_map(|list| list.split(',')).any(|named| named.trim().eq_ignore_ascii_case(name))
    };
    // With room for the gateway's own.
    let mut kept = HeaderMap::with_capacity(from.len() + 4);
    for (name, value) in from {
        let name_text = name.as_str();
        let is_per_hop = name_text.starts_with("proxy-")
            || matches!(
                name_text,
                "connection"
                    | "keep-alive"
                    | "te"
                    | "trailer"
                    | "transfer-encoding"
                    | "upgrade"
                    | "http2-settings"
                    | "content-length"
            );
        if !is_per_hop && !also_drop(name_text) && !named_by_connection(name_text) {
            kept.append(name, value.clone());
        }
    }
    kept
}
