//! An engine's whole reply, or its error.

use std::sync::Arc;

use bytes::Bytes;
use tailwise_core::{Endpoint, FinishReason};

use crate::event::{Event, OUTPUTS};
use crate::json::{self, Json};
use crate::splice::Splices;
use crate::{ErrorCode, Output};

/// Enough of an engine's message to tell the client what went wrong.
const MAX_MESSAGE_CHARS: usize = 500;
const BYTES_A_TOKEN: usize = 4;

/// Token counts as the engine reported them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
}

impl Usage {
    /// Without the figures that are higher than the request could have had.
    pub fn within(self, most_prompt: u32, most_output: u32) -> Self {
        let prompt = self.prompt.filter(|tokens| *tokens <= most_prompt);
        Self {
            prompt,
            cached: self.cached.filter(|tokens| *tokens <= prompt.unwrap_or(most_prompt)),
            output: self.output.filter(|tokens| *tokens <= most_output),
        }
    }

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
    /// It has OpenAI's code for a request that is too long.
    pub is_overflow: bool,
    /// The JSON as it came.
    pub body: Bytes,
}

impl EngineError {
    /// Reads the body of a failed reply, whatever its shape.
    pub fn read(body: &[u8]) -> Self {
        let whole = str::from_utf8(body).ok().and_then(|text| Json::parse(text).ok());
        // Gemini puts its error in a list.
        let object = whole.map_or(Json::NULL, |json| json.elements().next().unwrap_or(json));
        let error = object.get("error").or_else(|| object.get("response")?.get("error"));
        let detail = |key| error.and_then(|error| error.get(key)).or_else(|| object.get(key));
        let status = detail("code").or(detail("http_status_code")).and_then(Json::count);
        let by_kind = || match &*detail("type")?.text()? {
            "invalid_request_error" => Some(400),
            "overloaded_error" => Some(503),
            _ => None,
        };
        let message = detail("message").or(error).or(object.get("detail")).and_then(Json::text);
        let head = &body[..body.len().min(MAX_MESSAGE_CHARS)];
        let message = message.unwrap_or_else(|| String::from_utf8_lossy(head));
        Self {
            status: status
                .filter(|status| (400..600).contains(status))
                .map(|status| status as u16)
                .or_else(by_kind),
            message: message.trim().chars().take(MAX_MESSAGE_CHARS).collect(),
            is_overflow: detail("code")
                .is_some_and(|code| code.is(ErrorCode::ContextLengthExceeded.as_str())),
            body: Bytes::copy_from_slice(body),
        }
    }

    /// The error as the last event of a stream. SDKs raise only on a top-level `error` key.
    pub fn to_event(&self, endpoint: Endpoint, response_id: Option<&str>) -> Bytes {
        if matches!(endpoint, Endpoint::Messages | Endpoint::Responses) {
            let is_clients = self.status.is_some_and(|status| status < 500);
            let code = if is_clients { ErrorCode::InvalidRequest } else { ErrorCode::BackendError };
            return code.because(&self.message).to_event(endpoint, response_id);
        }
        let json = match Json::object(&self.body).and_then(|object| object.get("error")) {
            Some(error) if !error.is_blank() => {
                String::from_utf8_lossy(&self.body).replace(['\r', '\n'], " ")
            }
            _ => serde_json::json!({"error": {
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
#[derive(Debug, Default)]
pub struct WholeReply {
    /// The engine's bytes, under the public model name.
    pub body: Bytes,
    pub usage: Usage,
    /// From the length of its text, if the engine did not count it.
    pub rough_output_tokens: Option<u32>,
    /// Its longest choice's share of the text, if it has several.
    pub longest_share: Option<f64>,
    pub finish_reason: Option<FinishReason>,
    pub response_id: Option<String>,
    pub output: Arc<Output>,
}

impl WholeReply {
    /// Fails if the 200 in fact carries an error, or nothing like a reply.
    pub fn read(endpoint: Endpoint, body: Bytes, public_model: &str) -> Result<Self, EngineError> {
        let is_good =
            |event: &Event<'_>| !(event.is_failure || (event.is_foreign && endpoint.generates()));
        // Python's clients read what Python's engines write, so that is passed on as it came.
        let mended;
        let (event, json) = match Event::read(endpoint, &body) {
            None if body.trim_ascii_start().starts_with(b"{") => {
                mended = json::mend(&body);
                (Event::read(endpoint, &mended), &mended[..])
            }
            event => (event, &body[..]),
        };
        let Some(event) = event.filter(is_good) else {
            // Some rerankers answer with a bare list.
            let is_json = || {
                str::from_utf8(&body).is_ok_and(|text| Json::parse(text).is_ok_and(Json::is_array))
            };
            return if !endpoint.generates() && is_json() {
                Ok(Self { body, ..Self::default() })
            } else {
                Err(EngineError::read(&body))
            };
        };
        let Event { mut usage, finish_reason, .. } = event;
        let mut rough_output_tokens = None;
        if !endpoint.generates() && usage.prompt.is_none() {
            usage = other_usage(json).unwrap_or_default();
        } else if endpoint.generates() && usage.output.is_none() {
            rough_output_tokens =
                text_bytes(json).map(|(all, _)| all.div_ceil(BYTES_A_TOKEN) as u32);
        }
        let lengths = (event.last_choice > 0).then(|| text_bytes(json)).flatten();
        let longest_share =
            lengths.filter(|(all, _)| *all > 0).map(|(all, longest)| longest as f64 / all as f64);
        let response_id = event.id.and_then(Json::text).map(Into::into);
        let output = event.object.filter(|_| endpoint.generates());
        let output = output.map(|it| Output::of_whole(endpoint, it)).unwrap_or_default().into();
        let public_model = json::quote(public_model);
        let mut splices = Splices::default();
        if let Some(model) = event.model.filter(|model| model.raw() != public_model) {
            splices.replace(model.span_in(json), &public_model);
        }
        Ok(Self {
            body: splices.apply(body),
            usage,
            rough_output_tokens,
            longest_share,
            finish_reason,
            response_id,
            output,
        })
    }
}

/// As rerankers and speech models write it.
fn other_usage(body: &[u8]) -> Option<Usage> {
    let usage = Json::object(body)?.get("usage")?;
    let count = |key| usage.get(key).and_then(Json::count);
    let prompt = count("input_tokens").or(count("total_tokens"));
    Some(Usage { prompt, cached: None, output: count("output_tokens") })
}

/// Of all choices, and of the longest.
fn text_bytes(body: &[u8]) -> Option<(usize, usize)> {
    let choices = Json::object(body)?.get("choices")?;
    let (mut all, mut longest) = (0, 0);
    for holder in choices.elements().map(|choice| choice.get("message").unwrap_or(choice)) {
        let mut bytes = 0;
        holder.each_member(|key, value| {
            if (key == "text" || OUTPUTS.contains(&key)) && !value.is_blank() {
                bytes += value.raw().len() - 2.min(value.raw().len());
            }
        });
        (all, longest) = (all + bytes, longest.max(bytes));
    }
    Some((all, longest))
}
