//! Anthropic's Messages.

use http::StatusCode;
use serde_json::{Value, json};

use super::{Api, chat, parts, tool_call};
use crate::call::{self, Call};
use crate::face::{Face, Page, chat_prompt, json_page};
use crate::fault::Fault;
use crate::job::Job;
use crate::pacer::Progress;

const BILLING_BLOCK: &str = "x-anthropic-billing-header";

pub(crate) struct Messages;

impl Messages {
    /// Takes no slot, and counts a prompt of any length.
    pub fn count_tokens(face: &dyn Face, body: &[u8]) -> Result<Page, Fault> {
        let call = as_chat(face, &call::parse(body)?)?;
        face.resolve_model(&call)?;
        let tokens = chat_prompt(call.conversation()?).len();
        Ok(json_page(StatusCode::OK, &json!({"input_tokens": tokens})))
    }
}

fn as_chat(face: &dyn Face, request: &Value) -> Result<Call, Fault> {
    let turns = request["messages"].as_array().filter(|turns| !turns.is_empty());
    let turns = turns.ok_or_else(|| Fault::invalid("messages", "'messages' is required"))?;
    let mut system = parts(&request["system"])?;
    if face.dialect().skips_billing_block {
        system.retain(|block| {
            !block["text"].as_str().is_some_and(|text| text.starts_with(BILLING_BLOCK))
        });
    }
    let system = (!system.is_empty()).then(|| Ok(json!({"role": "system", "content": system})));
    let messages = system.into_iter().chain(turns.iter().map(chat_message));
    chat(request, messages.collect::<Result<_, _>>()?, &request["max_tokens"])
}

fn chat_message(turn: &Value) -> Result<Value, Fault> {
    let (mut content, mut calls) = (Vec::new(), Vec::new());
    for block in parts(&turn["content"])? {
        match block["type"].as_str() {
            Some("tool_use") => {
                calls.push(tool_call(&block["id"], &block["name"], &block["input"].to_string()));
            }
            Some("tool_result") => content.extend(parts(&block["content"])?),
            Some("thinking") => content.extend(parts(&block["thinking"])?),
            _ => content.push(block),
        }
    }
    Ok(json!({"role": turn["role"], "content": content, "tool_calls": calls}))
}

fn usage(face: &dyn Face, job: &Job, progress: &Progress, output_tokens: u32) -> Value {
    let mut usage = json!({"input_tokens": job.prompt_tokens, "output_tokens": output_tokens});
    if face.dialect().reports_cache {
        usage["input_tokens"] = (job.prompt_tokens - progress.cached_tokens).into();
        usage["cache_read_input_tokens"] = progress.cached_tokens.into();
    }
    usage
}

fn message(job: &Job, content: &[Value], stop_reason: Option<&str>, usage: Value) -> Value {
    json!({
        "id": job.id, "type": "message", "role": "assistant", "content": content,
        "model": job.model, "stop_reason": stop_reason, "stop_sequence": null, "usage": usage,
    })
}

/// The reply's one block, which is empty when a stream begins.
fn block(job: &Job, text: &str) -> Value {
    match job.tool() {
        None => json!({"type": "text", "text": text}),
        Some(tool) => {
            let input = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": job.call_id(), "name": tool, "input": input})
        }
    }
}

fn stop_reason(job: &Job) -> &'static str {
    match job.finish_reason {
        "length" => "max_tokens",
        "tool_calls" => "tool_use",
        _ => "end_turn",
    }
}

impl Api for Messages {
    fn read(&self, face: &dyn Face, body: &[u8]) -> Result<Call, Fault> {
        as_chat(face, &call::parse(body)?)
    }

    fn refuse(&self, face: &dyn Face, fault: Fault) -> Page {
        let page = face.refuse(fault);
        if !face.dialect().anthropic_errors {
            return page;
        }
        let usual: Value = serde_json::from_slice(page.body()).unwrap_or_default();
        let kind = match page.status().as_u16() {
            404 => "not_found_error",
            413 => "request_too_large",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let error =
            json!({"type": kind, "message": usual.get("error").unwrap_or(&usual)["message"]});
        json_page(page.status(), &json!({"type": "error", "error": error}))
    }

    fn whole_reply(&self, face: &dyn Face, job: &Job, done: &Progress) -> Value {
        let usage = usage(face, job, done, job.output_tokens);
        message(job, &[block(job, &job.text())], Some(stop_reason(job)), usage)
    }

    fn opening(&self, face: &dyn Face, job: &Job, progress: &Progress) -> Vec<Value> {
        let message = message(job, &[], None, usage(face, job, progress, 0));
        vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "index": 0, "content_block": block(job, "")}),
        ]
    }

    fn delta(&self, _face: &dyn Face, job: &Job, text: &str) -> Value {
        let delta = match job.tool() {
            None => json!({"type": "text_delta", "text": text}),
            Some(_) => json!({"type": "input_json_delta", "partial_json": text}),
        };
        json!({"type": "content_block_delta", "index": 0, "delta": delta})
    }

    fn failure(&self, error: Value) -> Vec<Value> {
        let message = json!({
            "id": "msg_failed", "type": "message", "role": "assistant", "content": [],
            "usage": {"input_tokens": 0, "output_tokens": 0},
        });
        let kind = error["error"]["type"].as_str().unwrap_or("api_error");
        vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "error", "error": {"type": kind, "message": error["error"]["message"]}}),
            json!({"type": "message_stop"}),
        ]
    }

    fn closing(&self, face: &dyn Face, job: &Job, last: &str, done: &Progress) -> Vec<Value> {
        let delta = json!({"stop_reason": stop_reason(job), "stop_sequence": null});
        let usage = usage(face, job, done, job.output_tokens);
        vec![
            self.delta(face, job, last),
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": delta, "usage": usage}),
            json!({"type": "message_stop"}),
        ]
    }
}
