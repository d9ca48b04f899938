//! Messages and Responses to chat completions, and back.

#![allow(clippy::unwrap_used, clippy::panic)]

use bytes::Bytes;
use serde_json::{Value, json};
use tailwise_core::Endpoint::{self, Messages, Responses};
use tailwise_core::{Moment, Parameters};
use tailwise_protocol::{
    Encoder, ReplyOptions, RequestView, StreamEnd, StreamObserver, StreamOptions, Translation, sse,
};

fn translate(api: Endpoint, mut request: Value) -> Result<Translation, String> {
    request["model"] = "m".into();
    if api == Messages && request["messages"].is_null() {
        request["messages"] = json!([]);
    }
    let body = serde_json::to_vec_pretty(&request).unwrap();
    let reply = ReplyOptions { nonce: 7, model: "public".into(), created_at: 5, max_bytes: 4096 };
    let rewrite = RequestView::scan(api, &body).unwrap().rewrite;
    rewrite.translated(&body, Parameters::NONE, "max_tokens", reply).map_err(|it| it.to_string())
}

fn chat_of(api: Endpoint, request: Value) -> Value {
    serde_json::from_slice(&translate(api, request).unwrap().body).unwrap()
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn claude_code(billing: &str, turns: usize) -> Value {
    let image = json!({"type": "base64", "media_type": "image/png", "data": "QQ=="});
    let image = json!({"type": "image", "source": image});
    let messages = [
        json!({"role": "user", "content": [text("Context"), text("Read \"é\"")]}),
        json!({"role": "system", "content": "Skills"}),
        json!({"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm", "signature": "s"},
            text("Reading"),
            {"type": "tool_use", "id": "a", "name": "Read", "input": {}},
            {"type": "tool_use", "id": "b", "name": "Read", "input": {}},
        ]}),
        json!({"role": "user", "content": [
            text("Go on"),
            {"type": "tool_result", "tool_use_id": "a", "content": [text("Seen"), image]},
            {"type": "tool_result", "tool_use_id": "b", "content": "No file", "is_error": true},
        ]}),
        json!({"role": "assistant", "content": "Done"}),
        json!({"role": "system", "content": "A reminder"}),
    ];
    json!({
        "system": [text(&format!("x-anthropic-billing-header: {billing}")), text("Rules")],
        "messages": messages[..turns],
        "tools": [{"name": "Read", "description": "d", "input_schema": {}, "defer_loading": true}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
        "metadata": {"user_id": billing},
        "max_tokens": 9,
        "stop_sequences": ["END"],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": []},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": {}}},
        "temperature": 0,
        "stream": true,
    })
}

#[test]
fn a_messages_request_becomes_a_chat() {
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,QQ=="}});
    let schema = json!({"name": "output", "schema": {}, "strict": true});
    let read = json!({"name": "Read", "description": "d", "parameters": {}});
    let expected = json!({
        "model": "m",
        "messages": [
            {"role": "system", "content": "Rules\nSkills"},
            {"role": "user", "content": "Context\nRead \"é\""},
            {"role": "assistant", "content": "Reading", "reasoning": "Hm", "reasoning_content": "Hm",
             "tool_calls": [call("a", "Read", "{}"), call("b", "Read", "{}")]},
            {"role": "tool", "tool_call_id": "a", "content": "Seen\n[image in the next user message]"},
            {"role": "tool", "tool_call_id": "b", "content": "Error:\nNo file"},
            {"role": "user", "content": [image, text("Go on")]},
            {"role": "assistant", "content": "Done"},
            {"role": "user", "content": "A reminder"},
        ],
        "tools": [{"type": "function", "function": read}],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "max_tokens": 9,
        "stop": ["END"],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "temperature": 0,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    assert_eq!(chat_of(Messages, claude_code("1", 6)), expected);
    assert_eq!(chat_of(Messages, claude_code("1", 5))["continue_final_message"], true);
    let efforts =
        ["low", "max"].map(|it| chat_of(Messages, json!({"output_config": {"effort": it}})));
    assert_eq!(efforts.map(|chat| chat["reasoning_effort"].clone()), ["low", "high"]);
}

#[test]
fn each_turns_chat_begins_with_the_last_ones() {
    let chats = [2, 4, 6].map(|turns| chat_of(Messages, claude_code(&turns.to_string(), turns)));
    for pair in chats.windows(2) {
        let [earlier, later] = [0, 1].map(|at| pair[at]["messages"].as_array().unwrap());
        assert!(later.len() > earlier.len() && later.starts_with(earlier));
    }
    let [first, second] = ["1", "2"].map(|it| translate(Messages, claude_code(it, 6)).unwrap());
    assert_eq!((first.body, first.shape), (second.body, second.shape));
    assert_ne!(translate(Messages, claude_code("1", 2)).unwrap().shape, first.shape);
}

fn codex_tools() -> Value {
    json!([
        {"type": "function", "name": "run", "strict": true, "parameters": {}},
        {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: x"}},
        {"type": "namespace", "name": "user", "description": "People", "tools": [
            {"type": "function", "name": "ask", "description": "Asks", "parameters": {}},
        ]},
        {"type": "web_search", "external_web_access": false},
    ])
}

#[test]
fn a_responses_request_becomes_a_chat() {
    let chat = chat_of(
        Responses,
        json!({
            "instructions": "Rules",
            "input": [
                {"role": "developer", "content": [{"type": "input_text", "text": "More"}]},
                {"role": "user", "content": "Fix it"},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
                {"type": "function_call", "id": "x", "call_id": "a", "namespace": "user", "name": "ask", "arguments": "{\"q\": 1}"},
                {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+ \"a\"\n"},
                {"type": "function_call_output", "call_id": "a", "output": "Yes"},
                {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Done"}]},
            ],
            "tools": codex_tools(),
            "tool_choice": {"type": "custom", "name": "patch"},
            "reasoning": {"effort": "low", "summary": "auto"},
            "text": {"format": {"type": "json_object"}},
            "max_output_tokens": 9,
            "store": false,
            "include": ["reasoning.encrypted_content"],
            "client_metadata": {"turn_id": "1"},
        }),
    );
    let input = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    let functions = [
        json!({"name": "run", "parameters": {}, "strict": true}),
        json!({"name": "patch", "description": "The input must match this lark grammar:\nstart: x", "parameters": input}),
        json!({"name": "user__ask", "description": "People\n\nAsks", "parameters": {}}),
    ];
    let calls =
        [call("a", "user__ask", "{\"q\": 1}"), call("b", "patch", r#"{"input":"+ \"a\"\n"}"#)];
    let expected = json!({
        "model": "m",
        "messages": [
            {"role": "system", "content": "Rules\nMore"},
            {"role": "user", "content": "Fix it"},
            {"role": "assistant", "content": "", "reasoning": "Hm", "reasoning_content": "Hm", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "Yes"},
            {"role": "tool", "tool_call_id": "b", "content": "Done"},
        ],
        "tools": functions.map(|function| json!({"type": "function", "function": function})),
        "tool_choice": {"type": "function", "function": {"name": "patch"}},
        "reasoning_effort": "low",
        "response_format": {"type": "json_object"},
        "max_tokens": 9,
    });
    assert_eq!(chat, expected);
}

#[test]
fn what_cannot_be_carried_is_named() {
    let says =
        |block: Value| json!({"messages": [{"role": "user", "content": [text("a"), block]}]});
    let twice = json!([{"type": "function", "name": "f"}, {"type": "custom", "name": "f"}]);
    for (api, request, start) in [
        (Messages, json!({"mcp_servers": [{}]}), "mcp_servers has no"),
        (Messages, json!({"max_tokens": -1}), "max_tokens must be a count"),
        (Messages, json!({"n": 2}), "n has no"),
        (Messages, json!({"tools": [{"type": "bash_20250124"}]}), "tools[0].type is \"bash_2"),
        (Messages, json!({"output_config": {"task_budget": 1}}), "output_config.task_budget"),
        (Messages, json!({"messages": [{"role": "tool"}]}), "messages[0].role is \"tool\""),
        (Messages, says(json!({"type": "text"})), "messages[0].content[1].text must be a string"),
        (
            Messages,
            says(json!({"type": "document", "source": {"type": "base64"}})),
            "messages[0].content[1].source.type is \"base64\"",
        ),
        (Responses, json!({"previous_response_id": "r"}), "previous_response_id has no"),
        (Responses, json!({"conversation": "c"}), "conversation has no"),
        (Responses, json!({"top_logprobs": 2}), "top_logprobs has no"),
        (Responses, json!({"tools": [{"type": "web_search"}]}), "tools[0].type is \"web_search\""),
        (Responses, json!({"tools": codex_tools()}), "tools[3].type is \"web_search\""),
        (Responses, json!({"tools": twice}), "tools[1].name is that of an earlier tool"),
        (Responses, json!({"tool_choice": {"type": "allowed_tools"}}), "tool_choice.type is"),
        (Responses, json!({"input": [{"type": "item_reference"}]}), "input[0].type is \"item_r"),
        (Responses, json!({"input": 3}), "input must be an array"),
    ] {
        let error = translate(api, request).err().unwrap();
        assert!(error.starts_with(start), "{error}");
    }
}

fn encoder(api: Endpoint) -> Encoder {
    let request = match api {
        Messages => json!({"stop_sequences": ["END"]}),
        _ => json!({"tools": codex_tools(), "client_metadata": {"turn_id": "1"}}),
    };
    translate(api, request).unwrap().encoder
}

fn chunk(delta: Value) -> String {
    format!("data: {}\n\n", json!({"model": "own", "choices": [{"delta": delta}]}))
}

fn fragment(index: usize, name: Option<&str>, arguments: &str) -> String {
    let function = json!({"name": name, "arguments": arguments});
    chunk(json!({"tool_calls": [{"index": index, "id": name.map(|_| "0"), "function": function}]}))
}

fn usage() -> Value {
    json!({"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}})
}

fn ending(choice: Value) -> String {
    let usage = json!({"choices": [], "usage": usage()});
    format!("data: {}\n\ndata: {usage}\n\ndata: [DONE]\n\n", json!({"choices": [choice]}))
}

fn events_of(api: Endpoint, pieces: &[&[u8]]) -> (Vec<Value>, StreamEnd) {
    let mut observer = StreamObserver::new(&StreamOptions {
        endpoint: Endpoint::Chat,
        public_model: "public",
        keep_usage: true,
        choices: 1,
        max_event_bytes: usize::MAX,
        cut_count: None,
    });
    let (mut encoder, mut bytes) = (encoder(api), Vec::new());
    for piece in pieces.iter().map(Some).chain([None]) {
        let passed = match piece {
            Some(piece) => observer.feed(Moment::ORIGIN, Bytes::copy_from_slice(piece)),
            None => observer.close(Moment::ORIGIN),
        };
        bytes.extend(encoder.follow(&mut observer, &passed));
    }
    let events = sse::each_data(&bytes).map(|data| serde_json::from_slice(&data).unwrap());
    (events.collect(), observer.end.unwrap())
}

/// Puts a reply together from its deltas as a client does, and checks the order of its events.
fn accumulate(events: &[Value]) -> Value {
    let (mut blocks, mut is_open, mut text) = (Vec::<Value>::new(), false, String::new());
    for (number, event) in events.iter().enumerate() {
        let kind = event["type"].as_str().unwrap();
        assert!(event.get("sequence_number").is_none_or(|own| *own == number));
        if let Some(block) = event.get("content_block").or(event.get("item")).filter(|_| !is_open) {
            (is_open, text) = (true, String::new());
            blocks.push(block.clone());
        }
        let Some(index) = event.get("index").or(event.get("output_index")) else { continue };
        assert!(is_open && *index == blocks.len() - 1, "{event}");
        let (block, delta) = (blocks.last_mut().unwrap(), &event["delta"]);
        assert!(event.get("item_id").is_none_or(|id| *id == block["id"]));
        let deltas = [delta, &delta["text"], &delta["thinking"], &delta["partial_json"]];
        text.extend(deltas.into_iter().filter_map(Value::as_str));
        if let Some(signature) = delta.get("signature") {
            block["signature"] = signature.clone();
        } else if kind == "content_block_stop" {
            match block["type"].as_str().unwrap().to_owned() {
                kind if kind == "tool_use" => block["input"] = text.parse().unwrap(),
                kind => block[kind] = text.clone().into(),
            }
            is_open = false;
        } else if kind == "response.output_item.done" {
            let item = &event["item"];
            let whole = [&item["content"][0]["text"], &item["arguments"], &item["input"]];
            assert_eq!(whole.into_iter().find_map(Value::as_str), Some(&*text));
            (*block, is_open) = (item.clone(), false);
        }
    }
    let [first, .., ending, last] = events else { panic!("{events:?}") };
    if last["type"] != "message_stop" {
        assert_eq!(last["response"]["output"], json!(blocks));
        return last["response"].clone();
    }
    let mut message = first["message"].as_object().unwrap().clone();
    message.extend(ending["delta"].as_object().unwrap().clone());
    message.extend([("usage".into(), ending["usage"].clone()), ("content".into(), blocks.into())]);
    message.into()
}

fn whole_of(api: Endpoint, choice: Value) -> Result<Value, &'static str> {
    let chat = json!({"choices": [choice], "usage": usage()}).to_string();
    encoder(api).whole(chat.as_bytes(), false).map(|body| serde_json::from_slice(&body).unwrap())
}

#[test]
fn any_split_of_a_stream_gives_the_same_events_and_they_add_up_to_the_whole_reply() {
    let mut rng = fastrand::Rng::with_seed(22);
    for _ in 0..60 {
        let (mut stream, mut message) = (chunk(json!({"role": "assistant"})), json!({}));
        for key in ["reasoning", "content"] {
            let words = ["a", " word", "é", "\"", "\\", "\n\n", "😀", ""];
            let texts: Vec<_> = (0..rng.usize(..5)).map(|_| rng.choice(words).unwrap()).collect();
            stream.extend(texts.iter().map(|text| chunk(json!({key: text}))));
            message[key] = texts.concat().into();
        }
        let names = ["run", "patch", "user__ask"];
        let calls = (0..rng.usize(..4)).map(|_| {
            let arguments = rng.choice(["", "{}", r#"{"input":"a \"b\"\n}"}"#]).unwrap();
            (rng.choice(names).unwrap(), arguments)
        });
        let calls: Vec<_> = calls.collect();
        message["tool_calls"] = calls.iter().map(|(name, text)| call("0", name, text)).collect();
        // The calls begin in order, and their arguments are interleaved.
        let mut left = Vec::new();
        while left.len() < calls.len() || left.iter().any(|rest: &&str| !rest.is_empty()) {
            match rng.usize(..=left.len()) {
                at if at < left.len() => {
                    let piece;
                    (piece, left[at]) = left[at].split_at(rng.usize(..=left[at].len()));
                    stream += &fragment(at, None, piece);
                }
                at if at < calls.len() => {
                    stream += &fragment(at, Some(calls[at].0), "");
                    left.push(calls[at].1);
                }
                _ => {}
            }
        }
        stream += &ending(json!({"finish_reason": "stop"}));
        let (mut rest, mut pieces) = (stream.as_bytes(), Vec::new());
        while !rest.is_empty() {
            pieces.push(rest.split_off(..rng.usize(1..=rest.len().min(200))).unwrap());
        }
        for api in [Messages, Responses] {
            let (events, end) = events_of(api, &[stream.as_bytes()]);
            assert_eq!(events_of(api, &pieces), (events.clone(), end));
            let choice = json!({"message": message, "finish_reason": "stop"});
            assert_eq!(accumulate(&events), whole_of(api, choice).unwrap(), "{stream}");
        }
    }
}

#[test]
fn a_reply_has_its_apis_blocks_and_usage() {
    let calls = [call("call_0001", "patch", r#"{"input":"+"}"#), call("0", "user__ask", "")];
    let message = json!({"reasoning_content": "Hm", "content": "Hi", "tool_calls": calls});
    let choice = json!({"message": message, "finish_reason": "stop"});
    let own_id = format!("call_{:025x}", 3);

    let message = whole_of(Messages, choice.clone()).unwrap();
    let content = json!([
        {"type": "thinking", "thinking": "Hm", "signature": "unsigned"},
        text("Hi"),
        {"type": "tool_use", "id": "call_0001", "name": "patch", "input": {"input": "+"}},
        {"type": "tool_use", "id": own_id, "name": "user__ask", "input": {}},
    ]);
    let usage = json!({"input_tokens": 5, "cache_read_input_tokens": 4, "output_tokens": 3});
    let found = ["model", "content", "usage", "stop_reason"].map(|key| message[key].clone());
    assert_eq!(found, [json!("public"), content, usage, json!("tool_use")]);

    let response = whole_of(Responses, choice).unwrap();
    for (pointer, value) in [
        ("/output/0/content", json!([{"type": "reasoning_text", "text": "Hm"}])),
        ("/output/1/content/0/text", json!("Hi")),
        ("/output/2/type", json!("custom_tool_call")),
        ("/output/2/input", json!("+")),
        ("/output/3/namespace", json!("user")),
        ("/output/3/name", json!("ask")),
        ("/output/3/call_id", json!(own_id)),
        ("/usage/input_tokens", json!(9)),
        ("/usage/input_tokens_details/cached_tokens", json!(4)),
        ("/usage/total_tokens", json!(12)),
        ("/store", json!(false)),
        ("/tools", codex_tools()),
    ] {
        assert_eq!(response.pointer(pointer), Some(&value), "{pointer}");
    }
}

#[test]
fn a_reply_says_why_it_stopped() {
    let cut = json!({"tool_calls": [call("0", "run", "{\"a\":")]});
    let refusal = json!({"refusal": "No"});
    for (choice, stop_reason, status) in [
        (json!({"finish_reason": "stop", "stop_reason": 2}), "end_turn", "completed"),
        (json!({"finish_reason": "stop", "stop_reason": "END"}), "stop_sequence", "completed"),
        (json!({"finish_reason": "stop", "message": refusal}), "refusal", "completed"),
        (json!({"finish_reason": "content_filter"}), "refusal", "incomplete"),
        (json!({"finish_reason": "length", "message": cut}), "max_tokens", "incomplete"),
    ] {
        assert_eq!(whole_of(Messages, choice.clone()).unwrap()["stop_reason"], stop_reason);
        assert_eq!(whole_of(Responses, choice).unwrap()["status"], status);
    }
    let broken = whole_of(Messages, json!({"finish_reason": "tool_calls", "message": cut}));
    assert_eq!(broken, Err("sent a tool call whose arguments are not a JSON object"));
}

#[test]
fn calls_that_share_an_index_stay_apart() {
    let stream =
        fragment(0, Some("run"), "{}").repeat(2) + &ending(json!({"finish_reason": "stop"}));
    let message = accumulate(&events_of(Messages, &[stream.as_bytes()]).0);
    let [first, second] = &message["content"].as_array().unwrap()[..] else { panic!("{message}") };
    assert_ne!(first["id"], second["id"]);
}

#[test]
fn a_stream_that_cannot_be_translated_never_looks_whole() {
    let two_calls = fragment(0, Some("run"), "{}") + &fragment(1, Some("run"), "{}");
    for (events, fault) in [
        (chunk(json!({"content": [text("a")]})), "sent content that is not text"),
        (fragment(0, None, "{}"), "sent a tool call without a name"),
        (two_calls + &fragment(0, None, "x"), "sent more arguments for a finished tool call"),
        (chunk(json!({"content": "a".repeat(5000)})), "sent a reply over limits.max_reply"),
    ] {
        let stream = events + &ending(json!({"finish_reason": "stop"}));
        let (events, end) = events_of(Messages, &[stream.as_bytes()]);
        assert_eq!(end, StreamEnd::Untranslatable(fault));
        assert!(events.iter().all(|event| event["type"] != "message_delta"));
    }
}
