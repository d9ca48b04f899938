//! Hosted APIs as backends, and the servers that imitate an engine.

use crate::support::*;

const PAID: &str = "backends.paid.engine = 'hosted'\nmodels.smollm2.backends = { paid = 'mini', own = 'smollm2' }\n";

fn engine_of(gateway: &Gateway) -> Value {
    gateway.admin_json("/api/backends/a")["engine"].clone()
}

#[test]
fn it_is_called_at_its_own_path_with_its_own_header_and_no_list_of_models() {
    let mock = Mock::new("paid", Face::Generic);
    let config = format!(
        "models.smollm2.backends.paid = 'mini'
        [backends.paid]
        url = '{}/openai/deployments/mini/?api-version=secret'
        engine = 'hosted'
        api_key = 'made-up'
        api_key_header = 'api-key'
        forward_headers = ['X-Title']",
        mock.url()
    );
    let local = [Mock::new("local", Face::Generic)];
    local[0].page("/v1/models", 200, json!({"data": [{"id": "other"}]}));
    let gateway = Gateway::over(&local, &config);
    let request =
        chat("Hi").header("x-openwebui-user-email", "a@example.com").header("x-title", "t");
    gateway.call(&request).served_by();
    let post = &mock.posts()[0];
    assert_eq!(post.path(), "/openai/deployments/mini/chat/completions?api-version=secret");
    let names = ["api-key", "authorization", "x-openwebui-user-email", "x-title"];
    assert_eq!(names.map(|name| post.head.header(name)), [Some("made-up"), None, None, Some("t")]);
    assert!(!gateway.admin_json("/api/backends").to_string().contains("secret"));
    let probes = || local[0].hits("/v1/models");
    let before = probes();
    wait_until("a local engine is probed twice more", || probes() >= before + 2);
    assert_eq!(mock.seen().len(), 2);
}

#[test]
fn a_providers_catalogue_is_recognised_and_not_published() {
    for listing in [
        json!({"data": [{"id": "gpt", "owned_by": "system"}, {"id": "mini", "owned_by": "openai"}]}),
        json!([{"id": "gpt", "pricing": {"input": 1}}]),
    ] {
        let mocks = Mock::fleet(["a"]);
        mocks[0].page("/v1/models", 200, listing);
        let gateway = Gateway::over(&mocks, "models.cloud.backends.a = 'mini'\nmodels.gpt = {}");
        assert_eq!(engine_of(&gateway), "hosted");
        gateway.call(&chat("Hi").with("model", "cloud")).served_by();
        gateway.call(&chat("Hi").with("model", "gpt")).assert_error(503, "no_backend");
        gateway.call(&chat("Hi").with("model", "mini")).assert_error(404, "model_not_found");
    }
}

#[test]
fn its_refusals_move_the_request_on() {
    let mocks = Mock::fleet(["paid", "own"]);
    for (status, cause) in [(402, "fault"), (403, "declined"), (408, "fault"), (529, "busy")] {
        let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, PAID) }.start();
        mocks[0].answer(move |call| call.reply(status, "{}"));
        assert_eq!([0; 2].map(|_| gateway.call(&chat("Hi")).served_by()), ["own"; 2]);
        assert!(gateway.metric(&format!("failed_attempts_total cause={cause}")) > 0.0, "{status}");
    }
}

#[test]
fn it_is_left_alone_for_as_long_as_it_asks() {
    let mocks = Mock::fleet(["paid", "own"]);
    let gateway = Setup { flags: "--policy round-robin", ..Setup::new(&mocks, PAID) }.start();
    mocks[0].answer(|call| call.reply_with("retry-after: 120\r\n", 429, "{}"));
    for _ in 0..6 {
        assert_eq!(gateway.call(&chat("Hi")).served_by(), "own");
        pause(200);
    }
    assert_eq!(mocks[0].posts().len(), 1);
}

#[test]
fn its_words_about_the_account_reach_no_client() {
    let mocks = Mock::fleet(["paid"]);
    let gateway = Gateway::over(
        &mocks,
        "backends.paid.engine = 'hosted'\nmodels.smollm2.backends.paid = 'mini'",
    );
    for (status, given) in [(429, 503), (400, 502)] {
        mocks[0].answer(move |call| call.reply(status, r#"{"error":"org-1: limit reached"}"#.replace("limit", if status == 400 { "credit balance" } else { "limit" }).as_str()));
        let reply = gateway.call(&chat("Hi"));
        assert!(reply.status == given && !reply.body.contains("org-1"), "{reply:?}");
    }
}

#[test]
fn check_warns_of_a_generic_backend_that_looks_hosted() {
    let mock = Mock::new("a", Face::Generic);
    mock.page("/v1/models", 200, json!({"data": [{"id": "gpt", "owned_by": "openai"}]}));
    let sandbox = Sandbox::new();
    sandbox.spawn(&format!("check --backend {}", mock.url())).wait_for("looks like a hosted API");
}

#[test]
fn servers_that_imitate_ollama_get_no_invented_limit_and_no_probe_that_loads() {
    let loaded = json!({"models": [{"key": MODEL, "loaded_instances": [{"id": MODEL, "config": {"context_length": 32768}}]}]});
    for (engine, owner, page, context) in [
        ("llama-swap", json!("llama-swap"), ("/health", json!("OK")), None),
        ("localai", json!(null), ("/.well-known/localai.json", json!({"version": "3"})), None),
        ("lmstudio", json!("organization_owner"), ("/api/v1/models", loaded), Some(32768)),
        ("generic", json!("system"), ("/api/ps", json!({})), None),
        ("generic", json!("koboldcpp"), ("/api/ps", json!({"models": []})), None),
    ] {
        let mocks = Mock::fleet(["a"]);
        mocks[0].page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": owner}]}));
        mocks[0].page("/api/version", 200, json!({"version": "0.9.0"}));
        mocks[0].page(page.0, 200, page.1);
        let gateway = Gateway::over(&mocks, "");
        gateway.call(&chat(&words(0, 6000))).served_by();
        let backend = gateway.admin_json("/api/backends/a");
        let seen = json!([backend["engine"], backend["slots"], backend["models"][0]["context"]]);
        assert_eq!(seen, json!([engine, null, context]));
        assert!(mocks[0].seen().iter().all(|seen| !seen.path().starts_with("/props")));
        assert_eq!(mocks[0].posts().len(), 1);
    }
}

#[test]
fn llamacpps_router_is_asked_only_about_models_that_are_loaded() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let entry = |id, status| json!({"id": id, "owned_by": "llamacpp", "status": {"value": status}});
    mocks[0].page(
        "/v1/models",
        200,
        json!({"data": [entry("cold", "unloaded"), entry("a/b", "loaded")]}),
    );
    mocks[0].page("/props", 200, json!({"role": "router"}));
    mocks[0].page("/props?model=a%2Fb&autoload=false", 200, capture("llamacpp/props.json"));
    let backend = Gateway::over(&mocks, "").admin_json("/api/backends/a");
    let models = backend["models"].as_array().unwrap();
    let seen: Value = models.iter().map(|it| json!([it["loaded"], it["context"]])).collect();
    assert_eq!(json!([backend["slots"], seen]), json!([2, [[false, null], [true, 2048]]]));
    assert!(mocks[0].seen().iter().all(|seen| !seen.path().contains("cold")));
}
