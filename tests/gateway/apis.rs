//! Messages and Responses get what chat gets: routing, failover, caps and timings.

use crate::support::*;

/// A captured stream, cut before its first token and after it.
fn in_three(file: &str) -> [String; 3] {
    let sent = capture(file);
    let events: Vec<_> = sent.split_inclusive("\n\n").collect();
    let first = events.iter().position(|event| event.contains("\"Hello\"")).unwrap();
    [events[..first].concat(), events[first].into(), events[first + 1..].concat()]
}

fn both_streams() -> [(Request, [String; 3]); 2] {
    [(message("Hi"), "vllm/messages.sse"), (response("Hi"), "vllm/responses.sse")]
        .map(|(request, file)| (request.with("stream", true), in_three(file)))
}

#[track_caller]
fn assert_anthropic_error(reply: &Reply, status: u16, code: &str, kind: &str) {
    reply.assert_error(status, code);
    assert_eq!([&reply.json()["type"], &reply.json()["error"]["type"]], ["error", kind]);
}

#[test]
fn each_engines_replies_change_only_in_the_model_name_and_are_counted() {
    for (face, engine, prompt_tokens) in
        [(Face::Vllm, "vllm", 33), (Face::LlamaCpp, "llamacpp", 33), (Face::Ollama, "ollama", 12)]
    {
        let mocks = [Mock::new("a", face)];
        let gateway = Gateway::over(&mocks, "models.public.backends.a = \"smollm2\"");
        let gate = Gate::on(&mocks);
        for (api, request) in [("messages", message("Hi")), ("responses", response("Hi"))] {
            for (kind, streams) in [("json", false), ("sse", true)] {
                let request = request.clone().with("stream", streams);
                let mut client = gateway.open(&request.clone().with("model", "public"));
                let (call, sent) = (gate.next(), capture(&format!("{engine}/{api}.{kind}")));
                assert_eq!(call.seen.path(), format!("/v1/{api}"));
                assert_eq!(call.seen.body, request.body);
                if streams {
                    call.replay(&sent)
                } else {
                    call.reply(200, &sent)
                }
                let expected = sent.replace(r#""model":"smollm2""#, r#""model":"public""#);
                assert_eq!(client.finish().body, expected, "{engine} {api} {kind}");
            }
        }
        for (record, api) in gateway.records(4).chunks(2).zip(["messages", "responses"]) {
            for record in record {
                let columns = ["endpoint", "outcome", "prompt_tokens", "output_tokens"];
                let found = Value::from_iter(columns.map(|name| record[name].clone()));
                assert_eq!(found, json!([api, "ok", prompt_tokens, 4]), "{engine}");
            }
        }
    }
}

#[test]
fn the_opening_events_are_no_token_so_ttft_and_failover_run_past_them() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    for (request, [opening, first, rest]) in both_streams() {
        let mut client = gateway.open(&request);
        gate.next().replay(&opening);
        let mut call = gate.next();
        call.begin(&opening);
        pause(100);
        call.send(&first);
        client.read_until("Hello");
        pause(60);
        call.send(&rest);
        call.end();
        assert_eq!(client.finish().body, [opening, first, rest].concat());
    }
    for record in gateway.records(2) {
        let [ttft, tpot] = ["ttft_us", "tpot_us"].map(|name| record[name].as_u64().unwrap());
        assert!(ttft >= 100_000 && tpot >= 10_000 && record["attempts"] == 2, "{record}");
    }
}

#[test]
fn a_stream_that_stops_short_ends_in_a_named_error_event() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    for (request, [opening, first, _]) in both_streams() {
        let mut client = gateway.open(&request);
        gate.next().replay(&format!("{opening}{first}"));
        let body = client.finish().body;
        let data = body.strip_prefix(&format!("{opening}{first}event: error\ndata: ")).unwrap();
        let event: Value = serde_json::from_str(data.lines().next().unwrap()).unwrap();
        assert_eq!([&event["type"], &event["error"]["code"]], ["error", "backend_error"]);
    }
    assert_eq!(gateway.column("outcome", 2), json!(["error", "error"]));
}

#[test]
fn one_cap_covers_every_api_and_anthropics_clients_get_errors_in_their_shape() {
    let mocks = Mock::fleet(["a"]);
    let config = "tenants.t = { keys = ['k'], max_concurrency = 1, max_queue = 0 }";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let keyed = |request: Request| request.header("x-api-key", "k");
    let count = Request::post("/v1/messages/count_tokens", message("Hi").body);

    let (mut running, call) = (gateway.open(&keyed(message("Hi"))), gate.next());
    for request in [message("Hi"), count.clone()] {
        let reply = gateway.call(&request);
        assert_anthropic_error(&reply, 401, "invalid_api_key", "authentication_error");
        let reply = gateway.call(&keyed(request.clone().with("model", "claude")));
        assert_anthropic_error(&reply, 404, "model_not_found", "not_found_error");
        let reply = gateway.call(&keyed(request.with("model", 1)));
        assert_anthropic_error(&reply, 400, "invalid_request", "invalid_request_error");
    }
    let reply = gateway.call(&keyed(message("Hi")));
    assert_anthropic_error(&reply, 429, "concurrency_limit_exceeded", "rate_limit_error");
    for request in [chat("Hi"), response("Hi")] {
        gateway.call(&keyed(request)).assert_error(429, "concurrency_limit_exceeded");
    }
    call.reply(503, "{}");
    assert_anthropic_error(&running.finish(), 503, "overloaded", "overloaded_error");

    gateway.wait_for_metric("tenant_in_flight", 0);
    let mut client = gateway.open(&keyed(count).header("anthropic-version", "2023-06-01"));
    let call = gate.next();
    assert_eq!(call.seen.head.header("anthropic-version"), Some("2023-06-01"));
    call.reply(200, r#"{"input_tokens":9}"#);
    assert_eq!(client.finish().json(), json!({"input_tokens": 9}));
}

#[test]
fn a_stream_of_several_choices_is_whole_only_when_all_have_finished() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let choice = |index| {
        let choice = json!({"index": index, "delta": {"content": "Hi"}, "finish_reason": "stop"});
        format!("data: {}\n\n", json!({"choices": [choice]}))
    };
    let replay = |events: &str| {
        let mut client = gateway.open(&stream("Hi").with("n", 2));
        gate.next().replay(events);
        client.finish()
    };
    let whole = choice(1) + &choice(0);
    assert_eq!(replay(&(whole.clone() + USAGE + DONE)).body, whole + DONE);
    assert_eq!(replay(&choice(0)).error_event()["code"], "backend_error");
    assert_eq!(gateway.column("outcome", 2), json!(["ok", "error"]));
    // Replies that each came in one chunk give no time for one token.
    assert_eq!(gateway.records(2)[0]["tpot_us"], Value::Null);
}

#[test]
fn a_silence_in_mid_stream_is_filled_with_comments_between_whole_events() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, "limits.keep_alive = '20ms'"), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    let (mut call, second, comment) = (gate.next(), token("two"), ": keep-alive\n\n");
    call.begin(&(token("one") + &second[..20]));
    client.read_until(&(token("one") + comment + comment));
    call.send(&second[20..]);
    call.finish();
    let reply = client.finish();
    assert_eq!(reply.head.header("x-accel-buffering"), Some("no"));
    assert_eq!(reply.body.replace(comment, ""), token("one") + &second + FINISH + DONE);
}
