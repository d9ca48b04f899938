//! A slow reading of a stream: line by line, with each event parsed into a `Value`.

use serde_json::Value;
use tailwise_core::{Endpoint, FinishReason};
use tailwise_fuzz::{Parsed, count, is_blank, parse, shadowed_members};
use tailwise_protocol::{StreamOptions, Usage};

use crate::{End, Observed, PUBLIC};

#[derive(Debug, Default, PartialEq)]
pub struct Event<'a> {
    lines: Vec<&'a [u8]>,
    /// Its blank line came.
    is_closed: bool,
}

/// An event's lines, with its data as a value if that is a JSON object.
pub type Meaning = (Vec<String>, Option<Value>);

impl Event<'_> {
    pub fn data(&self) -> Option<Vec<u8>> {
        let lines: Vec<_> = self.lines.iter().filter_map(|it| it.strip_prefix(b"data:")).collect();
        (!lines.is_empty()).then(|| lines.join(&b'\n'))
    }

    pub fn meaning(&self) -> Meaning {
        let value = self.data().and_then(|data| serde_json::from_slice(&data).ok());
        let value = value.filter(Value::is_object);
        let others = self.lines.iter().filter(|it| value.is_none() || !it.starts_with(b"data:"));
        (others.map(|line| line.escape_ascii().to_string()).collect(), value)
    }
}

pub fn events(stream: &[u8]) -> Vec<Event<'_>> {
    let (mut events, mut event) = (Vec::new(), Event::default());
    for line in stream.split_inclusive(|byte| *byte == b'\n') {
        match line {
            b"\n" | b"\r\n" => events.push(Event { is_closed: true, ..std::mem::take(&mut event) }),
            _ => event.lines.push(line),
        }
    }
    events.push(event);
    events.retain(|event| !event.lines.is_empty());
    events
}

/// What should be observed and passed on. `None` if parsers would differ on what the stream says.
pub fn read(options: &StreamOptions<'_>, stream: &[u8]) -> Option<(Observed, Vec<Meaning>)> {
    let (mut seen, mut passed, mut finished) = (Observed::default(), Vec::new(), 0);
    let mut last_is_open = false;
    for event in events(stream) {
        let (lines, mut value) = event.meaning();
        let (mut is_last, mut is_dropped) = (false, false);
        if let Some(data) = event.data() {
            let is_odd = data.contains(&b'\n') || data.contains(&b'\x0c');
            match parse(&data) {
                Parsed::Plain(value) if shadowed_members(&data, &value) == 0 => {}
                Parsed::Invalid if !is_odd => is_last = data.trim_ascii() == b"[DONE]",
                _ => return None,
            }
            if !event.is_closed && !is_last && value.is_none() {
                seen.end = Some(End::Truncated);
                break;
            }
        }
        if let Some(value) = &mut value {
            let says = match options.endpoint {
                Endpoint::Messages => messages(value),
                Endpoint::Responses => responses(value),
                _ => chat(value),
            };
            let gives_up = |it: &String| ["abort", "error", "failed", "cancelled"].contains(&&**it);
            if says.is_error || is_error(value) || says.finishes.iter().any(gives_up) {
                seen.end = Some(End::Failed);
                break;
            }
            finished += says.finishes.len();
            (is_last, is_dropped) = (says.is_last, says.is_usage_only && !options.keep_usage);
            match says.model.and_then(|place| value.pointer_mut(place)) {
                Some(Value::String(model)) => *model = PUBLIC.into(),
                Some(Value::Null) | None => {}
                Some(_) => return None,
            }
            says.add_to(&mut seen);
        }
        let needs_finish =
            value.is_none() && matches!(options.endpoint, Endpoint::Messages | Endpoint::Responses);
        if is_last && (seen.chunks == 0 || needs_finish) && seen.finish_reason.is_none() {
            seen.end = Some(End::Truncated);
            break;
        }
        if !is_dropped {
            passed.push((lines, value));
            last_is_open = !event.is_closed;
        }
        if is_last {
            seen.end = Some(End::Complete);
            break;
        }
    }
    let all_finished = finished >= options.choices as usize;
    let end = *seen.end.get_or_insert(if all_finished { End::Complete } else { End::Truncated });
    if last_is_open && end != End::Complete {
        passed.pop();
    }
    Some((seen, passed))
}

#[derive(Default)]
struct Says {
    /// A JSON pointer.
    model: Option<&'static str>,
    id: Option<String>,
    usage: Usage,
    finishes: Vec<String>,
    has_output: bool,
    is_error: bool,
    is_usage_only: bool,
    is_last: bool,
}

impl Says {
    fn add_to(self, seen: &mut Observed) {
        seen.chunks += u32::from(self.has_output);
        seen.usage.prompt = self.usage.prompt.or(seen.usage.prompt);
        seen.usage.cached = self.usage.cached.or(seen.usage.cached);
        seen.usage.output = self.usage.output.or(seen.usage.output);
        seen.response_id = seen.response_id.take().or(self.id);
        let reason = self.finishes.last().map(|reason| match &**reason {
            "stop" | "end_turn" | "stop_sequence" | "eos_token" | "completed" => FinishReason::Stop,
            "length" | "max_tokens" | "incomplete" => FinishReason::Length,
            "tool_calls" | "tool_use" => FinishReason::ToolCalls,
            "content_filter" => FinishReason::ContentFilter,
            _ => FinishReason::Other,
        });
        seen.finish_reason = reason.or(seen.finish_reason);
    }
}

fn is_error(object: &Value) -> bool {
    !is_blank(&object["error"])
        || object["object"] == "error"
        || object["type"] == "error"
        || object["type"] == "server_error"
}

fn has_any(object: &Value, keys: &str) -> bool {
    keys.split(' ').any(|key| !is_blank(&object[key]))
}

fn chat(event: &Value) -> Says {
    let choices = || event["choices"].as_array().into_iter().flatten();
    let outputs = "content reasoning reasoning_content refusal tool_calls function_call";
    let reasons = choices().map(|choice| &choice["finish_reason"]).filter(|it| !is_blank(it));
    let stated = &event["usage"];
    let usage = Usage {
        prompt: count(&stated["prompt_tokens"]),
        cached: count(&stated["prompt_tokens_details"]["cached_tokens"])
            .or(count(&event["timings"]["cache_n"])),
        output: count(&stated["completion_tokens"]),
    };
    let is_filler = usage.prompt == Some(0) && usage.output.unwrap_or(0) == 0;
    Says {
        model: Some("/model"),
        usage: if is_filler { Usage::default() } else { usage },
        finishes: reasons.map(|reason| reason.as_str().unwrap_or_default().into()).collect(),
        has_output: choices().any(|it| has_any(it, "text") || has_any(&it["delta"], outputs)),
        is_usage_only: !stated.is_null() && is_blank(&event["choices"]),
        ..Says::default()
    }
}

fn messages(event: &Value) -> Says {
    let counts = |usage: &Value| {
        let cached = count(&usage["cache_read_input_tokens"]);
        let written = count(&usage["cache_creation_input_tokens"]).unwrap_or(0);
        let more = written.saturating_add(cached.unwrap_or(0));
        let prompt = count(&usage["input_tokens"]).map(|it| it.saturating_add(more));
        Usage { prompt, cached, output: count(&usage["output_tokens"]) }
    };
    let mut says = Says::default();
    match event["type"].as_str().unwrap_or_default() {
        "content_block_delta" => {
            says.has_output = has_any(&event["delta"], "text thinking partial_json");
        }
        "content_block_start" => says.has_output = !event["content_block"]["name"].is_null(),
        "message_start" => {
            says.model = Some("/message/model");
            says.usage = Usage { output: None, ..counts(&event["message"]["usage"]) };
        }
        "message_stop" => says.is_last = true,
        _ => {
            let reasons = [&event["delta"]["stop_reason"], &event["stop_reason"]];
            let reason = reasons.into_iter().find(|it| !it.is_null()).and_then(Value::as_str);
            says.finishes.extend(reason.map(Into::into));
            (says.model, says.usage) = (Some("/model"), counts(&event["usage"]));
        }
    }
    says
}

fn responses(event: &Value) -> Says {
    let item = &event["item"];
    let is_call = !item["name"].is_null() || !item["call_id"].is_null();
    let starts_call = is_call && !has_any(item, "arguments input");
    let mut says = Says { has_output: has_any(event, "delta") || starts_call, ..Says::default() };
    let (response, model) = match event.get("response") {
        Some(nested) => (nested, "/response/model"),
        None if event.get("type").is_none() => (event, "/model"),
        None => return says,
    };
    says.model = Some(model);
    says.id = response["id"].as_str().map(Into::into);
    says.is_error = is_error(response);
    let usage = &response["usage"];
    says.usage = Usage {
        prompt: count(&usage["input_tokens"]),
        cached: count(&usage["input_tokens_details"]["cached_tokens"]),
        output: count(&usage["output_tokens"]),
    };
    let status = response["status"].as_str();
    let stage = event["type"].as_str().and_then(|it| it.strip_prefix("response.")).or(status);
    says.finishes.extend(match stage {
        Some("completed") => Some(status.unwrap_or("completed").into()),
        Some(stage @ ("incomplete" | "failed" | "cancelled")) => Some(stage.into()),
        _ => None,
    });
    says.is_last = !says.finishes.is_empty();
    says
}
