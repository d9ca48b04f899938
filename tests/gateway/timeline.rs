//! Why a backend is out of service, what has happened, and how much more the fleet can take.

use crate::support::*;

#[track_caller]
fn wait_for_event(gateway: &Gateway, kind: &str, words: &str) {
    wait_until(&format!("there is an event {kind} with {words:?}"), || {
        let events = gateway.admin_json("/api/events");
        let is_it = |it: &Value| it["kind"] == kind && it["text"].as_str().unwrap().contains(words);
        events["events"].as_array().unwrap().iter().any(is_it)
    });
}

#[test]
fn a_refused_key_is_named_as_the_cause_whether_probes_or_only_requests_get_it() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "");
    let backend = |name| gateway.admin_json(&format!("/api/backends/{name}"));
    let up = backend("a");
    mocks[0].page("/v1/models", 401, "{}");
    wait_for_event(&gateway, "down", "a is down: /v1/models refused the key");
    let down = backend("a");
    assert_has(down["cause"].as_str().unwrap(), "api_key");
    assert!(up["cause"].is_null() && down["since"].as_f64() > up["since"].as_f64());

    mocks[1].answer(|call| call.reply(401, r#"{"error":{"message":"secret account"}}"#));
    wait_until("b is ejected", || {
        gateway.call(&chat("Hi"));
        backend("b")["state"] == "ejected"
    });
    wait_for_event(&gateway, "ejected", "status 401; check its api_key");
    assert!(!gateway.admin_json("/api/events").to_string().contains("secret"));
    assert_eq!(backend("a")["since"], down["since"]);

    mocks[0].page("/v1/models", 200, json!({"data": [{"id": MODEL}]}));
    wait_for_event(&gateway, "up", "a is up again");
    let of_a = gateway.admin_json("/api/events?backend=a")["events"].clone();
    assert_eq!(json!([of_a[0]["kind"], of_a[1]["kind"], of_a[2]]), json!(["up", "down", null]));
}

#[test]
fn reloads_drains_and_stopped_arms_are_events() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let gateway = Gateway::over(&mocks, A_B);
    wait_for_event(&gateway, "started", "version");
    for (path, kind, words) in [
        ("experiments/x/arms/new/stop", "arm_stopped", "new of x"),
        ("experiments/x/arms/new/resume", "arm_resumed", "new of x"),
        ("backends/c/drain", "drained", "c is drained"),
    ] {
        gateway.call_admin(&Request::post(&format!("/api/{path}"), ""));
        wait_for_event(&gateway, kind, words);
    }
    gateway.reload(&config_for(&mocks[..2], A_B));
    wait_for_event(&gateway, "reloaded", "the admin API");
    wait_for_event(&gateway, "removed", "c was removed");
    gateway.sandbox.write("tailwise.toml", "nonsense = 1");
    gateway.call_admin(&Request::post("/api/reload", ""));
    wait_for_event(&gateway, "reload_failed", "nonsense");
}

#[test]
fn capacity_is_what_a_backend_has_served_inside_the_slo_and_only_while_it_is_in_service() {
    let mocks = Mock::fleet(["a"]);
    let sandbox = Sandbox::with_records(&mocks, 120);
    // One after another, each 100 tokens in a second. Then pairs, with twice the total.
    sandbox.sql(
        "UPDATE requests SET e2e_us = 1000000, dispatched_after_us = 0, output_tokens = 100,
             output_tokens_estimated = 0,
             arrived_at_us = arrived_at_us - 600000000 + iif(seq <= 40, seq, 41 + (seq - 41) / 2) * 1000000",
    );
    let gateway = sandbox.serve(&mocks, "");
    let model = || gateway.admin_json("/api/capacity")["models"][0].clone();
    let summary =
        |it: Value| json!([it["inside_slo_tokens_per_s"].as_f64().map(f64::round), it["is_limit"]]);
    assert_eq!(summary(model()), json!([200.0, false]));
    gateway.sandbox.sql("UPDATE requests SET slo_e2e_us = 1 WHERE seq > 40");
    wait_until("the pairs count as misses", || summary(model()) == json!([100.0, true]));
    assert_eq!(model()["backends"][0]["limit"], "slo");
    gateway.call_admin(&Request::post("/api/backends/a/drain", ""));
    assert_eq!(summary(model()), json!([null, false]));
}

#[test]
fn a_request_that_took_longer_than_the_window_does_not_drop_out_of_it() {
    let mocks = Mock::fleet(["a"]);
    let sandbox = Sandbox::with_records(&mocks, 2);
    // Both began 20 minutes ago, and the second ended just now.
    sandbox.sql(
        "UPDATE requests SET arrived_at_us = arrived_at_us - 1200000000, verdict = 'missed',
             e2e_us = iif(seq = 2, 1200000000, 1000)",
    );
    let overview = sandbox.serve(&mocks, "").admin_json("/api/overview?window=5m");
    let steps = overview["timeline"].as_array().unwrap().iter();
    assert_eq!(steps.map(|step| step["slo_missed"].as_u64().unwrap()).sum::<u64>(), 1);
    assert_eq!(overview["began_earlier"][0]["slo_missed"], 1);
}
