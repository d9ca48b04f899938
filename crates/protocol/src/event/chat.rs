//! Chat and completions, and the other replies that share their `usage`.

use super::{Event, Written, is_error};
use crate::Usage;
use crate::json::Json;
use crate::quality::Channel;

pub(crate) const OUTPUTS: [&str; 6] =
    ["content", "reasoning", "reasoning_content", "refusal", "tool_calls", "function_call"];

pub(super) fn read(object: Json<'_>) -> Event<'_> {
    let mut event = Event { is_foreign: true, ..Event::default() };
    let [mut choices, mut usage, mut timings] = [None; 3];
    object.each_member(|key, value| {
        event.is_foreign &= !matches!(key, "id" | "choices" | "usage");
        match key {
            _ if value.is_null() => {}
            "model" => event.model = Some(value),
            "choices" if !value.is_blank() => choices = Some(value),
            "usage" => usage = Some(value),
            "timings" => timings = Some(value),
            _ => event.is_failure |= is_error(key, value),
        }
    });
    event.is_usage_only = usage.is_some() && choices.is_none();
    event.usage = counts(usage, timings);
    let (mut has_empty_text, mut has_role) = (false, false);
    for choice in choices.into_iter().flat_map(Json::elements) {
        let earlier_text = event.text.take();
        choice.each_member(|key, value| match key {
            "text" if value.is("") => has_empty_text = true,
            _ if value.is_blank() => {}
            "index" => event.last_choice = event.last_choice.max(value.count().unwrap_or(0)),
            "text" => {
                event.text = Some(value);
                event.written = Some(Written::Text(Channel::Answer, value));
            }
            "delta" => value.each_member(|key, member| match key {
                "role" => has_role = !member.is_null(),
                _ if !OUTPUTS.contains(&key) => event.has_more_than_text |= !member.is_blank(),
                _ if member.is_blank() => has_empty_text |= member.is(""),
                _ => {
                    event.written = Some(match (event.text.replace(member), key) {
                        (None, "content") => Written::Text(Channel::Answer, member),
                        (None, "reasoning" | "reasoning_content") => {
                            Written::Text(Channel::Reasoning, member)
                        }
                        _ => Written::Delta(value),
                    });
                    event.has_more_than_text |= key != "content";
                    event.has_reasoning |= key.starts_with("reasoning");
                }
            }),
            "finish_reason" => event.finish(&value.text().unwrap_or_default()),
            _ => {}
        });
        event.further_outputs += u32::from(earlier_text.is_some() && event.text.is_some());
        event.text = event.text.or(earlier_text);
    }
    event.has_output = event.text.is_some();
    // A stream's opening chunk has the role, and may be sent before the prefill.
    event.is_empty_token = has_empty_text && !has_role && event.finished == 0;
    event
}

fn counts(reported: Option<Json<'_>>, timings: Option<Json<'_>>) -> Usage {
    let mut usage = Usage::default();
    reported.unwrap_or(Json::NULL).each_member(|key, value| match key {
        "prompt_tokens" => usage.prompt = value.count(),
        "completion_tokens" => usage.output = value.count(),
        "prompt_tokens_details" => usage.cached = value.get("cached_tokens").and_then(Json::count),
        _ => {}
    });
    // Ollama fills every completions chunk with zeros.
    if usage.prompt == Some(0) && usage.output.unwrap_or(0) == 0 {
        return Usage::default();
    }
    // Older llama.cpp builds report cache hits only here.
    usage.cached = usage.cached.or_else(|| timings?.get("cache_n")?.count());
    usage
}
