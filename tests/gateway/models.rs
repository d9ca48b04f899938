use crate::support::*;

/// Each listed model as `[id, context]`.
fn listed(gateway: &Gateway) -> Value {
    let page = gateway.call(&Request::get("/v1/models")).json();
    page["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["id"], it["max_model_len"]]))
        .collect()
}

#[test]
fn equal_names_form_one_pool_with_the_longest_context() {
    let mocks =
        [Mock::new("a", Face::Vllm), Mock::new("b", Face::LlamaCpp), Mock::new("c", Face::Ollama)];
    let gateway = Gateway::over(&mocks, "backends.a.context = 4000");
    assert_eq!(listed(&gateway), json!([["smollm2", 4000], ["smollm2-st", null]]));
    let mut used =
        [(); 3].map(|()| gateway.call(&chat("Hi").with("model", "smollm2:latest")).served_by());
    used.sort();
    assert_eq!(used, ["a", "b", "c"]);
    let names = mocks.each_ref().map(|mock| mock.posts()[0].json()["model"].clone());
    assert_eq!(names, ["smollm2", "smollm2", "smollm2:latest"]);
    for info in ["vllm version=0.35.0", "llamacpp version=b1-3c585b3", "ollama version=0.24.0"] {
        assert_eq!(gateway.metric(&format!("backend_info engine={info}")), 1.0, "{info}");
    }
}

#[test]
fn a_public_name_hides_each_backends_own() {
    let mocks = [Mock::new("a", Face::Generic), Mock::new("b", Face::Ollama)];
    let config = "discover_models = false\n\
        models.\"org/chat\".backends = { a = \"unlisted\", b = { model = \"smollm2\", context = 1000 } }";
    let gateway = Gateway::over(&mocks, config);
    assert_eq!(listed(&gateway), json!([["org/chat", 1000]]));
    for path in ["/v1/models/org/chat", "/v1/models/org%2Fchat"] {
        assert_eq!(gateway.call(&Request::get(path)).json()["id"], "org/chat");
    }
    gateway.call(&chat("Hi")).assert_error(404, "model_not_found");
    for _ in &mocks {
        gateway.call(&chat("Hi").with("model", "org/chat")).served_by();
    }
    assert_eq!(
        mocks.each_ref().map(|mock| mock.posts()[0].json()["model"].clone()),
        ["unlisted", MODEL]
    );
}

#[test]
fn a_name_configured_with_ollamas_default_tag_also_answers_without_it() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let gateway = Gateway::over(&mocks, "models.\"smollm2:latest\".policy = \"prefix\"");
    for name in ["smollm2:latest", "smollm2"] {
        assert_eq!(gateway.call(&chat("Hi").with("model", name)).served_by(), "a");
    }
}

#[test]
fn the_list_follows_a_backend_that_changes_its_model() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].page("/v1/models", 200, json!({"data": [{"id": "next", "context_length": 512}]}));
    mocks[0].answer(|call| call.reply(404, "{}"));
    assert_eq!(gateway.call(&chat("Hi")).status, 404);
    wait_until("only the new model is listed", || listed(&gateway) == json!([["next", 512]]));
    gateway.call(&chat("Hi")).assert_error(404, "model_not_found");
}

#[test]
fn discovery_is_bounded() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let gateway = Gateway::over(&mocks, "limits.max_models = 1");
    assert_eq!(listed(&gateway), json!([["smollm2", 2048]]));
    gateway.process.wait_for("raise limits.max_models");
}

#[test]
fn other_weights_do_not_answer_under_a_name_that_was_mapped_to_the_old_ones() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let load = |id| {
        mocks[0].page("/v1/models", 200, json!({"data": [{"id": id, "owned_by": "llamacpp"}]}))
    };
    load("big.gguf");
    let config = "models.file.backends.a = '/models/big.gguf'\nmodels.any.backends.a = 'whatever'\nmodels.wrong.backends.a = 'small.gguf'";
    let gateway = Gateway::over(&mocks, config);
    let statuses =
        || ["file", "any", "wrong"].map(|it| gateway.call(&chat("Hi").with("model", it)).status);
    assert_eq!(statuses(), [200, 200, 503]);
    load("small.gguf");
    wait_until("it has been surveyed", || statuses() == [503, 503, 200]);
    gateway.process.wait_for("it has another model now");
}

#[test]
fn one_backends_long_list_does_not_shut_out_anothers_models() {
    let mocks = [Mock::new("a", Face::Generic), Mock::closed("b", Face::Generic)];
    let many: Value = (0..2000).map(|nth| json!({"id": format!("m{nth}")})).collect();
    mocks[0].page("/v1/models", 200, json!({"data": many}));
    let gateway = Setup::new(&mocks, "").start_without_waiting();
    gateway.process.wait_for("some of its models are not served");
    mocks[1].open();
    gateway.wait_for_fleet();
    assert_eq!(gateway.call(&chat("Hi")).served_by(), "b");
}
