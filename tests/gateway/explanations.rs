//! Finding a request, and why it was slow.

use crate::support::*;

/// A test holds a request for `PAST_TARGET_MS`, and no machine misses the other target.
const TARGETS: &str = "slo = { ttft = '100ms', tpot = 'off' }\n";
const PAST_TARGET_MS: u64 = 110;

fn named(id: &str) -> Request {
    stream("Hi").header("x-request-id", id)
}

fn ids(gateway: &Gateway, list: &str, query: &str) -> Vec<String> {
    let found = gateway.admin_json(&format!("/api/requests?{query}"));
    found[list].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().into()).collect()
}

/// The phase that a test holds grows until it is the longest, however slow the others were.
#[track_caller]
fn wait_for_cause(gateway: &Gateway, id: &str, cause: &str, words: &str) -> Value {
    let mut found = Value::Null;
    wait_until(&format!("{id} is late by {cause}"), || {
        found = gateway.call_admin(&Request::get(&format!("/api/requests/{id}"))).json();
        found["cause"] == cause && found["why_slow"].as_str().unwrap().contains(words)
    });
    found
}

#[test]
fn waits_are_explained_while_they_last_and_from_the_journal_after_a_restart() {
    let mocks = Mock::fleet(["a"]);
    let config = "backends.a.slots = 1\nlimits.queue_timeout = '10m'\ntenants.chat.keys = ['chat']\n\
                  tenants.bulk = { keys = ['bulk'], max_concurrency = 1 }";
    let (gateway, gate) = (Gateway::over(&mocks, &format!("{TARGETS}{config}")), Gate::on(&mocks));
    let (first, call) = (gateway.open(&named("first").key("bulk")), gate.next());
    let capped = gateway.open(&named("capped").key("bulk"));
    let waiting = wait_for_cause(&gateway, "capped", "tenant_cap", "tenant bulk's own cap");
    assert_eq!(json!([waiting["state"], waiting["outcome"]]), json!(["at_tenant_cap", null]));
    let queued = gateway.open(&named("queued").key("chat"));
    wait_for_cause(&gateway, "queued", "queue", "behind 1 request of tenant bulk");
    wait_for_cause(&gateway, "first", "slow_backend", "a was slow");
    assert_eq!(ids(&gateway, "running", "tenant=bulk&verdict=missed"), ["first", "capped"]);

    let slo = || gateway.admin_json("/api/status")["slo"].clone();
    wait_until("all three are late", || slo()["late"] == 3);
    let counts =
        ["state", "missed", "running", "waiting", "at_tenant_cap"].map(|it| slo()[it].clone());
    assert_eq!(json!(counts), json!(["failing", 0, 1, 2, 1]));

    mocks[0].answer(Call::ok);
    call.ok();
    assert_eq!([first, capped, queued].map(|mut client| client.finish().status), [200; 3]);
    let record = gateway.records(3).pop().unwrap();
    let ahead = json!([record["ahead"], record["ahead_tenant"], record["ahead_of_tenant"]]);
    assert_eq!(ahead, json!([1, "bulk", 1]));
    assert!(ids(&gateway, "running", "").is_empty());
    let before = gateway.admin_json("/api/requests/queued");

    let gateway = gateway.restarted();
    let after = gateway.admin_json("/api/requests/queued");
    assert_eq!(json!([after["cause"], after["ahead"]]), json!([before["cause"], before["ahead"]]));
    let explain = |id, code| {
        gateway.sandbox.run(&format!("explain {id} --url http://{}", gateway.admin), code)
    };
    assert_has(&explain("queued", 0), after["why_slow"].as_str().unwrap());
    assert_has(&explain("capped", 0), "\ntenant cap ");
    assert_has(&explain("absent", 1), "no request");
}

#[test]
fn a_failed_attempt_and_a_stalled_stream_are_told_apart() {
    let mocks = Mock::fleet(["a", "b"]);
    let config = "slo = { ttft = '100ms', tpot = '1ms' }";
    let (gateway, gate) = (Gateway::over(&mocks, config), Gate::on(&mocks));
    let (mut client, failing) = (gateway.open(&named("retried")), gate.next());
    let failed_on = failing.backend;
    pause(PAST_TARGET_MS);
    mocks.iter().for_each(|mock| mock.answer(Call::ok));
    failing.reply(500, "{}");
    client.finish().served_by();
    gateway.records(1);
    let retried = gateway.admin_json("/api/requests/retried");
    let phases = retried["waterfall"].as_array().unwrap();
    let retry = phases.iter().find(|it| it["phase"] == "retry").unwrap();
    assert!(retry["ms"].as_f64() >= Some(PAST_TARGET_MS as f64), "{retried}");
    assert_eq!(ids(&gateway, "requests", &format!("backend={failed_on}")), ["retried"]);

    gateway.reload(&config_for(&mocks, "slo = { ttft = '10m', tpot = '1s', e2e = '100ms' }"));
    let gate = Gate::on(&mocks);
    let (mut client, mut call) = (gateway.open(&named("stalled")), gate.next());
    call.begin(&token("Hi"));
    client.read_until("Hi");
    wait_for_cause(&gateway, "stalled", "slow_backend", "on 1 token");
}

#[test]
fn only_the_request_that_finds_its_model_unloaded_is_marked() {
    let mocks = Mock::fleet(["a"]);
    let listed = |state| json!({"data": [{"id": MODEL, "status": {"value": state}}]});
    mocks[0].page("/v1/models", 200, listed("unloaded"));
    let (gateway, gate) = (Gateway::over(&mocks, TARGETS), Gate::on(&mocks));
    let (mut client, call) = (gateway.open(&named("loads")), gate.next());
    wait_for_cause(&gateway, "loads", "model_load", "a had to load the model first");
    mocks[0].page("/v1/models", 200, listed("loaded"));
    mocks[0].answer(Call::ok);
    call.ok();
    client.finish().served_by();
    wait_until("it is loaded", || {
        gateway.admin_json("/api/backends/a")["models"][0]["loaded"] == true
    });
    gateway.records(1);
    gateway.call(&stream("Hi")).served_by();
    assert_eq!(gateway.column("model_load", 2), json!([1, 0]));
}

#[test]
fn each_filter_finds_the_same_in_memory_and_in_the_journal_and_no_session_id_is_stored() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(
        &mocks,
        "auth = 'none'\nslo.ttft = '10m'\nslo.tpot = 'off'\ntenants.t.keys = ['k']",
    );
    for (number, request) in [
        named("one").key("k").header("x-claude-code-session-id", "chat of alice"),
        named("two").with("prompt_cache_key", "chat of alice"),
        named("twice").key("k").header("x-session-id", "another"),
        named("twice").with("model", "absent"),
    ]
    .iter()
    .enumerate()
    {
        pause(2);
        gateway.call(request);
        gateway.records(number + 1);
    }
    let check = |gateway: &Gateway| {
        for (query, expected) in [
            ("", &["twice", "twice", "two", "one"][..]),
            ("q=chat+of+alice", &["two", "one"]),
            ("q=chat+of+alice&tenant=t", &["one"]),
            ("q=two", &["two"]),
            ("q=%27+OR+1--", &[]),
            ("backend=a&model=smollm2&verdict=met", &["twice", "two", "one"]),
            ("backend=b", &[]),
            ("outcome=client_error", &["twice"]),
        ] {
            assert_eq!(ids(gateway, "requests", query), expected, "{query}");
        }
        assert_eq!(gateway.admin_json("/api/requests/twice")["outcome"], "client_error");
        let at = &gateway.admin_json("/api/requests?q=another")["requests"][0]["arrived_at_ms"];
        assert_eq!(
            gateway.admin_json(&format!("/api/requests/twice?arrived_at_ms={at}"))["outcome"],
            "ok"
        );
    };
    check(&gateway);
    let gateway = gateway.restarted();
    check(&gateway);
    for file in gateway.sandbox.list("tailwise-data") {
        let bytes = std::fs::read(gateway.sandbox.path(&format!("tailwise-data/{file}")));
        assert!(
            !String::from_utf8_lossy(&bytes.unwrap_or_default()).contains("of alice"),
            "{file}"
        );
    }
    for (query, cause) in [("outcome=slow", "cancelled, running"), ("tennant=t", "unknown field")] {
        let refused = gateway.call_admin(&Request::get(&format!("/api/requests?{query}")));
        refused.assert_error(400, "invalid_request");
        assert_has(&refused.body, cause);
    }
}

#[test]
fn pages_give_each_match_once_however_far_apart_the_matches_are() {
    let mocks = Mock::fleet(["a"]);
    let sandbox = Sandbox::with_records(&mocks, 17_000);
    sandbox.sql("UPDATE requests SET tenant = 'rare' WHERE seq % 128 = 0 OR seq % 128 = 105");
    let gateway = sandbox.serve(&mocks, "");
    let (mut found, mut query) = (Vec::new(), Some("tenant=rare".to_owned()));
    while let Some(page) = query.map(|query| gateway.admin_json(&format!("/api/requests?{query}")))
    {
        found.extend(page["requests"].as_array().unwrap().iter().map(|it| it["id"].clone()));
        query = page["next"].as_i64().map(|next| format!("tenant=rare&before={next}"));
    }
    let expected = (1..=17_000).rev().filter(|seq| [0, 105].contains(&(seq % 128)));
    assert_eq!(found, expected.map(|seq| json!(seq.to_string())).collect::<Vec<_>>());
    // The oldest, and those on either side of the first scan's end.
    for id in ["1", "8808", "8809"] {
        assert_eq!(gateway.admin_json(&format!("/api/requests/{id}"))["id"], id);
    }
}
