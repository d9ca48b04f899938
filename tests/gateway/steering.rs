//! What the `slo` policy shows an operator: explanations, refusals, slowdowns and learnt speeds.

use crate::support::*;

const LEARNT: &str = "tailwise-data/learnt.json";

fn steered(mocks: &[Mock], config: &str) -> Gateway {
    Setup { flags: "", ..Setup::new(mocks, config) }.start()
}

fn explain(gateway: &Gateway, id: &str) -> Reply {
    gateway.call_admin(&Request::get(&format!("/api/requests/{id}")))
}

fn answer_after(mock: &Mock, millis: u64) {
    mock.answer(move |call| {
        pause(millis);
        call.ok();
    });
}

#[test]
fn a_request_is_explained_while_it_runs_and_after() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = steered(&mocks, "slo = { ttft = \"10m\", tpot = \"off\" }");
    let prompt = stream(&words(0, 400));
    let home = gateway.call(&prompt).served_by();
    let gate = Gate::on(&mocks);
    let mut client = gateway.open(&prompt.header("x-request-id", "second"));
    let call = gate.next();

    let running = explain(&gateway, "second").json();
    assert_eq!((&running["backend"], &running["reason"]), (&json!(home), &json!("home")));
    assert_eq!(running["outcome"], Value::Null);
    let [winner, loser] = &running["candidates"].as_array().unwrap()[..] else {
        panic!("{running}")
    };
    assert!(
        winner["overlap_tokens"].as_u64() > Some(0) && loser["overlap_tokens"] == 0,
        "{running}"
    );
    assert!(
        winner["cost"].as_f64() < loser["cost"].as_f64()
            && loser["predicted_ttft_ms"].as_f64() > Some(0.0)
    );

    call.ok();
    client.finish();
    gateway.records(2);
    let ended = explain(&gateway, "second").json();
    assert!(ended["outcome"] == "ok" && ended["ttft_ms"].is_f64(), "{ended}");
    explain(&gateway, "never-seen").assert_error(404, "not_found");
}

#[test]
fn reject_answers_503_where_defer_waits() {
    for on_overload in ["reject", "defer"] {
        let mocks = Mock::fleet(["a"]);
        let config =
            format!("backends.a.slots = 1\nmodels.{MODEL}.on_overload = \"{on_overload}\"");
        let (gateway, gate) = (steered(&mocks, &config), Gate::on(&mocks));
        let (_first, running) = (gateway.open(&stream("Hi")), gate.next());
        let mut second = gateway.open(&stream("Ho").header("x-request-id", "second"));
        if on_overload == "reject" {
            second.finish().assert_error(503, "overloaded");
            assert_eq!(gateway.column("outcome", 1), json!(["rejected"]));
            assert_eq!(explain(&gateway, "second").json()["error_code"], "overloaded");
        } else {
            gateway.wait_for_metric("queued_requests", 1);
            // Past the default target for the first token. Any longer wait gives the same reason.
            pause(2500);
            running.ok();
            gate.next().ok();
            assert_eq!(second.finish().served_by(), "a");
            assert_eq!(explain(&gateway, "second").json()["reason"], "leftover");
        }
    }
}

#[test]
fn a_slowdown_and_the_recovery_are_logged_and_shown() {
    let mocks = Mock::fleet(["a"]);
    let gateway = steered(&mocks, "slo = { ttft = \"10m\", tpot = \"off\" }");
    let serve_until = |what: &str, is_so: &dyn Fn() -> bool| {
        wait_until(what, || gateway.call(&stream("Hi")).served_by() == "a" && is_so());
    };
    answer_after(&mocks[0], 30);
    let began = std::time::Instant::now();
    (0..40).for_each(|_| serve_until("a reply", &|| true));
    // The usual time includes this machine's own delays, so the slowdown is a multiple of it.
    answer_after(&mocks[0], 10 * began.elapsed().as_millis() as u64 / 40);
    serve_until("the slowdown", &|| gateway.metric("backend_slowed") == 1.0);
    gateway.process.wait_for("backend has slowed");
    answer_after(&mocks[0], 0);
    serve_until("the recovery", &|| gateway.metric("backend_slowed") == 0.0);
    gateway.process.wait_for("back at its usual speed");
    assert!(gateway.metric("ttft_error_seconds_count") > 40.0);
}

/// Starts a gateway on a data folder that holds `learnt`.
fn restarted(mocks: &[Mock], learnt: &str) -> Gateway {
    let setup = Setup { flags: "", ..Setup::new(mocks, "") };
    setup.sandbox.write(LEARNT, learnt);
    setup.start()
}

fn stop_and_read(mut gateway: Gateway, name: &str) -> String {
    gateway.process.terminate();
    std::fs::read_to_string(gateway.sandbox.path(name)).unwrap()
}

#[test]
fn what_was_learnt_survives_a_restart_but_not_a_new_engine_version() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let first = steered(&mocks, "");
    (0..5).for_each(|topic| drop(first.call(&stream(&words(topic, 50)))));
    assert!(!first.metrics().contains("backend_prefill_tokens_per_second{"), "short prompts");
    answer_after(&mocks[0], 200);
    let mut sent = 5;
    wait_until("long prompts have shown the rate", || {
        first.call(&stream(&words(sent, 1500))).served_by();
        sent += 1;
        first.records(sent);
        first.metric("backend_prefill_tokens_per_second") > 0.0
    });
    let rate = first.metric("backend_prefill_tokens_per_second");
    let learnt = stop_and_read(first, LEARNT);
    let second = restarted(&mocks, &learnt);
    second.process.wait_for("restored its learnt speed");
    let restored = second.metric("backend_prefill_tokens_per_second");
    assert!((restored / rate - 1.0).abs() < 1e-9, "{rate} became {restored}");

    mocks[0].page("/version", 200, json!({"version": "9.0"}));
    assert!(!restarted(&mocks, &learnt).metrics().contains("backend_prefill_tokens_per_second"));
}

#[test]
fn version_1_of_the_learnt_file_opens() {
    let gateway = restarted(&[Mock::new("a", Face::Vllm)], include_str!("learnt_version_1.json"));
    gateway.process.wait_for("restored its learnt speed");
    assert_eq!(gateway.metric("backend_prefill_tokens_per_second").round(), 8000.0);
    assert_eq!(gateway.metric("backend_cache_tokens"), 2.0 * 8640.0);
}

#[test]
fn a_damaged_or_newer_learnt_file_is_kept_and_costs_no_request() {
    let mocks = Mock::fleet(["a"]);
    for (text, kept_as) in [
        ("{\"version\":1,\"entr", "tailwise-data/learnt.json.damaged"),
        ("{\"version\":2}", LEARNT),
    ] {
        let gateway = restarted(&mocks, text);
        assert_eq!(gateway.call(&stream("Hi")).served_by(), "a");
        assert_has(&gateway.process.output(), "learnt speeds");
        assert_eq!(stop_and_read(gateway, kept_as), text);
    }
}
