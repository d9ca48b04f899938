#![allow(clippy::unwrap_used)]

use bytes::Bytes;
use serde_json::{Value, json};
use tailwise_core::{Endpoint, Parameters};
use tailwise_protocol::{Dialect, RequestView, walk_prompt};

fn forwarded(body: &str, model: Option<&str>, needs_max_tokens: bool) -> String {
    let view = RequestView::scan(Endpoint::Chat, body.as_bytes()).unwrap();
    let out = view.rewrite.apply(
        &Bytes::from(body.to_owned()),
        Dialect { model, needs_max_tokens, ..Dialect::default() },
    );
    String::from_utf8(out.concat()).unwrap()
}

fn pieces(endpoint: Endpoint, body: &Value) -> String {
    let body = body.to_string();
    let mut seen = Vec::new();
    let view = RequestView::scan(endpoint, body.as_bytes()).unwrap();
    walk_prompt(&view, &mut |piece| seen.push(format!("{piece:?}").replace(['\\', '"'], "")));
    seen.join(" ")
}

#[test]
fn only_the_spliced_bytes_change() {
    let body =
        r#" { "z":{"model":"m","b":1.0e2} , "mod\u0065l" : "m", "messages":[ ], "a":"\u00e9" } "#;
    assert_eq!(forwarded(body, None, true), body);
    assert_eq!(forwarded(body, Some("o\"wn"), false), body.replace(": \"m\"", r#": "o\"wn""#));
}

#[test]
fn usage_is_asked_for_whatever_the_options_were() {
    let on = r#","stream_options":{"include_usage":true}"#;
    for (before, after) in [
        ("", on),
        (on, on),
        (r#","stream_options":null"#, on),
        (r#","stream_options":{ }"#, on),
        (r#","stream_options":{"include_usage":false}"#, on),
        (r#","stream_options":{"x":1}"#, r#","stream_options":{"include_usage":true,"x":1}"#),
    ] {
        let body = |options| format!(r#"{{"stream":true,"messages":[],"model":"m"{options}}}"#);
        assert_eq!(forwarded(&body(before), Some("m"), false), body(after));
        let asked = RequestView::scan(Endpoint::Chat, body(before).as_bytes()).unwrap().wants_usage;
        assert_eq!(asked, before == on);
    }
}

#[test]
fn the_output_limit_is_copied_only_for_engines_that_need_it() {
    let body = r#"{"model":"m","messages":[],"max_completion_tokens":7}"#;
    assert_eq!(forwarded(body, None, false), body);
    assert_eq!(forwarded(body, None, true), body.replace("\"m\",", "\"m\",\"max_tokens\":7,"));
    let both = r#"{"model":"m","messages":[],"max_tokens":null,"max_completion_tokens":7}"#;
    assert_eq!(forwarded(both, None, true), both.replace("null", "7"));
}

#[test]
fn an_engine_that_takes_one_limit_gets_the_newer() {
    for (before, after) in [("\"max_tokens\" : 9 ,", ""), ("", " , \"max_tokens\":null")] {
        let body =
            format!(r#"{{{before}"max_completion_tokens":7,"messages":[],"model":"m"{after}}}"#);
        let view = RequestView::scan(Endpoint::Chat, body.as_bytes()).unwrap();
        let dialect = Dialect { takes_one_limit: true, ..Dialect::default() };
        let out = view.rewrite.apply(&body.clone().into(), dialect).concat();
        let expected = json!({"max_completion_tokens": 7, "messages": [], "model": "m"});
        assert_eq!(serde_json::from_slice::<Value>(&out).unwrap(), expected);
    }
}

#[test]
fn the_three_conversation_apis_walk_alike() {
    let expected = "Message(system) Text(s) Message(user) Text(q)";
    let parts = json!([{"role": "user", "content": [{"type": "text", "text": "q"}]}]);
    for (endpoint, body) in [
        (Endpoint::Responses, json!({"model": "m", "instructions": "s", "input": "q"})),
        (Endpoint::Responses, json!({"model": "m", "instructions": "s", "input": parts})),
        (Endpoint::Messages, json!({"model": "m", "system": [{"text": "s"}], "messages": parts})),
    ] {
        assert_eq!(pieces(endpoint, &body), expected);
    }
    let blocks = json!({"model": "m", "messages": [{"role": "user", "content": [
        {"type": "thinking", "thinking": "hm"},
        {"type": "tool_use", "name": "f", "input": {}},
        {"type": "tool_result", "content": [{"type": "text", "text": "r"}]},
    ]}]});
    assert_eq!(
        pieces(Endpoint::Messages, &blocks),
        "Message(user) Reasoning(hm) ToolCall Text(f) Text({}) Message(tool) Text(r)"
    );
    let items = json!({"model": "m", "input": [
        {"type": "function_call", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "output": "r"},
    ]});
    assert_eq!(
        pieces(Endpoint::Responses, &items),
        "ToolCall Text(f) Text({}) Message(function_call_output) Text(r)"
    );
}

#[test]
fn brackets_in_strings_are_not_nesting() {
    let body = br#"{"model":"m","messages":[["[[[\\", "\"{{{"]]}"#;
    let view = RequestView::scan(Endpoint::Chat, body).unwrap();
    assert!(view.is_deeper_than(2) && !view.is_deeper_than(3));
}

#[test]
fn a_form_that_parsers_could_read_in_two_ways_is_refused() {
    let field = |head: &str| format!("--b\r\nContent-Disposition: form-data; {head}\r\n\r\nm\r\n");
    let scan = |rest: &str| {
        let body = format!("{}{rest}--b--\r\n", field("name=\"model\""));
        RequestView::scan_form(
            Endpoint::Transcriptions,
            "multipart/form-data; boundary=b",
            body.as_bytes(),
        )
        .map(|view| view.model)
    };
    assert_eq!(scan(&field("name=\"file\"; filename=\"a;b.wav\"")).unwrap(), "m");
    for head in [
        "name=model",
        "name=MODEL",
        "name=a; name=model",
        "name=a; name*=utf-8''model",
        "name=\"mo\\del\"",
        "name=a\r\n ; name=model",
    ] {
        assert!(scan(&field(head)).is_err(), "{head}");
    }
    assert!(scan(&field("name=model").replace("\r\n", "\n")).is_err());
}

#[test]
fn bad_requests_name_their_fault() {
    for (body, cause) in [
        (&b"{\"model\":"[..], "not valid JSON"),
        (b"{} {}", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"{\"model\":\"\xff\"}", "not UTF-8"),
        (br#"{"model":1,"messages":[]}"#, "\"model\" is required"),
        (br#"{"model":"m"}"#, "\"messages\" is required"),
        (br#"{"model":"m","messages":7}"#, "must be an array"),
        (br#"{"model":"m","messages":[],"stream":"yes"}"#, "true or false"),
        (br#"{"model":"m","messages":[],"Model":"n"}"#, "must be written \"model\""),
        (br#"{"model":"m","messages":[],"\u017ftream":true}"#, "must be written \"stream\""),
        (br#"{"model":"m","messages":[],"m\u006fdel":"n"}"#, "more than once"),
    ] {
        let error = RequestView::scan(Endpoint::Chat, body).unwrap_err();
        assert!(error.message.contains(cause), "{error:?}");
    }
}

#[test]
fn a_conversation_is_walked_whole() {
    let body = json!({"model": "m", "messages": [
        {"content": "be brief", "role": "system"},
        {"role": "user", "content": [{"type": "text", "text": "look"}, {"image_url": {"url": "u"}}]},
        {"role": "assistant", "content": null, "reasoning": "hm",
         "tool_calls": [{"id": "1", "function": {"arguments": "{}", "name": "f"}}]},
        {"role": "tool", "content": {"ok": true}},
    ], "tools": [{"name": "f"}], "cache_salt": "s"});
    assert_eq!(
        pieces(Endpoint::Chat, &body),
        "Salt(s) Tools([{name: f}]) Message(system) Text(be brief) Message(user) Text(look) \
         Media({image_url: {url: u}}) Message(assistant) Reasoning(hm) ToolCall Text(f) Text({}) \
         Message(tool) Text({ok: true})"
    );
}

#[test]
fn bare_prompts_are_text_token_ids_or_batches() {
    for (prompt, expected) in [
        (json!("a"), "Input Text(a)"),
        (json!(["a", "b"]), "Input Text(a) Input Text(b)"),
        (json!([1, 2]), "Input TokenId(1) TokenId(2)"),
        (json!([[1], [2]]), "Input TokenId(1) Input TokenId(2)"),
    ] {
        assert_eq!(
            pieces(Endpoint::Completions, &json!({"model": "m", "prompt": prompt})),
            expected
        );
    }
}

#[test]
fn deep_nesting_and_half_surrogates_are_harmless() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let body = format!(r#"{{"model":"m","tools":{deep},"messages":[{{"content":"a\ud83d"}}]}}"#);
    let mut last = String::new();
    let view = RequestView::scan(Endpoint::Chat, body.as_bytes()).unwrap();
    walk_prompt(&view, &mut |piece| last = format!("{piece:?}"));
    assert!(last.starts_with("Text(\"a\u{fffd}"), "{last}");
}

#[test]
fn damaged_bodies_are_refused_or_spliced_as_a_full_parser_would() {
    let seed = r#"{"model":"m","stream":true,"stream_options":{"a":[1]},"messages":[{"content":"é\n\"x"}],"tools":[{"a":"\\"}]}"#;
    let mut rng = fastrand::Rng::with_seed(5);
    let mut accepted = 0;
    for _ in 0..5000 {
        let mut body = seed.as_bytes().to_vec();
        let at = rng.usize(..body.len());
        if rng.bool() {
            body.insert(at, *rng.choice(b"\"\\{}[],: \n\x0c1a").unwrap());
        } else {
            body.remove(at);
        }
        let scanned = RequestView::scan(Endpoint::Chat, &body);
        let is_called_invalid = scanned.as_ref().is_err_and(|it| it.message.contains("the body"));
        assert_eq!(is_called_invalid, serde_json::from_slice::<Value>(&body).is_err());
        let Ok(view) = scanned else { continue };
        accepted += 1;
        walk_prompt(&view, &mut |_| {});
        let mut expected: Value = serde_json::from_slice(&body).unwrap();
        expected["model"] = json!("own");
        if view.stream {
            expected["stream_options"]["include_usage"] = json!(true);
        }
        let out = view
            .rewrite
            .apply(&body.clone().into(), Dialect { model: Some("own"), ..Dialect::default() });
        assert_eq!(serde_json::from_slice::<Value>(&out.concat()).unwrap(), expected);
    }
    assert!(accepted > 500);
}

#[test]
fn parameters_change_a_body_as_a_full_parser_would() {
    let mut rng = fastrand::Rng::with_seed(9);
    for _ in 0..2000 {
        let mut members = vec![("model", json!("m")), ("messages", json!([{"a": 1}]))];
        let mut parameters = Parameters::default();
        let mut expected = json!({"model": "m", "messages": [{"a": 1}]});
        for name in ["a", "b", "c", "d"] {
            let sent = rng.bool().then(|| rng.u8(..10));
            members.extend(sent.map(|value| (name, json!(value))));
            let after = match rng.u8(..4) {
                0 => sent,
                1 => {
                    parameters.removed.push(name.into());
                    None
                }
                2 => {
                    parameters.caps.push((name.into(), 5.0));
                    sent.map(|value| value.min(5))
                }
                _ => {
                    parameters.defaults.push((name.into(), "7".into()));
                    sent.or(Some(7))
                }
            };
            if let Some(value) = after {
                expected[name] = value.into();
            }
        }
        rng.shuffle(&mut members);
        let members: Vec<_> =
            members.iter().map(|(name, value)| format!(" \"{name}\" : {value}\n")).collect();
        let body = Bytes::from(format!("{{{}}}", members.join(",")));
        let dialect = Dialect { parameters: Some(&parameters), ..Dialect::default() };
        let out = RequestView::scan(Endpoint::Chat, &body).unwrap().rewrite.apply(&body, dialect);
        assert_eq!(serde_json::from_slice::<Value>(&out.concat()).unwrap(), expected, "{body:?}");
    }
}
