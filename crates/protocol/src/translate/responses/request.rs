//! A Responses request, as a chat completion.

use super::reply::{Tool, Writer};
use crate::RequestView;
use crate::json::{self, Json};
use crate::translate::chat::{Chat, Content, Function, Role};
use crate::translate::reading::{
    Result, Untranslatable, check_count, each, member, options, string, within, word,
};
use crate::translate::writing::escaped;

/// Chat has nothing like these, and the reply is a right one without them.
const DROPPED: [&str; 12] = [
    "store",
    "metadata",
    "client_metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "stream_options",
    "truncation",
    "context_management",
    "max_tool_calls",
];
/// OpenAI's own limit. It is repeated in the name of each of its tools.
const MAX_NAMESPACE_BYTES: usize = 64;
/// The parameters of a custom tool, which takes free text.
const TEXT_INPUT: &str =
    r#"{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}"#;

pub(in crate::translate) fn read(
    request: &RequestView<'_>,
    fields: &[(&str, Json<'_>)],
    chat: &mut Chat,
) -> Result<Writer> {
    let mut writer = Writer::echoing(fields);
    for &(name, value) in fields {
        match name {
            "instructions" | "input" | "background" => {}
            "max_output_tokens" => check_count(name, value)?,
            "tools" => each(name, value, |tool| match is_codex_search(request, tool) {
                true => Ok(()),
                false => offer(chat, &mut writer, tool),
            })?,
            "tool_choice" if value.is_string() => chat.set("tool_choice", value.raw()),
            "tool_choice" if matches!(&*word(value, "type"), "function" | "custom") => {
                chat.force_tool(&name_of(value));
            }
            "tool_choice" => within(name, || Err(Untranslatable::value(value, "type")))?,
            "parallel_tool_calls" => chat.set("parallel_tool_calls", value.raw()),
            "reasoning" => options(name, value, |key, value| reason(chat, key, value))?,
            "text" => options(name, value, |key, value| shape_text(chat, key, value))?,
            "top_logprobs" if value.count() == Some(0) => {}
            "include" if value.elements().any(|it| it.is("message.output_text.logprobs")) => {
                return Err(Untranslatable::field("include[] \"message.output_text.logprobs\""));
            }
            "include" => {}
            _ if DROPPED.contains(&name) => {}
            _ => chat.carry(name, value)?,
        }
    }
    chat.say(Role::System, content_of("instructions", request.preface.unwrap_or(Json::NULL))?);
    match request.input.is_string() {
        true => chat.say(Role::User, content_of("input", request.input)?),
        false => each("input", request.input, |item| add_item(chat, item))?,
    }
    Ok(writer)
}

fn reason(chat: &mut Chat, key: &str, value: Json<'_>) -> Result {
    match key {
        "effort" => chat.set("reasoning_effort", value.raw()),
        "summary" | "generate_summary" | "context" => {}
        _ => return Err(Untranslatable::field(key)),
    }
    Ok(())
}

fn shape_text(chat: &mut Chat, key: &str, value: Json<'_>) -> Result {
    match (key, &*word(value, "type")) {
        ("verbosity", _) => chat.set("verbosity", value.raw()),
        ("format", "text") => {}
        ("format", "json_object") => chat.set("response_format", r#"{"type":"json_object"}"#),
        ("format", "json_schema") => chat.require_schema(value, None),
        ("format", _) => within(key, || Err(Untranslatable::value(value, "type")))?,
        _ => return Err(Untranslatable::field(key)),
    }
    Ok(())
}

/// Codex offers a search to every provider, without being asked to, and only it sends
/// `client_metadata`. Any other client that offers one means it.
fn is_codex_search(request: &RequestView<'_>, tool: Json<'_>) -> bool {
    word(tool, "type") == "web_search" && request.stated("client_metadata").is_some()
}

fn offer(chat: &mut Chat, writer: &mut Writer, tool: Json<'_>) -> Result {
    match &*word(tool, "type") {
        "namespace" if word(tool, "name").len() > MAX_NAMESPACE_BYTES => {
            Err(Untranslatable(format!("name has over {MAX_NAMESPACE_BYTES} bytes")))
        }
        "namespace" => {
            let (namespace, mut preamble) = (word(tool, "name"), word(tool, "description"));
            each("tools", member(tool, "tools"), |tool| {
                offer_function(chat, writer, tool, &namespace, std::mem::take(&mut preamble))
            })
        }
        _ => offer_function(chat, writer, tool, "", String::new()),
    }
}

/// `preamble` goes before its description.
fn offer_function(
    chat: &mut Chat,
    writer: &mut Writer,
    tool: Json<'_>,
    namespace: &str,
    preamble: String,
) -> Result {
    let is_custom = match &*word(tool, "type") {
        "function" => false,
        "custom" => true,
        _ => return Err(Untranslatable::value(tool, "type")),
    };
    string(tool, "name")?;
    let (name, format) = (word(tool, "name"), member(tool, "format"));
    let mut description = vec![preamble, word(tool, "description")];
    if let Some(grammar) = format.get("definition").and_then(Json::text) {
        let syntax = word(format, "syntax");
        description.push(format!("The input must match this {syntax} grammar:\n{grammar}"));
    }
    description.retain(|paragraph| !paragraph.is_empty());
    let description = (!description.is_empty()).then(|| json::quote(&description.join("\n\n")));
    let flat_name = flatten(namespace, &name);
    chat.offer(&Function {
        name: &flat_name,
        description: description.as_deref(),
        parameters: if is_custom {
            Some(TEXT_INPUT)
        } else {
            tool.get("parameters").map(Json::raw)
        },
        is_strict: !member(tool, "strict").is_blank(),
    })?;
    if is_custom || !namespace.is_empty() {
        writer.tools.insert(flat_name, Tool { namespace: namespace.into(), name, is_custom });
    }
    Ok(())
}

fn flatten(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.to_owned() } else { format!("{namespace}__{name}") }
}

/// Of the tool that a call or a choice names.
fn name_of(call: Json<'_>) -> String {
    flatten(&word(call, "namespace"), &word(call, "name"))
}

fn add_item(chat: &mut Chat, item: Json<'_>) -> Result {
    let part = |key| content_of(key, member(item, key));
    match &*word(item, "type") {
        "" | "message" => {
            let role = match &*word(item, "role") {
                "system" | "developer" => Role::System,
                "user" => Role::User,
                "assistant" => Role::Assistant,
                _ => return Err(Untranslatable::value(item, "role")),
            };
            chat.say(role, part("content")?);
        }
        "reasoning" => {
            let key = if member(item, "content").is_blank() { "summary" } else { "content" };
            let reasoning = part(key)?;
            if reasoning.has_images() {
                return Err(Untranslatable(format!("{key} must be text")));
            }
            chat.reason(reasoning);
        }
        "function_call" => {
            chat.call(string(item, "call_id")?, &name_of(item), string(item, "arguments")?);
        }
        "custom_tool_call" => {
            let arguments = escaped(&format!(r#"{{"input":"{}"}}"#, string(item, "input")?));
            chat.call(string(item, "call_id")?, &name_of(item), &arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            chat.result(string(item, "call_id")?, part("output")?);
        }
        _ => return Err(Untranslatable::value(item, "type")),
    }
    Ok(())
}

/// `parts` is called `name`.
fn content_of(name: &str, parts: Json<'_>) -> Result<Content> {
    let mut content = Content::default();
    if let Some(text) = parts.inside_string() {
        content.text(text);
        return Ok(content);
    }
    each(name, parts, |part| {
        match &*word(part, "type") {
            "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text" => {
                content.text(string(part, "text")?);
            }
            "refusal" => content.text(string(part, "refusal")?),
            "input_image" if part.get("file_id").is_some() => {
                return Err(Untranslatable::field("file_id"));
            }
            "input_image" => content.image(string(part, "image_url")?, part.get("detail")),
            _ => return Err(Untranslatable::value(part, "type")),
        }
        Ok(())
    })?;
    Ok(content)
}
