//! Bytes pass through, but for the splices.

use crate::support::*;

const ALIAS: &str = "models.public.backends = { a = \"smollm2\", b = \"smollm2\" }";

/// Odd spacing, order, escapes and numbers: whatever re-encoding would tidy.
fn untidy(model_and_more: &str, text: &str) -> String {
    format!(
        "{{ \"zeta\" : {{\"b\":1.50,\"a\":[1e3, \"\\u00e9\\/\"],\"model\":\"public\"}},\r\n\t\"stream\":true,\
         \"model\":  {model_and_more} ,\"messages\":[{{\"content\":\"{text}\",\"role\":\"user\"}}],\
         \"chat_template_kwargs\":{{\"seed\":123456789012345678901234567890}} }}\n"
    )
}

#[test]
fn bodies_of_any_size_arrive_with_only_the_splices_on_a_retry_too() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ALIAS), Gate::on(&mocks));
    for size in [10, 33_000, 65_600, 20_000_000] {
        let text = "x".repeat(size);
        let mut client = gateway.open(&Request::post(CHAT, untidy("\"public\"", &text)));
        let expected = untidy(r#""smollm2","stream_options":{"include_usage":true}"#, &text);
        let first = gate.next();
        assert!(first.seen.body == expected, "changed at {size} bytes");
        first.reply(503, "{}");
        let second = gate.next();
        assert!(second.seen.body == expected, "changed on the retry at {size} bytes");
        second.ok();
        client.finish().served_by();
    }
}

#[test]
fn a_chunked_request_that_needs_no_splice_is_untouched() {
    let mocks = Mock::fleet(["a"]);
    let body = untidy("\"smollm2\"", "é").replace("true", "false");
    let (start, end) = body.split_at(20);
    let chunks = format!("14\r\n{start}\r\n{:x}\r\n{end}\r\n0\r\n\r\n", end.len());
    let request = Request::post(CHAT, chunks).header("transfer-encoding", "chunked");
    Gateway::over(&mocks, "").call(&request).served_by();
    assert_eq!(mocks[0].posts()[0].body, body);
}

#[test]
fn each_engines_replies_change_only_in_the_model_name_and_the_unasked_usage() {
    for (face, engine) in
        [(Face::Vllm, "vllm"), (Face::LlamaCpp, "llamacpp"), (Face::Ollama, "ollama")]
    {
        let mocks = [Mock::new("a", face)];
        let gateway = Gateway::over(&mocks, "models.public.backends.a = \"smollm2\"");
        let asks_usage = |request: Request| {
            request.with("stream", true).with("stream_options", json!({"include_usage": true}))
        };
        for (file, request, keeps_usage) in [
            ("chat.json", chat("Hi"), true),
            ("chat.sse", stream("Hi"), false),
            ("chat.sse", asks_usage(chat("Hi")), true),
            ("completions.sse", asks_usage(completion(json!("Hi"))), true),
        ] {
            let sent = capture(&format!("{engine}/{file}"));
            let renamed = sent.replace(r#""model":"smollm2""#, r#""model":"public""#);
            let events = renamed.split_inclusive("\n\n");
            let expected: String =
                events.filter(|it| keeps_usage || !it.contains("\"usage\"")).collect();
            mocks[0].answer(move |call| match file {
                "chat.json" => call.reply(200, &sent),
                _ => call.replay(&sent),
            });
            assert_eq!(
                gateway.call(&request.with("model", "public")).body,
                expected,
                "{engine} {file}"
            );
        }
        assert!(mocks[0].posts().iter().all(|seen| seen.json()["model"] == MODEL));
        assert_eq!(gateway.column("output_tokens", 4), json!([8, 3, 3, 3]));
        assert_eq!(gateway.column("output_tokens_estimated", 4), json!([0, 0, 0, 0]));
        assert_eq!(gateway.records(4)[0]["engine"], engine);
    }
}

#[test]
fn only_ollama_gets_the_output_limit_under_its_older_name() {
    for (face, max_tokens) in [(Face::Ollama, json!(7)), (Face::Vllm, Value::Null)] {
        let mocks = [Mock::new("a", face)];
        Gateway::over(&mocks, "").call(&chat("Hi").with("max_completion_tokens", 7)).served_by();
        assert_eq!(mocks[0].posts()[0].json()["max_tokens"], max_tokens);
    }
}

#[test]
fn keys_and_hop_by_hop_headers_stop_at_the_gateway() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "allowed_origins = [\"https://app.test\"]");
    let dropped = [
        ("authorization", "Bearer sk-client"),
        ("x-api-key", "sk-client"),
        ("api-key", "sk-client"),
        ("cookie", "id=1"),
        ("proxy-authorization", "Basic eDp5"),
        ("origin", "https://app.test"),
        ("accept-encoding", "gzip"),
        ("connection", "keep-alive, x-hop"),
        ("x-hop", "1"),
        ("keep-alive", "timeout=5"),
        ("te", "trailers"),
    ];
    let request =
        dropped.iter().fold(chat("Hi"), |request, (name, value)| request.header(name, value));
    mocks[0].answer(|call| {
        call.reply_with(
            "connection: x-hop\r\nx-hop: 1\r\nx-engine: 2\r\n",
            200,
            r#"{"choices":[]}"#,
        )
    });
    let reply =
        gateway.call(&request.header("traceparent", "00-1").header("x-request-id", "mine-1"));

    let sent = &mocks[0].posts()[0].head;
    for (name, _) in dropped {
        assert_eq!(sent.header(name), (name == "accept-encoding").then_some("identity"), "{name}");
    }
    assert_eq!(sent.header("host"), Some(&*mocks[0].address.to_string()));
    assert_eq!(
        ["traceparent", "x-request-id"].map(|it| sent.header(it)),
        [Some("00-1"), Some("mine-1")]
    );
    let returned = ["x-hop", "x-engine", "x-request-id"].map(|name| reply.head.header(name));
    assert_eq!(returned, [None, Some("2"), Some("mine-1")]);
}
