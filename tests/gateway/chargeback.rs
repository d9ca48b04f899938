//! Rollups, backends' costs and GPU time, from a running gateway to its report.

use crate::support::*;

const TENANTS: &str = "tenants.x.keys = ['key-of-x']\ntenants.y.keys = ['key-of-y']\n";

#[test]
fn a_month_is_billed_after_a_kill_and_the_deletion_of_its_records() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, TENANTS);
    let neighbour = gateway.neighbour(&mocks, TENANTS);
    for (gateway, key) in [(&gateway, "key-of-x"), (&neighbour, "key-of-x"), (&gateway, "key-of-y")]
    {
        gateway.call(&stream("Hi").key(key)).served_by();
    }
    gateway.records(3);
    let sums = |gateway: &Gateway| -> Vec<_> {
        let report = gateway.report("--by tenant,month");
        let fields = ["tenant", "month", "requests", "prompt_tokens", "output_tokens", "gpu_share"];
        assert_eq!(report["missing"], json!([]));
        let rows = report["groups"].as_array().unwrap().iter();
        rows.map(|row| fields.map(|field| row[field].clone())).collect()
    };
    let before = sums(&gateway);
    assert!(before.len() >= 2 && before[0][5].is_f64(), "{before:?}");
    drop(neighbour);
    let gateway = gateway.killed().serve(&mocks, &format!("{TENANTS}journal.max_age = '100ms'"));
    wait_until("the journal is empty", || gateway.journal().is_empty());
    assert_eq!(sums(&gateway), before);
    let csv = gateway.sandbox.run("report --by tenant,key,user,month --format csv", 0);
    assert!(
        csv.starts_with("tenant,key,user,month,requests,") && !csv.contains("warning"),
        "{csv}"
    );
    assert_has(&csv, ",true,none,99% of requests get their first token within 2 s");
}

#[test]
fn released_journals_have_no_costs_and_get_their_rollups() {
    let mocks = Mock::fleet(["a"]);
    for (release, requests) in [("data", 15), ("version_2/data", 12), ("version_3/data", 6)] {
        let sandbox = Sandbox::written_by(release);
        let sums = |sandbox: &Sandbox| {
            let total = &sandbox.json("report --by month")["total"];
            assert!(total["cost"].is_null() && total["gpu_seconds"].is_null(), "{total}");
            ["requests", "prompt_tokens", "output_tokens", "slo_met"].map(|it| total[it].clone())
        };
        let before = sums(&sandbox);
        assert_eq!(before[0], requests);
        // However long ago they were written, neither they nor the journal's clock are now old.
        sandbox.sql("UPDATE requests SET arrived_at_us = (unixepoch() - 5) * 1000000");
        if release != "data" {
            sandbox.sql("DELETE FROM clock");
        }
        // One has a backend that was added through the admin API, and would never come up.
        let _ = std::fs::remove_file(sandbox.path("tailwise-data/state.db"));
        let gateway = sandbox.serve(&mocks, "journal.max_age = '100ms'");
        wait_until("the journal is empty", || gateway.journal().is_empty());
        assert_eq!(sums(&gateway.sandbox), before);
    }
}

#[test]
fn a_backend_costs_its_hours_whether_or_not_it_serves() {
    let mocks = Mock::fleet(["a", "idle"]);
    let mut gateway = Gateway::over(&mocks[..1], "backends.a.cost_per_hour = 3600");
    gateway.call(&stream("Hi")).served_by();
    assert_eq!(gateway.records(1)[0]["cost_per_hour"], 3600.0);
    let put = |cost: Value| {
        let mut request = Request::new("PUT", "/api/backends/idle");
        request.body = json!({"url": mocks[1].url(), "cost_per_hour": cost}).to_string();
        gateway.call_admin(&request)
    };
    for wrong in [json!(-1), json!("$2")] {
        assert_has(&put(wrong).body, "cost_per_hour: write a number that is 0 or more");
    }
    put(json!(1.5));
    assert_eq!(gateway.admin_json("/api/backends")["backends"][1]["cost_per_hour"], 1.5);
    wait_until("the idle backend is noted", || {
        gateway.call(&chat("Hi").with("model", "unknown"));
        gateway.report("")["summaries"][1]["token_cost"].is_object()
    });
    gateway.process.terminate();

    let report = gateway.report("");
    let [busy, idle] = [0, 1].map(|at| &report["summaries"][at]["token_cost"]);
    let number = |value: &Value| value.as_f64().unwrap();
    let cost = number(&busy["hours"]) * 3600.0 + number(&idle["hours"]) * 1.5;
    let expected = cost * 1e6 / number(&report["total"]["output_tokens"]);
    let served = number(&report["token_cost"]["per_million_output_tokens"]);
    assert!((served / expected - 1.0).abs() < 1e-9, "{report}");
    assert!(number(&idle["hours"]) < number(&busy["hours"]), "{report}");
    assert!(report["token_cost"]["per_million_output_tokens_at_capacity"].is_null());
}
