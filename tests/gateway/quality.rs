//! Signs of wrong answers: in records, under the guardrail, in a pool and in a shadow.

use crate::support::*;

/// Streams `text`, and counts so many prompt tokens.
fn say(call: Call, text: &str, finish: &str, prompt_tokens: u32) {
    let last = json!({"choices": [{"delta": {}, "finish_reason": finish}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 3}});
    call.replay(&format!("{ROLE}{}data: {last}\n\n{DONE}", token(text)));
}

/// A sound model, which does as it is told.
fn obey(call: Call) {
    let request = call.seen.json();
    match request["messages"][0]["content"].as_str() {
        _ if request["max_tokens"] == 0 => call.reply(400, r#"{"error":"max_tokens must be 1"}"#),
        _ if request["max_tokens"] == 1 => say(call, "", "length", 24),
        Some("Go") => say(call, &"go ".repeat(200), "length", 24),
        _ => say(call, "Paris.", "stop", 24),
    }
}

#[test]
fn a_record_has_the_signs_and_none_of_the_text() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"required": ["city"]}}});
    for (request, text, finish) in [
        (stream("Hi"), "", "stop"),
        (stream("Hi"), &"secret ".repeat(50), "length"),
        (stream("Hi").with("response_format", format.clone()), r#"{"secret": 1}"#, "stop"),
        (stream("Hi").with("response_format", format), r#"{"city": 1}"#, "stop"),
    ] {
        let text = text.to_owned();
        mocks[0].answer(move |call| say(call, &text, finish, 9));
        gateway.call(&request).served_by();
    }
    mocks[0].answer(|call| call.reply(200, r#"{"choices":[{"message":{"content":null}}]}"#));
    gateway.call(&chat("Hello")).served_by();
    gateway.call(&chat("").with("messages", json!([{"role": "assistant", "content": "Bye"}])));
    let columns = ["empty", "looped", "malformed", "prompt_bytes"].map(|it| gateway.column(it, 6));
    assert_eq!(
        json!(columns),
        json!([
            [1, 0, 0, 0, 1, null],
            [0, 1, 0, 0, 0, null],
            [null, null, 1, 0, null, null],
            [2, 2, 2, 2, 5, 3]
        ])
    );
    assert!(!json!(gateway.journal()).to_string().contains("secret"));
    gateway.wait_for_metric("buffered_bytes", 0);
}

#[test]
fn an_empty_arm_is_stopped_and_stays_out_of_the_pool_when_the_experiment_ends() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[0].answer(obey);
    mocks[1].answer(|call| say(call, "", "stop", 24));
    let gateway = Gateway::over(&mocks, &format!("{A_B}metric = 'e2e'"));
    gateway.routes(0..80);
    assert_has(&gateway.process.wait_for("GUARDRAIL"), "100% of the replies of new were empty");
    assert!(mocks[1].posts().len() < 30);
    gateway.records(80);
    let report = experiment_report(&gateway, "");
    let new = &report["arms"][1];
    assert_eq!(
        json!([report["verdict"], new["empty_rate"], new["worse_on"]]),
        json!(["undecided", 1.0, ["empty"]])
    );

    gateway.reload(&config_for(&mocks, ""));
    gateway.process.wait_for("stay out of the model's pool");
    assert!((0..10).all(|it| gateway.call(&turn(it)).served_by() == "a"));
}

#[test]
fn an_arm_with_another_template_has_no_verdict_but_is_not_stopped() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[0].answer(obey);
    mocks[1].answer(|call| say(call, "2019-06", "length", 17));
    let gateway = Gateway::over(&mocks, &format!("{A_B}metric = 'e2e'"));
    gateway.routes(0..130);
    gateway.records(130);
    let report = experiment_report(&gateway, "");
    assert_eq!(
        json!([
            report["verdict"],
            report["unfair"],
            report["stopped"],
            report["arms"][1]["worse_on"]
        ]),
        json!(["undecided", true, [], ["cut_off", "prompt_count"]])
    );
    assert_has(
        report["headline"].as_str().unwrap(),
        "There is no verdict on end-to-end time: it is",
    );
    let page = gateway.sandbox.run("experiment report x --config tailwise.toml --format html", 0);
    for part in ["<svg", "tokens than", "Not compared:", "both run on localhost"] {
        assert_has(&page, part);
    }
}

#[test]
fn a_client_that_knows_its_arm_cannot_have_it_stopped() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks.iter().for_each(|mock| mock.answer(obey));
    let gateway = Gateway::over(&mocks, A_B);
    let routes = gateway.routes(0..80);
    for session in (0..80).filter(|session| routes[*session] == "new/b") {
        let ask = |text| stream(text).header("x-session-id", &session.to_string());
        for request in [ask("Go"), ask("Hi").with("max_tokens", 1), ask("Hi").with("max_tokens", 0)]
        {
            assert_eq!(gateway.call(&request).arm(), "new");
        }
    }
    assert_eq!(gateway.routes(0..80), routes);
}

#[test]
fn a_pool_member_that_answers_unlike_its_peers_is_a_finding_and_a_metric() {
    let mocks = Mock::fleet(["a", "b", "c"]);
    mocks.iter().for_each(|mock| mock.answer(obey));
    mocks[1].answer(|call| say(call, "", "stop", 17));
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, "") }.start();
    (0..90).for_each(|it| _ = gateway.call(&turn(it)).served_by());
    gateway.records(90);
    let flagged = ["", " backend=b sign=empty", " backend=b sign=prompt_count"]
        .map(|labels| gateway.metric(&format!("backend_unlike_peers{labels}")));
    assert_eq!(flagged, [2.0, 1.0, 1.0]);
    let findings = gateway.report("")["findings"].to_string();
    assert_has(&findings, "b counted 29% fewer tokens than its peers");
    assert_eq!(findings.matches("answers unlike").count(), 2, "{findings}");
}

#[test]
fn a_copy_records_how_far_it_agreed_whichever_reply_ends_first() {
    let mocks = Mock::fleet(["a", "b"]);
    let gates = [Gate::on(&mocks[..1]), Gate::on(&mocks[1..])];
    let shadow = "[experiments.x]\nmodel = 'smollm2'\ncontrol = 'old'\n\
        arms.old.backends = ['a']\narms.new = { backends = ['b'], shadow = 1 }";
    let gateway = Gateway::over(&mocks, shadow);
    for (first, name) in [(0, "a"), (1, "b")] {
        let mut client = gateway.open(&turn(first));
        say(gates[first].next(), "The capital is Paris.", "stop", 9);
        gateway.wait_for_metric(&format!("backend_in_flight backend={name}"), 0);
        say(gates[1 - first].next(), "The capital is Rome.", "stop", 9);
        client.finish().served_by();
    }
    assert_eq!(gateway.column("agreement", 4), json!([null, 0.75, null, 0.75]));
    let report = experiment_report(&gateway, "");
    assert_has(&report["findings"].to_string(), "The replies of new agree 75% with those of old");
}
