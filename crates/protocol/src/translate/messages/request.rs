//! A Messages request, as a chat completion.

use super::reply::Writer;
use crate::RequestView;
use crate::conversation::billing_block;
use crate::json::Json;
use crate::translate::chat::{Chat, Content, Function, Role};
use crate::translate::reading::{
    Result, Untranslatable, check_count, each, member, options, string, within, word,
};
use crate::translate::writing::escaped;

/// Chat has nothing like these, and the reply is a right one without them.
const DROPPED: [&str; 7] = [
    "thinking",
    "metadata",
    "cache_control",
    "context_management",
    "service_tier",
    "speed",
    "diagnostics",
];

pub(in crate::translate) fn read(
    request: &RequestView<'_>,
    fields: &[(&str, Json<'_>)],
    chat: &mut Chat,
) -> Result<Writer> {
    let mut writer = Writer::default();
    for &(name, value) in fields {
        match name {
            "system" | "messages" => {}
            "max_tokens" => check_count(name, value)?,
            "tools" => each(name, value, |tool| offer(chat, tool))?,
            "tool_choice" => within(name, || choose(chat, value))?,
            "stop_sequences" if !value.is_blank() => {
                chat.set("stop", value.raw());
                writer.stop_sequences = value.raw().to_owned();
            }
            "output_format" => within(name, || require_format(chat, value))?,
            "output_config" => options(name, value, |key, value| configure(chat, key, value))?,
            _ if DROPPED.contains(&name) => {}
            _ => chat.carry(name, value)?,
        }
    }
    turn(chat, Role::System, "system", request.preface.unwrap_or(Json::NULL))?;
    each("messages", request.input, |message| {
        let role = match &*word(message, "role") {
            "system" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => return Err(Untranslatable::value(message, "role")),
        };
        turn(chat, role, "content", member(message, "content"))
    })?;
    writer.prefill = chat.continue_last_message().unwrap_or_default();
    Ok(writer)
}

fn offer(chat: &mut Chat, tool: Json<'_>) -> Result {
    // The others are run or defined by Anthropic.
    if !matches!(&*word(tool, "type"), "" | "custom") {
        return Err(Untranslatable::value(tool, "type"));
    }
    string(tool, "name")?;
    chat.offer(&Function {
        name: &word(tool, "name"),
        description: tool.get("description").map(Json::raw),
        parameters: tool.get("input_schema").map(Json::raw),
        is_strict: !member(tool, "strict").is_blank(),
    })
}

fn choose(chat: &mut Chat, choice: Json<'_>) -> Result {
    match &*word(choice, "type") {
        "auto" => chat.set("tool_choice", "\"auto\""),
        "none" => chat.set("tool_choice", "\"none\""),
        "any" => chat.set("tool_choice", "\"required\""),
        "tool" => chat.force_tool(&word(choice, "name")),
        _ => return Err(Untranslatable::value(choice, "type")),
    }
    if let Some(is_disabled) = choice.get("disable_parallel_tool_use") {
        chat.set("parallel_tool_calls", is_disabled.is_blank());
    }
    Ok(())
}

fn configure(chat: &mut Chat, key: &str, value: Json<'_>) -> Result {
    match key {
        "format" => within(key, || require_format(chat, value))?,
        // It is the API's default. Claude Code always states it, and a model that does not reason
        // may refuse any effort.
        "effort" if value.is("high") => {}
        "effort" if value.is("xhigh") || value.is("max") => {
            chat.set("reasoning_effort", "\"high\"")
        }
        "effort" => chat.set("reasoning_effort", value.raw()),
        _ => return Err(Untranslatable::field(key)),
    }
    Ok(())
}

fn require_format(chat: &mut Chat, format: Json<'_>) -> Result {
    if word(format, "type") != "json_schema" {
        return Err(Untranslatable::value(format, "type"));
    }
    chat.require_schema(format, Some("true"));
    Ok(())
}

/// `blocks` is called `name`. Tool results come before the rest, since each must follow its call.
fn turn(chat: &mut Chat, role: Role, name: &str, blocks: Json<'_>) -> Result {
    let (mut content, mut has_results) = (Content::default(), false);
    match blocks.inside_string() {
        Some(text) => content.text(text),
        None => each(name, blocks, |block| {
            match (&*word(block, "type"), role) {
                (_, Role::System) if billing_block(block).is_some() => {}
                ("tool_addition", Role::System) => add_tool(chat, block, &mut content)?,
                ("tool_use", Role::Assistant) => {
                    let input = escaped(block.get("input").map_or("{}", Json::raw));
                    chat.call(string(block, "id")?, &word(block, "name"), &input);
                }
                ("thinking", Role::Assistant) => {
                    let mut reasoning = Content::default();
                    reasoning.text(string(block, "thinking")?);
                    chat.reason(reasoning);
                }
                // Only Anthropic can read it.
                ("redacted_thinking", Role::Assistant) => {}
                ("tool_result", Role::User) => {
                    chat.result(string(block, "tool_use_id")?, result_of(block)?);
                    has_results = true;
                }
                _ => add_block(block, &mut content)?,
            }
            Ok(())
        })?,
    }
    if !(has_results && content.is_empty()) {
        chat.say(role, content);
    }
    Ok(())
}

fn result_of(block: Json<'_>) -> Result<Content> {
    let (mut result, parts) = (Content::default(), member(block, "content"));
    if !member(block, "is_error").is_blank() {
        result.text("Error:");
    }
    match parts.inside_string() {
        Some(text) => result.text(text),
        None => each("content", parts, |part| add_block(part, &mut result))?,
    }
    Ok(result)
}

fn add_block(block: Json<'_>, content: &mut Content) -> Result {
    let source = member(block, "source");
    match (&*word(block, "type"), &*word(source, "type")) {
        ("text", _) => content.text(string(block, "text")?),
        ("tool_reference", _) => announce(string(block, "tool_name")?, content),
        ("image", "url") => content.image(within("source", || string(source, "url"))?, None),
        ("image", "base64") => within("source", || {
            let (kind, data) = (string(source, "media_type")?, string(source, "data")?);
            content.image(&format!("data:{kind};base64,{data}"), None);
            Ok(())
        })?,
        ("document", _) if !member(member(block, "citations"), "enabled").is_blank() => {
            return Err(Untranslatable::field("citations"));
        }
        ("document", "text") => {
            for key in ["title", "context"] {
                content.text(string(block, key).unwrap_or_default());
            }
            content.text(within("source", || string(source, "data"))?);
        }
        ("image" | "document", _) => {
            within("source", || Err(Untranslatable::value(source, "type")))?
        }
        _ => return Err(Untranslatable::value(block, "type")),
    }
    Ok(())
}

fn add_tool(chat: &mut Chat, block: Json<'_>, content: &mut Content) -> Result {
    let tool = member(block, "tool");
    within("tool", || match tool.get("definition") {
        Some(definition) => within("definition", || offer(chat, definition)),
        None if word(tool, "type") == "tool_reference" => {
            announce(string(tool, "name")?, content);
            Ok(())
        }
        None => Err(Untranslatable::value(tool, "type")),
    })
}

/// Chat cannot hold a tool back, so one that was deferred has been on offer all along.
fn announce(tool: &str, content: &mut Content) {
    content.text(&format!("The tool {tool} is available."));
}
