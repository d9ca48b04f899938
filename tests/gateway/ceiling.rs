//! The output limit is a ceiling, and an overflow reads the same whoever refused.

use crate::support::*;

fn error(message: &str) -> String {
    json!({"error": {"message": message, "type": "BadRequestError", "code": 400}}).to_string()
}

fn limits_sent(mock: &Mock, name: &str) -> Vec<Value> {
    mock.posts().iter().map(|post| post.json()[name].clone()).collect()
}

#[test]
fn vllm_gets_no_limit_over_its_context_and_llamacpp_gets_what_was_sent() {
    for (face, expected) in [(Face::Vllm, 2048), (Face::LlamaCpp, 32_000)] {
        let mocks = [Mock::new("a", face)];
        let gateway = Gateway::over(&mocks, "backends.a.translate = 'never'");
        mocks[0].answer(|call| call.reply(400, "{}"));
        for (request, name) in [
            (chat("Hi"), "max_tokens"),
            (chat("Hi"), "max_completion_tokens"),
            (message("Hi"), "max_tokens"),
            (response("Hi"), "max_output_tokens"),
        ] {
            gateway.call(&request.with(name, 32_000));
            assert_eq!(limits_sent(&mocks[0], name).pop().unwrap(), expected, "{face:?} {name}");
        }
        gateway.call(&chat(&words(0, 1500)).with("max_tokens", 2000));
        assert_eq!(limits_sent(&mocks[0], "max_tokens").pop().unwrap(), 2000);
    }
}

#[test]
fn a_context_that_the_operator_set_bounds_the_reply_too() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, "backends.a.context = 1000");
    gateway.call(&completion(json!(vec![7; 900])).with("max_tokens", 500)).served_by();
    assert_eq!(limits_sent(&mocks[0], "max_tokens"), [100]);
}

#[test]
fn a_limit_that_an_engine_refuses_is_lowered_by_the_figures_in_its_error() {
    for (refusal, lowered) in [
        (
            "Requested token count exceeds the model's maximum context length of 8192 tokens. You \
             requested a total of 13000 tokens: 5000 tokens from the input messages and 8000 \
             tokens for the completion.",
            3191,
        ),
        (
            "This model's maximum context length is 8192 tokens. However, you requested 13000 \
             tokens (5000 in the messages, 8000 in the completion).",
            3191,
        ),
        (
            "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192. Given: \
             5000 `inputs` tokens and 8000 `max_new_tokens`",
            3191,
        ),
        ("input length and `max_tokens` exceed context limit: 5000 + 8000 > 8192", 3191),
        ("max_tokens is too large: 8000. This model supports at most 4096 completion tokens", 4096),
        ("max_tokens=8000 cannot be greater than max_model_len=2048.", 2048),
        (
            "This model's maximum context length is 8192 tokens. However, you requested 8000 output \
             tokens and your prompt contains at least 193 input tokens",
            4000,
        ),
    ] {
        let mocks = Mock::fleet(["a"]);
        let gateway = Gateway::over(&mocks, "");
        mocks[0].answer(move |call| match call.seen.json()["max_tokens"] == 8000 {
            true => call.reply(400, &error(refusal)),
            false => call.ok(),
        });
        gateway.call(&stream("Hi").with("max_tokens", 8000)).served_by();
        assert_eq!(limits_sent(&mocks[0], "max_tokens"), [8000, lowered], "{refusal}");
        assert_eq!(gateway.metric("failed_attempts_total"), 0.0);
    }
}

#[test]
fn lowering_ends() {
    let mocks = Mock::fleet(["a"]);
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| call.reply(400, &error("The maximum context length is exceeded")));
    gateway.call(&chat("Hi").with("max_tokens", 8000)).assert_error(400, "context_length_exceeded");
    assert_eq!(limits_sent(&mocks[0], "max_tokens"), [8000, 4000, 2000, 1000, 500]);
}

#[test]
fn an_overflow_has_the_words_and_the_code_that_agents_act_on_whoever_refused() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let gateway = Gateway::over(&mocks, "");
    let check = |reply: Reply| {
        reply.assert_error(400, "context_length_exceeded");
        assert_has(&reply.body, "prompt is too long");
        assert_has(&reply.body, "; this model's maximum context length is 2048");
    };
    check(gateway.call(&message(&words(0, 20_000))));
    assert!(mocks[0].posts().is_empty());
    for refusal in [
        "request (2630 tokens) exceeds the available context size (2048 tokens), try increasing it",
        "This model's maximum context length is 2048 tokens. However, your prompt contains at \
         least 2049 input tokens, which exceeds this limit even without any output tokens.",
        "Input length (2630) must be smaller than the model context length (2048).",
        "max_tokens must be at least 1, got 0.",
    ] {
        mocks[0].answer(move |call| call.reply(400, &error(refusal)));
        for request in [chat("Hi"), message("Hi"), response("Hi").with("stream", true)] {
            check(gateway.call(&request));
        }
    }
    assert_eq!(mocks[0].posts().len(), 12);
    mocks[0].answer(|call| {
        call.reply(
            400,
            &error("request (2630 tokens) exceeds the available context size (2048 tokens)"),
        )
    });
    assert_has(
        &gateway.call(&message("Hi")).body,
        "prompt is too long: 2630 tokens > 2048 maximum",
    );
}

#[test]
fn an_estimate_refuses_nothing_and_a_client_may_ask_for_truncation() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| call.reply(200, r#"{"id":"r","data":[]}"#));
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}});
    let long = words(0, 9000);
    for request in [
        chat(&"7".repeat(30_000)),
        chat("").with("messages", json!([{"role": "user", "content": vec![image; 80]}])),
        chat("Hi").with("tools", json!([{"description": long}])),
        chat("").with("messages", json!([{"role": "assistant", "content": long}])),
        chat(&long).with("truncate_prompt_tokens", 100),
        embedding(json!(long)).with("truncate_prompt_tokens", -1),
        response(&long).with("truncation", "auto"),
    ] {
        gateway.call(&request).served_by();
    }
}

#[test]
fn a_large_limit_takes_neither_the_kv_pool_nor_the_tenants_tokens() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let props = capture("llamacpp/props.json").replace("\"total_slots\":2", "\"total_slots\":4");
    mocks[0].page("/props", 200, props.replace("\"n_ctx\":2048", "\"n_ctx\":32768"));
    let gateway = Gateway::over(&mocks, "tenants.t = { keys = ['k'], tokens_per_minute = 40000 }");
    let gate = Gate::on(&mocks);
    let clients = [0; 4].map(|_| gateway.open(&chat("Hi").with("max_tokens", 32_000).key("k")));
    [0; 4].map(|_| gate.next()).into_iter().for_each(Call::ok);
    assert_eq!(clients.map(|mut client| client.finish().status), [200; 4]);
}

#[test]
fn an_overflow_is_the_clients_to_fix_unless_a_backend_that_could_serve_it_is_away() {
    let mocks = [Mock::new("a", Face::Vllm), Mock::new("b", Face::Generic)];
    mocks[0].answer(|call| call.reply(400, &error("prompt is too long: 3000 tokens > 2048")));
    for (longer, status) in [("context = 8192", 503), ("context = 2048", 400), ("slots = 1", 400)] {
        let gateway = Gateway::over(&mocks, &format!("backends.b.{longer}"));
        assert_eq!(gateway.call_admin(&Request::post("/api/backends/b/drain", "")).status, 200);
        assert_eq!(gateway.call(&chat("Hi")).status, status, "{longer}");
    }
}
