//! One JSON object from an engine: a whole reply, a stream's chunk or an error.

use bytes::Bytes;
use tailwise_core::FinishReason;

use crate::json::{self, Json};
use crate::splice::Splices;

/// Enough of an engine's message to tell the client what went wrong.
const MAX_MESSAGE_CHARS: usize = 500;

/// Token counts as the engine reported them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
}

impl Usage {
    pub(crate) fn or(self, older: Self) -> Self {
        Self {
            prompt: self.prompt.or(older.prompt),
            cached: self.cached.or(older.cached),
            output: self.output.or(older.output),
        }
    }
}

/// An error that an engine sent. It may quote the prompt, so it must not be logged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineError {
    /// The HTTP status that the error itself names.
    pub status: Option<u16>,
    pub message: String,
    /// The JSON as it came.
    pub body: Bytes,
}

impl EngineError {
    /// Reads the body of a failed reply, whatever its shape.
    pub fn read(body: &[u8]) -> Self {
        let object = Object::read(body).unwrap_or_default();
        let detail = |key| object.error.and_then(|error| error.get(key));
        let status = detail("code").or(detail("http_status_code")).or(object.code);
        let message = detail("message").or(object.message).or(object.error).and_then(Json::text);
        let head = &body[..body.len().min(MAX_MESSAGE_CHARS)];
        let message = message.unwrap_or_else(|| String::from_utf8_lossy(head));
        Self {
            status: status
                .and_then(Json::count)
                .filter(|status| (400..600).contains(status))
                .map(|status| status as u16),
            message: message.trim().chars().take(MAX_MESSAGE_CHARS).collect(),
            body: Bytes::copy_from_slice(body),
        }
    }

    /// The error as the last event of a stream. SDKs raise only on a top-level `error` key.
    pub fn to_event(&self) -> Bytes {
        let nested = Object::read(&self.body).is_some_and(|object| object.error.is_some());
        let json = match nested {
            true => String::from_utf8_lossy(&self.body).replace(['\r', '\n'], " "),
            false => serde_json::json!({"error": {
                "message": self.message,
                "type": "server_error",
                "param": null,
                "code": self.status,
            }})
            .to_string(),
        };
        format!("data: {json}\n\n").into()
    }
}

/// A successful reply that does not stream.
#[derive(Debug)]
pub struct WholeReply {
    /// The engine's bytes, under the public model name.
    pub body: Bytes,
    pub usage: Usage,
    pub finish_reason: Option<FinishReason>,
}

impl WholeReply {
    /// Fails if the 200 in fact carries an error, or no JSON object at all.
    pub fn read(body: Bytes, public_model: &str) -> Result<Self, EngineError> {
        let Some(object) = Object::read(&body).filter(|object| !object.is_error()) else {
            return Err(EngineError::read(&body));
        };
        let (usage, finish_reason) = (object.usage(), object.choices().finish_reason);
        let public_model = json::quote(public_model);
        let mut splices = Splices::default();
        if let Some(model) = object.model_other_than(&public_model) {
            splices.replace(model.span_in(&body), &public_model);
        }
        Ok(Self { body: splices.apply(body), usage, finish_reason })
    }
}

#[derive(Default)]
pub(crate) struct Object<'a> {
    model: Option<Json<'a>>,
    choices: Option<Json<'a>>,
    usage: Option<Json<'a>>,
    timings: Option<Json<'a>>,
    error: Option<Json<'a>>,
    /// `{"object": "error", "message": ..., "code": ...}`, the older shape.
    is_flat_error: bool,
    message: Option<Json<'a>>,
    code: Option<Json<'a>>,
}

#[derive(Default)]
pub(crate) struct Choices {
    /// Some choice carries text, reasoning or a tool call.
    pub has_output: bool,
    pub finished: u32,
    pub finish_reason: Option<FinishReason>,
}

impl<'a> Object<'a> {
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let mut object = Self::default();
        json::members(str::from_utf8(bytes).ok()?, |key, value| match key {
            _ if value.is_null() => {}
            "model" => object.model = Some(value),
            "choices" if !value.is_blank() => object.choices = Some(value),
            "usage" => object.usage = Some(value),
            "timings" => object.timings = Some(value),
            "error" if !value.is_blank() => object.error = Some(value),
            "object" => object.is_flat_error = value.raw() == "\"error\"",
            "message" => object.message = Some(value),
            "code" => object.code = Some(value),
            _ => {}
        })
        .ok()?;
        Some(object)
    }

    pub fn is_error(&self) -> bool {
        self.error.is_some() || self.is_flat_error
    }

    pub fn is_usage_only(&self) -> bool {
        self.usage.is_some() && self.choices.is_none()
    }

    pub fn model_other_than(&self, quoted: &str) -> Option<Json<'a>> {
        self.model.filter(|model| model.raw() != quoted)
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        if let Some(counts) = self.usage {
            counts.each_member(|key, value| match key {
                "prompt_tokens" => usage.prompt = value.count(),
                "completion_tokens" => usage.output = value.count(),
                "prompt_tokens_details" => {
                    usage.cached = value.get("cached_tokens").and_then(Json::count)
                }
                _ => {}
            });
        }
        // Ollama fills every completions chunk with zeros.
        if usage.prompt == Some(0) && usage.output.unwrap_or(0) == 0 {
            return Usage::default();
        }
        // Older llama.cpp builds report cache hits only here.
        usage.cached = usage.cached.or_else(|| self.timings?.get("cache_n")?.count());
        usage
    }

    pub fn choices(&self) -> Choices {
        let mut seen = Choices::default();
        let Some(choices) = self.choices else { return seen };
        choices.each_element(|choice| {
            choice.each_member(|key, value| match key {
                _ if value.is_blank() => {}
                "text" => seen.has_output = true,
                "delta" => value.each_member(|key, value| {
                    seen.has_output |= !value.is_blank()
                        && matches!(
                            key,
                            "content"
                                | "reasoning"
                                | "reasoning_content"
                                | "refusal"
                                | "tool_calls"
                                | "function_call"
                        );
                }),
                "finish_reason" => {
                    let reason = value.text().and_then(|text| text.parse().ok());
                    seen.finished += 1;
                    seen.finish_reason = Some(reason.unwrap_or(FinishReason::Other));
                }
                _ => {}
            });
        });
        seen
    }
}
