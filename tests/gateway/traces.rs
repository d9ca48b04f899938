//! OpenTelemetry traces, as a collector and an engine see them.

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn traced(mocks: &[Mock], collector: &Mock, more: &str) -> Gateway {
    Gateway::over(mocks, &format!("[tracing]\notlp = '{}/v1/traces'\n{more}", collector.url()))
}

fn spans(collector: &Mock) -> Vec<Value> {
    let of = |export: Value| export["resourceSpans"][0]["scopeSpans"][0]["spans"].clone();
    collector.posts().iter().flat_map(|it| of(it.json()).as_array().unwrap().clone()).collect()
}

fn attribute(span: &Value, key: &str) -> Value {
    let found = span["attributes"].as_array().unwrap().iter().find(|it| it["key"] == key);
    found.and_then(|it| it["value"].as_object()?.values().next().cloned()).unwrap_or_default()
}

fn passed_on(mock: &Mock) -> String {
    mock.posts().last().unwrap().head.header("traceparent").unwrap().to_owned()
}

#[test]
fn a_stream_continues_its_clients_trace_with_a_span_for_each_phase() {
    let (mocks, [collector]) = (Mock::fleet(["a"]), Mock::fleet(["collector"]));
    mocks[0].answer(|call| call.replay(&(token("Hi") + FINISH + USAGE + DONE)));
    let mut gateway = traced(&mocks, &collector, "headers.x-token = 'hunter2'");
    let request =
        stream("a private prompt").header("traceparent", &format!("00-{TRACE}-{PARENT}-01"));
    gateway.call(&request).served_by();
    gateway.process.terminate();

    let spans = spans(&collector);
    let names: Vec<_> = spans.iter().map(|span| span["name"].clone()).collect();
    assert_eq!(names, ["chat smollm2", "queue", "prefill", "decode"]);
    let (root, phases) = spans.split_first().unwrap();
    assert_eq!(json!([root["traceId"], root["parentSpanId"]]), json!([TRACE, PARENT]));
    assert_eq!(passed_on(&mocks[0]), format!("00-{TRACE}-{}-01", root["spanId"].as_str().unwrap()));
    let mut reached = &root["startTimeUnixNano"];
    for phase in phases {
        assert_eq!(
            (&phase["parentSpanId"], &phase["startTimeUnixNano"]),
            (&root["spanId"], reached)
        );
        reached = &phase["endTimeUnixNano"];
    }
    assert_eq!(reached, &root["endTimeUnixNano"]);
    let keys = ["request.model", "usage.input_tokens", "usage.output_tokens"];
    assert_eq!(keys.map(|key| attribute(root, &format!("gen_ai.{key}"))), [MODEL, "9", "3"]);
    let export = &collector.posts()[0];
    assert_eq!((export.path(), export.head.header("x-token")), ("/v1/traces", Some("hunter2")));
    assert!(!export.body.contains("private"));
}

#[test]
fn the_client_decides_on_sampling_and_a_bad_header_starts_a_new_trace() {
    let (mocks, [collector]) = (Mock::fleet(["a"]), Mock::fleet(["collector"]));
    let mut gateway = traced(&mocks, &collector, "sample = 0");
    let send = |header: &str| {
        gateway.call(&chat("Hi").header("traceparent", header)).served_by();
        passed_on(&mocks[0])
    };
    assert!(send(&format!("00-{TRACE}-{PARENT}-00")).ends_with("-00"));
    let upper = TRACE.to_uppercase();
    for bad in [
        format!("ff-{TRACE}-{PARENT}-01"),
        format!("00-{upper}-{PARENT}-01"),
        format!("00-{TRACE}-{:016}-01", 0),
        format!("00-{TRACE}-{PARENT}-01-more"),
        "junk".into(),
    ] {
        let new = send(&bad);
        assert!(!new.contains(TRACE) && new.len() == 55 && new.ends_with("-00"), "{bad}: {new}");
    }
    mocks[0].answer(Call::hang_up);
    let failed =
        gateway.call(&chat("Hi").header("traceparent", &format!("01-{TRACE}-{PARENT}-03-x")));
    failed.assert_error(502, "backend_error");
    gateway.process.terminate();
    let spans = spans(&collector);
    assert_eq!(spans.len(), 3, "{spans:#?}");
    assert_eq!(
        json!([spans[0]["status"]["code"], attribute(&spans[0], "error.type")]),
        json!([2, "backend_error"])
    );
}

#[test]
fn without_a_collector_requests_are_served_and_the_loss_is_counted() {
    let mocks = Mock::fleet(["a"]);
    let gateway = traced(&mocks, &Mock::closed("collector", Face::Generic), "");
    gateway.call(&chat("Hi")).served_by();
    gateway.wait_for_metric("traces_dropped_total", 1);
    gateway.process.wait_for("takes no traces");
}

#[test]
fn unless_configured_the_header_passes_untouched() {
    let mocks = Mock::fleet(["a"]);
    let header = format!("00-{TRACE}-{PARENT}-01");
    Gateway::over(&mocks, "").call(&chat("Hi").header("traceparent", &header)).served_by();
    assert_eq!(passed_on(&mocks[0]), header);
}

#[test]
fn a_batch_that_the_collector_is_too_busy_for_is_sent_again() {
    let (mocks, collector) = (Mock::fleet(["a"]), Mock::fleet(["collector"]));
    let (gateway, gate) = (traced(&mocks, &collector[0], ""), Gate::on(&collector));
    gateway.call(&chat("Hi")).served_by();
    let first = gate.next();
    let batch = first.seen.body.clone();
    first.reply(503, "{}");
    let second = gate.next();
    assert_eq!(second.seen.body.len(), batch.len());
    assert_eq!(gateway.metric("traces_dropped_total"), 0.0);
}
