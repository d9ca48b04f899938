//! The gateway's own refusals. 401, 403 and 504 are with the features that give them.

use crate::support::*;

#[test]
fn malformed_requests_reach_no_backend() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let twice = r#"{"model":"smollm2","messages":[],"model":"other"}"#;
    let bodies =
        ["", "{", "[]", "{}", r#"{"model":"smollm2"}"#, r#"{"model":1,"messages":[]}"#, twice];
    let others = [chat("Hi").with("stream", "yes"), chat("Hi").header("content-encoding", "gzip")];
    for request in bodies.map(|body| Request::post(CHAT, body)).iter().chain(&others) {
        gateway.call(request).assert_error(400, "invalid_request");
    }
    assert!(mocks[0].posts().is_empty());
    assert_eq!(gateway.column("verdict", 9), Value::from(["excluded"; 9]));
}

#[test]
fn odd_values_that_only_an_engine_can_judge_are_forwarded() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let deep =
        format!(r#"{{"model":"smollm2","messages":{}{}}}"#, "[".repeat(100), "]".repeat(100));
    for request in [
        Request::post(CHAT, deep),
        Request::post(
            CHAT,
            r#"{"model":"smollm2","messages":[{"role":"user","content":"\ud83d"}]}"#,
        ),
        chat("").with("messages", json!([null, 1, {"content": [{}, 2]}])),
        chat("").with("messages", json!([])),
        chat("Hi").with("max_tokens", u32::MAX).with("n", u32::MAX),
        chat("Hi").with("max_tokens", -1).with("n", 0),
        completion(json!([[], [u64::MAX], ""])),
    ] {
        gateway.call(&request).served_by();
        assert_eq!(mocks[0].posts().pop().unwrap().body, request.body);
    }
}

#[test]
fn unknown_models_and_routes_say_what_there_is() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    for request in [chat("Hi").with("model", "gpt-4"), Request::get("/v1/models/gpt-4")] {
        let reply = gateway.call(&request);
        reply.assert_error(404, "model_not_found");
        assert_has(&reply.body, MODEL);
    }
    for request in [Request::get("/"), Request::get(CHAT), Request::post("/v1/files", "{}")] {
        gateway.call(&request).assert_error(404, "not_found");
    }
    for request in [Request::get("/nothing"), Request::post("/metrics", "")] {
        gateway.call_admin(&request).assert_error(404, "not_found");
    }
}

#[test]
fn a_body_is_bounded_in_size_and_in_time() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits = { max_body = \"1kB\", client_timeout = \"1s\" }");
    let chunked = Request::post(CHAT, format!("800\r\n{}\r\n0\r\n\r\n", " ".repeat(0x800)));
    for request in [
        chat(&"x".repeat(4_000_000)),
        chunked.header("transfer-encoding", "chunked"),
        Request::post(CHAT, "").header("content-length", "5000").header("expect", "100-continue"),
    ] {
        gateway.call(&request).assert_error(413, "request_too_large");
    }
    gateway.call(&chat("Hi").header("content-length", "500")).assert_error(408, "request_timeout");
}

#[test]
fn a_full_queue_refuses_at_once() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "backends.a.slots = 1\nlimits.max_queue = 1");
    let _gate = Gate::on(&mocks);
    let _held = [(); 2].map(|()| gateway.open(&chat("Hi")));
    gateway.wait_for_metric("queued_requests", 1);
    let reply = gateway.call(&chat("Hi"));
    reply.assert_error(503, "overloaded");
    assert_has(&reply.body, "limits.max_queue");
    assert_eq!(gateway.column("outcome", 1), json!(["rejected"]));
}

#[test]
fn a_backends_refusal_of_its_key_or_oversized_reply_is_a_502() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "limits.max_reply = \"1kB\"");
    mocks[0].answer(|call| call.reply(401, r#"{"error":{"message":"sk-backend is wrong"}}"#));
    let reply = gateway.call(&chat("Hi"));
    reply.assert_error(502, "backend_error");
    assert!(reply.body.contains("api_key") && !reply.body.contains("sk-backend"), "{reply:?}");
    mocks[0].answer(|call| call.reply(200, &json!({"text": "x".repeat(2000)}).to_string()));
    gateway.call(&chat("Hi")).assert_error(502, "backend_error");
}

#[test]
fn a_request_id_that_is_not_a_plain_token_is_replaced() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let ids = ["two words", &"a".repeat(129)].map(|given| {
        let reply = gateway.call(&chat("Hi").header("x-request-id", given));
        reply.head.header("x-request-id").unwrap().to_owned()
    });
    assert!(ids[0] != ids[1] && ids.iter().all(|id| id.starts_with("req_")), "{ids:?}");
    assert_eq!(gateway.column("id", 2), json!(ids));
}

#[test]
fn a_compressed_reply_and_a_redirect_are_named_for_what_they_are() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    for (header, status, told) in [
        ("content-encoding: gzip\r\n", 200, "compressed its reply with gzip"),
        (
            "location: https://llm.example/v1?key=secret\r\n",
            301,
            "redirect to https://llm.example/v1;",
        ),
    ] {
        mocks[0].answer(move |call| call.reply_with(header, status, "?"));
        let reply = gateway.call(&chat("Hi").header("accept-encoding", "gzip"));
        reply.assert_error(502, "backend_error");
        assert_has(&reply.body, told);
        gateway.process.wait_for(told);
    }
    assert_eq!(mocks[0].posts()[0].head.header("accept-encoding"), Some("identity"));
}
