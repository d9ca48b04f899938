//! Rollups, backends' costs and GPU time, from a running gateway to its report.

use std::time::{Duration, Instant};

use crate::support::*;

const TENANTS: &str = "tenants.x.keys = ['key-of-x']\ntenants.y.keys = ['key-of-y']\n";

/// A backend that reports 80 prompt tokens, half of them cached, and 20 output tokens.
fn engine() -> [Mock; 1] {
    let usage = json!({
        "prompt_tokens": 80, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 40}
    });
    let reply = json!({"choices": [{"message": {"content": "Hi"}}], "usage": usage}).to_string();
    let mocks = Mock::fleet(["a"]);
    mocks[0].answer(move |call| call.reply(200, &reply));
    mocks
}

/// A request costs 0.124 times the factor. A private cache would hide the hits, and their price.
fn priced(factor: u32) -> String {
    let [input, cached, output] = [1000, 100, 4000].map(|price| price * factor);
    format!(
        "{TENANTS}tenants.x.private_cache = false\ntenants.y.private_cache = false\n\
         models.smollm2.price = {{ input = {input}, cached_input = {cached}, output = {output} }}\n"
    )
}

#[test]
fn each_request_is_billed_at_the_price_of_its_time() {
    let mocks = engine();
    let gateway = Gateway::over(&mocks, &priced(1));
    let ask = |key, user| gateway.call(&chat("Hi").key(key).with("user", user)).served_by();
    ask("key-of-x", "ann");
    ask("key-of-y", "ann");
    gateway.reload(&config_for(&mocks, &priced(10)));
    ask("key-of-x", "ann");
    ask("key-of-x", "bob");
    gateway.reload(&config_for(&mocks, TENANTS));
    ask("key-of-x", "bob");
    gateway.records(5);
    let report = gateway.report("--by tenant,key,user");
    let fields = ["tenant", "key", "user", "cost", "priced_cost", "unpriced_requests"];
    let rows = report["groups"].as_array().unwrap().iter();
    assert_eq!(
        json!(rows.map(|row| fields.map(|field| &row[field])).collect::<Vec<_>>()),
        json!([
            ["x", "x:1", "ann", 1.364, 1.364, 0],
            ["x", "x:1", "bob", null, 1.24, 1],
            ["y", "y:1", "ann", 0.124, 0.124, 0],
        ])
    );
    assert_has(&gateway.sandbox.run("report --by tenant --format csv", 0), ",0.124,0.124,0,");
}

#[test]
fn two_folders_totals_equal_their_records_after_kills_at_random_moments() {
    let (mocks, config, mut rng) = (engine(), priced(1), fastrand::Rng::with_seed(5));
    // The journal commits every 200 ms, so kills fall before, in and after a commit.
    let mut serve_and_kill = |sandbox: Sandbox| {
        let gateway = sandbox.serve(&mocks, &config);
        let (before, mut kill_at) = (gateway.journal().len(), None);
        while kill_at.is_none_or(|at| Instant::now() < at) {
            gateway.call(&chat("Hi").key(["key-of-x", "key-of-y"][rng.usize(..2)])).served_by();
            pause(rng.u64(..60));
            if kill_at.is_none() && gateway.journal().len() > before {
                kill_at = Some(Instant::now() + Duration::from_millis(rng.u64(..250)));
            }
        }
        gateway.killed()
    };
    let mut records = Vec::new();
    let [one, other] = [(); 2].map(|()| {
        let sandbox = serve_and_kill(Sandbox::new());
        let sandbox = serve_and_kill(sandbox);
        let exported = sandbox.run("export --format jsonl", 0);
        records.extend(exported.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        let gateway = sandbox.serve(&mocks, &format!("{config}journal.max_age = '100ms'"));
        wait_until("the journal is empty", || gateway.journal().is_empty());
        gateway.killed()
    });
    let other = other.path("tailwise-data");
    let report =
        one.json(&format!("report --by tenant,month --data-dir tailwise-data {}", other.display()));
    assert_eq!(json!([report["missing"], report["total"]["requests"]]), json!([[], records.len()]));
    for row in report["groups"].as_array().unwrap() {
        let is_in_row = |record: &&Value| {
            record["tenant"] == row["tenant"]
                && row["month"] == record["arrived_at"].as_str().unwrap()[..7]
        };
        for (field, column, unit) in [
            ("cost", "cost", 1.0),
            ("output_tokens", "output_tokens", 1.0),
            ("gpu_seconds", "gpu_time_ms", 1e-3),
        ] {
            let sum: f64 =
                records.iter().filter(is_in_row).map(|it| it[column].as_f64().unwrap()).sum();
            assert!((row[field].as_f64().unwrap() - sum * unit).abs() < 1e-9, "{field} of {row}");
        }
    }
}

#[test]
fn the_rollups_of_version_5_give_the_report_that_they_gave_then() {
    let then: Value = serde_json::from_str(include_str!("released/version_5/report.json")).unwrap();
    let sandbox = Sandbox::written_by("version_5/data");
    for (flags, then) in then.as_object().unwrap() {
        assert_includes(&sandbox.json(&format!("report {flags}")), then, flags);
    }
}

/// Later releases may add fields.
fn assert_includes(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(name, it)| assert_includes(&now[name], it, &format!("{path}.{name}")));
        }
        Value::Array(items) => {
            let now = now.as_array().unwrap();
            assert_eq!(now.len(), items.len(), "{path}");
            now.iter().zip(items).for_each(|(now, then)| assert_includes(now, then, path));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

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
    wait_until("its cost is noted", || gateway.report("")["token_cost"].is_object());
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
