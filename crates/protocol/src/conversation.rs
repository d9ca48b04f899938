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

/// Shapes that no engine accepts are skipped: refusing them is the engine's job.
pub fn walk_prompt(request: &RequestView<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    if let Some(salt) = request.cache_salt() {
        emit(Piece::Salt(salt));
    }
    if let Some(tools) = request.stated("tools") {
        emit(Piece::Tools(&tools.canonical()));
    }
    let RequestView { endpoint, preface, input, .. } = *request;
    if endpoint.converses() {
        if let Some(system) = preface {
            emit(Piece::Message("system"));
            match system.elements().next().and_then(billing_block) {
                Some(text) => {
                    emit(Piece::Billing(&text));
                    system.elements().skip(1).for_each(|part| walk_leaf(part, emit));
                }
                None => walk_content(system, emit),
            }
        }
        if input.is_string() {
            emit(Piece::Message("user"));
            emit_text(input, emit);
        }
        input.elements().for_each(|message| walk_message(message, emit));
        for value in TEMPLATE_INPUTS.into_iter().filter_map(|name| request.stated(name)) {
            emit(Piece::TemplateInput(&value.canonical()));
        }
    } else if endpoint == Endpoint::Rerank {
        for text in preface.into_iter().chain(input.elements()) {
            emit(Piece::Input);
            walk_leaf(text, emit);
        }
    } else if !endpoint.is_opaque() {
        walk_inputs(input, emit);
        if let Some(suffix) = request.stated("suffix") {
            emit_text(suffix, emit);
        }
    }
}

pub(crate) fn billing_block(part: Json<'_>) -> Option<Cow<'_, str>> {
    let text = part.get("text").filter(|text| text.raw().len() <= MAX_BILLING_BYTES);
    text?.text().filter(|text| text.starts_with("x-anthropic-billing-header"))
}

/// A message, or one of the other items of a response's input.
fn walk_message(message: Json<'_>, emit: &mut impl FnMut(Piece<'_>)) {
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
        Some("function_call") => return walk_call(message, "arguments", emit),
        Some("custom_tool_call") => return walk_call(message, "input", emit),
        Some("reasoning") => {
            let text =
                content.filter(|content| !content.is_blank()).or_else(|| message.get("summary"));
            return emit(Piece::Reasoning(&text.map(Json::canonical).unwrap_or_default()));
        }
        // The calls of built-in tools, such as a shell, a patch or a search, each have a shape.
        Some(kind) if kind.ends_with("_call") => {
            emit(Piece::ToolCall);
            let parts = ["action", "operation", "arguments", "code"];
            return parts
                .iter()
                .filter_map(|key| message.get(key))
                .for_each(|value| emit_text(value, emit));
        }
        _ => emit(Piece::Message(&role.or(kind).and_then(Json::text).unwrap_or_default())),
    }
    if let Some(name) = name {
        emit_text(name, emit);
    }
    if let Some(reasoning) = reasoning.and_then(Json::text) {
        emit(Piece::Reasoning(&reasoning));
    }
    if let Some(content) = content {
        walk_content(content, emit);
    }
    for call in calls.into_iter().flat_map(Json::elements) {
        match call.get("custom") {
            Some(custom) => walk_call(custom, "input", emit),
            None => walk_call(call.get("function").unwrap_or(call), "arguments", emit),
        }
    }
}

fn walk_call(call: Json<'_>, arguments: &str, emit: &mut impl FnMut(Piece<'_>)) {
    emit(Piece::ToolCall);
    let fields = ["name", arguments].into_iter().filter_map(|key| call.get(key));
    fields.for_each(|field| emit_text(field, emit));
}

fn walk_content(content: Json<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    if !content.is_array() {
        return emit_text(content, emit);
    }
    for part in content.elements() {
        match part.get("type").and_then(Json::text).as_deref() {
            Some("tool_use" | "server_tool_use") => walk_call(part, "input", emit),
            Some("tool_result") => {
                emit(Piece::Message("tool"));
                match part.get("content").unwrap_or(Json::NULL) {
                    parts if parts.is_array() => {
                        parts.elements().for_each(|part| walk_leaf(part, emit))
                    }
                    text => emit_text(text, emit),
                }
            }
            Some("thinking" | "redacted_thinking") => {
                emit(Piece::Reasoning(
                    &part.get("thinking").and_then(Json::text).unwrap_or_default(),
                ));
            }
            _ => walk_leaf(part, emit),
        }
    }
}

fn walk_leaf(part: Json<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    match part.get("text").or_else(|| part.get("refusal")) {
        Some(text) if text.is_string() => emit_text(text, emit),
        _ if part.is_object() => emit(Piece::Media(&part.canonical())),
        _ => emit_text(part, emit),
    }
}

/// A string, a list of token ids, or a batch of either.
fn walk_inputs(inputs: Json<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    if !inputs.is_array() {
        emit(Piece::Input);
        return emit_text(inputs, emit);
    }
    let mut in_ids = false;
    inputs.elements().for_each(|input| {
        if input.is_object() {
            return walk_message(input, emit);
        }
        let id = input.count();
        if id.is_none() || !in_ids {
            emit(Piece::Input);
        }
        in_ids = id.is_some();
        match id {
            Some(id) => emit(Piece::TokenId(id)),
            None if input.is_array() => {
                input.elements().for_each(|id| emit(Piece::TokenId(id.count().unwrap_or(0))));
            }
            None => emit_text(input, emit),
        }
    });
}

/// A string's text, or any other value as a template would print it.
fn emit_text(value: Json<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    match value.text() {
        Some(text) => emit(Piece::Text(&text)),
        None if value.is_null() => {}
        None => emit(Piece::Text(&value.canonical())),
    }
}
