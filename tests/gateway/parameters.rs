//! A model's aliases, defaults and caps, and the fields that steer an engine.

use crate::support::*;

fn sent(mock: &Mock) -> Value {
    let mut body = mock.posts().pop().unwrap().json();
    body.as_object_mut().unwrap().retain(|key, _| key != "model" && key != "messages");
    body
}

#[test]
fn an_exact_name_beats_an_alias_and_a_longer_pattern_a_shorter() {
    let mocks = Mock::fleet(["a", "b"]);
    let config = "models.big = { backends.a = 'own', aliases = ['claude-*', '*'] }
        models.small = { backends.b = 'own', aliases = ['claude-*haiku*', 'claude-x'] }
        tenants.all.keys = ['all']
        tenants.few = { keys = ['few'], models = ['small'] }";
    let gateway = Gateway::over(&mocks, config);
    mocks[1].answer(|call| call.reply(200, r#"{"model":"own","choices":[]}"#));
    let ask = |name: &str, key| gateway.call(&chat("Hi").with("model", name).key(key));
    let names = ["claude-opus-5", "anything", "claude-3-haiku-1", "claude-x", "small"];
    assert_eq!(names.map(|name| ask(name, "all").served_by()), ["a", "a", "b", "b", "b"]);
    assert_eq!(mocks[0].posts()[0].json()["model"], "own");
    assert_eq!(ask("claude-x", "few").json()["model"], "claude-x");
    ask("claude-opus-5", "few").assert_error(403, "forbidden");
    ask(&"x".repeat(300), "all").assert_error(404, "model_not_found");
    assert_eq!(gateway.call(&Request::get("/v1/models/claude-x").key("few")).json()["id"], "small");
}

#[test]
fn defaults_fill_gaps_caps_lower_and_remove_removes() {
    let mocks = Mock::fleet(["a"]);
    let config = "[models.smollm2]
        defaults = { temperature = 0.7, chat_template_kwargs = { enable_thinking = false } }
        caps = { max_tokens = 100, top_p = 0.9 }
        remove = ['logit_bias', 'seed']";
    let gateway = Gateway::over(&mocks, config);
    let kwargs = json!({"enable_thinking": false});
    for (fields, expected) in [
        ("", json!({"temperature": 0.7, "max_tokens": 100})),
        (
            r#""Temperature":2,"Top_P":1,"Seed":1,"#,
            json!({"temperature": 0.7, "top_p": 0.9, "max_tokens": 100}),
        ),
        (
            r#""temperature":0,"top_p":0.5,"max_tokens":7,"#,
            json!({"temperature": 0, "top_p": 0.5, "max_tokens": 7}),
        ),
        (
            r#""seed":1, "logit_bias":{"1":2},"temperature":null,"top_p":"1","max_completion_tokens":900,"#,
            json!({"temperature": 0.7, "top_p": 0.9, "max_completion_tokens": 100}),
        ),
        (
            r#""n_predict":-1,"max_tokens":5,"seed":1,"seed":2,"#,
            json!({"temperature": 0.7, "n_predict": 5, "max_tokens": 5}),
        ),
    ] {
        let mut expected = expected;
        expected["chat_template_kwargs"] = kwargs.clone();
        let before = format!(r#"{{{fields}"model":"smollm2","messages":[]}}"#);
        let after = format!(r#"{{"model":"smollm2",{fields}"messages":[]}}"#);
        for body in [before, after] {
            gateway.call(&Request::post(CHAT, &body)).served_by();
            assert_eq!(sent(&mocks[0]), expected, "{body}");
        }
    }
    gateway.call(&response("Hi"));
    assert_eq!(sent(&mocks[0])["max_output_tokens"], 100);
}

#[test]
fn a_fallback_gets_its_own_parameters() {
    let mocks = Mock::fleet(["a", "b"]);
    mocks[0].answer(|call| call.reply(500, "{}"));
    let config = "models.m = { backends.a = 'own', fallback = 'spare', defaults.top_k = 5 }
        models.spare = { backends.b = 'own', remove = ['min_p'], caps.max_completion_tokens = 9 }";
    let gateway = Gateway::over(&mocks, config);
    assert_eq!(gateway.call(&chat("Hi").with("model", "m").with("min_p", 1)).served_by(), "b");
    assert_eq!(
        mocks.each_ref().map(sent),
        [json!({"top_k": 5, "min_p": 1}), json!({"max_completion_tokens": 9})]
    );
}

#[test]
fn only_a_trusted_tenant_steers_the_engine() {
    let mocks = Mock::fleet(["a"]);
    let config = "tenants.t.keys = ['k']\ntenants.ops = { keys = ['ops'], trusted = true }";
    let gateway = Gateway::over(&mocks, config);
    let pushy =
        chat("Hi").with("priority", -999).with("id_slot", 0).header("x-vllm-priority", "-999");
    let seen = |key| {
        gateway.call(&pushy.clone().key(key)).served_by();
        (sent(&mocks[0]), mocks[0].posts().pop().unwrap().head.header("x-vllm-priority").is_some())
    };
    assert_eq!(seen("k"), (json!({}), false));
    assert_eq!(seen("ops"), (json!({"priority": -999, "id_slot": 0}), true));
    for field in ["kv_transfer_params", "input_ids", "prompt_token_ids"] {
        let hidden = chat("Hi").with(field, json!({"prompt_token_ids": [1]}));
        let refused = gateway.call(&hidden.clone().key("k"));
        refused.assert_error(403, "forbidden");
        assert_has(&refused.body, field);
        gateway.call(&hidden.key("ops")).served_by();
        gateway.call(&chat("Hi").with(field, Value::Null).key("k")).served_by();
    }
}

#[test]
fn text_that_goes_to_the_template_is_charged_even_if_the_client_hangs_up() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "tenants.t = { keys = ['k'], tokens_per_minute = 1000 }");
    let gate = Gate::on(&mocks);
    let request = stream("Hi").with("documents", json!([{"text": words(0, 20_000)}])).key("k");
    let (client, call) = (gateway.open(&request), gate.next());
    drop(client);
    assert!(call.is_dropped_by_gateway());
    gateway.records(1);
    gateway.call(&chat("Hi").key("k")).assert_error(429, "rate_limit_exceeded");
}
