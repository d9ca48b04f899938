use crate::support::*;

const TENANTS: &str = r#"
tenants.search.keys = ["old-key", "env:NEW_KEY"]
tenants.other.keys = ["file:other.key"]
"#;

fn gateway(mocks: &[Mock], more: &str) -> Gateway {
    let sandbox = Sandbox::new().env("NEW_KEY", "new-key");
    sandbox.write("other.key", "other-key\r\n");
    Setup { sandbox, ..Setup::new(mocks, &format!("{TENANTS}{more}")) }.start()
}

#[test]
fn each_key_names_its_tenant_in_either_header_and_goes_no_further() {
    let mocks = Mock::fleet(["a"]);
    let mut gateway = gateway(&mocks, "log.requests = true");
    for request in [
        chat("Hi").key("old-key"),
        stream("Hi").header("authorization", "bearer  new-key"),
        chat("Hi").key("unused").header("x-api-key", "other-key"),
    ] {
        gateway.call(&request).served_by();
    }
    assert_eq!(gateway.column("tenant", 3), json!(["search", "search", "other"]));
    assert_eq!(gateway.report("--by tenant")["groups"].as_array().unwrap().len(), 2);
    let headers: Vec<_> = mocks[0].posts().into_iter().map(|seen| seen.head.headers).collect();
    let pages = gateway.metrics() + &gateway.admin_json("/api/tenants").to_string();
    gateway.process.terminate();
    let everything =
        format!("{headers:?} {pages} {:?} {}", gateway.journal(), gateway.process.output());
    assert!(!everything.contains("-key"), "{everything}");
}

#[test]
fn without_a_valid_key_only_the_probes_answer_and_nothing_is_recorded() {
    let mocks = Mock::fleet(["a"]);
    let gateway = gateway(&mocks, "");
    let routes =
        [chat(&words(0, 400_000)), Request::get("/v1/models"), Request::get("/v1/models/x")];
    for request in routes {
        for refused in [request.clone(), request.clone().key("old-ke"), request.key("")] {
            gateway.call(&refused).assert_error(401, "invalid_api_key");
        }
    }
    assert_eq!(
        ["/health", "/ready"].map(|path| gateway.call(&Request::get(path)).status),
        [200; 2]
    );
    assert_eq!(gateway.metric("auth_failures_total listener=api"), 9.0);
    gateway.call(&chat("Hi").key("old-key")).served_by();
    assert_eq!((gateway.records(1).len(), mocks[0].posts().len()), (1, 1));
}

#[test]
fn a_new_key_works_with_the_lines_that_came_with_it() {
    let printed = Sandbox::new().run("key new team.a", 0);
    let key = printed.lines().find(|line| line.starts_with("tw-")).unwrap();
    let lines = &printed[printed.find("[tenants.").unwrap()..];
    assert!(!lines.contains(key) && !Sandbox::new().run("key new", 0).contains(key));
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, lines);
    gateway.call(&chat("Hi").key(key)).served_by();
    assert_eq!(gateway.column("tenant", 1), json!(["team.a"]));
    let hash = lines.split('"').find(|part| part.starts_with("sha256:")).unwrap();
    gateway.call(&chat("Hi").key(hash)).assert_error(401, "invalid_api_key");
}

#[test]
fn an_address_that_keeps_guessing_is_slowed_and_its_valid_key_is_not() {
    let mocks = Mock::fleet(["a"]);
    let gateway = gateway(&mocks, "");
    let mut guesses: Vec<_> =
        (0..40).map(|n| gateway.open(&chat("Hi").key(&n.to_string()))).collect();
    gateway.wait_for_metric("auth_failures_total", 40);
    gateway.process.wait_for("wrong keys keep coming");
    // A valid key that was slowed as well could never overtake an earlier guess. A busy machine
    // only prevents that at times.
    wait_until("the valid key overtakes a guess", || {
        let (began, failures) = (std::time::Instant::now(), gateway.metric("auth_failures_total"));
        let mut slowed = gateway.open(&chat("Hi").key("wrong"));
        gateway.wait_for_metric("auth_failures_total", failures as u32 + 1);
        gateway.call(&chat("Hi").key("old-key")).served_by();
        let has_overtaken = slowed.has_heard_nothing();
        slowed.finish().assert_error(401, "invalid_api_key");
        assert!(began.elapsed().as_secs() >= 2);
        has_overtaken
    });
    guesses.iter_mut().for_each(|guess| guess.finish().assert_error(401, "invalid_api_key"));
}

#[test]
fn a_tenant_sees_and_uses_only_its_models() {
    let mocks = Mock::fleet(["a"]);
    mocks[0].page("/v1/models", 200, json!({"data": [{"id": MODEL}, {"id": "secret"}]}));
    let gateway = gateway(&mocks, "tenants.search.models = ['smollm2', 'absent']");
    let listed = |key| {
        let page = gateway.call(&Request::get("/v1/models").key(key)).json();
        page["data"].as_array().unwrap().iter().map(|model| model["id"].clone()).collect::<Value>()
    };
    assert_eq!(
        (listed("old-key"), listed("other-key")),
        (json!([MODEL]), json!(["secret", MODEL]))
    );
    let ask = |model: &str| gateway.call(&chat("Hi").with("model", model).key("old-key"));
    ask("smollm2:latest").served_by();
    for model in ["secret", "secret:latest", "imaginary"] {
        ask(model).assert_error(403, "forbidden");
    }
    for (field, value) in [
        ("lora_path", json!("secret")),
        ("lora", json!([{"id": 0, "scale": 1}])),
        ("lora_request", json!({"lora_name": "secret"})),
    ] {
        let adapted = chat("Hi").with(field, value);
        gateway.call(&adapted.clone().key("old-key")).assert_error(403, "forbidden");
        gateway.call(&adapted.key("other-key")).served_by();
    }
    gateway.call(&chat("Hi").with("lora", json!([])).key("old-key")).served_by();
    let absent = ask("absent");
    absent.assert_error(404, "model_not_found");
    assert!(!absent.body.contains("secret"), "{absent:?}");
    gateway
        .call(&Request::get("/v1/models/secret").key("old-key"))
        .assert_error(404, "model_not_found");
}

#[test]
fn with_auth_none_a_key_is_optional_and_still_names_its_tenant() {
    let mocks = Mock::fleet(["a"]);
    let gateway = gateway(&mocks, "auth = 'none'");
    for request in [chat("Hi"), chat("Hi").key("wrong"), chat("Hi").key("old-key")] {
        gateway.call(&request).served_by();
    }
    assert_eq!(gateway.column("tenant", 3), json!([null, null, "search"]));
}

#[test]
fn with_keys_any_page_may_call_and_only_listed_ones_may_read_the_reply() {
    let mocks = Mock::fleet(["a"]);
    let gateway = gateway(&mocks, "allowed_origins = ['https://chat.example.com']");
    let allowed =
        |reply: Reply| (reply.status, reply.head.header("access-control-allow-origin").is_some());
    let from = |origin, request: Request| allowed(gateway.call(&request.header("origin", origin)));
    let preflight =
        Request::new("OPTIONS", CHAT).header("access-control-request-headers", "authorization");
    assert_eq!(from("https://chat.example.com", preflight.clone()), (204, true));
    assert_eq!(from("https://chat.example.com", chat("Hi")), (401, true));
    assert_eq!(from("https://chat.example.com", chat("Hi").key("old-key")), (200, true));
    assert_eq!(from("https://evil.example", preflight), (404, false));
    let proxied = chat("Hi").key("old-key").header("host", "llm.example.com");
    assert_eq!(from("https://evil.example", proxied), (200, false));
}

#[test]
fn a_private_cache_is_salted_where_the_engine_can_and_nobody_else_may_use_its_salt() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::LlamaCpp)];
    let config = "tenants.other.private_cache = false\n\
                  models.salted.backends.a = 'smollm2'\nmodels.plain.backends.b = 'smollm2'";
    let gateway = gateway(&mocks, config);
    let salt_sent = |key, request: Request| {
        gateway.call(&request.with("model", "salted").key(key)).served_by();
        mocks[0].posts().last().unwrap().json()["cache_salt"].clone()
    };
    let own = salt_sent("old-key", stream("Hi"));
    assert_eq!(salt_sent("new-key", chat("Hi").with("cache_salt", Value::Null)), own);
    let narrower = salt_sent("old-key", chat("Hi").with("cache_salt", "user-1"));
    assert!(own.is_string() && narrower != own && narrower != "user-1");
    assert_eq!(salt_sent("other-key", chat("Hi")), Value::Null);
    assert_eq!(salt_sent("other-key", chat("Hi").with("cache_salt", "mine")), "mine");

    let mut copied = chat("Hi").with("model", "salted").with("cache_salt", own).key("other-key");
    gateway.call(&copied).assert_error(400, "invalid_request");
    copied.body = copied.body.replace("tailwise-", "\\u0074ailwise-");
    gateway.call(&copied).assert_error(400, "invalid_request");

    gateway.call(&chat("Hi").with("model", "plain").key("old-key")).served_by();
    assert!(!mocks[1].posts()[0].body.contains("cache_salt"));
}

#[test]
fn an_engine_shares_no_cached_prefix_with_a_private_tenant() {
    let fleet = Emulated::start(&[("vllm-4090", 50.0)]);
    let config = format!(
        "backends.e.url = 'http://{}'\ntenants.a.keys = ['a']\n\
         tenants.b = {{ keys = ['b'], private_cache = false }}\n\
         tenants.c = {{ keys = ['c'], private_cache = false }}",
        fleet.engines[0].address()
    );
    let gateway = Gateway::over(&[], &config);
    let request = chat(&words(1, 2000)).with("max_tokens", 1);
    for key in ["a", "b", "c", "a"] {
        gateway.call(&request.clone().key(key)).served_by();
    }
    let hits = gateway.records(4).into_iter().map(|it| it["cached_tokens"].as_u64() > Some(1000));
    assert_eq!(hits.collect::<Vec<_>>(), [false, false, true, true]);
}
