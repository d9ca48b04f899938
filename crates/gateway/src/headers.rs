//! Which headers cross the gateway, and those that it adds.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue};
use tailwise_scheduler::TenantStatus;

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub(crate) const BACKEND: HeaderName = HeaderName::from_static("x-tailwise-backend");
pub(crate) const ARM: HeaderName = HeaderName::from_static("x-tailwise-arm");
pub(crate) const JSON: HeaderValue = HeaderValue::from_static("application/json");

const MAX_REQUEST_ID_BYTES: usize = 128;

/// The gateway's own, then those of Claude Code, Codex (two spellings), OpenCode and Open WebUI.
const SESSION_HEADERS: [&str; 6] = [
    "x-session-id",
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-affinity",
    "x-openwebui-chat-id",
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
const PROVIDER_HEADERS: [&str; 6] = [
    "content-type",
    "accept",
    "x-request-id",
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
];

/// The client's `x-request-id` if that is a plain token, so that logs join up; else a new one.
#[derive(Clone, Debug)]
pub struct RequestId(pub(crate) Arc<str>);

impl RequestId {
    pub fn of(headers: &HeaderMap) -> Self {
        let is_plain = |id: &&str| {
            id.len() <= MAX_REQUEST_ID_BYTES
                && id.starts_with(|c: char| c.is_ascii_alphanumeric())
                && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        };
        let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
        Self(given.map_or_else(|| format!("req_{:032x}", fastrand::u128(..)).into(), Arc::from))
    }

    pub fn stamp(&self, headers: &mut HeaderMap) {
        if let Ok(value) = HeaderValue::from_str(&self.0) {
            headers.insert(REQUEST_ID, value);
        }
    }
}

/// The name that a client has given its conversation.
pub(crate) fn session(client: &HeaderMap) -> Option<&HeaderValue> {
    SESSION_HEADERS.iter().find_map(|name| client.get(*name).filter(|value| !value.is_empty()))
}

pub(crate) fn for_backend(
    client: &HeaderMap,
    id: &RequestId,
    form_type: Option<HeaderValue>,
    may_steer: bool,
) -> HeaderMap {
    let mut headers = end_to_end(client, |name| {
        if !may_steer && STEERING_HEADERS.iter().any(|start| name.starts_with(start)) {
            return true;
        }
        // The client's credentials stay here, Ollama refuses a foreign origin, and replies must
        // come uncompressed to be observed.
        matches!(
            name,
            "authorization"
                | "x-api-key"
                | "api-key"
                | "cookie"
                | "host"
                | "origin"
                | "referer"
                | "accept-encoding"
                | "content-encoding"
                | "expect"
                // A proxy before the engine might take these for the route.
                | "x-original-url"
                | "x-rewrite-url"
                | "x-http-method-override"
        )
    });
    headers.insert(CONTENT_TYPE, form_type.unwrap_or(JSON));
    id.stamp(&mut headers);
    headers
}

pub(crate) fn for_provider(headers: &HeaderMap, forwarded: &[HeaderName]) -> HeaderMap {
    end_to_end(headers, |name| {
        !PROVIDER_HEADERS.contains(&name) && forwarded.iter().all(|it| it != name)
    })
}

/// In seconds. The form with a date is not one that APIs send.
pub(crate) fn retry_after(backend: &HeaderMap) -> Option<Duration> {
    Duration::try_from_secs_f64(backend.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?).ok()
}

/// Any header may tell of the operator's account, its machines or another tenant's traffic, so
/// tenants get only those that describe the body.
pub(crate) fn for_client(backend: &HeaderMap, has_tenants: bool) -> HeaderMap {
    end_to_end(backend, |name| match has_tenants {
        true => !BODY_HEADERS.contains(&name),
        false => BACKEND_HEADERS.iter().any(|start| name.starts_with(start)),
    })
}

pub(crate) fn mark_as_stream(headers: &mut HeaderMap) {
    headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/event-stream"));
    headers.entry("cache-control").or_insert(HeaderValue::from_static("no-cache"));
    forbid_buffering(headers);
}

/// Asks proxies in front not to hold the reply back.
pub(crate) fn forbid_buffering(headers: &mut HeaderMap) {
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
}

pub(crate) fn state_rate_limits(headers: &mut HeaderMap, status: &TenantStatus) {
    let names = [
        [
            "x-ratelimit-limit-requests",
            "x-ratelimit-remaining-requests",
            "x-ratelimit-reset-requests",
        ],
        ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
    ];
    for (allowance, [limit, remaining, reset]) in [status.requests, status.tokens].iter().zip(names)
    {
        let Some(allowance) = allowance else { continue };
        headers.insert(limit, allowance.limit.into());
        headers.insert(remaining, allowance.remaining.into());
        if let Ok(time) = as_openai_writes(allowance.reset).try_into() {
            headers.insert(reset, time);
        }
    }
}

/// Such as `20ms`, `1.5s` or `6m0s`.
fn as_openai_writes(time: Duration) -> String {
    let millis = time.as_micros().div_ceil(1000);
    let seconds = (millis % 60_000) as f64 / 1e3;
    match millis {
        1..1000 => format!("{millis}ms"),
        0..60_000 => format!("{seconds}s"),
        _ => format!("{}m{seconds}s", millis / 60_000),
    }
}

fn end_to_end(from: &HeaderMap, also_drop: impl Fn(&str) -> bool) -> HeaderMap {
    let named_by_connection = |name: &str| {
        let lists = from.get_all(CONNECTION).into_iter().filter_map(|list| list.to_str().ok());
        lists.flat_map(|list| list.split(',')).any(|named| named.trim().eq_ignore_ascii_case(name))
    };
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
