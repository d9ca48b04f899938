//! After the first token, a broken stream that no backend can resume ends in an error event.

use crate::support::*;

/// Returns the error event that follows `break_it`.
fn broken(config: &str, break_it: impl FnOnce(Call)) -> Value {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    let mut call = gate.next();
    call.begin(&token("one"));
    client.read_until("one");
    break_it(call);
    let error = client.finish().error_event();
    let record = &gateway.records(1)[0];
    assert_eq!(
        json!([record["outcome"], record["verdict"], record["attempts"]]),
        json!(["error", "missed", 1])
    );
    assert_eq!(gateway.metric("backend_in_flight"), 0.0);
    gateway.process.wait_for("stream failed");
    error
}

#[test]
fn a_fin_or_a_reset() {
    for break_it in [Call::hang_up, Call::reset] {
        assert_eq!(broken("", break_it)["code"], "backend_error");
    }
}

#[test]
fn a_body_that_ends_cleanly_before_the_reply_does() {
    for rest in [capture("ollama/killed.sse"), "data: {\"choices\":[{\"del".into()] {
        let error = broken("", |mut call| {
            call.send(&rest);
            call.end();
        });
        assert_eq!(error["code"], "backend_error");
    }
}

#[test]
fn an_engines_error_event_is_passed_on_without_the_done_that_follows() {
    let error = broken("", |mut call| {
        call.send(&capture("vllm/killed.sse"));
        call.end();
    });
    assert_eq!(error["type"], "InternalServerError");
}

#[test]
fn silence_even_if_comments_come() {
    let error = broken("limits.stream_idle_timeout = \"200ms\"", |mut call| {
        wait_until("the gateway hangs up", || !call.send(": ping\n\n"));
    });
    assert_eq!(error["code"], "backend_timeout");
}

#[test]
fn an_event_without_end() {
    let error = broken("limits.max_reply = \"1kB\"", |mut call| {
        call.send(&format!("data: {}", "x".repeat(2000)));
        assert!(call.is_dropped_by_gateway());
    });
    assert_has(error["message"].as_str().unwrap(), "limits.max_reply");
}

#[test]
fn a_slow_stream_that_lives_outlasts_every_timeout() {
    let mocks = Mock::fleet(["a"]);
    let config = "limits = { first_token_timeout = \"2s\", stream_idle_timeout = \"2s\", client_timeout = \"2s\" }";
    let gateway = Gateway::over(&mocks, config);
    mocks[0].answer(|mut call| {
        call.begin(ROLE);
        for _ in 0..24 {
            call.send(&token("a"));
            pause(100);
        }
        call.finish();
    });
    assert_eq!(
        gateway.call(&stream("Hi")).body,
        [ROLE, &token("a").repeat(24), FINISH, DONE].concat()
    );
}

#[test]
fn a_stream_that_never_ends() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|mut call| {
        call.begin(&token("one"));
        while call.send(&"data: {}\n\n".repeat(5000)) {}
    });
    let error = gateway.call(&stream("Hi").with("max_tokens", 5)).error_event();
    assert_has(error["message"].as_str().unwrap(), "far more events");

    let mocks = Mock::fleet(["a"]);
    let config =
        "limits = { first_token_timeout = '2s', stream_idle_timeout = '2s', keep_alive = '1s' }";
    let gateway = Gateway::over(&mocks, config);
    mocks[0].answer(|mut call| {
        call.begin(&token("one"));
        wait_until("the gateway hangs up", || !call.send(&token("")));
    });
    assert_eq!(gateway.call(&stream("Hi")).error_event()["code"], "backend_timeout");
}
