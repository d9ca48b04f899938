//! Takes out of a reply whatever shows how much of its prompt was cached.

use bytes::Bytes;
use memchr::memmem;
use serde_json::{Map, Value};

use crate::sse;

/// Fields in which engines report timings and cache use.
const TIMINGS: [&str; 7] =
    ["timings", "prompt_progress", "__verbose", "tokens_cached", "time_info", "x_groq", "stats"];
/// The keys of `usage` that are kept. Providers put cache hits, times and prices in the others.
const PLAIN_USAGE: [&str; 8] = [
    "prompt_tokens",
    "completion_tokens",
    "total_tokens",
    "input_tokens",
    "output_tokens",
    "completion_tokens_details",
    "output_tokens_details",
    "server_tool_use",
];

/// For one JSON object that is passed on `late_seconds` after the engine dated it.
pub fn hide_cache_hits(json: &[u8], late_seconds: u64) -> Option<Vec<u8>> {
    if !may_show_hits(json, late_seconds) {
        return None;
    }
    let original: Map<String, Value> = serde_json::from_slice(json).ok()?;
    let mut object = original.clone();
    hide_in(&mut object);
    for key in ["message", "response"] {
        if let Some(nested) = object.get_mut(key).and_then(Value::as_object_mut) {
            hide_in(nested);
        }
    }
    if let Some(created) = object.get("created").and_then(Value::as_u64) {
        object.insert("created".into(), created.saturating_add(late_seconds).into());
    }
    serde_json::to_vec(&object).ok().filter(|_| object != original)
}

/// For whole events of a stream.
pub fn hide_cache_hits_in_events(events: Bytes, late_seconds: u64) -> Bytes {
    if !may_show_hits(&events, late_seconds) {
        return events;
    }
    let mut out = Vec::with_capacity(events.len());
    for event in sse::events(&events).map(|span| &events[span]) {
        match sse::data(event).and_then(|data| hide_cache_hits(&data, late_seconds)) {
            Some(data) => {
                let lines = event.split_inclusive(|byte| *byte == b'\n');
                out.extend(lines.filter(|line| line.starts_with(b"event:")).flatten());
                out.extend([b"data: ", &data[..], b"\n\n"].concat());
            }
            None => out.extend_from_slice(event),
        }
    }
    out.into()
}

fn may_show_hits(bytes: &[u8], late_seconds: u64) -> bool {
    let has = |key: &str| memmem::find(bytes, key.as_bytes()).is_some();
    late_seconds > 0 || has("usage") || TIMINGS.into_iter().any(has)
}

fn hide_in(object: &mut Map<String, Value>) {
    object.retain(|key, _| !TIMINGS.contains(&key.as_str()));
    let Some(usage) = object.get_mut("usage").and_then(Value::as_object_mut) else { return };
    // In Messages, `input_tokens` leaves out what was read from the cache or written to it.
    if usage.get("input_tokens").is_some_and(Value::is_u64) {
        let parts = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
        let all =
            parts.iter().filter_map(|key| usage.get(*key)?.as_u64()).fold(0, u64::saturating_add);
        usage.insert("input_tokens".into(), all.into());
    }
    usage.retain(|key, _| PLAIN_USAGE.contains(&key.as_str()));
}
