//! The gateway and the engine agree on what was asked, and only the API is reachable.

use crate::support::*;

#[test]
fn a_key_that_parsers_would_read_differently_reaches_no_backend() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let seconds = [
        r#""model":"other""#,
        r#""Model":"other""#,
        r#""MODEL":"other""#,
        r#""\u006dodel":"other""#,
        r#""stream":false,"stream":true"#,
        r#""max_tokens":1,"max_tokens":9999"#,
        // Go folds the long s and the Kelvin sign to ASCII.
        r#""ſtream":true"#,
        r#""max_to\u212aens":9999"#,
        r#""Previous_Response_Id":"resp_1""#,
    ];
    for path in [CHAT, "/v1/messages", "/v1/responses", "/v1/embeddings", "/v1/audio/speech"] {
        for second in seconds {
            let body = format!(r#"{{"model":"smollm2","messages":[],{second}}}"#);
            gateway.call(&Request::post(path, body)).assert_error(400, "invalid_request");
        }
        let two_documents = chat("Hi").body + r#"{"model":"other"}"#;
        gateway.call(&Request::post(path, two_documents)).assert_error(400, "invalid_request");
    }
    assert!(mocks[0].posts().is_empty());
}

#[test]
fn a_model_spelt_with_escapes_is_still_held_to_the_tenants_list() {
    let mocks = Mock::fleet(["a"]);
    let config =
        "models.open.backends.a = 'other'\ntenants.t = { keys = ['k'], models = ['open'] }";
    let gateway = Gateway::over(&mocks, config);
    for model in
        [r#""\u006dodel":"smollm2""#, r#""model":"\u0073mollm2""#, r#""model":"smollm2:latest""#]
    {
        let request = Request::post(CHAT, format!(r#"{{{model},"messages":[]}}"#));
        gateway.call(&request.key("k")).assert_error(403, "forbidden");
    }
    assert!(mocks[0].posts().is_empty());
}

#[test]
fn no_odd_path_and_no_engines_admin_route_is_forwarded() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let gateway = Gateway::over(&mocks, "");
    let paths = "/sleep /reset_prefix_cache /v1/load_lora_adapter /collective_rpc /api/delete \
        /api/pull /api/chat /slots/0?action=erase /props /metrics /update_weights_from_disk \
        /flush_cache /terminate /invocations /api/reload /api/backends \
        /v1/chat/completions/ //v1/chat/completions /v1//chat/completions /V1/chat/completions \
        /v1/chat/completions/../../../sleep /v1/chat/completions/%2e%2e/%2e%2e/%2e%2e/sleep \
        /v1/chat%2Fcompletions /v1/chat/completions;/sleep /v1/chat/completions%00 \
        /v1/models/../../sleep /v1/models/..%2F..%2Fsleep";
    for path in paths.split(' ') {
        for method in ["GET", "POST", "DELETE"] {
            let mut request = Request::new(method, path).header("x-probe", "1");
            request.body = chat("Hi").body;
            assert_eq!(gateway.call(&request).status, 404, "{method} {path}");
        }
    }
    assert!(mocks[0].seen().iter().all(|seen| seen.head.header("x-probe").is_none()));
}

#[test]
fn neither_the_target_nor_a_header_chooses_where_a_request_goes() {
    let [mock, bystander] = Mock::fleet(["a", "bystander"]);
    let mocks = [mock];
    let gateway = Gateway::over(&mocks, "allowed_hosts = ['*']");
    let dropped = [
        ("x-original-url", "/sleep"),
        ("x-rewrite-url", "/sleep"),
        ("x-http-method-override", "DELETE"),
        ("connection", "upgrade, content-length, content-type, host"),
        ("upgrade", "h2c"),
        ("http2-settings", "AAMAAABk"),
        ("trailer", "x-late"),
    ];
    for target in [format!("{CHAT}?model=other"), bystander.url() + CHAT] {
        let request = Request::post(&target, chat("Hi").body)
            .header("content-type", "application/x-www-form-urlencoded");
        let request = dropped.iter().fold(request, |it, (name, value)| it.header(name, value));
        gateway.call(&request).served_by();
        let seen = mocks[0].posts().pop().unwrap();
        assert_eq!((seen.path(), &seen.body), (CHAT, &request.body));
        assert_eq!(seen.head.header("content-type"), Some("application/json"));
        assert_eq!(seen.head.header("host"), Some(&*mocks[0].address.to_string()));
        assert_eq!(dropped.map(|(name, _)| seen.head.header(name)), [None; 7]);
    }
    assert!(bystander.seen().is_empty());
}

#[test]
fn a_body_with_two_lengths_hides_no_second_request() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, body) = (Gateway::over(&mocks, ""), chat("Hi").body);
    let hidden = "POST /sleep HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n\r\n";
    let sized =
        |body: String| Request::post(CHAT, &body).header("content-length", &body.len().to_string());
    let two_numbers =
        sized(format!("{body}{hidden}")).header("content-length", &body.len().to_string());
    assert_eq!(gateway.call(&two_numbers).status, 400);

    let chunks = sized(format!("{:x}\r\n{body}\r\n0\r\n\r\n{hidden}", body.len()));
    gateway.call(&chunks.header("transfer-encoding", "chunked")).served_by();
    let [seen] = &mocks[0].posts()[..] else { panic!("not one request") };
    assert_eq!((&seen.body, seen.head.header("transfer-encoding")), (&body, None));
}
