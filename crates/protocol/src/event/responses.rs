//! OpenAI's Responses.

use super::{Event, Written, is_error};
use crate::Usage;
use crate::json::Json;
use crate::quality::Channel;

pub(super) fn read(object: Json<'_>) -> Event<'_> {
    let mut event = Event::default();
    let [mut kind, mut nested, mut delta, mut item] = [None; 4];
    object.each_member(|key, value| {
        event.is_failure |= is_error(key, value);
        match key {
            "type" => kind = Some(value),
            "response" => nested = Some(value),
            "delta" => {
                delta = Some(value);
                (event.has_output, event.is_empty_token) = (!value.is_blank(), value.is(""));
            }
            "item" => {
                item = Some(value);
                let is_call = value.get("name").or(value.get("call_id")).is_some();
                let is_opening = |key| value.get(key).is_none_or(Json::is_blank);
                event.has_output = is_call && is_opening("arguments") && is_opening("input");
            }
            _ => {}
        }
    });
    event.written = match kind.and_then(Json::inside_string) {
        Some("response.output_text.delta") => delta.map(|it| Written::Text(Channel::Answer, it)),
        Some("response.output_item.done") => item.map(Written::Item),
        _ => delta.filter(|_| event.has_output).map(|it| Written::Text(Channel::Other, it)),
    };
    let Some(response) = nested.or(kind.is_none().then_some(object)) else { return event };
    let mut status = None;
    response.each_member(|key, value| match key {
        _ if value.is_null() => {}
        "id" => event.id = Some(value),
        "model" => event.model = Some(value),
        "status" => status = value.text(),
        "usage" => event.usage = counts(value),
        _ => event.is_failure |= is_error(key, value),
    });
    event.is_foreign = event.id.is_none();
    let kind = kind.and_then(Json::text);
    let stage =
        kind.as_deref().and_then(|kind| kind.strip_prefix("response.")).or(status.as_deref());
    if let Some(stage @ ("completed" | "incomplete" | "failed" | "cancelled")) = stage {
        event.finish(status.as_deref().filter(|_| stage == "completed").unwrap_or(stage));
        event.is_last = true;
    }
    event
}

fn counts(usage: Json<'_>) -> Usage {
    let count = |key| usage.get(key).and_then(Json::count);
    let cached =
        usage.get("input_tokens_details").and_then(|details| details.get("cached_tokens")?.count());
    Usage { prompt: count("input_tokens"), cached, output: count("output_tokens") }
}
