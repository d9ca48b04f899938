//! What the targets share: the input's layout, and JSON as serde_json reads it.

use serde::de::IgnoredAny;
use serde_json::Value;
use tailwise_core::Endpoint;

/// One endpoint for each way that a body is read. The seeds number them from `0`.
const ENDPOINTS: [Endpoint; 8] = [
    Endpoint::Chat,
    Endpoint::Completions,
    Endpoint::Embeddings,
    Endpoint::Responses,
    Endpoint::Messages,
    Endpoint::Rerank,
    Endpoint::CountTokens,
    Endpoint::Transcriptions,
];

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub endpoint: Endpoint,
    pub options: u8,
    pub body: &'a [u8],
}

impl<'a> Input<'a> {
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        let ([endpoint, options], body) = bytes.split_first_chunk()?;
        let endpoint = ENDPOINTS[usize::from(*endpoint) % ENDPOINTS.len()];
        Some(Self { endpoint, options: *options, body })
    }

    pub fn option(self, bit: u8) -> bool {
        self.options >> bit & 1 == 1
    }
}

pub enum Parsed {
    Invalid,
    /// Valid, but more than a `Value` holds: half a surrogate pair, a huge number or deep nesting.
    Exotic,
    Plain(Value),
}

pub fn parse(bytes: &[u8]) -> Parsed {
    match str::from_utf8(bytes) {
        // `Value` gives keys with this prefix a meaning of their own.
        Ok(text) if serde_json::from_str::<IgnoredAny>(text).is_ok() => {
            let value = serde_json::from_str(text).ok().filter(|_| !text.contains("$serde_json"));
            value.map_or(Parsed::Exotic, Parsed::Plain)
        }
        _ => Parsed::Invalid,
    }
}

/// Valid JSON without its strings and spacing.
pub fn skeleton(json: &[u8]) -> Vec<u8> {
    let (mut kept, mut in_string, mut bytes) = (Vec::new(), false, json.iter());
    while let Some(&byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            _ if in_string || byte.is_ascii_whitespace() => {}
            _ => kept.push(byte),
        }
    }
    kept
}

/// How many members of `json` were lost in `value` to a later one with the same key.
pub fn shadowed_members(json: &[u8], value: &Value) -> usize {
    fn members(value: &Value) -> usize {
        match value {
            Value::Object(map) => map.len() + map.values().map(members).sum::<usize>(),
            Value::Array(list) => list.iter().map(members).sum(),
            _ => 0,
        }
    }
    skeleton(json).iter().filter(|byte| **byte == b':').count() - members(value)
}

pub fn count(value: &Value) -> Option<u32> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    number.filter(|number| *number >= 0.0).map(|number| number as u32)
}

/// `None` if no engine would take it for true or false.
pub fn flag(value: &Value) -> Option<bool> {
    match &*value.as_str().map_or_else(|| value.to_string(), str::to_owned) {
        "true" | "True" | "1" => Some(true),
        "false" | "False" | "0" | "null" => Some(false),
        _ => None,
    }
}

/// The output limit of a chat or a completion.
pub fn limit(body: &Value) -> Option<u32> {
    ["n_predict", "max_completion_tokens", "max_tokens"].iter().find_map(|name| count(&body[name]))
}

pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(list) => list.is_empty(),
        Value::Object(map) => map.is_empty(),
        _ => false,
    }
}
