//! A request's prompt as a flat run of pieces, in the order that a chat template renders them.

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
}

/// Shapes that no engine accepts are skipped: refusing them is the engine's job.
pub fn walk_prompt(request: &RequestView<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    if let Some(salt) = request.cache_salt() {
        emit(Piece::Salt(salt));
    }
    if let Some(tools) = request.tools {
        emit(Piece::Tools(&tools.canonical()));
    }
    if request.endpoint == Endpoint::Chat {
        request.input.each_element(|message| walk_message(message, emit));
    } else {
        walk_inputs(request.input, emit);
        request.suffix.into_iter().for_each(|suffix| emit_text(suffix, emit));
    }
}

fn walk_message(message: Json<'_>, emit: &mut impl FnMut(Piece<'_>)) {
    let [mut role, mut name, mut reasoning, mut content, mut calls] = [None; 5];
    message.each_member(|key, value| match key {
        "role" => role = Some(value),
        "name" => name = Some(value),
        "reasoning" | "reasoning_content" if !value.is_blank() => reasoning = Some(value),
        "content" => content = Some(value),
        "tool_calls" => calls = Some(value),
        _ => {}
    });
    emit(Piece::Message(&role.and_then(Json::text).unwrap_or_default()));
    if let Some(name) = name {
        emit_text(name, emit);
    }
    if let Some(reasoning) = reasoning.and_then(Json::text) {
        emit(Piece::Reasoning(&reasoning));
    }
    match content {
        Some(parts) if parts.is_array() => parts.each_element(|part| walk_part(part, emit)),
        Some(text) => emit_text(text, emit),
        None => {}
    }
    if let Some(calls) = calls {
        calls.each_element(|call| {
            emit(Piece::ToolCall);
            let function = call.get("function").unwrap_or(call);
            let fields = ["name", "arguments"].into_iter().filter_map(|key| function.get(key));
            fields.for_each(|field| emit_text(field, emit));
        });
    }
}

fn walk_part(part: Json<'_>, emit: &mut impl FnMut(Piece<'_>)) {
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
    inputs.each_element(|input| {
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
                input.each_element(|id| emit(Piece::TokenId(id.count().unwrap_or(0))));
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
