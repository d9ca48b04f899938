//! What one JSON object from an engine says, be it a whole reply or a stream's event.

mod chat;
mod messages;
mod responses;

use tailwise_core::{Endpoint, FinishReason};

use crate::Usage;
use crate::json::Json;
use crate::quality::{Channel, Output};
pub(crate) use chat::OUTPUTS;

#[derive(Default)]
pub(crate) struct Event<'a> {
    /// All of it.
    pub object: Option<Json<'a>>,
    pub model: Option<Json<'a>>,
    /// A response's id, which a later request may give as `previous_response_id`.
    pub id: Option<Json<'a>>,
    pub usage: Usage,
    /// It carries text, reasoning or a tool call.
    pub has_output: bool,
    /// It stands for a token with no text, such as a special token or a part of a character.
    pub is_empty_token: bool,
    /// The output text, if the event would mean the same with any other text there.
    pub text: Option<Json<'a>>,
    /// Its output, in a stream.
    pub written: Option<Written<'a>>,
    /// Some of its output is not the reply's plain text.
    pub has_more_than_text: bool,
    pub has_reasoning: bool,
    /// The highest `index` of its choices.
    pub last_choice: u32,
    /// How many choices besides the first have output in it.
    pub further_outputs: u32,
    /// How many choices it finishes.
    pub finished: u32,
    pub finish_reason: Option<FinishReason>,
    /// It is an error, or says that the engine gave the reply up.
    pub is_failure: bool,
    pub is_usage_only: bool,
    /// Nothing may follow it.
    pub is_last: bool,
    /// It has none of the fields of this API's replies.
    pub is_foreign: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Written<'a> {
    Text(Channel, Json<'a>),
    /// A chat delta with more than one text.
    Delta(Json<'a>),
    /// A block of Messages as it begins, or an item of Responses as it ends.
    Item(Json<'a>),
    /// More of the last tool call.
    Arguments(Json<'a>),
}

impl<'a> Event<'a> {
    pub fn read(endpoint: Endpoint, bytes: &'a [u8]) -> Option<Self> {
        let object = Json::object(bytes)?;
        let event = match endpoint {
            Endpoint::Messages => messages::read(object),
            Endpoint::Responses => responses::read(object),
            _ => chat::read(object),
        };
        Some(Self { object: Some(object), ..event })
    }

    /// Its text, if the event tells nothing else.
    pub fn only_text(&self) -> Option<Json<'a>> {
        let says_more = self.finished > 0
            || self.further_outputs > 0
            || self.usage != Usage::default()
            || !matches!(self.written, Some(Written::Text(..)));
        self.text.filter(|text| text.is_string() && !says_more)
    }

    pub fn add_to(&self, output: &mut Output) {
        output.has_choices |= self.last_choice > 0 || self.further_outputs > 0;
        match self.written {
            Some(Written::Text(channel, text)) => output.add_string(channel, text),
            Some(Written::Delta(delta)) => output.add_message(delta),
            Some(Written::Item(item)) => output.add_item(item),
            Some(Written::Arguments(piece)) => output.add_arguments(piece),
            None => {}
        }
    }

    /// What its [`Self::text`] is part of.
    pub fn channel(&self) -> Channel {
        match self.written {
            Some(Written::Text(channel, _)) => channel,
            _ => Channel::Other,
        }
    }

    fn finish(&mut self, reason: &str) {
        self.is_failure |= matches!(reason, "abort" | "error" | "failed" | "cancelled");
        self.finished = self.finished.saturating_add(1);
        self.finish_reason = Some(match reason {
            "end_turn" | "stop_sequence" | "eos_token" | "completed" => FinishReason::Stop,
            "max_tokens" | "incomplete" => FinishReason::Length,
            "tool_use" => FinishReason::ToolCalls,
            other => other.parse().unwrap_or(FinishReason::Other),
        });
    }
}

/// Nested under `error`, or flat and marked as one, as llama.cpp's are in a Messages stream.
fn is_error(key: &str, value: Json<'_>) -> bool {
    match key {
        "error" => !value.is_blank(),
        "object" => value.is("error"),
        "type" => value.is("error") || value.is("server_error"),
        _ => false,
    }
}
