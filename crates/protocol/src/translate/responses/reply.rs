//! A chat's reply, as a response.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tailwise_core::FinishReason;

use crate::json::Json;
use crate::translate::encoder::{Block, Fault, Kind, Reply, Write};
use crate::translate::writing::{Events, merged, object, on_one_line};

/// The fields of a request that its response repeats, each with its default.
const ECHOED: [(&str, &str); 10] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("reasoning", "null"),
    ("temperature", "null"),
    ("text", r#"{"format":{"type":"text"}}"#),
    ("tool_choice", "\"auto\""),
    ("tools", "[]"),
    ("top_p", "null"),
];

pub(in crate::translate) struct Writer {
    /// An object.
    echo: String,
    /// The tools that are not plain functions, by their names in the chat.
    pub(super) tools: BTreeMap<String, Tool>,
}

pub(super) struct Tool {
    /// Empty if it is in none.
    pub namespace: String,
    pub name: String,
    pub is_custom: bool,
}

impl Writer {
    pub(super) fn echoing(fields: &[(&str, Json<'_>)]) -> Self {
        let values = ECHOED.map(|(name, default)| {
            let stated = fields.iter().rfind(|(own, _)| *own == name);
            (name, stated.map_or_else(|| default.to_owned(), |(_, value)| on_one_line(*value)))
        });
        let echo = object(values.iter().map(|(name, value)| (*name, Some(&**value))));
        Self { echo, tools: BTreeMap::new() }
    }

    fn is_custom(&self, block: &Block) -> bool {
        block.is_call() && self.tools.get(&block.name).is_some_and(|tool| tool.is_custom)
    }

    fn response(&self, reply: &Reply, is_done: bool) -> String {
        let (status, details) = match reply.finish_reason {
            _ if !is_done => ("in_progress", None),
            Some(FinishReason::Length) => ("incomplete", Some("max_output_tokens")),
            Some(FinishReason::ContentFilter) => ("incomplete", Some("content_filter")),
            _ => ("completed", None),
        };
        let output = (0..reply.blocks.len()).map(|at| self.item(reply, at, true));
        let response = json!({
            "id": reply.id,
            "object": "response",
            "created_at": reply.created_at,
            "status": status,
            "error": null,
            "incomplete_details": details.map(|reason| json!({"reason": reason})),
            "model": reply.model,
            "output": output.collect::<Value>(),
            "previous_response_id": null,
            "store": false,
            "usage": usage(reply),
        });
        merged(&response.to_string(), &self.echo)
    }

    fn push_response(&self, kind: &str, reply: &Reply, is_done: bool, events: &mut Events) {
        events.push_numbered(kind, format!(r#"{{"response":{}}}"#, self.response(reply, is_done)));
    }

    fn item(&self, reply: &Reply, at: usize, is_done: bool) -> Value {
        let block = &reply.blocks[at];
        let (id, text) = (item_id(reply, at), if is_done { &*block.text } else { "" });
        let status = match is_done {
            false => "in_progress",
            true if block.is_cut => "incomplete",
            true => "completed",
        };
        let content = Value::from_iter(is_done.then(|| part(block.kind, text)));
        let mut item = match block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text | Kind::Refusal => {
                json!({"type": "message", "role": "assistant", "content": content})
            }
            Kind::Call(_) if self.is_custom(block) => {
                let input = if is_done { custom_input(block) } else { String::new() };
                json!({"type": "custom_tool_call", "input": input})
            }
            Kind::Call(_) => json!({"type": "function_call", "arguments": text}),
        };
        (item["id"], item["status"]) = (id.into(), status.into());
        if block.is_call() {
            let tool = self.tools.get(&block.name);
            item["call_id"] = json!(block.id);
            item["name"] = json!(tool.map_or(&block.name, |tool| &tool.name));
            if let Some(tool) = tool.filter(|tool| !tool.namespace.is_empty()) {
                item["namespace"] = json!(tool.namespace);
            }
        }
        item
    }
}

impl Write for Writer {
    fn id_prefix(&self) -> &'static str {
        "resp"
    }

    fn held_bytes(&self) -> usize {
        self.echo.len()
    }

    fn begin(&self, reply: &Reply, events: &mut Events) {
        self.push_response("response.created", reply, false, events);
        self.push_response("response.in_progress", reply, false, events);
    }

    fn open(&self, reply: &Reply, at: usize, events: &mut Events) {
        let added = json!({"output_index": at, "item": self.item(reply, at, false)});
        events.push_numbered("response.output_item.added", added);
        if !reply.blocks[at].is_call() {
            let part = part(reply.blocks[at].kind, "");
            push_about(reply, at, "content_part.added", "part", part, events);
        }
    }

    /// A custom tool's text is inside the arguments, so it is sent once they are whole.
    fn delta(&self, reply: &Reply, at: usize, text: &str, events: &mut Events) {
        let block = &reply.blocks[at];
        if !self.is_custom(block) {
            let kind = format!("{}.delta", names(block.kind).0);
            push_about(reply, at, &kind, "delta", text.into(), events);
        }
    }

    fn close(&self, reply: &Reply, at: usize, events: &mut Events) {
        let block = &reply.blocks[at];
        let mut push = |kind: &str, key, value| push_about(reply, at, kind, key, value, events);
        if self.is_custom(block) {
            let input = Value::from(custom_input(block));
            push("custom_tool_call_input.delta", "delta", input.clone());
            push("custom_tool_call_input.done", "input", input);
        } else {
            let (name, key) = names(block.kind);
            push(&format!("{name}.done"), key, json!(block.text));
        }
        if !block.is_call() {
            push("content_part.done", "part", part(block.kind, &block.text));
        }
        let done = json!({"output_index": at, "item": self.item(reply, at, true)});
        events.push_numbered("response.output_item.done", done);
    }

    fn end(&self, reply: &Reply, events: &mut Events) {
        let kind = if reply.is_cut() { "response.incomplete" } else { "response.completed" };
        self.push_response(kind, reply, true, events);
    }

    fn whole(&self, reply: &Reply) -> Result<String, Fault> {
        Ok(self.response(reply, true))
    }
}

/// What a block's events are called, and the key that its text is under.
fn names(kind: Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Reasoning => ("reasoning_text", "text"),
        Kind::Text => ("output_text", "text"),
        Kind::Refusal => ("refusal", "refusal"),
        Kind::Call(_) => ("function_call_arguments", "arguments"),
    }
}

fn part(kind: Kind, text: &str) -> Value {
    let (name, key) = names(kind);
    let mut part = json!({"type": name, key: text});
    if kind == Kind::Text {
        (part["annotations"], part["logprobs"]) = (json!([]), json!([]));
    }
    part
}

fn item_id(reply: &Reply, at: usize) -> String {
    let block = &reply.blocks[at];
    let prefix = match block.kind {
        Kind::Call(_) => "fc",
        _ if !block.id.is_empty() => return block.id.clone(),
        Kind::Reasoning => "rs",
        Kind::Text | Kind::Refusal => "msg",
    };
    format!("{prefix}_{:032x}{at:x}", reply.nonce)
}

/// An event about what is inside an item.
fn push_about(reply: &Reply, at: usize, kind: &str, key: &str, value: Value, events: &mut Events) {
    let mut event = json!({"item_id": item_id(reply, at), "output_index": at, key: value});
    if !reply.blocks[at].is_call() {
        event["content_index"] = 0.into();
    }
    if kind.starts_with("output_text") {
        event["logprobs"] = json!([]);
    }
    events.push_numbered(&format!("response.{kind}"), event);
}

/// A model that ignores the schema may write the text bare.
fn custom_input(call: &Block) -> String {
    let input = Json::object(call.text.as_bytes()).and_then(|it| it.get("input")?.text());
    input.map_or_else(|| if call.is_cut { String::new() } else { call.text.clone() }, Into::into)
}

fn usage(reply: &Reply) -> Option<Value> {
    let (input, output) = reply.usage.prompt.zip(reply.usage.output)?;
    Some(json!({
        "input_tokens": input,
        "input_tokens_details": {"cached_tokens": reply.usage.cached.unwrap_or(0).min(input)},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens.unwrap_or(0)},
        "total_tokens": u64::from(input) + u64::from(output),
    }))
}
