//! What a reply has written, in bounded memory, in any of the APIs.

use tailwise_core::Endpoint;

use super::Opening;
use super::text::{MAX_JSON_BYTES, Text};
use crate::json::Json;

/// A reply with more is not checked.
const MAX_CALLS: usize = 8;
const MAX_NAME_BYTES: usize = 256;

#[derive(Debug, Default)]
pub struct Output {
    pub(super) answer: Text,
    pub(super) reasoning: Text,
    pub(super) calls: Vec<ToolCall>,
    /// It has something else, such as a refusal or audio.
    pub(crate) has_other: bool,
    /// The texts of several choices are mixed.
    pub(crate) has_choices: bool,
    /// It has more calls, or longer ones, than are checked.
    pub(super) is_full: bool,
}

#[derive(Debug, Default)]
pub(super) struct ToolCall {
    index: Option<u32>,
    pub name: String,
    pub arguments: Text,
}

/// A piece of text, by what it is part of.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Channel {
    #[default]
    Answer,
    Reasoning,
    Other,
}

impl Output {
    /// Of a reply that does not stream.
    pub(crate) fn of_whole(endpoint: Endpoint, reply: Json<'_>) -> Self {
        let mut output = Self::default();
        let list = match endpoint {
            Endpoint::Messages => "content",
            Endpoint::Responses => "output",
            _ => "choices",
        };
        for (nth, item) in reply.get(list).into_iter().flat_map(Json::elements).enumerate() {
            if list == "choices" {
                output.has_choices |= nth > 0;
                output.add_message(item.get("message").unwrap_or(item));
            } else {
                output.add_item(item);
            }
        }
        output
    }

    /// For comparing it with another reply to the same request. `None` with several choices.
    pub fn opening(&self) -> Option<Opening> {
        let calls = self.calls.iter().flat_map(|call| [call.name.clone(), call.arguments.start()]);
        (!self.has_choices).then(|| Opening::of([self.answer.start()].into_iter().chain(calls)))
    }

    pub(super) fn is_empty(&self) -> bool {
        let has_text = !self.answer.is_blank() || !self.reasoning.is_blank();
        !has_text && self.calls.is_empty() && !self.has_other
    }

    /// `escaped` is the inside of a JSON string.
    pub(crate) fn add_text(&mut self, channel: Channel, escaped: &[u8]) {
        match channel {
            Channel::Answer => self.answer.push(escaped),
            Channel::Reasoning => self.reasoning.push(escaped),
            Channel::Other => self.has_other = true,
        }
    }

    pub(crate) fn add_string(&mut self, channel: Channel, value: Json<'_>) {
        match value.inside_string() {
            Some(escaped) => self.add_text(channel, escaped.as_bytes()),
            None => self.has_other = true,
        }
    }

    /// A chat message or a delta of one, or a completion's choice.
    pub(crate) fn add_message(&mut self, message: Json<'_>) {
        message.each_member(|key, value| match key {
            _ if value.is_blank() => {}
            "content" | "text" => self.add_string(Channel::Answer, value),
            "reasoning" | "reasoning_content" => self.add_string(Channel::Reasoning, value),
            "tool_calls" => value.elements().for_each(|call| match call.get("function") {
                Some(function) => self.add_call(call.get("index").and_then(Json::count), function),
                None => self.has_other = true,
            }),
            "function_call" => self.add_call(None, value),
            "refusal" | "audio" | "images" => self.has_other = true,
            _ => {}
        });
    }

    /// A block of Messages, or an item of Responses or a part of one.
    pub(crate) fn add_item(&mut self, item: Json<'_>) {
        match &*item.get("type").and_then(Json::text).unwrap_or_default() {
            "text" | "output_text" => self.add_message(item),
            // In a stream, its text has come in deltas.
            "message" if !self.answer.is_blank() => {}
            "message" => {
                let parts = item.get("content").into_iter().flat_map(Json::elements);
                parts.for_each(|part| match part.get("text") {
                    Some(text) => self.add_string(Channel::Answer, text),
                    None => self.has_other = true,
                });
            }
            "tool_use" | "function_call" => self.add_call(None, item),
            _ => self.has_other = true,
        }
    }

    /// More of the arguments of the call that began last.
    pub(crate) fn add_arguments(&mut self, piece: Json<'_>) {
        self.extend_call(self.calls.len().wrapping_sub(1), piece);
    }

    /// A name begins a call. Some engines give every call the index 0.
    fn add_call(&mut self, index: Option<u32>, function: Json<'_>) {
        let name = function.get("name").and_then(Json::text).filter(|name| !name.is_empty());
        let known = self.calls.iter().rposition(|call| call.index == index);
        // Others repeat the name with each piece.
        let goes_on = |at: &usize| {
            let ToolCall { name: own, arguments, .. } = &self.calls[*at];
            let is_whole = || arguments.whole().is_some_and(|json| Json::parse(&json).is_ok());
            name.as_ref().is_none_or(|name| index.is_some() && name == own && !is_whole())
        };
        let at = known.filter(goes_on).unwrap_or(self.calls.len());
        if at == self.calls.len() {
            self.is_full |= at == MAX_CALLS;
            if self.is_full {
                return;
            }
            let name = name.filter(|name| name.len() <= MAX_NAME_BYTES).unwrap_or_default().into();
            self.calls.push(ToolCall { index, name, arguments: Text::default() });
        }
        // A stream of Messages opens a call with an empty input.
        let arguments = function.get("arguments").or(function.get("input"));
        if let Some(arguments) = arguments.filter(|arguments| !arguments.is_blank()) {
            self.extend_call(at, arguments);
        }
    }

    fn extend_call(&mut self, at: usize, piece: Json<'_>) {
        let held: usize = self.calls.iter().map(|call| call.arguments.held_bytes()).sum();
        self.is_full |= held + piece.raw().len() > MAX_JSON_BYTES;
        if let Some(call) = self.calls.get_mut(at).filter(|_| !self.is_full) {
            let quoted = (!piece.is_string()).then(|| crate::json::quote(piece.raw()));
            let quoted = quoted.as_deref().unwrap_or(piece.raw());
            call.arguments.push(&quoted.as_bytes()[1..quoted.len() - 1]);
        }
    }
}
