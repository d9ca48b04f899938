//! What is peculiar to each engine, on the emulator's faces or on mocks.

use tailwise_emulator::Profile;

use crate::support::*;

fn profile(engine: &str) -> Profile {
    Profile { engine: engine.parse().unwrap(), slots: 7, .."vllm-4090".parse().unwrap() }
}

fn listing(owner: &str, adapters: &[&str]) -> Value {
    let adapters = adapters.iter().map(|id| json!({"id": id, "owned_by": owner, "parent": MODEL}));
    let base = json!({"id": MODEL, "owned_by": owner, "max_model_len": 2048});
    json!({"data": Value::from_iter([base].into_iter().chain(adapters))})
}

#[test]
fn each_is_recognised_and_serves_and_is_counted() {
    let expected = [
        json!(["sglang", "1.0.1", 7, 250_000, 16_384]),
        json!(["lmdeploy", null, null, null, null]),
        json!(["tgi", "3.3.7", 7, 250_000, 16_384]),
        json!(["tensorrt-llm", "1.4.0rc4", null, 250_000, 16_384]),
    ];
    for expected in expected {
        let engine = expected[0].as_str().unwrap();
        let fleet = Emulated::of([(profile(engine), 50.0)]);
        let gateway = fleet.gateway("");
        let it = gateway.admin_json("/api/backends/e0");
        let context = &it["models"][0]["context"];
        assert_eq!(
            json!([it["engine"], it["version"], it["slots"], it["kv_tokens"], context]),
            expected
        );
        let both_limits = stream("Hi").with("max_completion_tokens", 3);
        for request in [chat("Hi"), stream("Hi"), completion(json!("Hi")), both_limits] {
            gateway.call(&request.with("max_tokens", 3)).served_by();
        }
        assert_eq!(gateway.column("output_tokens", 4), Value::from([3; 4]), "{engine}");
        assert_eq!(gateway.column("output_tokens_estimated", 4), Value::from([0; 4]), "{engine}");
    }
}

#[test]
fn a_full_queue_in_any_engines_words_is_a_503_and_ejects_nothing() {
    for engine in ["sglang", "lmdeploy", "tgi", "tensorrt-llm"] {
        let fleet = Emulated::of([(Profile { slots: 1, max_waiting: 1, ..profile(engine) }, 0.1)]);
        let gateway = fleet.gateway("--policy least-requests");
        let _outsiders = [0, 1].map(|waiting| {
            let long = stream("Hi").with("max_tokens", 10_000).with("ignore_eos", true);
            let client = Client::connect(fleet.engines[0].address()).send(&long);
            let load = || fleet.engines[0].load();
            wait_until("the engine has it", || (load().running, load().waiting) == (1, waiting));
            client
        });
        for request in [chat("Hi"), stream("Hi")].iter().cycle().take(8) {
            gateway.call(request).assert_error(503, "overloaded");
        }
        assert_eq!(gateway.metric("backend_up"), 1.0, "{engine}");
    }
}

#[test]
fn a_request_goes_past_the_engines_that_cannot_take_it() {
    let fleet =
        Emulated::of(["tensorrt-llm", "tgi", "lmdeploy", "sglang"].map(|it| (profile(it), 50.0)));
    let gateway = fleet.gateway("--policy round-robin");
    for _ in 0..8 {
        let invented = chat("Hi").with("max_tokens", 1).with("invented", true);
        assert_ne!(gateway.call(&invented).served_by(), "e0");
    }
    for _ in 0..4 {
        assert_ne!(
            gateway.call(&completion(json!([1, 2])).with("max_tokens", 1)).served_by(),
            "e1"
        );
    }
    for _ in 0..4 {
        assert_eq!(gateway.call(&embedding(json!("Hi"))).served_by(), "e3");
    }
    assert_eq!(gateway.metric("backend_up"), 4.0);
    let failed =
        ["e1", "e2"].map(|it| gateway.metric(&format!("failed_attempts_total backend={it}")));
    assert_eq!(failed, [0.0; 2]);
}

#[test]
fn a_route_that_no_engine_of_the_model_has_is_a_404() {
    let fleet = Emulated::of([(profile("tgi"), 50.0)]);
    let gateway = fleet.gateway("");
    for request in [embedding(json!("Hi")), rerank("Hi")] {
        gateway.call(&request).assert_error(404, "not_found");
    }
}

#[test]
fn the_ollama_that_has_the_model_loaded_is_preferred() {
    for policy in ["slo", "prefix", "least-requests", "round-robin"] {
        let mocks = ["cold", "loaded", "other"].map(|name| Mock::new(name, Face::Ollama));
        mocks[0].page("/api/ps", 200, json!({"models": []}));
        mocks[2].page("/api/ps", 200, capture("ollama/ps.json").replace(MODEL, "smollm2-st"));
        let flags = &format!("--policy {policy}");
        let gateway = Setup { flags, ..Setup::new(&mocks, "") }.start();
        for topic in 0..3 {
            for (model, home) in [(MODEL, "loaded"), ("smollm2-st", "other")] {
                let request = chat(&words(topic, 5)).with("model", model);
                assert_eq!(gateway.call(&request).served_by(), home, "{policy}");
                gateway.wait_for_metric("backend_in_flight", 0);
            }
        }
    }
}

#[test]
fn an_adapter_goes_only_to_the_backends_that_have_it_under_the_name_that_selects_it() {
    let mocks = Mock::fleet(["bare", "vllm", "sglang"]);
    mocks[0].page("/v1/models", 200, listing("vllm", &[]));
    mocks[1].page("/v1/models", 200, listing("vllm", &["sql"]));
    mocks[2].page("/v1/models", 200, listing("sglang", &["sql"]));
    let gateway = Gateway::over(&mocks, "");
    assert_eq!(gateway.call(&Request::get("/v1/models/sql")).json()["max_model_len"], 2048);
    for _ in 0..4 {
        gateway.call(&chat("Hi").with("model", "sql")).served_by();
        gateway.wait_for_metric("backend_in_flight", 0);
    }
    let asked =
        |mock: &Mock| Value::from_iter(mock.posts().iter().map(|it| it.json()["model"].clone()));
    let expected = json!([[], ["sql", "sql"], ["smollm2:sql", "smollm2:sql"]]);
    assert_eq!(Value::from_iter(mocks.iter().map(asked)), expected);
}

#[test]
fn probes_touch_no_route_that_would_wake_load_or_drain_an_engine() {
    let mocks = [
        Mock::new("asleep", Face::LlamaCpp),
        Mock::new("unloaded", Face::Ollama),
        Mock::new("sglang", Face::Generic),
        Mock::new("tensorrt", Face::Generic),
    ];
    let props = capture("llamacpp/props.json").replace("sleeping\":false", "sleeping\":true");
    mocks[0].page("/props", 200, props);
    mocks[1].page("/api/ps", 200, json!({"models": []}));
    mocks[2].page("/v1/models", 200, listing("sglang", &[]));
    mocks[3].page("/v1/models", 200, listing("tensorrt_llm", &[]));
    let _gateway = Gateway::over(&mocks, "");
    wait_until("each has been asked for its load", || {
        mocks[0].hits("/props") >= 2
            && mocks[2].hits("/v1/loads?include=core") >= 1
            && mocks[3].hits("/prometheus/metrics") >= 2
    });
    let harmful: [&[&str]; 4] = [
        &["/metrics", "/slots"],
        &[],
        &["/health", "/health_generate"],
        &["/metrics", "/health_generate"],
    ];
    for (mock, paths) in mocks.iter().zip(harmful) {
        assert!(
            mock.posts().is_empty() && paths.iter().all(|it| mock.hits(it) == 0),
            "{}",
            mock.name
        );
    }
}
