//! What is one backend's own moves on, and no backend pays for what a client sent or a model wrote.

use crate::support::*;

fn with_tools(request: Request) -> Request {
    request.with("tools", json!([{"type": "function", "function": {"name": "f"}}]))
}

fn in_turn(mocks: &[Mock], config: &str) -> Gateway {
    Setup { flags: "--policy round-robin", ..Setup::new(mocks, config) }.start()
}

#[test]
fn a_missing_feature_moves_the_request_on_and_is_remembered_for_its_kind_alone() {
    let image = json!([{"role": "user", "content": [{"image_url": {"url": "u"}}]}]);
    for (request, status, refusal) in [
        (with_tools(chat("Hi")), 400, "\"auto\" tool choice requires --enable-auto-tool-choice"),
        (with_tools(stream("Hi")), 400, "registry.ollama.ai/library/m does not support tools"),
        (with_tools(chat("Hi")), 500, "tools param requires --jinja flag"),
        (chat("").with("messages", image), 400, "m is not a multimodal model"),
        (
            chat(&words(0, 3000)),
            400,
            "request (3011 tokens) exceeds the available context size (2048 tokens)",
        ),
    ] {
        let mocks = Mock::fleet(["a", "b"]);
        let gateway = in_turn(&mocks, "");
        let refusal = json!({"error": {"message": refusal}}).to_string();
        mocks[0].answer(move |call| match call.seen.body.contains("plain") {
            true => call.ok(),
            false => call.reply(status, &refusal),
        });
        assert_eq!([0; 6].map(|_| gateway.call(&request).served_by()), ["b"; 6]);
        assert_eq!(mocks[0].posts().len(), 1);
        assert_eq!(gateway.call(&chat("plain")).served_by(), "a");
    }
}

#[test]
fn if_no_backend_has_the_feature_the_client_gets_the_engines_answer() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = in_turn(&mocks, "");
    let refusal = r#"{"error":{"message":"m does not support tools"}}"#;
    mocks.iter().for_each(|mock| mock.answer(move |call| call.reply(400, refusal)));
    let reply = gateway.call(&with_tools(chat("Hi")));
    assert_eq!((reply.status, &*reply.body), (400, refusal));
}

#[test]
fn one_requests_404_does_not_demote_the_route() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = in_turn(&mocks, "");
    mocks[0].answer(|call| match call.seen.body.contains("odd") {
        true => call.reply(404, r#"{"error":{"message":"File with id 'x' not found."}}"#),
        false => call.ok(),
    });
    assert_eq!(gateway.call(&chat("odd")).served_by(), "b");
    assert!([0; 2].map(|_| gateway.call(&chat("Hi")).served_by()).contains(&"a".into()));
}

#[test]
fn a_200_for_a_route_that_the_server_lacks_is_a_404_and_no_fault() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| {
        call.reply(200, r#"{"error":"Unexpected endpoint or method. (POST /v1/rerank)"}"#)
    });
    assert_eq!([0; 4].map(|_| gateway.call(&rerank("q")).status), [404; 4]);
    assert_eq!(gateway.admin_json("/api/backends/a")["state"], "up");
}

#[test]
fn output_that_the_engine_cannot_parse_ejects_nothing() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, "");
    for said in [
        "Failed to parse input at pos 184: <tool_call>",
        "Failed to parse tool call arguments as JSON",
        "error parsing tool call: raw='{'",
    ] {
        let error = json!({"error": {"code": 500, "message": said, "type": "server_error"}});
        mocks[0].answer(move |call| match call.seen.json()["stream"] == true {
            true => call.replay(&format!("{}data: {error}\n\n", token("one"))),
            false => call.reply(500, &error.to_string()),
        });
        for _ in 0..7 {
            assert_eq!(gateway.call(&with_tools(stream("Hi"))).error_event()["message"], said);
            gateway.call(&with_tools(chat("Hi"))).assert_error(502, "backend_error");
        }
    }
    assert_eq!(gateway.admin_json("/api/backends/a")["state"], "up");
}

#[test]
fn ollama_may_be_silent_while_it_writes_a_tool_call() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let config = "limits = { stream_idle_timeout = '100ms', keep_alive = '50ms' }";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let (mut client, mut call) = (gateway.open(&with_tools(stream("Hi"))), gate.next());
    call.begin(&token("one"));
    client.read_until(&": keep-alive\n\n".repeat(6));
    call.finish();
    client.finish().served_by();

    let (mut client, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    assert_eq!(client.finish().error_event()["code"], "backend_timeout");
}

#[test]
fn llamacpps_flat_error_in_a_messages_stream_is_seen() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, "");
    let text = json!({"type": "content_block_delta", "delta": {"text": "one"}});
    let error =
        json!({"code": 500, "message": "Context size has been exceeded.", "type": "server_error"});
    mocks[0].answer(move |call| {
        call.replay(&format!("data: {text}\n\nevent: error\ndata: {error}\n\n"))
    });
    assert_has(&gateway.call(&message("Hi").with("stream", true)).body, "Context size has been");
    gateway.process.wait_for("its shared KV pool overflowed");
}

#[test]
fn an_overflow_is_not_hidden_by_a_longer_backend_that_lacks_something_else() {
    let mocks = Mock::fleet(["a", "b"]);
    let overflow = r#"{"error":{"message":"Too much.","code":"context_length_exceeded"}}"#;
    mocks[0].answer(move |call| call.reply(400, overflow));
    for (status, refusal) in [(400, r#"{"error":"m does not support tools"}"#), (404, "{}")] {
        let gateway = in_turn(&mocks, "backends.a.context = 4096\nbackends.b.context = 8192");
        mocks[1].answer(move |call| call.reply(status, refusal));
        for count in [10, 10, 5000] {
            let reply =
                gateway.call(&message(&words(0, count)).with("tools", json!([{"name": "f"}])));
            reply.assert_error(400, "context_length_exceeded");
        }
    }
}

#[test]
fn an_empty_prompt_never_reaches_lmdeploy() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "backends.a.engine = 'lmdeploy'");
    for prompt in [json!(""), json!(["a", ""]), json!([])] {
        gateway.call(&completion(prompt)).assert_error(400, "invalid_request");
    }
    gateway.call(&completion(json!(["a", " "]))).served_by();
    assert_eq!(mocks[0].posts().len(), 1);
}
