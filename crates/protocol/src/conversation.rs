//! A request's prompt as a flat run of pieces, in the order that a chat template renders them.

use std::borrow::Cow;

use tailwise_core::Endpoint;

use crate::RequestView;
use crate::json::Json;

/// One part of a prompt, decoded, so that it is the same however the JSON was spelt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// `cache_salt`. It comes first.
    Salt(&'a str),
    /// The tool definitions.
    Tools(&'a str),
    /// A message with this role starts.
    Message(&'a str),
    /// A bare prompt or embedding input starts.
    Input,
    Text(&'a str),
    /// A tool call starts; its name and arguments follow as text.
    ToolCall,
    /// Earlier reasoning, which most templates leave out.
    Reasoning(&'a str),
    /// An image, sound or file: what identifies it, not text that the model reads.
    Media(&'a str),
    TokenId(u32),
    /// The block that Claude Code opens its system prompt with, which differs between requests.
    /// Most engines drop it or pin it, so that their caches stay warm.
    Billing(&'a str),
    /// What the request hands its template besides the messages, which may or may not be rendered.
    TemplateInput(&'a str),
}

const MAX_BILLING_BYTES: usize = 512;
const TEMPLATE_INPUTS: [&str; 4] =
    ["documents", "functions", "chat_template_kwargs", "chat_template"];

/// A part of a prompt that later turns send again. Equal stretches have equal pieces.
#[derive(Clone, Copy, Debug)]
pub enum Stretch<'a> {
    /// The JSON of the tool definitions.
    Tools(&'a str),
    /// The digest of a [run](crate::Run) of messages.
    Messages(u128),
}

pub trait PromptReader: Sized {
    fn take(&mut self, piece: Piece<'_>);

    /// `walk` gives it the stretch's pieces, which a reader that knows them can do without.
    fn take_stretch(&mut self, _: Stretch<'_>, walk: impl FnOnce(&mut Self)) {
        walk(self);
    }
}

impl<F: FnMut(Piece<'_>)> PromptReader for F {
    fn take(&mut self, piece: Piece<'_>) {
        self(piece);
    }
}

pub fn walk_prompt(request: &RequestView<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    read_prompt(request, emit);
}

/// Shapes that no engine accepts are skipped: refusing them is the engine's job.
pub fn read_prompt(request: &RequestView<'_>, reader: &mut impl PromptReader) {
    if let Some(salt) = request.cache_salt() {
        reader.take(Piece::Salt(salt));
    }
    if let Some(tools) = request.stated("tools") {
        reader.take_stretch(Stretch::Tools(tools.raw()), |reader| {
            reader.take(Piece::Tools(&tools.canonical()));
        });
    }
    let RequestView { endpoint, preface, input, .. } = *request;
    if endpoint.converses() {
        if let Some(system) = preface {
            reader.take(Piece::Message("system"));
            match system.elements().next().and_then(billing_block) {
                Some(text) => {
                    reader.take(Piece::Billing(&text));
                    system.elements().skip(1).for_each(|part| walk_leaf(part, reader));
                }
                None => walk_content(system, reader),
            }
        }
        if input.is_string() {
            reader.take(Piece::Message("user"));
            walk_text(input, reader);
        }
        for &(digest, run) in &request.messages.runs {
            reader.take_stretch(Stretch::Messages(digest), |reader| walk_messages(run, reader));
        }
        walk_messages(request.messages.rest, reader);
        for value in TEMPLATE_INPUTS.into_iter().filter_map(|name| request.stated(name)) {
            reader.take(Piece::TemplateInput(&value.canonical()));
        }
    } else if endpoint == Endpoint::Rerank {
        for text in preface.into_iter().chain(input.elements()) {
            reader.take(Piece::Input);
            walk_leaf(text, reader);
        }
    } else if !endpoint.is_opaque() {
        walk_inputs(input, reader);
        if let Some(suffix) = request.stated("suffix") {
            walk_text(suffix, reader);
        }
    }
}

pub(crate) fn billing_block(part: Json<'_>) -> Option<Cow<'_, str>> {
    let text = part.get("text").filter(|text| text.raw().len() <= MAX_BILLING_BYTES);
    text?.text().filter(|text| text.starts_with("x-anthropic-billing-header"))
}

fn walk_messages(messages: &str, reader: &mut impl PromptReader) {
    Json::each_in(messages).for_each(|message| walk_message(message, reader));
}

/// A message, or one of the other items of a response's input.
fn walk_message(message: Json<'_>, reader: &mut impl PromptReader) {
    let [mut kind, mut role, mut name, mut reasoning, mut content, mut calls] = [None; 6];
    message.each_member(|key, value| match key {
        "type" => kind = Some(value),
        "role" => role = Some(value),
        "name" => name = Some(value),
        "reasoning" | "reasoning_content" if !value.is_blank() => reasoning = Some(value),
        "content" | "output" | "prompt_string" => content = Some(value),
        "tool_calls" => calls = Some(value),
        _ => {}
    });
    match kind.and_then(Json::text).as_deref() {
        Some("function_call") => return walk_call(message, "arguments", reader),
        Some("custom_tool_call") => return walk_call(message, "input", reader),
        Some("reasoning") => {
            let text =
                content.filter(|content| !content.is_blank()).or_else(|| message.get("summary"));
            return reader.take(Piece::Reasoning(&text.map(Json::canonical).unwrap_or_default()));
        }
        // The calls of built-in tools, such as a shell, a patch or a search, each have a shape.
        Some(kind) if kind.ends_with("_call") => {
            reader.take(Piece::ToolCall);
            let parts = ["action", "operation", "arguments", "code"];
            return parts
                .iter()
                .filter_map(|key| message.get(key))
                .for_each(|value| walk_text(value, reader));
        }
        _ => reader.take(Piece::Message(&role.or(kind).and_then(Json::text).unwrap_or_default())),
    }
    if let Some(name) = name {
        walk_text(name, reader);
    }
    if let Some(reasoning) = reasoning.and_then(Json::text) {
        reader.take(Piece::Reasoning(&reasoning));
    }
    if let Some(content) = content {
        walk_content(content, reader);
    }
    for call in calls.into_iter().flat_map(Json::elements) {
        match call.get("custom") {
            Some(custom) => walk_call(custom, "input", reader),
            None => walk_call(call.get("function").unwrap_or(call), "arguments", reader),
        }
    }
}

fn walk_call(call: Json<'_>, arguments: &str, reader: &mut impl PromptReader) {
    reader.take(Piece::ToolCall);
    let fields = ["name", arguments].into_iter().filter_map(|key| call.get(key));
    fields.for_each(|field| walk_text(field, reader));
}

fn walk_content(content: Json<'_>, reader: &mut impl PromptReader) {
    if !content.is_array() {
        return walk_text(content, reader);
    }
    for part in content.elements() {
        match part.get("type").and_then(Json::text).as_deref() {
            Some("tool_use" | "server_tool_use") => walk_call(part, "input", reader),
            Some("tool_result") => {
                reader.take(Piece::Message("tool"));
                match part.get("content").unwrap_or(Json::NULL) {
                    parts if parts.is_array() => {
                        parts.elements().for_each(|part| walk_leaf(part, reader))
                    }
                    text => walk_text(text, reader),
                }
            }
            Some("thinking" | "redacted_thinking") => {
                reader.take(Piece::Reasoning(
                    &part.get("thinking").and_then(Json::text).unwrap_or_default(),
                ));
            }
            _ => walk_leaf(part, reader),
        }
    }
}

fn walk_leaf(part: Json<'_>, reader: &mut impl PromptReader) {
    match part.get("text").or_else(|| part.get("refusal")) {
        Some(text) if text.is_string() => walk_text(text, reader),
        _ if part.is_object() => reader.take(Piece::Media(&part.canonical())),
        _ => walk_text(part, reader),
    }
}

/// A string, a list of token ids, or a batch of either.
fn walk_inputs(inputs: Json<'_>, reader: &mut impl PromptReader) {
    if !inputs.is_array() {
        reader.take(Piece::Input);
        return walk_text(inputs, reader);
    }
    let mut in_ids = false;
    inputs.elements().for_each(|input| {
        if input.is_object() {
            return walk_message(input, reader);
        }
        let id = input.count();
        if id.is_none() || !in_ids {
            reader.take(Piece::Input);
        }
        in_ids = id.is_some();
        match id {
            Some(id) => reader.take(Piece::TokenId(id)),
            None if input.is_array() => {
                input
                    .elements()
                    .for_each(|id| reader.take(Piece::TokenId(id.count().unwrap_or(0))));
            }
            None => walk_text(input, reader),
        }
    });
}

/// A string's text, or any other value as a template would print it.
fn walk_text(value: Json<'_>, reader: &mut impl PromptReader) {
    match value.text() {
        Some(text) => reader.take(Piece::Text(&text)),
        None if value.is_null() => {}
        None => reader.take(Piece::Text(&value.canonical())),
    }
}
