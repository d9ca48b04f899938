use crate::support::*;

fn post(gateway: &Gateway, path: &str) -> Reply {
    gateway.call_admin(&Request::post(&format!("/api/experiments/{path}"), ""))
}

fn break_streams(mock: &Mock) {
    mock.answer(|mut call| {
        call.begin(&token("Hi"));
        call.hang_up();
    });
}

#[test]
fn a_harmful_arm_is_stopped_loudly_until_it_is_resumed_even_after_a_kill() {
    let mocks = Mock::fleet(["a", "b"]);
    break_streams(&mocks[1]);
    let mut gateway = Gateway::over(&mocks, A_B);
    (0..100).for_each(|it| _ = gateway.call(&turn(it)));
    assert_has(&gateway.process.wait_for("GUARDRAIL"), "recent requests failed");
    gateway.wait_for_metric("experiment_arm_stopped arm=new", 1);
    gateway.records(100);
    wait_until("it is saved", || experiment_report(&gateway, "")["stopped"][0]["arm"] == "new");
    let report = experiment_report(&gateway, "");
    assert!(report["epoch"] == 1 && report["arms"][1]["error_rate"] == 1.0, "{report}");

    mocks[1].answer(Call::ok);
    gateway.process.signal(rustix::process::Signal::KILL);
    gateway.process.exit_code();
    let gateway = Gateway::launch(gateway.sandbox, "serve --config tailwise.toml");
    gateway.wait_for_fleet();
    gateway.process.wait_for("this arm is still stopped");
    assert_eq!(gateway.routes(0..20), ["old/a"; 20]);
    // Not even when the control is gone.
    gateway.call_admin(&Request::post("/api/backends/a/drain", ""));
    gateway.call(&turn(0)).assert_error(503, "no_backend");
    gateway.call_admin(&Request::post("/api/backends/a/resume", ""));

    assert_eq!(post(&gateway, "x/arms/new/resume").status, 204);
    assert!(gateway.routes(0..20).contains(&"new/b".into()));
    let report = gateway.admin_json("/api/experiments/x");
    assert_eq!(json!([report["epoch"], report["stopped"]]), json!([3, []]));
}

#[test]
fn errors_that_failover_hides_from_users_still_stop_the_arm() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[1].answer(|call| call.reply(500, "{}"));
    let gateway = Gateway::over(&mocks, A_B);
    assert!(gateway.routes(0..100).iter().all(|it| it.ends_with("/a")));
    gateway.wait_for_metric("experiment_arm_stopped arm=new", 1);
}

#[test]
fn an_arm_that_refuses_what_the_control_serves_is_stopped() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[1].answer(|call| call.reply(400, r#"{"error":"no tools here"}"#));
    let gateway = Gateway::over(&mocks, A_B);
    (0..100).for_each(|it| _ = gateway.call(&turn(it)));
    gateway.wait_for_metric("experiment_arm_stopped arm=new", 1);
}

#[test]
fn it_leaves_alone_the_control_a_fleet_that_all_misses_and_one_told_to() {
    for (broken, before, after) in [
        (Some(0), "", ""),
        (None, "slo.ttft = '0.001ms'\n", ""),
        (Some(1), "", "guardrail = 'off'"),
    ] {
        let mocks = Mock::fleet(["a", "b"]);
        broken.into_iter().for_each(|at: usize| break_streams(&mocks[at]));
        let gateway = Gateway::over(&mocks, &format!("{before}{A_B}{after}"));
        (0..100).for_each(|it| _ = gateway.call(&turn(it)));
        gateway.records(100);
        assert_eq!(gateway.metric("experiment_arm_stopped"), 0.0);
    }
}

#[test]
fn an_operator_can_stop_any_arm_but_the_control_and_a_reload_does_not_undo_it() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, A_B);
    post(&gateway, "x/arms/old/stop").assert_error(400, "invalid_request");
    post(&gateway, "x/arms/other/stop").assert_error(404, "not_found");
    assert_eq!(post(&gateway, "x/arms/new/stop").status, 204);
    gateway.reload(&config_for(&mocks, &A_B.replacen("0.5", "0.1", 1).replacen("0.5", "0.9", 1)));
    assert_eq!(gateway.routes(0..10), ["old/a"; 10]);
}

#[test]
fn a_version_1_file_opens_and_one_that_cannot_be_read_is_left_alone() {
    let (mocks, text) = (Mock::fleet(["a", "b"]), include_str!("experiments_version_1.json"));
    let setup = Setup::new(&mocks, A_B);
    setup.sandbox.write(
        "tailwise-data/experiments.json",
        &format!("\u{feff}{}", text.replace('\n', "\r\n")),
    );
    let mut gateway = setup.start();
    assert_eq!(gateway.routes(0..10), ["old/a"; 10]);
    assert_eq!(
        experiment_report(&gateway, "--epoch 7")["arms"][0]["quantizations"],
        json!(["AWQ"])
    );
    assert_eq!(experiment_report(&gateway, "")["epoch"], 8);
    gateway.process.terminate();
    let serve = "serve --config tailwise.toml --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0";
    for (text, cause) in [(&text[..99], "EOF"), (&text.replace(": 1,", ": 2,"), "a newer release")]
    {
        gateway.sandbox.write("tailwise-data/experiments.json", text);
        assert_has(&gateway.sandbox.run(serve, 1), cause);
        assert_eq!(
            std::fs::read_to_string(gateway.sandbox.path("tailwise-data/experiments.json"))
                .unwrap(),
            text
        );
    }
}
