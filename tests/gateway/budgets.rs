//! Prices, and tenants' budgets.

use std::time::{Duration, UNIX_EPOCH};

use crate::support::*;

const PRICE: &str = "models.smollm2.price = { input = 1000, cached_input = 100, output = 4000 }\n";
const DAY_SECONDS: u64 = 86_400;
/// 100 tokens, which cost 0.124, or 0.16 with none of them cached.
const USED: &str = r#""usage":{"prompt_tokens":80,"completion_tokens":20,"prompt_tokens_details":{"cached_tokens":40}}"#;

fn answer(mut call: Call) {
    if call.seen.json()["stream"] == true {
        call.begin(&token("Hi"));
        call.send(&format!("{FINISH}data: {{\"choices\":[],{USED}}}\n\n{DONE}"));
        call.end();
    } else {
        call.reply(200, &format!(r#"{{"choices":[{{"message":{{"content":"Hi"}}}}],{USED}}}"#));
    }
}

fn seconds_to_midnight() -> u64 {
    DAY_SECONDS - UNIX_EPOCH.elapsed().unwrap().as_secs() % DAY_SECONDS
}

/// A backend that reports [`USED`], once the day has time left for a test.
fn engine() -> [Mock; 1] {
    wait_until("midnight has passed", || seconds_to_midnight() > 45);
    let mocks = Mock::fleet(["a"]);
    mocks[0].answer(answer);
    mocks
}

fn tenant(budget: &str) -> String {
    format!("{PRICE}tenants.t = {{ keys = ['k'], budget = {{ {budget}, period = 'day' }} }}\n")
}

fn used(gateway: &Gateway) -> Value {
    gateway.call(&Request::get("/v1/usage").key("k")).json()["usage"]["today"].take()
}

fn used_tokens(gateway: &Gateway) -> u64 {
    used(gateway)["tokens"].as_u64().unwrap()
}

#[test]
fn a_budget_runs_out_with_the_sum_of_its_records_and_outlasts_kills() {
    let (mocks, config) = (engine(), tenant("tokens = 1000, cost = 0.372"));
    let gateway = Gateway::over(&mocks, &config);
    let reply = gateway.call(&chat("Hi").key("k"));
    let left = |kind| reply.head.header(&format!("x-tailwise-budget-remaining-{kind}")).unwrap();
    assert_eq!([left("tokens"), left("cost")], ["900", "0.248"]);
    assert_eq!(gateway.column("cost", 1), json!([0.124]));
    gateway.call(&stream("Hi").key("k")).served_by();
    let gateway = gateway.killed().serve(&mocks, &config);
    gateway.call(&chat("Hi").key("k")).served_by();
    let mut gateway = gateway.killed().serve(&mocks, &config);
    assert_eq!(used(&gateway), json!({"tokens": 300, "cost": 0.372}));

    for request in [chat("Hi"), stream("Hi"), message("Hi"), response("Hi")] {
        let (latest, reply) = (seconds_to_midnight(), gateway.call(&request.key("k")));
        reply.assert_error(429, "insufficient_quota");
        assert_eq!(reply.head.header("x-should-retry"), Some("false"));
        for name in ["retry-after", "x-tailwise-budget-reset"] {
            let wait = reply.head.header(name).unwrap().parse().unwrap();
            assert!((seconds_to_midnight()..=latest).contains(&wait), "{reply:?}");
        }
    }
    assert_eq!(mocks[0].posts().len(), 3);
    assert_eq!(gateway.metric("tenant_limited_total limit=budget"), 4.0);
    let ratio = |kind| gateway.metric(&format!("tenant_budget_used_ratio tenant=t kind={kind}"));
    assert_eq!([ratio("tokens"), ratio("cost")], [0.3, 1.0]);
    assert_eq!(gateway.admin_json("/api/tenants/t")["budget"]["tokens"]["remaining"], 700);

    gateway.reload(&config_for(&mocks, &tenant("cost = 1")));
    gateway.call(&chat("Hi").key("k")).served_by();
    gateway.process.terminate();
    assert!(!gateway.sandbox.list("tailwise-data").concat().contains("spend"));

    // A day later, by the rows' own count.
    let rows =
        rusqlite::Connection::open(gateway.sandbox.path("tailwise-data/tenants.db")).unwrap();
    let age =
        "UPDATE entries SET value = json_set(value, '$.spend.day', value ->> '$.spend.day' - 1)";
    assert_eq!(rows.execute(age, []), Ok(3));
    let gateway = gateway.sandbox.serve(&mocks, &config);
    gateway.call(&chat("Hi").key("k")).served_by();
    assert_eq!(used_tokens(&gateway), 100);
}

#[test]
fn a_queued_request_is_checked_when_it_starts() {
    let mocks = engine();
    let gateway = Gateway::over(&mocks, &(tenant("tokens = 100") + "backends.a.slots = 1"));
    let gate = Gate::on(&mocks);
    let (mut first, running) = (gateway.open(&chat("Hi").key("k")), gate.next());
    let waiting = [chat("Hi"), stream("Hi")].map(|request| gateway.open(&request.key("k")));
    gateway.wait_for_metric("queued_requests", 2);
    answer(running);
    first.finish().served_by();
    for mut client in waiting {
        client.finish().assert_error(429, "insufficient_quota");
    }
    assert_eq!(gateway.column("outcome", 3), json!(["ok", "rejected", "rejected"]));
    assert!(gate.is_empty());
    gateway.wait_for_metric("backend_in_flight", 0);
}

#[test]
fn streams_that_end_early_pay_for_what_they_used() {
    let (mocks, config) = (engine(), tenant("tokens = 9000") + "models.smollm2.resume = false");
    let gateway = Gateway::over(&mocks, &config);
    let gate = Gate::on(&mocks);
    let begin = |gateway: &Gateway, tokens| {
        let (mut client, mut call) = (gateway.open(&stream("Hi").key("k")), gate.next());
        call.begin(&(token("a").repeat(tokens) + &token("z")));
        client.read_until("\"z\"");
        (client, call)
    };
    let (client, _call) = begin(&gateway, 4);
    drop(client);
    let (mut client, call) = begin(&gateway, 6);
    call.hang_up();
    client.finish().error_event();
    let records = gateway.records(2);
    let sum = |column| records.iter().map(|record| record[column].as_f64().unwrap()).sum::<f64>();
    let (spent, tokens) = (used(&gateway), sum("prompt_tokens") as u64 + 12);
    assert_eq!((sum("output_tokens"), &spent["tokens"]), (12.0, &json!(tokens)));
    assert!((spent["cost"].as_f64().unwrap() - sum("cost")).abs() < 1e-9);

    let _running = begin(&gateway, 199);
    let gateway = gateway.killed().serve(&mocks, &config);
    assert!(used_tokens(&gateway) > tokens + 200 - 64);
}

#[test]
fn an_upgrade_loses_no_spend_of_either_process() {
    let mocks = engine();
    let gateway = Gateway::over(&mocks, &tenant("tokens = 9000"));
    gateway.call(&chat("Hi").key("k")).served_by();
    let gate = Gate::on(&mocks);
    let (mut old, running) = (gateway.open(&chat("Hi").key("k")), gate.next());
    gateway.upgrade();
    let mut new = gateway.open(&chat("Hi").key("k"));
    answer(gate.next());
    answer(running);
    assert_eq!([old.finish().status, new.finish().status], [200, 200]);
    drop(old);
    wait_until("all three are counted", || used_tokens(&gateway) == 300);
}

#[test]
fn a_budget_of_cost_takes_no_model_without_a_price() {
    let mocks = engine();
    let config = tenant("cost = 5") + "models.free.backends.a = 'smollm2'\n";
    let gateway = Gateway::over(&mocks, &config);
    let reply = gateway.call(&chat("Hi").with("model", "free").key("k"));
    reply.assert_error(403, "forbidden");
    assert_has(&reply.body, "has no price");
    let naming = config.replace("keys = ['k']", "keys = ['k'], models = ['free']");
    gateway.sandbox.write("naming.toml", &config_for(&mocks, &naming));
    let error = gateway.sandbox.run("check --offline --config naming.toml", 1);
    assert_has(&error, "tenants.t.budget: the model \"free\" has no price");
}

#[test]
fn a_hidden_cache_hit_shows_in_no_cost() {
    let mocks = engine();
    let gateway = Gateway::over(&mocks, &(tenant("cost = 1") + "tenants.u.keys = ['u']"));
    let reply = gateway.call(&chat("Hi").key("k"));
    assert_eq!(reply.head.header("x-tailwise-budget-remaining-cost"), Some("0.84"));
    gateway.call(&stream("Bye").key("k")).served_by();
    assert_eq!(used(&gateway), json!({"tokens": 200, "cost": 0.32}));
    assert_eq!(gateway.column("cost", 2), json!([0.16, 0.16]));
    let other = gateway.call(&Request::get("/v1/usage").key("u")).json();
    assert_eq!(json!([other["usage"]["this_month"]["tokens"], other["budget"]]), json!([0, null]));
}

#[test]
fn a_hidden_hit_is_cheaper_only_on_the_tenants_own_prompt() {
    let mocks = engine();
    let gateway = Gateway::over(&mocks, &(tenant("cost = 1") + "tenants.u.keys = ['u']"));
    for (sent, key) in ["u", "k", "k"].into_iter().enumerate() {
        gateway.call(&stream(&words(0, 500)).key(key)).served_by();
        gateway.records(sent + 1);
    }
    assert_eq!(gateway.column("cost", 3), json!([0.16, 0.16, 0.124]));
}

#[test]
fn a_stream_that_is_left_while_its_hit_is_hidden_has_the_same_record_and_charge() {
    let mocks = engine();
    let gateway = Gateway::over(&mocks, &(tenant("cost = 99") + "tenants.u.keys = ['u']"));
    mocks[0].answer(|call| {
        std::thread::sleep(Duration::from_millis(150));
        call.ok();
    });
    (1..=4).for_each(|topic| drop(gateway.call(&stream(&words(topic, 500)).key("u"))));
    let gate = Gate::on(&mocks);
    // The instant answer is held back for as long as this slow backend's prefill would take.
    let request = stream(&words(0, 5000)).key("k").header("x-request-id", "left");
    let (client, mut call) = (gateway.open(&request), gate.next());
    call.begin(&token("a").repeat(5));
    wait_until("it has begun", || gateway.admin_json("/api/requests/left")["ttft_ms"].is_f64());
    drop(client);
    let record = gateway.records(5).remove(4);
    let [prompt, output] =
        ["prompt_tokens", "output_tokens"].map(|it| record[it].as_u64().unwrap());
    let tokens = if output == 0 { 0 } else { prompt + output };
    wait_until("the charge is the record's", || used_tokens(&gateway) == tokens);
    let costs = [&used(&gateway), &record].map(|it| it["cost"].as_f64().unwrap());
    assert!((costs[0] - costs[1]).abs() < 1e-9, "{costs:?}");
}
