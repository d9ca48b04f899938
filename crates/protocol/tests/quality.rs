//! The signs of a wrong answer, in every API, streamed or not.

#![cfg(test)]

use serde_json::{Value, json};
use tailwise_core::{Endpoint, FinishReason, Moment, Quality};
use tailwise_protocol::{
    Output, RequestView, StreamEnd, StreamObserver, StreamOptions, WholeReply, fits_schema,
};

const APIS: [Endpoint; 4] =
    [Endpoint::Chat, Endpoint::Completions, Endpoint::Messages, Endpoint::Responses];

#[derive(Clone, Copy)]
enum Said<'a> {
    Text(&'a str),
    /// The arguments of a call of `weather`.
    Call(&'a str),
}

fn city() -> Value {
    json!({"type": "object", "required": ["city"], "properties": {"city": {"$ref": "#/$defs/name"}},
        "$defs": {"name": {"type": "string"}}})
}

fn with_tools(api: Endpoint) -> Value {
    json!({"tools": [match api {
        Endpoint::Messages => json!({"name": "weather", "input_schema": city()}),
        Endpoint::Responses => json!({"type": "function", "name": "weather", "parameters": city()}),
        _ => json!({"type": "function", "function": {"name": "weather", "parameters": city()}}),
    }]})
}

fn with_format(api: Endpoint) -> Value {
    let format = json!({"type": "json_schema", "schema": city()});
    match api {
        Endpoint::Messages => json!({"output_config": {"format": format}}),
        Endpoint::Responses => json!({"text": {"format": format}}),
        _ => json!({"response_format": {"type": "json_schema", "json_schema": {"schema": city()}}}),
    }
}

fn whole(api: Endpoint, said: Said) -> Value {
    let function =
        |arguments| json!({"type": "function_call", "name": "weather", "arguments": arguments});
    match (api, said) {
        (Endpoint::Messages, Said::Text(text)) => {
            json!({"content": [{"type": "text", "text": text}]})
        }
        (Endpoint::Messages, Said::Call(arguments)) => {
            let input = serde_json::from_str(arguments).unwrap_or(json!(arguments));
            json!({"content": [{"type": "tool_use", "name": "weather", "input": input}]})
        }
        (Endpoint::Responses, Said::Text(text)) => json!({"id": "r", "output": [
            {"type": "message", "content": [{"type": "output_text", "text": text}]}]}),
        (Endpoint::Responses, Said::Call(it)) => json!({"id": "r", "output": [function(it)]}),
        (Endpoint::Completions, Said::Text(text)) => json!({"choices": [{"text": text}]}),
        (_, Said::Text(text)) => json!({"choices": [{"message": {"content": text}}]}),
        (_, Said::Call(it)) => {
            json!({"choices": [{"message": {"tool_calls": [{"function": function(it)}]}}]})
        }
    }
}

fn events(api: Endpoint, said: Said) -> Vec<Value> {
    let (Said::Text(all) | Said::Call(all)) = said;
    let characters: Vec<_> = all.chars().collect();
    let call = |function| json!({"choices": [{"delta": {"tool_calls": [{"index": 0, "function": function}]}}]});
    let piece = |piece: String| match (api, said) {
        (Endpoint::Messages, Said::Text(_)) => {
            json!({"type": "content_block_delta", "delta": {"text": piece}})
        }
        (Endpoint::Messages, _) => {
            json!({"type": "content_block_delta", "delta": {"partial_json": piece}})
        }
        (Endpoint::Responses, Said::Text(_)) => {
            json!({"type": "response.output_text.delta", "delta": piece})
        }
        (Endpoint::Responses, _) => {
            json!({"type": "response.function_call_arguments.delta", "delta": piece})
        }
        (Endpoint::Completions, _) => json!({"choices": [{"text": piece}]}),
        (_, Said::Text(_)) => json!({"choices": [{"delta": {"content": piece}}]}),
        _ => call(json!({"arguments": piece})),
    };
    let first = match (api, said) {
        (Endpoint::Chat, Said::Call(_)) => Some(call(json!({"name": "weather"}))),
        (Endpoint::Messages, Said::Call(_)) => Some(json!({"type": "content_block_start",
            "content_block": {"type": "tool_use", "name": "weather", "input": {}}})),
        _ => None,
    };
    let last = (api == Endpoint::Responses).then(
        || json!({"type": "response.output_item.done", "item": whole(api, said)["output"][0]}),
    );
    let size = (characters.len() / 500).max(3);
    let pieces = characters.chunks(size).map(|it| piece(it.iter().collect()));
    first.into_iter().chain(pieces).chain(last).collect()
}

fn observer(endpoint: Endpoint) -> StreamObserver {
    StreamObserver::new(&StreamOptions {
        endpoint,
        public_model: "m",
        keep_usage: true,
        choices: 1,
        max_event_bytes: 1 << 20,
        cut_count: None,
    })
}

fn streamed(api: Endpoint, events: &[Value]) -> Output {
    let mut observer = observer(api);
    for event in events {
        observer.feed(Moment::ORIGIN, format!("data: {event}\n\n").into());
    }
    observer.output
}

fn judge(api: Endpoint, mut request: Value, output: &Output, finish: FinishReason) -> Quality {
    for (key, value) in [("model", json!("m")), ("prompt", json!("Hi")), ("messages", json!([]))] {
        request.as_object_mut().unwrap().entry(key).or_insert(value);
    }
    let body = request.to_string();
    let view = RequestView::scan(api, body.as_bytes()).unwrap();
    view.expected(false, Some).judge(output, Some(finish), view.max_output)
}

/// It must be the same whether or not the reply streams.
#[track_caller]
fn quality(api: Endpoint, request: Value, said: Said, finish: FinishReason) -> Quality {
    let reply = WholeReply::read(api, whole(api, said).to_string().into(), "m").unwrap();
    let of_whole = judge(api, request.clone(), &reply.output, finish);
    assert_eq!(judge(api, request, &streamed(api, &events(api, said)), finish), of_whole, "{api}");
    of_whole
}

#[test]
fn a_reply_is_empty_unless_it_says_something_or_its_request_explains_it() {
    use FinishReason::{Length, Stop};
    let limit = |tokens| json!({"max_tokens": tokens, "max_output_tokens": tokens});
    for api in APIS {
        for (request, text, finish, empty) in [
            (json!({}), "", Stop, Some(true)),
            (json!({}), " \n\n", Stop, Some(true)),
            (json!({}), "\n.", Stop, Some(false)),
            (limit(8), "", Stop, Some(true)),
            (limit(64), "", Length, Some(true)),
            (limit(8), "", Length, None),
            (limit(1), "", Stop, None),
            (limit(0), "", Stop, None),
            (json!({"stop": ["The"]}), "", Stop, None),
        ] {
            let seen = quality(api, request.clone(), Said::Text(text), finish);
            assert_eq!(seen.empty, empty, "{api} {request} {text:?}");
        }
    }
}

#[test]
fn calls_and_json_must_parse_and_fit_unless_they_were_cut_off() {
    let long = json!({"city": "é\n".repeat(3000)}).to_string();
    for (json, is_bad) in [
        (r#"{"city": "Zürich \"HB\""}"#, false),
        (&long, false),
        (r#"{"city": 7}"#, true),
        (r#"{"city": "Paris""#, true),
        ("{}", true),
    ] {
        for api in APIS {
            let mut cases = vec![(with_format(api), Said::Text(json))];
            cases.extend(api.converses().then(|| (with_tools(api), Said::Call(json))));
            for (request, said) in cases {
                let seen = quality(api, request.clone(), said, FinishReason::Stop);
                assert_eq!(
                    (seen.malformed, seen.empty),
                    (Some(is_bad), Some(false)),
                    "{api} {json}"
                );
                assert_eq!(quality(api, request, said, FinishReason::Length).malformed, None);
            }
            assert_eq!(
                quality(api, json!({}), Said::Text(json), FinishReason::Stop).malformed,
                None
            );
        }
    }
    let huge = json!({"city": "x".repeat(70_000)}).to_string();
    let api = Endpoint::Chat;
    for (request, said) in
        [(with_format(api), Said::Text(&huge)), (with_tools(api), Said::Call(&huge))]
    {
        assert_eq!(quality(api, request, said, FinishReason::Stop).malformed, None);
    }
}

#[test]
fn parallel_calls_are_told_apart_however_an_engine_numbers_them() {
    let call = |index: u32, name: Option<&str>, arguments: &str| {
        let function = json!({"name": name, "arguments": arguments});
        json!({"choices": [{"delta": {"tool_calls": [{"index": index, "function": function}]}}]})
    };
    let (name, start, end, all) = (Some("weather"), r#"{"city":"#, r#""A"}"#, r#"{"city":"A"}"#);
    for events in [
        vec![call(0, name, start), call(1, name, start), call(0, None, end), call(1, None, end)],
        vec![call(0, name, all), call(0, name, all)],
        vec![call(0, name, start), call(0, name, end)],
    ] {
        let (api, output) = (Endpoint::Chat, streamed(Endpoint::Chat, &events));
        let seen = judge(api, with_tools(api), &output, FinishReason::ToolCalls);
        assert_eq!(seen.malformed, Some(false), "{events:?}");
    }
}

#[test]
fn a_loop_is_a_repetition_that_only_the_limit_ends() {
    let counting: String = (0..2000).map(|it| format!("{it}, ")).collect();
    let looping = format!("{counting}{}", "And then the \"café\" opened.\n".repeat(9));
    let ruled = format!("{counting}\n{}", "-".repeat(80));
    for api in APIS {
        for (text, finish, looped) in [
            (&looping, FinishReason::Length, true),
            (&looping, FinishReason::Stop, false),
            (&counting, FinishReason::Length, false),
            (&ruled, FinishReason::Length, false),
        ] {
            assert_eq!(quality(api, json!({}), Said::Text(text), finish).looped, Some(looped));
        }
    }
}

#[test]
fn real_engines_replies_show_no_fault() {
    for engine in ["llamacpp", "ollama", "vllm"] {
        let read = |name: String| {
            let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/captures");
            std::fs::read(format!("{folder}/{engine}/{name}")).unwrap()
        };
        for api in APIS {
            let mut observer = observer(api);
            observer.feed(Moment::ORIGIN, read(format!("{api}.sse")).into());
            observer.close(Moment::ORIGIN);
            assert_eq!(observer.end, Some(StreamEnd::Complete));
            let mut outputs = vec![observer.output.into()];
            if api.converses() {
                outputs.push(
                    WholeReply::read(api, read(format!("{api}.json")).into(), "m").unwrap().output,
                );
            }
            for output in outputs {
                let seen = judge(api, json!({}), &output, FinishReason::Length);
                assert_eq!([seen.empty, seen.looped], [Some(false); 2], "{engine} {api}");
            }
        }
    }
}

#[test]
fn agreement_is_the_share_of_words_in_common_and_in_order() {
    let opening = |text| {
        streamed(Endpoint::Chat, &events(Endpoint::Chat, Said::Text(text))).opening().unwrap()
    };
    for (own, other, agreement) in [
        ("The capital is Paris.", "the capital\nis **Paris**", 1.0),
        ("The capital is Paris.", "The capital is Rome.", 0.75),
        ("one two", "two one", 0.5),
        ("首都是巴黎", "首都是罗马", 0.6),
        ("Paris.", "2019-06", 0.0),
        ("Paris.", "", 0.0),
    ] {
        assert_eq!(opening(own).agreement(&opening(other)), agreement, "{own} {other}");
    }
}

#[test]
fn a_schema_reads_nothing_outside_itself_and_cannot_take_long() {
    let file = format!("file://{}/Cargo.toml", env!("CARGO_MANIFEST_DIR"));
    let mut doubling = json!({"$ref": "#/$defs/0", "$defs": {"60": {"type": "string"}}});
    for level in 0..60 {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1)});
        doubling["$defs"][level.to_string()] = json!({"anyOf": [next, next, next]});
    }
    let list = json!({"type": "object", "properties": {"next": {"$ref": "#"}}});
    let letters = json!("a".repeat(5000) + "!");
    for (schema, json, fits) in [
        (json!({"$ref": file, "$schema": file, "type": "integer"}), json!(1), Some(true)),
        (json!({"$ref": "#"}), json!(1), Some(true)),
        (doubling, json!(1), None),
        (json!({"pattern": "^(a+)+\\1$"}), letters, Some(true)),
        (list.clone(), json!({"next": {"next": {}}}), Some(true)),
        (list, json!({"next": {"next": 1}}), Some(false)),
        (json!({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}), json!("a"), Some(true)),
        (
            json!({"patternProperties": {"a": {}}, "additionalProperties": false}),
            json!({"a": 1}),
            Some(true),
        ),
        (json!({"additionalProperties": false}), json!({"a": 1}), Some(false)),
        (json!({"enum": ["a"], "type": "text"}), json!("b"), None),
    ] {
        assert_eq!(fits_schema(&json.to_string(), &schema.to_string()), fits, "{schema}");
    }
}
