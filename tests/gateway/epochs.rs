//! What starts an experiment's epoch, and what an epoch keeps.

use crate::support::*;

fn epoch(gateway: &Gateway) -> Value {
    gateway.admin_json("/api/experiments/x")["epoch"].clone()
}

/// Takes the llama.cpp `b` down, and brings it back with these properties.
fn restart_engine(gateway: &Gateway, mock: &Mock, props: &str) {
    mock.page("/health", 503, "{}");
    gateway.wait_for_metric("backend_up backend=b", 0);
    mock.page("/props", 200, props);
    mock.page("/health", 200, "{}");
    gateway.wait_for_metric("backend_up backend=b", 1);
}

#[test]
fn a_change_of_an_engine_starts_one_and_a_restart_of_the_same_engine_does_not() {
    let mocks = [Mock::new("a", Face::Generic), Mock::new("b", Face::LlamaCpp)];
    let mut props: Value = serde_json::from_str(&capture("llamacpp/props.json")).unwrap();
    props["model_path"] = "/models/smollm2-Q8_0.gguf".into();
    mocks[1].page("/props", 200, props.to_string());
    // Without a size, the file's name is believed.
    mocks[1].page("/v1/models", 200, capture("llamacpp/models.json").replace("143025408", "0"));
    let models = "models.smollm2.backends = { a = 'smollm2', b = 'smollm2' }";
    let gateway = Gateway::over(&mocks, &format!("{models}\n{A_B}"));
    // The second time, it tells nothing of itself.
    for same in [props.to_string(), "{}".into()] {
        restart_engine(&gateway, &mocks[1], &same);
        assert_eq!(epoch(&gateway), 1);
    }
    for (expected, key, value) in [
        (2, "model_path", json!("/models/smollm2-Q4_0.gguf")),
        (3, "model_path", json!("/models/tuned-Q4_0.gguf")),
        (4, "total_slots", json!(7)),
    ] {
        props[key] = value;
        restart_engine(&gateway, &mocks[1], &props.to_string());
        wait_until("an epoch begins", || epoch(&gateway) == expected);
    }
    let gateway = gateway.restarted();
    assert_eq!(epoch(&gateway), 4);

    let sandbox = gateway.killed();
    props["build_info"] = "b9999".into();
    mocks[1].page("/props", 200, props.to_string());
    let gateway = Gateway::launch(sandbox, "serve --config tailwise.toml");
    wait_until("an epoch begins", || experiment_report(&gateway, "")["epoch"] == 5);
    let arm = &experiment_report(&gateway, "")["arms"][1];
    assert_eq!(json!([arm["versions"], arm["quantizations"]]), json!([["b9999"], ["Q4_0"]]));
}

#[test]
fn each_change_of_an_arms_config_or_of_the_question_starts_one() {
    let mocks = Mock::fleet(["a", "b", "spare"]);
    let gateway = Gateway::over(&mocks, A_B);
    let mut config = A_B.to_owned();
    for (expected, before, after) in [
        (1, "backends.spare.slots = 3\n", ""),
        (2, "backends.b.slots = 3\n", ""),
        (3, "backends.b.context = 900\n", ""),
        (4, "backends.a.labels.revision = 'v2'\n", ""),
        (5, "", "metric = 'e2e'\n"),
        (6, "", "margin = 0.2\n"),
    ] {
        config = format!("{before}{config}{after}");
        gateway.reload(&config_for(&mocks, &config));
        assert_eq!(epoch(&gateway), expected, "{before}{after}");
    }
    assert_eq!(experiment_report(&gateway, "--epoch 4")["metric"], "slo_attainment");
    assert_eq!(epoch(&gateway.restarted()), 6);
}

#[test]
fn a_win_that_nobody_looked_at_outlasts_its_table_and_its_records() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[1].answer(|call| call.reply(500, "{}"));
    let gateway = Gateway::over(&mocks, &format!("{A_B}metric = 'e2e'\nguardrail = 'off'"));
    gateway.routes(0..160);
    gateway.records(160);
    let state = rusqlite::Connection::open(gateway.sandbox.path("tailwise-data/state.db")).unwrap();
    let sql = "SELECT count(*) FROM entries WHERE value LIKE '%old wins%'";
    wait_until("it is stored", || state.query_row(sql, [], |row| row.get(0)) == Ok(1));
    gateway.reload(&config_for(&mocks, ""));
    for left in [160, 30, 0] {
        gateway.sandbox.sql(&format!("DELETE FROM requests WHERE seq <= 160 - {left}"));
        let report = experiment_report(&gateway, "--epoch 1");
        let standing = &report["arms"][1]["comparison"]["standing"];
        assert_eq!(
            json!([report["metric"], report["winner"], standing, requests_in(&report)]),
            json!(["e2e", "old", "worse", left])
        );
        assert_eq!(report["findings"][0]["kind"] == "kept_verdict", left < 160);
    }
}

#[test]
fn an_epoch_that_was_stored_without_its_metric_is_judged_by_the_config() {
    let sandbox = Sandbox::written_by("version_2/data");
    let report = sandbox.json("experiment report x --data-dir tailwise-data");
    assert_eq!(
        json!([report["epoch"], report["metric"], requests_in(&report)]),
        json!([1, "slo_attainment", 12])
    );
    assert_has(&report["findings"].to_string(), "stored no metric");
    sandbox.write(
        "tailwise.toml",
        &config_for(&Mock::fleet(["a", "b"]), &format!("{A_B}metric = 'e2e'")),
    );
    assert_eq!(sandbox.json("experiment report x --config tailwise.toml")["metric"], "e2e");
}

#[test]
fn may_differ_follows_the_config_while_the_epoch_runs_and_stays_once_it_has_ended() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[1].answer(|call| call.reply(500, "{}"));
    let config = |of_b: &str, may_differ: &str| {
        format!(
            "backends.a.labels.quantization = 'Q4'\nbackends.b.labels.quantization = '{of_b}'\n\
             {A_B}guardrail = 'off'\nmay_differ = [{may_differ}]"
        )
    };
    let verdict = |report: Value| json!([report["epoch"], report["winner"], report["unfair"]]);
    let (won, unfair) = (json!([1, "old", false]), json!([1, null, true]));
    let gateway = Gateway::over(&mocks, &config("FP16", "'quantization', 'context'"));
    gateway.routes(0..160);
    gateway.records(160);
    assert_eq!(verdict(experiment_report(&gateway, "")), won);
    for (may_differ, expected) in [("'context'", &unfair), ("'quantization'", &won), ("", &unfair)]
    {
        gateway.reload(&config_for(&mocks, &config("FP16", may_differ)));
        assert_eq!(&verdict(experiment_report(&gateway, "")), expected, "{may_differ}");
        assert_eq!(&verdict(gateway.admin_json("/api/experiments/x")), expected, "{may_differ}");
    }
    let gateway = gateway.restarted();
    assert_eq!(verdict(experiment_report(&gateway, "")), unfair);

    gateway.reload(&config_for(&mocks, &config("FP16", "'quantization'")));
    gateway.reload(&config_for(&mocks, &config("Q4", "")));
    assert_eq!(epoch(&gateway), 2);
    assert_eq!(verdict(experiment_report(&gateway, "--epoch 1")), won);
}
