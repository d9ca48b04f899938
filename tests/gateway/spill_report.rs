//! What the journal, the reports and the other figures make of spill and of batch work.

use crate::support::*;

const SPILL: &str = "slo.ttft = '400ms'
backends.paid.engine = 'hosted'
backends.a.slots = 1
backends.a.cost_per_hour = 2
models.smollm2.spill = 'cloud'
models.cloud = { backends.paid = 'mini', price = { input = 1000000, output = 2000000 } }
log.requests = true
";

fn with_usage(call: Call) {
    call.replay(&(token("Hi") + FINISH + USAGE + DONE));
}

fn batch(text: &str) -> Request {
    stream(text).header("x-tailwise-priority", "batch")
}

/// `first` keeps a backend's only slot until `second` has spilled.
fn spill_one(gateway: &Gateway, gate: &Gate, first: &Request, second: &Request) {
    let mut client = gateway.open(first);
    let mut call = gate.next();
    call.begin(&token("Hi"));
    client.read_until("Hi");
    assert_eq!(gateway.call(second).served_by(), "paid");
    call.finish();
    client.finish();
}

#[test]
fn a_spilled_request_is_shown_as_one_and_is_demand_for_the_model_that_it_named() {
    let (mocks, [collector]) = (Mock::fleet(["a", "paid"]), Mock::fleet(["collector"]));
    mocks[1].answer(with_usage);
    let config = format!("{SPILL}tracing.otlp = '{}/v1/traces'", collector.url());
    let gateway = Setup { flags: "", ..Setup::new(&mocks, &config) }.start();
    let second = stream("two").header("x-request-id", "two");
    spill_one(&gateway, &Gate::on(&mocks[..1]), &stream("one"), &second);
    assert_eq!(gateway.column("spilled_from", 2), json!([null, MODEL]));

    let spill = &gateway.report("")["spill"][0];
    let fields = ["model", "spilled_to", "requests", "share", "output_tokens", "cost"];
    assert_eq!(json!(fields.map(|it| &spill[it])), json!([MODEL, ["cloud"], 1, 0.5, 3, 15.0]));
    assert_eq!(spill["cheaper_hours"], Value::Null);
    assert_eq!(&gateway.report("--spill")["spill"][0], spill);
    let run = |command: &str| gateway.sandbox.run(command, 0);
    assert_has(&run("report"), "smollm2 spilled 1 (50%) of its requests to cloud, for 15.00.");
    assert_has(&run("report --spill --format csv"), r#"smollm2,"[""cloud""]",,1,0.5,9,3,15.0,"#);
    assert_has(&run("export --format jsonl --model cloud"), r#""spilled_from":"smollm2""#);
    assert_eq!(run("export --format trace --model smollm2").lines().count(), 2);
    assert_eq!(run("export --format trace --model cloud"), "");

    let shown = gateway.admin_json("/api/requests/two");
    assert_eq!([&shown["model"], &shown["spilled_from"]], ["cloud", MODEL]);
    let found = gateway.admin_json("/api/requests?model=smollm2");
    assert_eq!(found["requests"].as_array().unwrap().len(), 2);
    gateway.process.wait_for("spilled_from=\"smollm2\"");
    let is_traced = || collector.posts().iter().any(|it| it.body.contains("tailwise.spilled_from"));
    wait_until("its trace is sent", is_traced);

    let models = gateway.admin_json("/api/capacity")["models"].clone();
    let own = models.as_array().unwrap().iter().find(|it| it["model"] == MODEL).unwrap();
    let [served, spilled, demand] =
        ["", "spilled_", "demand_"].map(|it| own[format!("{it}tokens_per_s")].as_f64().unwrap());
    assert!(spilled > 0.0 && demand == served + spilled, "{own}");
}

#[test]
fn an_experiment_counts_a_spill_against_its_arm_and_batch_work_for_nothing() {
    let mocks = Mock::fleet(["a", "b", "paid"]);
    let config = format!("{SPILL}backends.b.slots = 1\n{A_B}");
    let gateway = Setup { flags: "", ..Setup::new(&mocks, &config) }.start();
    gateway.call(&batch("Hi")).served_by();
    let turn = stream("Hi").header("x-session-id", "s");
    spill_one(&gateway, &Gate::on(&mocks[..2]), &turn, &turn);
    assert_eq!(gateway.column("role", 3), json!(["member", "member", "diverted"]));
    let report = experiment_report(&gateway, "");
    let arm = report["arms"].as_array().unwrap().iter().find(|it| it["requests"] != 0).unwrap();
    assert_eq!(json!([arm["requests"], arm["spilled"], arm["error_rate"]]), json!([2, 1, 0.5]));
    assert_has(&report["findings"].to_string(), "1 batch requests");
}

#[test]
fn the_wait_of_batch_work_is_in_no_latency_and_its_tokens_count() {
    let mocks = Mock::fleet(["a"]);
    let (gate, gateway) = (Gate::on(&mocks), Gateway::over(&mocks, "backends.a.slots = 1"));
    let mut first = gateway.open(&stream("one"));
    let running = gate.next();
    let mut second = gateway.open(&batch("two").header("x-request-id", "two"));
    let slo = || gateway.admin_json("/api/status")["slo"].clone();
    wait_until("the batch request waits", || slo()["batch_waiting"] == 1);
    assert_eq!(json!([slo()["waiting"], slo()["longest_wait_ms"]]), json!([0, null]));
    with_usage(running);
    first.finish();
    with_usage(gate.next());
    second.finish();

    let records = gateway.records(2);
    assert_eq!([&records[0]["batch"], &records[1]["batch"]], [0, 1]);
    let total = &gateway.report("")["total"];
    assert_eq!(total["output_tokens"], 6);
    let e2e_ms = records[0]["e2e_us"].as_f64().unwrap() / 1e3;
    assert!((total["e2e_ms"]["mean"].as_f64().unwrap() / e2e_ms - 1.0).abs() < 1e-4, "{total}");
    let counts = ["e2e_seconds_count", "queue_seconds_count", "tokens_total kind=output"];
    assert_eq!(counts.map(|name| gateway.metric(name)), [1.0, 1.0, 6.0]);
    let shown = gateway.admin_json("/api/requests/two");
    assert_eq!(json!([shown["batch"], shown["why_slow"]]), json!([true, null]));
    assert_eq!(gateway.sandbox.run("export --format trace", 0).lines().count(), 1);
    let own = &gateway.admin_json("/api/capacity")["models"][0];
    assert!(own["demand_tokens_per_s"].as_f64() < own["tokens_per_s"].as_f64(), "{own}");
}
