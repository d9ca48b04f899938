//! The APIs that generate. As in the real engines, Messages and Responses are read into a chat,
//! and its reply is written back in their form.

mod completions;
mod messages;
mod responses;

use serde_json::{Value, json};

pub(crate) use self::completions::Completions;
pub(crate) use self::messages::Messages;
pub(crate) use self::responses::Responses;
use crate::call::Call;
use crate::face::{Face, Page};
use crate::fault::Fault;
use crate::job::Job;
use crate::pacer::Progress;

pub(crate) trait Api: Send + Sync {
    fn read(&self, face: &dyn Face, body: &[u8]) -> Result<Call, Fault>;

    fn refuse(&self, face: &dyn Face, fault: Fault) -> Page {
        face.refuse(fault)
    }

    fn whole_reply(&self, face: &dyn Face, job: &Job, done: &Progress) -> Value;

    /// The events that go with the headers.
    fn greeting(&self, _face: &dyn Face, _job: &Job) -> Vec<Value> {
        Vec::new()
    }

    /// The events that go before the first token.
    fn opening(&self, face: &dyn Face, job: &Job, progress: &Progress) -> Vec<Value>;

    /// The event for some of the text, or of a tool's arguments.
    fn delta(&self, face: &dyn Face, job: &Job, text: &str) -> Value;

    /// The last delta and all that follows it.
    fn closing(&self, face: &dyn Face, job: &Job, last: &str, done: &Progress) -> Vec<Value>;

    /// An event on the wire. `nth` counts a stream's events from 0.
    fn frame(&self, _face: &dyn Face, event: Value, _nth: u32) -> String {
        named_event(&event)
    }

    /// What follows the last event.
    fn terminator(&self) -> &'static str {
        ""
    }

    /// The events of a stream that is refused after its 200.
    fn failure(&self, error: Value) -> Vec<Value>;

    /// Whether deltas differ in nothing but their text.
    fn has_uniform_deltas(&self) -> bool {
        true
    }
}

/// Which of the Messages and Responses APIs an engine has, and how it behaves on them.
#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    pub messages: bool,
    pub count_tokens: bool,
    pub responses: bool,
    pub reports_cache: bool,
    /// Whether errors on Messages have Anthropic's shape, and not the engine's usual one.
    pub anthropic_errors: bool,
    /// Whether Claude Code's billing block, which varies, is kept from breaking the prefix.
    pub skips_billing_block: bool,
    /// Whether a response that reaches its limit is `incomplete`.
    pub reports_incomplete: bool,
    /// Whether a response's events have `sequence_number`, `output_index` and `content_index`.
    pub numbers_events: bool,
    /// What `previous_response_id` gets. No response is ever kept.
    pub previous_response: fn(&str) -> Result<(), Fault>,
}

impl Dialect {
    pub const USUAL: Self = Self {
        messages: true,
        count_tokens: true,
        responses: true,
        reports_cache: true,
        anthropic_errors: true,
        skips_billing_block: false,
        reports_incomplete: true,
        numbers_events: true,
        previous_response: |id| Err(Fault::UnknownResponse(id.into())),
    };
}

fn named_event(event: &Value) -> String {
    format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
}

/// A tool call as a chat holds it.
fn tool_call(id: &Value, name: &Value, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// Content that is a string or a list of parts, as a list.
fn parts(content: &Value) -> Result<Vec<Value>, Fault> {
    match content {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![json!({"text": text})]),
        Value::Array(parts) => Ok(parts.clone()),
        _ => Err(Fault::unreadable("content must be a string or a list of parts")),
    }
}

/// The chat for a request in another API, with the fields that all of them name alike.
fn chat(request: &Value, messages: Vec<Value>, limit: &Value) -> Result<Call, Fault> {
    let mut chat = json!({"messages": messages, "max_tokens": limit});
    for key in ["model", "tools", "stream", "cache_salt"] {
        chat[key] = request[key].clone();
    }
    serde_json::from_value(chat).map_err(Fault::unreadable)
}
