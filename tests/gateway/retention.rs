//! What retention deletes, and how the log, the metrics and every reader of the journal say so.

use crate::support::*;

fn kinds(report: &Value) -> Vec<&str> {
    report["findings"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

#[test]
fn a_clock_that_jumps_ahead_deletes_nothing_even_over_a_second_start() {
    let mocks = Mock::fleet(["a"]);
    let (own, released) = (Sandbox::with_records(&mocks, 15), Sandbox::released());
    // To the gateway, a clock that is 40 years ahead and a folder that is 40 years behind are one.
    let back = 40 * 365 * DAY_US;
    own.sql(&format!("UPDATE clock SET trusted_us = trusted_us - {back}"));
    for mut sandbox in [own, released] {
        sandbox.sql(&format!("UPDATE requests SET arrived_at_us = arrived_at_us - {back}"));
        for start in 1..=2 {
            let mut gateway = sandbox.serve(&mocks, "");
            gateway.process.wait_for("the clock is far ahead");
            gateway.call(&chat("Hi")).served_by();
            gateway.process.terminate();
            gateway.records(15 + start);
            sandbox = gateway.sandbox;
        }
    }
}

#[test]
fn deleting_by_age_is_logged_counted_and_reported_for_the_periods_that_it_touches() {
    let mocks = Mock::fleet(["a"]);
    let sandbox = Sandbox::with_records(&mocks, 10);
    sandbox.sql(&format!(
        "UPDATE requests SET arrived_at_us = arrived_at_us - {} WHERE seq <= 4",
        40 * DAY_US
    ));
    let gateway = sandbox.serve(&mocks, "");
    assert_has(&gateway.process.wait_for("older than journal.max_age"), "records=4");
    assert_eq!(gateway.metric("journal_deleted_total limit=max_age"), 4.0);
    let missing = &gateway.report("--since 60d")["missing"][0];
    assert_eq!(json!([missing["cause"], missing["requests"]]), json!(["max_age", 4]));
    for whole in ["--since 30d", "--until 50d"] {
        assert_eq!(gateway.report(whole)["missing"], json!([]));
    }
    assert_has(&gateway.sandbox.run("report --until 35d", 0), "lacks part of this period");
}

#[test]
fn every_reader_says_what_max_size_took_from_its_period() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Sandbox::with_records(&mocks, 8000).serve(&mocks, A_B);
    gateway.routes(0..5);
    gateway.wait_for_metric("journal_records_total", 5);
    gateway
        .sandbox
        .sql("UPDATE requests SET arrived_at_us = (SELECT max(arrived_at_us) FROM requests)");
    gateway.reload(&config_for(&mocks, &format!("journal.max_size = '1MiB'\n{A_B}")));
    gateway.process.wait_for("for journal.max_size");
    let mut gateway = gateway;
    assert_eq!(kinds(&gateway.admin_json("/api/overview?window=1h"))[0], "incomplete");
    gateway.process.terminate();

    let report = gateway.report("--since 1h");
    let [kept, lost] =
        [&report["total"], &report["missing"][0]].map(|it| it["requests"].as_u64().unwrap());
    assert!(lost > 1000 && kept + lost == 8005, "{kept} {lost}");
    assert_eq!(kinds(&report)[0], "incomplete");
    for command in [
        "report",
        "report --format csv",
        "export --format jsonl",
        "export --format csv",
        "experiment report x --config tailwise.toml",
    ] {
        let output = gateway.sandbox.run(command, 0);
        assert!(output.contains("lacks part") && !output.contains("The SLO holds"), "{command}");
    }
}

#[test]
fn dropped_records_are_reported_once_the_journal_can_be_written() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    gateway.sandbox.sql(
        "CREATE TRIGGER refuse BEFORE INSERT ON requests BEGIN SELECT raise(FAIL, 'full'); END",
    );
    (0..3).for_each(|_| _ = gateway.call(&chat("Hi")));
    gateway.wait_for_metric("journal_dropped_total", 3);
    wait_until("the report has them", || {
        let missing = &gateway.report("--since 1h")["missing"][0];
        missing["cause"] == "dropped" && missing["requests"] == 3
    });
}
