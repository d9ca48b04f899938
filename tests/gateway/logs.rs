use crate::support::*;

#[test]
fn json_logs_carry_the_request_id_and_a_reload_changes_the_format() {
    let mocks = Mock::fleet(["a"]);
    let tenant = "tenants.'a \"b\" = c'.keys = ['k']\n";
    let mut gateway = Gateway::over(&mocks, tenant);
    let send = |id| gateway.call(&chat("a secret prompt").key("k").header("x-request-id", id));
    send("unlogged");
    gateway.reload(&config_for(&mocks, &format!("{tenant}log.requests = true")));
    send("in-text");
    assert_has(
        &gateway.process.wait_for("request ended"),
        r#"request="in-text" tenant="a \"b\" = c""#,
    );
    gateway.reload(&config_for(
        &mocks,
        &format!("{tenant}log = {{ requests = true, format = 'json' }}"),
    ));
    mocks[0].answer(|call| call.reply(500, "a secret prompt"));
    send("in-json");
    gateway.process.terminate();

    let log = gateway.process.output();
    assert!(!log.contains("unlogged") && !log.contains("secret"), "{log}");
    let lines = log.lines().skip_while(|line| !line.starts_with('{'));
    let lines = lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
    let about_it: Vec<_> = lines.filter(|line| line["request"] == "in-json").collect();
    let summary = |it: &Value| json!([it["level"], it["message"], it["status"], it["tenant"]]);
    assert_eq!(summary(&about_it[0]), json!(["WARN", "attempt failed", null, null]));
    assert_eq!(summary(&about_it[1]), json!(["INFO", "request ended", 502, "a \"b\" = c"]));
}

#[test]
fn with_the_flag_every_line_is_json() {
    let (mock, sandbox) = (Mock::new("a", Face::Generic), Sandbox::new());
    let addresses = "--listen 127.0.0.1:0 --admin-listen 127.0.0.1:0";
    let mut process =
        sandbox.spawn(&format!("serve --backend {} {addresses} --log-format json", mock.url()));
    process.wait_for("listening");
    process.terminate();
    for line in process.output().lines() {
        assert!(serde_json::from_str::<Value>(line).unwrap()["timestamp"].is_string());
    }
}
