use crate::support::*;

fn shadowed(keys: &str) -> String {
    format!(
        "[experiments.x]\nmodel = 'smollm2'\ncontrol = 'old'\nmetric = 'e2e'\n\
         arms.old.backends = ['a']\narms.new = {{ backends = ['b'], {keys} }}"
    )
}

#[test]
fn whole_conversations_are_copied_and_count_only_in_the_experiment() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &shadowed("shadow = 0.3, max_concurrency = 200"));
    assert_eq!([gateway.routes(0..50), gateway.routes(0..50)].concat(), ["old/a"; 100]);
    let copies = gateway.journal_copies(100);
    assert!((16..48).contains(&copies) && copies == mocks[1].posts().len());
    assert_eq!(mocks[1].posts()[0].body, mocks[0].posts()[0].body);

    let arms = &experiment_report(&gateway, "")["arms"];
    let counts = json!([
        arms[0]["requests"],
        arms[1]["requests"],
        arms[1]["conversations"],
        arms[1]["shadow"]
    ]);
    assert_eq!(counts, json!([copies, copies, copies / 2, true]));
    let totals = ["", "--arm new"].map(|flags| gateway.report(flags)["total"]["requests"].clone());
    assert_eq!(json!(totals), json!([100, copies]));
    assert_eq!(gateway.metric("requests_total"), 100.0);
}

#[test]
fn a_shadow_that_hangs_holds_no_request_no_tenants_place_and_no_shutdown() {
    for limit in ["shadow = 1, max_concurrency = 2", "shadow = 1"] {
        let mocks = Mock::fleet(["a", "b"]);
        let gate = Gate::on(&mocks[1..]);
        let slots = if limit.contains("max") { "" } else { "backends.b.slots = 2\n" };
        let tenant = "tenants.t = { keys = ['k'], max_concurrency = 1, max_queue = 0, requests_per_minute = 6 }\n";
        let mut gateway = Gateway::over(&mocks, &format!("{slots}{tenant}{}", shadowed(limit)));
        (0..6).for_each(|it| assert_eq!(gateway.call(&turn(it).key("k")).served_by(), "a"));
        let _hanging = [gate.next(), gate.next()];
        gateway.wait_for_metric("experiment_requests_total result=skipped", 4);
        assert!(gate.is_empty() && gateway.metric("queued_requests") == 0.0);
        assert_eq!(gateway.admin_json("/api/tenants/t")["rate_limited"], 0);
        gateway.process.terminate();
        gateway.records(8);
    }
}

#[test]
fn a_shadow_that_fails_loses_and_never_serves_a_user() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[1].answer(|call| call.reply(500, "{}"));
    let gateway = Gateway::over(&mocks, &shadowed("shadow = 1, max_concurrency = 200"));
    assert_eq!(gateway.routes(0..70), ["old/a"; 70]);
    gateway.records(140);
    assert_eq!(
        (mocks[0].posts().len(), &experiment_report(&gateway, "")["winner"]),
        (70, &json!("old"))
    );
    mocks[1].answer(Call::ok);
    gateway.call_admin(&Request::post("/api/backends/a/drain", ""));
    gateway.call(&turn(0)).assert_error(503, "no_backend");
}

impl Gateway {
    /// Waits until `real` requests are written, each with any copy that it had.
    fn journal_copies(&self, real: usize) -> usize {
        let count =
            |is_so: fn(&Value) -> bool| self.journal().iter().filter(|it| is_so(it)).count();
        let copies = || count(|it| it["role"] == "shadow");
        wait_until("all are written", || {
            count(|it| it["role"] == "member") == real
                && count(|it| !it["pair"].is_null()) == 2 * copies()
        });
        copies()
    }
}

#[test]
fn a_shadows_context_is_not_offered_to_clients() {
    let mocks = Mock::fleet(["a", "b"]);
    let contexts = "backends.a.context = 500\nbackends.b.context = 8000";
    let gateway = Gateway::over(&mocks, &format!("{contexts}\n{}", shadowed("shadow = 1")));
    assert_eq!(gateway.call(&Request::get("/v1/models")).json()["data"][0]["max_model_len"], 500);
}

#[test]
fn a_request_that_waits_in_an_arm_is_not_served_by_it_once_it_is_a_shadow() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &format!("backends.b.slots = 1\n{A_B}"));
    let (_gate, call, [mut running, mut queued]) = gateway.queue_in_new_arm(&mocks[1..]);
    gateway
        .reload(&config_for(&mocks, &format!("backends.b.slots = 1\n{}", shadowed("shadow = 1"))));
    call.ok();
    assert_eq!([running.finish().served_by(), queued.finish().served_by()], ["b", "a"]);
}

#[test]
fn a_copys_response_is_never_the_one_that_is_continued() {
    let mocks = Mock::fleet(["a", "b"]);
    let gateway = Gateway::over(&mocks, &shadowed("shadow = 1"));
    let same = |call: Call| call.reply(200, r#"{"id":"resp_1","status":"completed"}"#);
    mocks[0].answer(same);
    let gate = Gate::on(&mocks[1..]);
    assert_eq!(gateway.call(&response("Hi")).served_by(), "a");
    same(gate.next());
    gateway.journal_copies(1);
    mocks[1].answer(same);
    assert_eq!(
        gateway.call(&response("Hi").with("previous_response_id", "resp_1")).served_by(),
        "a"
    );
}
