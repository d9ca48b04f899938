//! The request scanner accepts what it should, and reads what serde_json reads.

#![no_main]

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use tailwise_core::Endpoint;
use tailwise_fuzz::{Input, Parsed, count, flag, is_blank, limit, parse, skeleton};
use tailwise_protocol::{RequestView, walk_prompt};

/// The keys that may come only once, and only in lower case.
const GUARDED: &str = "model messages stream stream_options max_tokens max_completion_tokens \
    max_output_tokens n_predict n prompt input tools suffix cache_salt system instructions \
    previous_response_id background query documents lora_path lora lora_request";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| Input::of(bytes).into_iter().for_each(check));

fn check(Input { endpoint, body, .. }: Input<'_>) {
    let scanned = RequestView::scan(endpoint, body);
    let value = match parse(body) {
        Parsed::Invalid => return assert!(scanned.is_err()),
        Parsed::Exotic => return drop(scanned.map(|view| pieces(&view))),
        Parsed::Plain(value) => value,
    };
    let is_good = value.is_object() && has_clear_keys(body) && is_acceptable(endpoint, &value);
    assert_eq!(scanned.is_ok(), is_good, "{scanned:?}");
    let Ok(view) = scanned else { return };
    check_fields(endpoint, &view, &value);

    let shape = skeleton(body);
    let depth = depth(&shape);
    assert!(view.is_deeper_than(depth - 1) && !view.is_deeper_than(depth));

    // A repeated key or a respelt number may change the prompt. Spacing and escapes may not.
    let (respelt, prompt) = (serde_json::to_vec_pretty(&value).unwrap(), pieces(&view));
    if skeleton(&respelt) == shape {
        assert_eq!(prompt, pieces(&RequestView::scan(endpoint, &respelt).unwrap()));
    }
}

fn has_openai_options(endpoint: Endpoint) -> bool {
    matches!(endpoint, Endpoint::Chat | Endpoint::Completions)
}

fn is_acceptable(endpoint: Endpoint, body: &Value) -> bool {
    let is_flag = |value: &Value| flag(value).is_some();
    let has_any = |keys: &[&str]| keys.iter().any(|key| !is_blank(&body[key]));
    let has_prompt = match endpoint {
        Endpoint::Chat | Endpoint::Messages | Endpoint::CountTokens => {
            body["messages"].is_array() || body["messages"].is_string()
        }
        Endpoint::Completions => body.get("prompt").is_some() || has_any(&["prompt_embeds"]),
        Endpoint::Embeddings => body.get("input").is_some() || has_any(&["messages", "content"]),
        Endpoint::Responses => flag(&body["background"]) == Some(false),
        _ => true,
    };
    let options = &body["stream_options"];
    let good_options =
        options.is_null() || (options.is_object() && is_flag(&options["include_usage"]));
    body["model"].is_string()
        && has_prompt
        && (!endpoint.generates() || is_flag(&body["stream"]))
        && (!has_openai_options(endpoint) || flag(&body["stream"]) != Some(true) || good_options)
}

fn check_fields(endpoint: Endpoint, view: &RequestView<'_>, body: &Value) {
    let is_openai = has_openai_options(endpoint);
    assert_eq!(view.model, body["model"]);
    assert_eq!(view.stream, endpoint.generates() && flag(&body["stream"]) == Some(true));
    let asks_usage = flag(&body["stream_options"]["include_usage"]) == Some(true);
    assert_eq!(view.wants_usage, is_openai && view.stream && asks_usage);
    assert_eq!(view.choices, count(&body["n"]).filter(|_| is_openai).unwrap_or(1).max(1));
    assert_eq!(view.cache_salt().is_some(), !body["cache_salt"].is_null());
    let adapter = ["lora_path", "lora", "lora_request"].into_iter().find(|it| !is_blank(&body[it]));
    assert_eq!(view.adapter_field, adapter);
    let limit = match endpoint {
        Endpoint::Responses => count(&body["max_output_tokens"]),
        Endpoint::Messages => count(&body["max_tokens"]),
        _ if is_openai => limit(body),
        _ => None,
    };
    assert_eq!(view.max_output, limit);

    let previous = &body["previous_response_id"];
    assert_eq!(view.continues.is_some(), endpoint == Endpoint::Responses && !is_blank(previous));
    if let Some((read, id)) = view.continues.as_deref().zip(previous.as_str()) {
        assert_eq!(read, id);
    }

    let key = if endpoint == Endpoint::Responses { "input" } else { "messages" };
    let messages =
        body[key].as_array().filter(|_| view.endpoint.converses()).map_or(0, Vec::len) as u32;
    assert!(!view.has_more_messages_than(messages));
    assert!(messages == 0 || view.has_more_messages_than(messages - 1));
}

fn pieces(view: &RequestView<'_>) -> Vec<String> {
    let mut pieces = Vec::new();
    walk_prompt(view, &mut |piece| pieces.push(format!("{piece:?}")));
    pieces
}

fn depth(skeleton: &[u8]) -> u32 {
    let depths = skeleton.iter().scan(0, |depth, byte| {
        *depth += u32::from(b"[{".contains(byte));
        *depth -= u32::from(b"]}".contains(byte));
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

fn has_clear_keys(object: &[u8]) -> bool {
    let keys = serde_json::Deserializer::from_slice(object).deserialize_map(Keys).unwrap();
    let folded: Vec<_> = keys.iter().map(|key| key.to_uppercase().to_lowercase()).collect();
    GUARDED.split(' ').all(|guarded| {
        let mut spellings = keys.iter().zip(&folded).filter(|(_, folded)| *folded == guarded);
        spellings.next().is_none_or(|(key, _)| key == guarded && spellings.next().is_none())
    })
}

/// An object's keys, with repeats.
struct Keys;

impl<'de> Visitor<'de> for Keys {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut keys = Vec::new();
        while let Some((key, IgnoredAny)) = map.next_entry()? {
            keys.push(key);
        }
        Ok(keys)
    }
}
