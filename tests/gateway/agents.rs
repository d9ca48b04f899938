//! What coding agents and chat UIs rely on.

use crate::support::*;

const CREATED: &str = "data: {\"type\":\"response.created\",\"response\":{\"id\":\"resp_1\"}}\n\n";
const TEXT: &str = "data: {\"type\":\"response.output_text.delta\",\"delta\":\"one\"}\n\n";

fn count_tokens(text: &str) -> Request {
    Request::post("/v1/messages/count_tokens", chat(text).body)
}

fn conversations(gateway: &Gateway, requests: &[Request]) -> Vec<Value> {
    requests.iter().for_each(|request| drop(gateway.call(request)));
    gateway.column("conversation", requests.len()).as_array().unwrap().clone()
}

#[test]
fn a_conversation_is_named_by_any_known_header_and_then_by_its_cache_key() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let headers = [
        "x-session-id",
        "x-claude-code-session-id",
        "session-id",
        "session_id",
        "x-session-affinity",
        "x-openwebui-chat-id",
    ];
    let named = |name| chat(name).header(name, "one").with("prompt_cache_key", "other");
    let mut requests = headers.map(named).to_vec();
    requests.extend(["one", "two"].map(|key| chat("Hi").with("prompt_cache_key", key)));
    let seen = conversations(&gateway, &requests);
    assert!(seen[..7].iter().all(|it| *it == seen[0]) && seen[7] != seen[0], "{seen:?}");
}

#[test]
fn claude_codes_billing_block_is_no_part_of_the_prefix() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let turn = |(cch, system): (&str, &str)| {
        let billing = format!("x-anthropic-billing-header: cc_version=2.1; cch={cch};");
        message("Hi").with("system", json!([{"text": billing}, {"text": system}]))
    };
    let seen = conversations(&gateway, &[("1", "s"), ("2", "s"), ("2", "other")].map(turn));
    assert!(seen[0] == seen[1] && seen[1] != seen[2], "{seen:?}");
    assert_has(&mocks[0].posts()[1].body, "cch=2");
}

#[test]
fn keep_alives_are_events_unless_an_sdk_would_raise_on_one() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, "limits.keep_alive = '50ms'"), Gate::on(&mocks));
    let event = "event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n";
    // A call that was dropped would be retried, and the retry taken for the next request.
    let mut calls = Vec::new();
    for (request, filler) in
        [(message("Hi"), "event: ping\ndata: {\"type\":\"ping\"}\n\n"), (response("Hi"), event)]
    {
        let mut client = gateway.open(&request.with("stream", true));
        calls.push(gate.next());
        client.read_until(&filler.repeat(2));
    }
    let from_sdk = response("Hi").with("stream", true).header("x-stainless-lang", "js");
    let (mut client, mut call) = (gateway.open(&from_sdk), gate.next());
    client.read_until(": keep-alive\n\n");
    call.begin(&[CREATED, TEXT].concat());
    client.read_until(&format!(": keep-alive\n\n{CREATED}{TEXT}{event}"));
}

#[test]
fn a_broken_responses_stream_ends_in_an_error_and_a_failed_response() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, "limits.keep_alive = '50ms'"), Gate::on(&mocks));
    let failure = |body: &str| {
        let (before, data) = body.split_once("event: response.failed\ndata: ").unwrap();
        assert_has(before, "event: error\n");
        serde_json::from_str::<Value>(data).unwrap()["response"].clone()
    };
    let mut client = gateway.open(&response("Hi").with("stream", true));
    gate.next().replay(&[CREATED, TEXT].concat());
    let failed = failure(&client.finish().body);
    assert_eq!(json!([failed["id"], failed["error"]["code"]]), json!(["resp_1", "backend_error"]));

    let mut client = gateway.open(&response("Hi").with("stream", true));
    client.head();
    gate.next().reply_with("retry-after: 7\r\n", 429, "{}");
    let error = failure(&client.finish().body)["error"].clone();
    assert_eq!(error["code"], "rate_limit_exceeded");
    assert_has(error["message"].as_str().unwrap(), "try again in 7s");
}

#[test]
fn claude_code_is_never_told_to_wait_longer_than_it_will() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| call.reply_with("retry-after: 90\r\n", 429, "{}"));
    let wait = |request| gateway.call(&request).head.header("retry-after").unwrap().to_owned();
    assert_eq!([wait(message("Hi")), wait(chat("Hi"))], ["60", "90"]);
}

#[test]
fn counting_tokens_waits_for_no_slot_and_no_cap() {
    let mocks = Mock::fleet(["a"]);
    let config = "backends.a.slots = 1\ntenants.t = { keys = ['k'], max_concurrency = 1, requests_per_minute = 2 }";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let (_running, _call) = (gateway.open(&chat("Hi").key("k")), gate.next());
    let mut client = gateway.open(&count_tokens("Hi").key("k"));
    gate.next().reply(200, r#"{"input_tokens":31}"#);
    assert_eq!(client.finish().json(), json!({"input_tokens": 31}));
    gateway.call(&count_tokens("Hi").key("k")).assert_error(429, "rate_limit_exceeded");
}

#[test]
fn the_gateway_counts_when_no_engine_does() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[0].answer(|call| call.reply(404, "404 page not found"));
    mocks[1].answer(|call| call.reply(200, r#"{"error":"Unexpected endpoint or method."}"#));
    let gateway = Gateway::over(&mocks, "");
    for _ in 0..4 {
        let counted = gateway.call(&count_tokens(&words(0, 1000))).json()["input_tokens"].as_u64();
        assert!((900..1200).contains(&counted.unwrap()), "{counted:?}");
    }
    assert_eq!(mocks.each_ref().map(|mock| mock.posts().len()), [1, 1]);
}

#[test]
fn a_custom_tool_calls_input_is_counted() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let item = json!({"type": "custom_tool_call", "name": "apply_patch", "input": words(0, 1000)});
    gateway.call(&response("").with("input", json!([item])));
    assert!(gateway.records(1)[0]["prompt_tokens"].as_u64().unwrap() > 900);
}

#[test]
fn the_list_of_models_suits_anthropics_sdk_too() {
    let gateway = Gateway::over(&Mock::fleet(["a"]), "");
    let list = gateway.call(&Request::get("/v1/models")).json();
    let model = &list["data"][0];
    assert_eq!(
        json!([list["has_more"], list["last_id"], model["type"], model["display_name"]]),
        json!([false, MODEL, "model", MODEL])
    );
    assert!(model["created_at"].as_str().unwrap().ends_with('Z'));
}
