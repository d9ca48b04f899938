//! Anthropic's Messages.

use super::{Event, Written, is_error};
use crate::Usage;
use crate::json::Json;
use crate::quality::Channel;

pub(super) fn read(object: Json<'_>) -> Event<'_> {
    let mut event = Event::default();
    object.each_member(|key, value| event.is_failure |= is_error(key, value));
    let kind = object.get("type").and_then(Json::text).unwrap_or_default();
    let part = |key| object.get(key).unwrap_or(Json::NULL);
    match &*kind {
        "content_block_delta" => part("delta").each_member(|key, value| {
            event.written = Some(match key {
                "text" => Written::Text(Channel::Answer, value),
                "thinking" => Written::Text(Channel::Reasoning, value),
                "partial_json" => Written::Arguments(value),
                _ => return,
            });
            event.has_output |= !value.is_blank();
            event.is_empty_token |= value.is("");
        }),
        "content_block_start" => {
            event.has_output = part("content_block").get("name").is_some();
            event.written = Some(Written::Item(part("content_block")));
        }
        "message_start" => {
            event.model = part("message").get("model");
            event.usage = Usage { output: None, ..counts(part("message")) };
        }
        "message_stop" => event.is_last = true,
        _ => {
            let stated = part("delta").get("stop_reason").or(object.get("stop_reason"));
            if let Some(reason) = stated.and_then(Json::text) {
                event.finish(&reason);
            }
            (event.model, event.usage) = (object.get("model"), counts(object));
            event.is_foreign = object.get("content").is_none();
        }
    }
    event
}

/// `input_tokens` leaves out what was read from the cache or written to it.
fn counts(holder: Json<'_>) -> Usage {
    let count = |key| holder.get("usage")?.get(key)?.count();
    let cached = count("cache_read_input_tokens");
    let rest = [cached, count("cache_creation_input_tokens")].into_iter().flatten();
    let prompt = count("input_tokens").map(|tokens| rest.fold(tokens, u32::saturating_add));
    Usage { prompt, cached, output: count("output_tokens") }
}
