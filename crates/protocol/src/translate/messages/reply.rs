//! A chat's reply, as a message.

use serde_json::{Value, json};
use tailwise_core::FinishReason;

use crate::json::Json;
use crate::translate::encoder::{Block, Fault, Kind, Reply, Write};
use crate::translate::writing::{Events, array, merged};

/// Clients require one, and send it back unread.
const SIGNATURE: &str = "unsigned";

#[derive(Default)]
pub(in crate::translate) struct Writer {
    /// The request's, as JSON.
    pub(super) stop_sequences: String,
    pub(super) prefill: String,
}

impl Writer {
    fn ending(&self, reply: &Reply) -> Value {
        let asked = Json::parse(&self.stop_sequences).unwrap_or(Json::NULL);
        let stop = reply.matched_stop.as_ref().filter(|it| asked.elements().any(|own| own.is(it)));
        let reason = match reply.finish_reason {
            Some(FinishReason::Length) => "max_tokens",
            Some(FinishReason::ContentFilter) => "refusal",
            // vLLM ends a forced call with `stop`.
            _ if reply.blocks.iter().any(Block::is_call) => "tool_use",
            _ if reply.blocks.iter().any(|block| block.kind == Kind::Refusal) => "refusal",
            _ if stop.is_some() => "stop_sequence",
            _ => "end_turn",
        };
        json!({"stop_reason": reason, "stop_sequence": stop.filter(|_| reason == "stop_sequence")})
    }
}

impl Write for Writer {
    fn id_prefix(&self) -> &'static str {
        "msg"
    }

    fn held_bytes(&self) -> usize {
        self.stop_sequences.len() + self.prefill.len()
    }

    fn prefill(&self) -> &str {
        &self.prefill
    }

    /// A chat's counts come last, and those in `message_delta` overwrite these.
    fn begin(&self, reply: &Reply, events: &mut Events) {
        let mut message = head(reply, json!({"input_tokens": 0, "output_tokens": 0}));
        message["content"] = json!([]);
        (message["stop_reason"], message["stop_sequence"]) = (Value::Null, Value::Null);
        events.push("message_start", json!({"message": message}));
    }

    fn open(&self, reply: &Reply, at: usize, events: &mut Events) {
        let Block { kind, id, name, .. } = &reply.blocks[at];
        let block = match kind {
            Kind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
            Kind::Text | Kind::Refusal => json!({"type": "text", "text": ""}),
            Kind::Call(_) => json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
        };
        events.push("content_block_start", json!({"index": at, "content_block": block}));
    }

    fn delta(&self, reply: &Reply, at: usize, text: &str, events: &mut Events) {
        let delta = match reply.blocks[at].kind {
            Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
            Kind::Text | Kind::Refusal => json!({"type": "text_delta", "text": text}),
            Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
        };
        events.push("content_block_delta", json!({"index": at, "delta": delta}));
    }

    fn close(&self, reply: &Reply, at: usize, events: &mut Events) {
        if reply.blocks[at].kind == Kind::Reasoning {
            let delta = json!({"type": "signature_delta", "signature": SIGNATURE});
            events.push("content_block_delta", json!({"index": at, "delta": delta}));
        }
        events.push("content_block_stop", json!({"index": at}));
    }

    fn end(&self, reply: &Reply, events: &mut Events) {
        events.push("message_delta", json!({"delta": self.ending(reply), "usage": usage(reply)}));
        events.push("message_stop", "{}");
    }

    fn whole(&self, reply: &Reply) -> Result<String, Fault> {
        let content = reply.blocks.iter().map(whole_block).collect::<Result<Vec<_>, _>>()?;
        let mut usage = usage(reply);
        if reply.usage.prompt.is_none() {
            usage["input_tokens"] = 0.into();
        }
        let rest = merged(&head(reply, usage).to_string(), &self.ending(reply).to_string());
        Ok(merged(&rest, &format!(r#"{{"content":{}}}"#, array(&content))))
    }
}

fn head(reply: &Reply, usage: Value) -> Value {
    let Reply { id, model, .. } = reply;
    json!({"id": id, "type": "message", "role": "assistant", "model": model, "usage": usage})
}

/// A call's arguments are kept as the model wrote them, so no number loses a digit.
fn whole_block(block: &Block) -> Result<String, Fault> {
    let Block { kind, id, name, text, is_cut } = block;
    let json = match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}),
        Kind::Text | Kind::Refusal => json!({"type": "text", "text": text}),
        Kind::Call(_) => {
            let input = Json::object(text.as_bytes()).map(Json::raw).or(is_cut.then_some("{}"));
            let input = input.ok_or("sent a tool call whose arguments are not a JSON object")?;
            let call = json!({"type": "tool_use", "id": id, "name": name});
            return Ok(merged(&call.to_string(), &format!(r#"{{"input":{input}}}"#)));
        }
    };
    Ok(json.to_string())
}

/// `input_tokens` leaves out what was read from the cache. The API has no way to say that the
/// output was not counted, so the chunks then stand in for it.
fn usage(reply: &Reply) -> Value {
    let mut usage = json!({"output_tokens": reply.usage.output.unwrap_or(reply.chunks)});
    if let Some(prompt) = reply.usage.prompt {
        let cached = reply.usage.cached.unwrap_or(0).min(prompt);
        usage["input_tokens"] = (prompt - cached).into();
        usage["cache_read_input_tokens"] = cached.into();
    }
    usage
}
