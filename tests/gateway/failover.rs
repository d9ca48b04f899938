//! Until the first token, another backend may make a failure good.

use crate::support::*;

const ERROR: &str = r#"{"error":{"message":"engine died","code":500}}"#;

#[test]
fn every_failure_before_the_first_token_is_hidden_by_another_backend() {
    let cut_short =
        |mut call: Call| assert!(call.write("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{"));
    let reset = |mut call: Call| {
        call.begin(ROLE);
        call.reset();
    };
    let failures: [(Request, fn(Call)); 10] = [
        (chat("Hi"), |call| call.reply(500, ERROR)),
        (chat("Hi"), |call| call.reply(200, ERROR)),
        (chat("Hi"), |call| call.reply(200, "<html>")),
        (chat("Hi"), |call| call.reply(429, ERROR)),
        (chat("Hi"), |call| call.reply(401, ERROR)),
        (chat("Hi"), cut_short),
        (chat("Hi"), Call::hang_up),
        (stream("Hi"), |call| call.replay(&format!("{ROLE}data: {ERROR}\n\n{DONE}"))),
        (stream("Hi"), |call| call.replay(ROLE)),
        (stream("Hi"), reset),
    ];
    for (case, (request, fail)) in failures.into_iter().enumerate() {
        let mocks = Mock::fleet(["a", "b"]);
        let gateway = Gateway::over(&mocks, "");
        mocks[0].answer(fail);
        for _ in 0..2 {
            let reply = gateway.call(&request);
            assert_eq!(reply.served_by(), "b", "case {case}");
            assert!(!reply.body.contains("role") && !reply.body.contains("error"), "case {case}");
        }
        assert!(gateway.metric("failed_attempts_total backend=a") >= 1.0, "case {case}");
        gateway.wait_for_metric("backend_in_flight", 0);
    }
}

#[test]
fn a_silent_backend_is_left_for_another_and_then_the_request_times_out() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "limits.first_token_timeout = \"300ms\"");
    mocks.iter().for_each(|mock| mock.answer(|call| _ = call.is_dropped_by_gateway()));
    gateway.call(&stream("Hi")).assert_error(504, "backend_timeout");
    assert_eq!(gateway.column("attempts", 1), json!([2]));
    assert_eq!(gateway.metric("backend_in_flight"), 0.0);
}

#[test]
fn attempts_are_bounded() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let gateway = Gateway::over(&mocks, "limits.max_attempts = 2");
    mocks.iter().for_each(|mock| mock.answer(|call| call.reply(500, ERROR)));
    let reply = gateway.call(&chat("Hi"));
    reply.assert_error(502, "backend_error");
    assert_has(&reply.body, "engine died");
    assert_eq!(mocks.iter().map(|mock| mock.hits(CHAT)).sum::<usize>(), 2);
}

#[test]
fn an_engines_400_comes_back_unchanged_and_is_not_retried() {
    const REFUSAL: &str =
        r#"{"error": {"message":"bad","type":"BadRequestError","param":"n","code":400}}"#;
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let refusals: [(Request, fn(Call)); 3] = [
        (chat("Hi"), |call| call.reply(400, REFUSAL)),
        (stream("Hi"), |call| call.reply(400, REFUSAL)),
        (stream("Hi"), |call| call.replay(&format!("data: {REFUSAL}\n\n{DONE}"))),
    ];
    for (request, refuse) in refusals {
        let mut client = gateway.open(&request);
        refuse(gate.next());
        let reply = client.finish();
        assert_eq!((reply.status, &*reply.body), (400, REFUSAL));
    }
    assert_eq!(gateway.column("outcome", 3), Value::from(["client_error"; 3]));
    assert!(gate.is_empty());
}

#[test]
fn embeddings_move_on_from_a_501_and_then_avoid_that_backend() {
    let mocks = [Mock::new("a", Face::LlamaCpp), Mock::new("b", Face::Vllm)];
    mocks[0].page(
        "/v1/embeddings",
        501,
        r#"{"error":{"code":501,"message":"Start it with --embeddings"}}"#,
    );
    mocks[1].page(
        "/v1/embeddings",
        200,
        r#"{"data":[{"embedding":[0.10]}],"usage":{"prompt_tokens":2}}"#,
    );
    let gateway = Gateway::over(&mocks, "");
    for _ in 0..6 {
        assert_eq!(gateway.call(&embedding(json!(["a", "b"]))).served_by(), "b");
    }
    assert_eq!(mocks[0].hits("/v1/embeddings"), 1);
    assert_eq!(gateway.call(&chat("Hi")).served_by(), "a");
    assert_eq!(gateway.records(7)[0]["prompt_tokens"], 2);
}

#[test]
fn a_backend_that_lacks_the_endpoint_does_not_mask_anothers_failure() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&embedding(json!("a")));
    gate.next().reply(500, ERROR);
    gate.next().reply(501, "{}");
    client.finish().assert_error(502, "backend_error");
    assert_eq!(gateway.column("verdict", 1), json!(["missed"]));
}

#[test]
fn an_engine_that_dies_costs_no_later_request() {
    let mut fleet = Emulated::start(&[("vllm-4090", 50.0); 2]);
    let gateway = fleet.gateway("--policy round-robin");
    fleet.crash_last();
    for _ in 0..4 {
        assert_eq!(gateway.call(&stream("Hi").with("max_tokens", 2)).served_by(), "e0");
    }
    gateway.wait_for_metric("backend_up backend=e1", 0);
}
