//! A backend that says nothing loses its requests long before any timeout, if another can take them.

use crate::support::*;

fn freeze(mock: &Mock) {
    ["/health", "/v1/models"].into_iter().for_each(|path| mock.stall(path));
}

#[test]
fn a_frozen_backend_keeps_its_requests_while_it_is_alone_and_then_loses_them() {
    // No first token is overdue by these targets.
    const CONFIG: &str = "slo.ttft = '10m'";
    let mocks = ["a", "b"].map(|name| Mock::new(name, Face::Vllm));
    let (gateway, gate) = (Gateway::over(&mocks[..1], CONFIG), Gate::on(&mocks[..1]));
    let schema = stream("Hi").with("response_format", json!({"type": "json_object"}));
    let [mut whole, mut waiting, mut begun, mut unresumable] =
        [(chat("Hi"), ""), (stream("Hi"), ""), (stream("Hi"), "one"), (schema, "{")].map(
            |(request, text)| {
                let (mut client, mut call) = (gateway.open(&request), gate.next());
                if !text.is_empty() {
                    call.begin(&token(text));
                    client.read_until(text);
                }
                (client, call)
            },
        );
    freeze(&mocks[0]);
    gateway.wait_for_metric("backend_up", 0);
    pause(1000);
    assert_eq!(gateway.metric("backend_in_flight"), 4.0);

    gateway.reload(&config_for(&mocks, CONFIG));
    assert_eq!([whole.0.finish().served_by(), waiting.0.finish().served_by()], ["b", "b"]);
    assert_eq!(begun.0.finish().body, [&token("one"), &token("Hi"), FINISH, DONE].concat());
    assert!([whole, waiting, begun].iter().all(|(_, call)| call.is_dropped_by_gateway()));
    // It has nowhere to go, and its engine had only paused.
    pause(1000);
    unresumable.1.finish();
    assert_eq!(unresumable.0.finish().served_by(), "a");
}

#[test]
fn a_first_token_that_is_long_overdue_raises_the_alarm_and_only_then_is_tried_elsewhere() {
    const CONFIG: &str = "slo.ttft = '1s'";
    let mocks =
        [Mock::new("a", Face::Vllm), Mock::new("o", Face::Ollama), Mock::new("b", Face::Vllm)];
    let (gateway, gate) = (Gateway::over(&mocks[..2], CONFIG), Gate::on(&mocks[..2]));
    let steer = |action| gateway.call_admin(&Request::post(&format!("/api/backends/{action}"), ""));
    let send = |request: Request| (gateway.open(&request), gate.next());
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    // These may rightly take for ever, and come first so that they would be moved first.
    steer("a/drain");
    let tool_call = send(stream("Hi").with("tools", tools));
    steer("o/drain");
    steer("a/resume");
    let long_reply = send(chat("Hi"));
    let (mut hung, call) = send(stream("Hi"));

    assert_has(&gateway.process.wait_for("long overdue"), "backend=\"a\"");
    assert_eq!(gateway.metric("backend_in_flight"), 3.0);
    gateway.reload(&config_for(&mocks, CONFIG));
    assert_eq!(hung.finish().served_by(), "b");
    assert!(call.is_dropped_by_gateway());
    for (mut client, call) in [tool_call, long_reply] {
        let backend = call.backend;
        call.ok();
        assert_eq!(client.finish().served_by(), backend);
    }
    assert_eq!(gateway.metric("overdue_attempts_total"), 1.0);
}

#[test]
fn a_backend_that_shuts_down_and_falls_silent_loses_its_streams() {
    let mocks = ["a", "b"].map(|name| Mock::new(name, Face::LlamaCpp));
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let (mut client, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    mocks.iter().find(|mock| mock.name == call.backend).unwrap().page("/health", 503, "");
    gateway.wait_for_metric("backend_up", 1);
    call.send(&token("two"));
    client.read_until("two");

    let rest = gate.next();
    assert_eq!(rest.seen.json()["messages"][1]["content"], "onetwo");
    rest.ok();
    client.finish().served_by();
    assert_has(&gateway.process.wait_for("stream resumed"), "stopped answering");
}

#[test]
fn a_stream_outlasts_a_pause_if_no_other_engine_takes_a_prefill() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("g", Face::Generic)];
    let (gateway, gate) = (Gateway::over(&mocks[..1], ""), Gate::on(&mocks));
    let (mut client, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    client.read_until("one");
    // Only a request that waits for its first token can move, which shows when `a` is frozen.
    let _waiting = (gateway.open(&stream("Hi")), gate.next());
    gateway.reload(&config_for(&mocks, ""));
    mocks[0].page("/health", 503, "");
    assert_eq!(gate.next().backend, "g");
    pause(1000);
    call.finish();
    assert_eq!(client.finish().served_by(), "a");
}

#[test]
fn a_backend_that_is_ejected_and_silent_loses_its_streams() {
    let mocks = ["a", "b"].map(|name| Mock::new(name, Face::Vllm));
    let (gateway, gate) = (Gateway::over(&mocks[..1], ""), Gate::on(&mocks[..1]));
    let (mut client, mut call) = (gateway.open(&stream("Hi")), gate.next());
    call.begin(&token("one"));
    client.read_until("one");
    mocks[0].answer(|call| call.replay(DONE));
    wait_until("it is ejected", || {
        gateway.call(&stream("Hi"));
        gateway.admin_json("/api/backends/a")["state"] == "ejected"
    });
    gateway.reload(&config_for(&mocks, ""));
    assert_eq!(client.finish().body, [&token("one"), &token("Hi"), FINISH, DONE].concat());
    assert_has(&gateway.process.wait_for("stream resumed"), "is ejected");
}
