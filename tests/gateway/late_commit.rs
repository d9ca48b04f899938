//! A stream's headers wait for its first token, or for `limits.keep_alive`.

use crate::support::*;

const EAGER: &str = "limits.keep_alive = \"50ms\"\n";

#[test]
fn after_an_early_commit_a_failure_still_moves_to_another_backend() {
    let mocks = Mock::fleet(["a", "b"]);
    let (gateway, gate) = (Gateway::over(&mocks, EAGER), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    let mut first = gate.next();
    first.begin(ROLE);
    client.read_until(": keep-alive\n\n: keep-alive\n\n");
    assert_eq!(client.head().header("content-type"), Some("text/event-stream"));
    first.hang_up();
    gate.next().ok();
    assert_eq!(client.finish().body.replace(": keep-alive\n\n", ""), token("Hi") + FINISH + DONE);
    let record = &gateway.records(1)[0];
    assert_eq!(
        json!([record["outcome"], record["status"], record["attempts"]]),
        json!(["ok", 200, 2])
    );
}

#[test]
fn after_an_early_commit_every_error_is_an_event() {
    let mocks = Mock::fleet(["a"]);
    let (gateway, gate) = (Gateway::over(&mocks, EAGER), Gate::on(&mocks));
    for (status, code) in [(400, "bad_schema"), (500, "backend_error"), (503, "overloaded")] {
        let mut client = gateway.open(&stream("Hi"));
        client.head();
        gate.next().reply(status, "{\"error\":\n{\"message\":\"no\",\"code\":\"bad_schema\"}}");
        assert_eq!(client.finish().error_event()["code"], code);
    }
    assert_eq!(gateway.column("outcome", 3), json!(["client_error", "error", "rejected"]));
}

#[test]
fn a_retry_does_not_put_the_deadline_off() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let (gateway, gate) =
        (Gateway::over(&mocks, "limits.keep_alive = \"400ms\""), Gate::on(&mocks));
    let mut client = gateway.open(&stream("Hi"));
    for _ in &mocks {
        let call = gate.next();
        pause(250);
        call.reply(500, "{}");
    }
    assert_eq!(client.finish().error_event()["code"], "backend_error");
}

#[test]
fn nothing_is_committed_while_queued_or_for_a_reply_that_does_not_stream() {
    let mocks = Mock::fleet(["a"]);
    let config = format!("{EAGER}backends.a.slots = 1\nlimits.queue_timeout = \"400ms\"");
    let (gateway, gate) = (Gateway::over(&mocks, &config), Gate::on(&mocks));
    let mut running = gateway.open(&chat("Hi"));
    let call = gate.next();
    gateway.call(&stream("Hi")).assert_error(503, "overloaded");
    assert!(running.has_heard_nothing());
    call.reply(400, "{}");
    assert_eq!(running.finish().status, 400);
}

#[test]
fn a_stream_is_kept_alive_while_ollama_loads_its_model() {
    let mocks = [Mock::new("a", Face::Ollama)];
    mocks[0].page("/api/ps", 200, json!({"models": []}));
    let (gateway, gate) = (Gateway::over(&mocks, EAGER), Gate::on(&mocks));
    let mut client = gateway.open(&stream(&words(0, 1000)));
    let load = gate.next();
    assert_eq!(load.seen.path(), "/api/generate");
    client.read_until(": keep-alive");
    load.reply(200, "{}");
    gate.next().ok();
    assert!(client.finish().body.ends_with(DONE));
}
