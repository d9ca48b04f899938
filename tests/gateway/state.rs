//! What an operator changed outlasts a crash, and other gateways on the same data folder.

use std::collections::BTreeSet;

use crate::support::*;

#[track_caller]
fn change(gateway: &Gateway, method: &str, path: &str, body: Value) {
    let mut request = Request::new(method, &format!("/api/{path}"));
    request.body = body.to_string();
    let reply = gateway.call_admin(&request);
    assert!(reply.status < 300, "{reply:?}");
}

#[track_caller]
fn post(gateway: &Gateway, path: &str) {
    change(gateway, "POST", path, Value::Null);
}

fn serving(gateway: &Gateway) -> Value {
    json!((0..12).map(|_| gateway.call(&chat("Hi")).served_by()).collect::<BTreeSet<_>>())
}

fn sources(gateway: &Gateway) -> Value {
    let listed = gateway.admin_json("/api/backends");
    let source = |it: &Value| (it["name"].as_str().unwrap().to_owned(), it["source"].clone());
    listed["backends"].as_array().unwrap().iter().map(source).collect()
}

#[test]
fn additions_removals_and_drains_outlast_a_crash_and_so_does_undoing_them() {
    let mocks = Mock::fleet(["a", "removed", "drained", "added"]);
    let (file, key) = (&mocks[..3], "Bearer quokka");
    let gateway = Gateway::over(file, "");
    change(&gateway, "PUT", "backends/added", json!({"url": mocks[3].url(), "api_key": "quokka"}));
    change(&gateway, "DELETE", "backends/removed", Value::Null);
    post(&gateway, "backends/drained/drain");

    let gateway = gateway.killed().serve(file, "");
    assert_eq!(serving(&gateway), json!(["a", "added"]));
    assert_eq!(mocks[3].posts()[0].head.header("authorization"), Some(key));
    for name in gateway.sandbox.list("tailwise-data") {
        let bytes = std::fs::read(gateway.sandbox.path(&format!("tailwise-data/{name}")));
        assert!(!String::from_utf8_lossy(&bytes.unwrap_or_default()).contains("quokka"), "{name}");
    }
    change(&gateway, "DELETE", "backends/added", Value::Null);
    change(&gateway, "PUT", "backends/removed", json!({"url": mocks[1].url()}));
    post(&gateway, "backends/drained/resume");
    assert_eq!(serving(&gateway.killed().serve(file, "")), json!(["a", "drained", "removed"]));
}

#[test]
fn a_key_in_the_query_of_an_added_url_is_kept_and_not_stored_in_clear() {
    let (mocks, pool) = (Mock::fleet(["a", "paid"]), "models.smollm2.backends.a = 'smollm2'");
    let gateway = Gateway::over(&mocks[..1], pool);
    let url = format!("{}/v1?key=quokka", mocks[1].url());
    let body = json!({"url": url, "engine": "hosted", "models": {MODEL: MODEL}});
    change(&gateway, "PUT", "backends/paid", body);
    change(&gateway, "DELETE", "backends/a", Value::Null);
    let gateway = gateway.killed().serve(&mocks[..1], pool);
    assert_eq!(serving(&gateway), json!(["paid"]));
    assert_eq!(mocks[1].posts()[0].path(), format!("{CHAT}?key=quokka"));
    let stored = std::fs::read(gateway.sandbox.path("tailwise-data/state.db")).unwrap();
    assert!(!String::from_utf8_lossy(&stored).contains("quokka"));
}

#[test]
fn edits_end_for_good_when_the_file_catches_up_by_reload_or_restart() {
    let mocks = Mock::fleet(["a", "b"]);
    for by_reload in [true, false] {
        let mut gateway = Gateway::over(&mocks[..1], "");
        change(&gateway, "PUT", "backends/b", json!({"url": mocks[1].url()}));
        post(&gateway, "backends/a/drain");
        change(&gateway, "DELETE", "backends/a", Value::Null);
        match by_reload {
            true => gateway.reload(&config_for(&mocks[1..], "")),
            false => gateway = gateway.killed().serve(&mocks[1..], ""),
        }
        let gateway = gateway.killed().serve(&mocks[..1], "");
        assert_eq!((sources(&gateway), serving(&gateway)), (json!({"a": "config"}), json!(["a"])));
    }
}

#[test]
fn a_change_that_cannot_be_saved_is_not_acknowledged() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, "");
    std::fs::create_dir(gateway.sandbox.path("tailwise-data/state.db")).unwrap();
    let refused = gateway.call_admin(&Request::new("DELETE", "/api/backends/a"));
    refused.assert_error(503, "overloaded");
    assert_eq!(serving(&gateway), json!(["a", "b"]));
    let drained = gateway.call_admin(&Request::post("/api/backends/a/drain", ""));
    assert!(drained.status == 503 && drained.body.contains("in force, but not saved"));
    assert_eq!(serving(&gateway), json!(["b"]));
}

#[test]
fn damaged_state_stops_the_start_and_a_lost_key_costs_only_its_backend() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks[..1], "");
    change(&gateway, "PUT", "backends/b", json!({"url": mocks[1].url(), "api_key": "k"}));
    std::fs::remove_file(gateway.sandbox.path("tailwise-data/state.key")).unwrap();
    let gateway = gateway.killed().serve(&mocks[..1], "");
    assert_has(&gateway.process.wait_for("cannot restore it"), "state.key");
    assert_eq!(sources(&gateway), json!({"a": "config"}));

    let sandbox = gateway.killed();
    sandbox.write("tailwise-data/state.db", &"\0".repeat(8192));
    let serve = "serve --config tailwise.toml --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0";
    assert_has(&sandbox.run(serve, 1), "state.db: file is not a database; restore it");
}

#[test]
fn deleting_the_last_tenant_never_opens_the_api() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    gateway.reload(&config_for(&mocks, "tenants.t.keys = ['k']"));
    gateway.reload(&config_for(&mocks, ""));
    for request in [chat("Hi"), chat("Hi").key("k")] {
        gateway.call(&request).assert_error(401, "invalid_api_key");
    }
    let gateway = gateway.killed().serve(&mocks, "");
    gateway.process.wait_for("the API refuses everyone");
    gateway.reload(&config_for(&mocks, "slo.ttft = '9s'"));
    for request in [chat("Hi"), chat("Hi").key("k")] {
        gateway.call(&request).assert_error(401, "invalid_api_key");
    }
    let drain = Request::post("/api/backends/a/drain", "");
    assert_eq!(Client::connect(gateway.admin).send(&drain).finish().status, 401);
    gateway.killed().serve(&mocks, "auth = 'none'").call(&chat("Hi")).served_by();
}

#[test]
fn a_gateway_with_another_config_erases_nothing_of_its_neighbours() {
    let (mocks, other) = (Mock::fleet(["a", "b", "gone", "added"]), A_B.replace(".x]", ".y]"));
    let first = Gateway::over(&mocks[..3], A_B);
    let second = first.neighbour(&mocks[..2], &other);
    change(&first, "DELETE", "backends/gone", Value::Null);
    change(&first, "PUT", "backends/added", json!({"url": mocks[3].url()}));
    post(&first, "experiments/x/arms/new/stop");
    post(&second, "experiments/y/arms/new/stop");
    drop(second);
    // Its file lacks what was removed, has what was added, and gives `x` other arms.
    let same_url = format!("backends.own.url = '{}'\n", mocks[3].url());
    let mut third = first.neighbour(&mocks[..2], &(same_url + &A_B.replace("new", "next")));
    third.process.terminate();

    let first = first.killed().serve(&mocks[..3], A_B);
    assert_eq!(sources(&first), json!({"a": "config", "added": "api", "b": "config"}));
    assert_eq!(first.routes(0..12), ["old/a"; 12]);
    assert_eq!(first.neighbour(&mocks[..2], &other).routes(0..12), ["old/a"; 12]);
}

#[test]
fn neighbours_share_an_experiments_stops_and_never_an_epoch_of_two_designs() {
    let mocks = Mock::fleet(["a", "b"]);
    let first = Gateway::over(&mocks, A_B);
    let (twin, salted) =
        (first.neighbour(&mocks, A_B), first.neighbour(&mocks, &format!("{A_B}salt = 's'")));
    let all = [&first, &twin, &salted];
    let epochs = || all.map(|it| it.admin_json("/api/experiments/x")["epoch"].clone());
    assert_eq!(epochs(), [1, 1, 2]);
    post(&first, "experiments/x/arms/new/stop");
    all.iter().for_each(|it| it.wait_for_metric("experiment_arm_stopped", 1));
    post(&twin, "experiments/x/arms/new/resume");
    all.iter().for_each(|it| it.wait_for_metric("experiment_arm_stopped", 0));
    wait_until("each has an epoch that fits", || {
        let [first, twin, salted] = epochs().map(|it| it.as_u64().unwrap());
        first > 2 && salted > 2 && first == twin && first != salted
    });
}

#[test]
fn neighbours_keep_each_others_learnt_speeds() {
    let mocks = Mock::fleet(["a", "b"]);
    let first = Setup { flags: "", ..Setup::new(&mocks[..1], "") }.start();
    let config = format!("data_dir = {:?}", first.sandbox.path("tailwise-data"));
    let second = Setup { flags: "", ..Setup::new(&mocks[1..], &config) }.start();
    let mut gateways = [first, second];
    for gateway in &mut gateways {
        (0..5).for_each(|_| _ = gateway.call(&stream("Hi")).served_by());
        gateway.process.terminate();
    }
    let text = std::fs::read_to_string(gateways[0].sandbox.path("tailwise-data/learnt.json"));
    let entries = serde_json::from_str::<Value>(&text.unwrap()).unwrap()["entries"].clone();
    assert_eq!([&entries[0]["backend"], &entries[1]["backend"]], ["b", "a"]);
}

#[test]
fn an_experiment_counts_its_records_whatever_the_clock_said_and_none_of_a_forgotten_one() {
    let mocks = Mock::fleet(["a", "b"]);
    let counted = |gateway: &Gateway| {
        let report = experiment_report(gateway, "");
        let requests = (0..2).map(|at| report["arms"][at]["requests"].as_u64().unwrap());
        json!([report["epoch"], requests.sum::<u64>()])
    };
    let gateway = Gateway::over(&mocks, A_B);
    gateway.routes(0..20);
    gateway.records(20);
    // As if the clock had been set back by two hours after the epoch began.
    gateway.sandbox.sql("UPDATE requests SET arrived_at_us = arrived_at_us - 7200e6");
    assert_eq!(counted(&gateway), json!([1, 20]));

    let sandbox = gateway.killed();
    std::fs::remove_file(sandbox.path("tailwise-data/state.db")).unwrap();
    assert_eq!(counted(&sandbox.serve(&mocks, A_B)), json!([2, 0]));
}

#[test]
fn state_that_vanishes_or_is_emptied_does_not_go_unnoticed() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let change = |verb| gateway.call_admin(&Request::post(&format!("/api/backends/a/{verb}"), ""));
    change("drain");
    std::fs::remove_file(gateway.sandbox.path("tailwise-data/state.db")).unwrap();
    change("resume");
    gateway.process.wait_for("the state is gone");

    let sandbox = gateway.killed();
    sandbox.write("tailwise-data/state.db", "");
    let serve = "serve --config tailwise.toml --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0";
    assert_has(&sandbox.run(serve, 1), "state.db: it is empty");
}

#[test]
fn a_neighbours_reload_ends_none_of_this_gateways_edits() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    let gateway = Gateway::over(&mocks, "");
    gateway.call_admin(&Request::post("/api/backends/a/drain", ""));
    gateway.call_admin(&Request::new("DELETE", "/api/backends/b"));
    let folder = format!("data_dir = {:?}", gateway.sandbox.path("tailwise-data"));
    Setup::new(&mocks, &folder).start_without_waiting().reload(&config_for(&mocks[2..], &folder));
    let gateway =
        Setup { sandbox: gateway.killed(), ..Setup::new(&mocks, "") }.start_without_waiting();
    wait_until("c is up", || gateway.call(&chat("Hi")).status == 200);
    assert_eq!([0; 3].map(|_| gateway.call(&chat("Hi")).served_by()), ["c"; 3]);
}

#[test]
fn the_demo_does_not_serve_backends_that_were_added_to_a_real_gateway() {
    let mocks = Mock::fleet(["a", "paid"]);
    let gateway = Gateway::over(&mocks[..1], "");
    let mut put = Request::new("PUT", "/api/backends/paid");
    put.body = json!({"url": mocks[1].url()}).to_string();
    assert!(gateway.call_admin(&put).status < 300);
    let demo = "demo --data-dir tailwise-data --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0";
    assert_has(&gateway.killed().run(demo, 1), "has added backends");
}
