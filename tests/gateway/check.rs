use crate::support::*;

#[track_caller]
fn check(mocks: &[Mock], config: &str, code: i32) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("tailwise.toml", &config_for(mocks, config));
    sandbox.write("tokenizer.json", include_str!("../tiny-tokenizer.json"));
    sandbox.run("check --config tailwise.toml", code)
}

#[test]
fn it_prints_what_each_backend_is() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::LlamaCpp)];
    let output = check(&mocks, "models.smollm2.tokenizer = \"tokenizer.json\"", 0);
    for part in [
        "vllm (version 0.35.0)",
        "KV tokens  8640",
        "2 running, 2 waiting",
        "llamacpp (version b1-3c585b3)",
        "slots      2",
        "b as smollm2 (context 2048)",
        "valid and usable",
    ] {
        assert_has(&output, part);
    }
    assert!(!output.contains("warning"), "{output}");
    assert!(mocks.iter().all(|mock| mock.posts().is_empty()));
}

#[test]
fn what_will_hurt_is_a_warning_and_not_a_failure() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::Ollama)];
    let metrics =
        capture("vllm/metrics.txt").replace("prefix_caching=\"True", "prefix_caching=\"False");
    mocks[0].page("/metrics", 200, metrics);
    mocks[1].page("/api/ps", 200, capture("ollama/ps.json").replace("vram\":0", "vram\":95105664"));
    let output = check(&mocks, "", 0);
    for warning in [
        "backend a: its prefix cache is off",
        "backend b: Ollama serves one request at a time",
        "backend b: smollm2:latest has spilled to RAM (50%",
        "backend b: the context of smollm2-st:latest is unknown until it is loaded",
        "model smollm2: no tokenizer",
    ] {
        assert_has(&output, &format!("warning: {warning}"));
    }
}

#[test]
fn what_cannot_be_used_exits_1() {
    let down = [Mock::new("a", Face::Vllm), Mock::closed("b", Face::Vllm)];
    assert_has(&check(&down, "", 1), "error: backend b: ");
    let mocks = [Mock::new("a", Face::Vllm)];
    assert_has(
        &check(&mocks, "models.m.backends.a = \"typo\"", 1),
        "does not have \"typo\"; it lists: smollm2",
    );
    assert_has(
        &check(&mocks, "models.smollm2.tokenizer = \"tailwise.toml\"", 1),
        "not a usable tokenizer",
    );
    mocks[0].page("/v1/models", 401, "{}");
    assert_has(&check(&mocks, "", 1), "api_key");
}

#[test]
fn offline_it_contacts_nothing() {
    let [mock] = Mock::fleet(["a"]);
    assert_has(
        &Sandbox::new().run(&format!("check --offline --backend {}", mock.url()), 0),
        "valid",
    );
    assert!(mock.seen().is_empty());
}
