//! OpenAI's Responses.

use serde_json::{Value, json};

use super::{Api, chat, named_event, parts, tool_call};
use crate::call::{self, Call};
use crate::face::Face;
use crate::fault::Fault;
use crate::job::Job;
use crate::pacer::Progress;

pub(crate) struct Responses;

fn chat_message(item: &Value) -> Result<Value, Fault> {
    let call = |key: &str| {
        let call = tool_call(&item["call_id"], &item["name"], item[key].as_str().unwrap_or(""));
        json!({"role": "assistant", "tool_calls": [call]})
    };
    Ok(match item["type"].as_str().unwrap_or("message") {
        "message" => json!({"role": item["role"], "content": item["content"]}),
        "function_call" => call("arguments"),
        "custom_tool_call" => call("input"),
        "function_call_output" | "custom_tool_call_output" => {
            json!({"role": "tool", "content": item["output"]})
        }
        "reasoning" => {
            let content = [parts(&item["summary"])?, parts(&item["content"])?].concat();
            json!({"role": "assistant", "content": content})
        }
        _ => json!({"role": "assistant", "tool_calls": [item]}),
    })
}

fn status(face: &dyn Face, job: &Job) -> &'static str {
    if job.finish_reason == "length" && face.dialect().reports_incomplete {
        "incomplete"
    } else {
        "completed"
    }
}

fn item_id(job: &Job) -> String {
    format!("{}_{:016x}", if job.tool().is_some() { "fc" } else { "msg" }, job.nonce)
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}

/// The reply's one item, which has no text when a stream begins.
fn item(job: &Job, status: &str, text: Option<&str>) -> Value {
    match job.tool() {
        None => json!({
            "id": item_id(job), "type": "message", "status": status, "role": "assistant",
            "content": Vec::from_iter(text.map(text_part)),
        }),
        Some(tool) => json!({
            "id": item_id(job), "type": "function_call", "status": status,
            "call_id": job.call_id(), "name": tool, "arguments": text.unwrap_or_default(),
        }),
    }
}

fn response(job: &Job, status: &str, output: &[Value], usage: Value) -> Value {
    let details = (status == "incomplete").then(|| json!({"reason": "max_output_tokens"}));
    json!({
        "id": format!("resp_{:016x}", job.nonce), "object": "response", "created_at": job.created,
        "model": job.model, "status": status, "incomplete_details": details, "output": output,
        "usage": usage,
    })
}

fn item_event(kind: &str, item: Value) -> Value {
    json!({"type": kind, "output_index": 0, "item": item})
}

/// An event about what is inside the item.
fn content_event(job: &Job, kind: &str, key: &str, value: impl Into<Value>) -> Value {
    let mut event = json!({"type": kind, "item_id": item_id(job), "output_index": 0});
    if job.tool().is_none() {
        event["content_index"] = 0.into();
    }
    event[key] = value.into();
    event
}

impl Api for Responses {
    fn read(&self, face: &dyn Face, body: &[u8]) -> Result<Call, Fault> {
        let request: Value = call::parse(body)?;
        if let Some(id) = request["previous_response_id"].as_str() {
            (face.dialect().previous_response)(id)?;
        }
        let mut messages = match &request["input"] {
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            Value::Array(items) => items.iter().map(chat_message).collect::<Result<_, _>>()?,
            _ => {
                return Err(Fault::invalid("input", "'input' must be a string or a list of items"));
            }
        };
        if let Some(instructions) = request["instructions"].as_str() {
            messages.insert(0, json!({"role": "system", "content": instructions}));
        }
        chat(&request, messages, &request["max_output_tokens"])
    }

    fn whole_reply(&self, face: &dyn Face, job: &Job, done: &Progress) -> Value {
        let cached_tokens = if face.dialect().reports_cache { done.cached_tokens } else { 0 };
        let usage = json!({
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens},
            "output_tokens": job.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": job.prompt_tokens + job.output_tokens,
        });
        let status = status(face, job);
        response(job, status, &[item(job, status, Some(&job.text()))], usage)
    }

    fn greeting(&self, _face: &dyn Face, job: &Job) -> Vec<Value> {
        let response = response(job, "in_progress", &[], Value::Null);
        let event = |kind| json!({"type": kind, "response": response});
        vec![event("response.created"), event("response.in_progress")]
    }

    fn opening(&self, _face: &dyn Face, job: &Job, _progress: &Progress) -> Vec<Value> {
        let mut events =
            vec![item_event("response.output_item.added", item(job, "in_progress", None))];
        if job.tool().is_none() {
            events.push(content_event(job, "response.content_part.added", "part", text_part("")));
        }
        events
    }

    fn delta(&self, _face: &dyn Face, job: &Job, text: &str) -> Value {
        let kind = match job.tool() {
            None => "response.output_text.delta",
            Some(_) => "response.function_call_arguments.delta",
        };
        content_event(job, kind, "delta", text)
    }

    fn closing(&self, face: &dyn Face, job: &Job, last: &str, done: &Progress) -> Vec<Value> {
        let (text, status) = (job.text(), status(face, job));
        let mut events = vec![self.delta(face, job, last)];
        events.extend(match job.tool() {
            None => vec![
                content_event(job, "response.output_text.done", "text", &*text),
                content_event(job, "response.content_part.done", "part", text_part(&text)),
            ],
            Some(_) => {
                vec![content_event(
                    job,
                    "response.function_call_arguments.done",
                    "arguments",
                    &*text,
                )]
            }
        });
        let response = self.whole_reply(face, job, done);
        events.push(item_event("response.output_item.done", item(job, status, Some(&text))));
        events.push(json!({"type": format!("response.{status}"), "response": response}));
        events
    }

    fn failure(&self, error: Value) -> Vec<Value> {
        let event = |kind: &str, status: &str, error: Value| {
            let response = json!({
                "id": "resp_failed", "object": "response", "status": status, "output": [],
                "error": error,
            });
            json!({"type": kind, "response": response})
        };
        let error = json!({"code": "server_error", "message": error["error"]["message"]});
        vec![
            event("response.created", "in_progress", Value::Null),
            event("response.in_progress", "in_progress", Value::Null),
            event("response.failed", "failed", error),
        ]
    }

    fn frame(&self, face: &dyn Face, mut event: Value, nth: u32) -> String {
        if face.dialect().numbers_events {
            event["sequence_number"] = nth.into();
        } else if let Some(fields) = event.as_object_mut() {
            fields.retain(|key, _| !key.ends_with("_index"));
        }
        named_event(&event)
    }

    fn has_uniform_deltas(&self) -> bool {
        false
    }
}
