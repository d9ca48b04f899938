use crate::support::*;

const TOKENIZER: &str = "models.smollm2.tokenizer = 'tokenizer.json'\n";

#[track_caller]
fn check(mocks: &[Mock], config: &str, code: i32) -> String {
    check_with("", mocks, config, code)
}

#[track_caller]
fn check_with(flags: &str, mocks: &[Mock], config: &str, code: i32) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("tailwise.toml", &config_for(mocks, config));
    sandbox.write("tokenizer.json", include_str!("../tiny-tokenizer.json"));
    sandbox.run(&format!("check --config tailwise.toml {flags}"), code)
}

#[test]
fn it_prints_what_each_backend_is() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::LlamaCpp)];
    let output = check_with("--strict --passive", &mocks, TOKENIZER, 0);
    for part in [
        "vllm (version 0.35.0)",
        "KV tokens  8640",
        "2 running, 2 waiting",
        "llamacpp (version b1-3c585b3)",
        "slots      2",
        "weights  Q8_0, 136.4 MiB",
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
    let output = check(&mocks, "backends.b.slots = 1", 0);
    for warning in [
        "a computes every turn anew. Its prefix cache is off",
        "b serves one request at a time",
        "b has spilled to RAM",
        "backend b: the context of smollm2-st:latest is unknown until it is loaded",
        "model smollm2: no tokenizer",
    ] {
        assert_has(&output, &format!("warning: {warning}"));
    }
    assert_has(&output, "50% of smollm2 is in GPU memory");
    check_with("--strict", &mocks, "", 3);
    check_with("--strict", &mocks, "models.m.backends.a = 'typo'", 1);
}

#[test]
fn unlike_templates_and_sampling_defaults_are_warnings() {
    let mocks = [Mock::new("a", Face::LlamaCpp), Mock::new("b", Face::LlamaCpp)];
    let warnings = |props: String, config: &str| {
        mocks[1].page("/props", 200, props);
        let output = check_with("--format json", &mocks, &format!("{TOKENIZER}{config}"), 0);
        serde_json::from_str::<Value>(&output).unwrap()["warnings"].take()
    };
    let props = capture("llamacpp/props.json");
    assert_eq!(warnings(props.clone(), ""), json!([]));

    let hot = props.replace("\"temperature\":0.800000011920929", "\"temperature\":2.0");
    let found = &warnings(hot.clone(), "")[0];
    assert_eq!(
        json!([found["backend"], found["kind"], found["evidence"]]),
        json!(["b", "unlike_sampling", "For smollm2, temperature is 2 against 0.8."])
    );
    assert_eq!(warnings(hot, "models.smollm2.defaults.temperature = 0.7"), json!([]));
    assert_eq!(
        warnings(props.replace("named SmolLM", "named Bob"), "")[0]["kind"],
        "unlike_template"
    );
}

#[test]
fn a_stock_ollama_samples_unlike_a_stock_llamacpp_until_the_gateway_sets_defaults() {
    let mocks = [Mock::new("a", Face::LlamaCpp), Mock::new("b", Face::Ollama)];
    mocks[1].page("/api/tags", 200, capture("ollama/tags.json"));
    mocks[1].page("/api/show", 200, capture("ollama/show.json"));
    let output = check_with("--passive", &mocks, "", 0);
    assert_has(&output, "temperature is 1 against 0.8, top_p is 1 against 0.95");
    let defaults = "models.smollm2.defaults = { temperature = 0.7, top_p = 0.9 }";
    assert!(!check_with("--passive", &mocks, defaults, 0).contains("other sampling"));
}

#[test]
fn an_engine_that_is_serving_others_is_sent_no_chat() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::LlamaCpp)];
    assert_eq!(check(&mocks, "", 0).matches("not timed  it was not idle").count(), 2);
    assert!(mocks.iter().all(|mock| mock.posts().is_empty()));
}

#[test]
fn nothing_is_sent_that_could_cost_money_or_load_a_model() {
    let mocks = [
        Mock::new("paid", Face::Vllm),
        Mock::new("cold", Face::Ollama),
        Mock::new("asleep", Face::LlamaCpp),
        Mock::new("unknown", Face::Generic),
    ];
    mocks[1].page("/api/ps", 200, r#"{"models": []}"#);
    mocks[2].page(
        "/props",
        200,
        capture("llamacpp/props.json").replace("sleeping\":false", "sleeping\":true"),
    );
    let members = "{paid = 'smollm2', cold = 'smollm2', asleep = 'smollm2', unknown = 'smollm2'}";
    let config = format!("backends.paid.engine = 'hosted'\nmodels.m.backends = {members}");
    assert_eq!(check(&mocks, &config, 0).matches("could load a model, or cost money").count(), 4);
    assert!(mocks.iter().all(|mock| mock.posts().is_empty()));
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
    let json = Sandbox::new().json(&format!("check --offline --strict --backend {}", mock.url()));
    assert_eq!(json!([json["usable"], json["backends"][0]["url"]]), json!([null, mock.url()]));
    assert!(mock.seen().is_empty());
}
