//! Ollama never cuts a prompt in silence.

use crate::support::*;

/// Its estimate fits the context of 2,048, and its real count need not.
fn dutch() -> String {
    "arbeidsongeschiktheidsverzekering ".repeat(250)
}

fn rendered(text: &str) -> String {
    json!({"_debug_info": {"rendered_template": text}}).to_string()
}

#[test]
fn a_prompt_that_may_not_fit_is_rendered_first_and_goes_on_only_if_nothing_was_dropped() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&stream(&dutch()));
    let render = gate.next();
    let messages = render.seen.json()["messages"].clone();
    assert_eq!((render.seen.path(), &messages[1]["content"]), ("/api/chat", &json!(dutch())));
    render.reply(200, &rendered(&messages.to_string()));
    gate.next().ok();
    client.finish().served_by();

    for request in [stream(&dutch()), message(&dutch()), response(&dutch())] {
        let mut client = gateway.open(&request);
        gate.next().reply(200, &rendered("what was left"));
        let exact = gate.next();
        assert_eq!(exact.seen.json()["truncate"], false);
        exact.reply(400, r#"{"error":"the input length exceeds the context length"}"#);
        client.finish().assert_error(400, "context_length_exceeded");
    }
    assert_eq!((mocks[0].hits(CHAT), mocks[0].posts().len()), (1, 8));
}

#[test]
fn tools_and_their_calls_are_sized_in_ollamas_own_shape() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let input = json!([
        {"type": "function_call", "name": "read", "arguments": "{\"path\":\"a\"}"},
        {"type": "function_call_output", "output": dutch()},
    ]);
    let tools = json!([{"type": "function", "name": "read", "parameters": {"type": "object"}}]);
    let _client = gateway.open(&response("").with("input", input).with("tools", tools));
    let asked = gate.next().seen.json();
    let call = json!({"function": {"name": "read", "arguments": {"path": "a"}}});
    assert_eq!(asked["messages"][1]["tool_calls"], json!([call]));
    assert_eq!(asked["messages"][2]["role"], "tool");
    assert_eq!(asked["tools"][0]["function"]["parameters"], json!({"type": "object"}));
}

#[test]
fn where_it_cannot_be_asked_a_usage_that_fills_the_context_is_an_error() {
    let mocks = [Mock::new("a", Face::Ollama)];
    mocks[0].page("/api/chat", 404, "404 page not found");
    mocks[0].page("/api/embed", 404, "404 page not found");
    let gateway = Gateway::over(&mocks, "");
    let usage = |tokens: u32| json!({"choices": [], "usage": {"prompt_tokens": tokens}});
    mocks[0].answer(move |call| match call.seen.path() {
        "/v1/embeddings" => call.reply(200, &usage(2046).to_string()),
        _ if call.seen.json()["stream"] == true => {
            call.replay(&format!("{}{FINISH}data: {}\n\n{DONE}", token("Hi"), usage(2048)));
        }
        _ => call.reply(200, &usage(2048).to_string()),
    });
    gateway.call(&chat(&dutch())).assert_error(400, "context_length_exceeded");
    gateway.call(&embedding(json!(dutch()))).assert_error(400, "context_length_exceeded");
    assert_eq!(gateway.call(&stream(&dutch())).error_event()["code"], "context_length_exceeded");
    gateway.call(&chat(&dutch()).with("truncate_prompt_tokens", -1)).served_by();
}

#[test]
fn a_long_context_that_another_client_loaded_is_not_trusted() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let long = capture("ollama/ps.json").replace(":2048", ":131072");
    mocks[0].page("/api/ps", 200, long);
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&chat(&words(0, 5000)));
    let reload = gate.next();
    assert_eq!(reload.seen.path(), "/api/generate");
    mocks[0].page("/api/ps", 200, capture("ollama/ps.json"));
    reload.reply(200, "{}");
    client.finish().assert_error(400, "context_length_exceeded");
}

#[test]
fn a_short_context_is_found_before_the_first_request_is_cut() {
    let mocks = [Mock::new("a", Face::Ollama)];
    mocks[0].page("/api/ps", 200, json!({"models": []}));
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let mut client = gateway.open(&embedding(json!(" a".repeat(140))));
    let load = gate.next();
    assert_eq!(load.seen.path(), "/api/embed");
    mocks[0].page("/api/ps", 200, capture("ollama/ps.json").replace(":2048", ":128"));
    load.reply(200, "{}");
    client.finish().assert_error(400, "context_length_exceeded");
}

#[test]
fn a_cloud_model_has_no_invented_context() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let listing = json!({"data": [{"id": "big:120b-cloud", "owned_by": "library"}]});
    mocks[0].page("/v1/models", 200, listing);
    let gateway = Gateway::over(&mocks, "");
    gateway.call(&chat(&words(0, 20_000)).with("model", "big:120b-cloud")).served_by();
    assert_eq!(mocks[0].posts().len(), 1);
}

#[test]
fn the_prompt_that_is_sized_has_all_that_ollama_would_render() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let (gateway, gate) = (Gateway::over(&mocks, ""), Gate::on(&mocks));
    let system = json!([{"text": "x-anthropic-billing-header: 1"}, {"text": dutch()}]);
    let result = json!({"type": "tool_result", "content": "r"});
    let request =
        message("").with("messages", json!([{"role": "user", "content": [result, result]}]));
    let _client = gateway.open(&request.with("system", system));
    let messages = gate.next().seen.json()["messages"].as_array().unwrap().clone();
    assert_eq!(messages[1]["content"], format!("x-anthropic-billing-header: 1\n\n{}", dutch()));
    let roles: Vec<_> = messages.iter().map(|it| it["role"].as_str().unwrap()).collect();
    assert_eq!(roles, ["user", "system", "tool", "tool"]);
}

#[test]
fn an_embedding_whose_usage_is_near_the_context_is_served_only_if_ollama_says_it_fits() {
    let mocks = [Mock::new("a", Face::Ollama)];
    let gateway = Gateway::over(&mocks, "");
    for (read, asked, status) in [(2048, 400, 400), (2046, 200, 200), (2000, 400, 200)] {
        mocks[0].page("/api/embed", asked, "{}");
        mocks[0].answer(move |call| {
            call.reply(200, &json!({"usage": {"prompt_tokens": read}}).to_string())
        });
        assert_eq!(gateway.call(&embedding(json!(dutch()))).status, status, "{read}");
    }
}
