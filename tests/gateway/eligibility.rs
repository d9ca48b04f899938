//! A request goes only where it fits.

use crate::support::*;

#[test]
fn the_prompt_must_fit_the_context_and_room_for_the_output_is_preferred() {
    let mocks = [Mock::new("a", Face::Ollama), Mock::new("b", Face::Generic)];
    let gateway = Gateway::over(&mocks, "backends.b.context = 8192");
    for request in [chat(&words(0, 3000)), chat("Hi").with("max_tokens", 3000)] {
        assert_eq!([(); 2].map(|()| gateway.call(&request).served_by()), ["b", "b"]);
    }
    let reply = gateway.call(&chat(&words(0, 20_000)));
    reply.assert_error(400, "context_length_exceeded");
    assert_has(&reply.body, "8192");
    assert_eq!(gateway.call(&chat("Hi").with("max_completion_tokens", 9000)).served_by(), "a");
}

#[test]
fn token_ids_count_exactly_and_never_go_to_ollama() {
    let mocks = [Mock::new("a", Face::Ollama), Mock::new("b", Face::Vllm)];
    let gateway = Gateway::over(&mocks, "");
    let ids = |count| completion(json!(vec![7; count])).with("max_tokens", 8);
    assert_eq!([5, 5, 2047].map(|count| gateway.call(&ids(count)).served_by()), ["b"; 3]);
    gateway.call(&ids(2049)).assert_error(400, "context_length_exceeded");
    gateway.call(&ids(5).with("model", "smollm2-st")).assert_error(400, "invalid_request");
}

#[test]
fn neither_an_images_bytes_nor_a_batchs_sum_count_against_the_context() {
    let mocks = [Mock::new("a", Face::Vllm)];
    let gateway = Gateway::over(&mocks, "");
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "QUJD".repeat(50_000))}});
    let picture = chat("").with("messages", json!([{"role": "user", "content": [image]}]));
    assert_eq!(gateway.call(&picture).served_by(), "a");
    assert_eq!(gateway.call(&embedding(json!(vec![words(0, 500); 20]))).served_by(), "a");
}

#[test]
fn ollama_must_load_a_model_and_tell_its_context_before_it_gets_a_long_prompt() {
    let mocks = [Mock::new("a", Face::Ollama)];
    mocks[0].page("/api/ps", 200, json!({"models": []}));
    let gateway = Gateway::over(&mocks, "");
    assert!(gateway.call(&Request::get("/v1/models/smollm2")).json()["max_model_len"].is_null());
    gateway.call(&chat("Hi")).served_by();

    let gate = Gate::on(&mocks);
    // It would fit Ollama's default of 4,096, but the model turns out to have 2,048.
    let mut client = gateway.open(&chat(&words(0, 2800)));
    let load = gate.next();
    assert_eq!(load.seen.json(), json!({"model": "smollm2:latest", "stream": false}));
    mocks[0].page("/api/ps", 200, capture("ollama/ps.json"));
    load.reply(200, "{}");
    client.finish().assert_error(400, "context_length_exceeded");
    assert_eq!((mocks[0].hits(CHAT), mocks[0].hits("/api/generate")), (1, 1));
    gateway.wait_for_metric("backend_in_flight", 0);
}

#[test]
fn a_model_that_ollama_cannot_load_fails_over() {
    let mocks = [Mock::new("a", Face::Ollama), Mock::new("b", Face::Generic)];
    mocks[0].page("/api/ps", 200, json!({"models": []}));
    mocks[0].page("/api/generate", 500, json!({"error": "out of memory"}));
    let (gateway, gate) = (Gateway::over(&mocks, "backends.b.slots = 1"), Gate::on(&mocks));
    // A model is loaded only when the backend that has it is full.
    let (_first, call) = (gateway.open(&chat("Hi")), gate.next());
    let mut second = gateway.open(&chat(&words(0, 1000)));
    gateway.wait_for_metric("failed_attempts_total backend=a", 1);
    call.ok();
    gate.next().ok();
    assert_eq!(second.finish().served_by(), "b");
    assert_eq!([mocks[0].hits("/api/generate"), mocks[0].hits(CHAT)], [1, 0]);
}

/// Two requests that each fit llama.cpp's context, and do not fit it together.
fn assert_long_requests_take_turns(gateway: &Gateway, mocks: &[Mock]) {
    let gate = Gate::on(mocks);
    let clients =
        [0, 1].map(|topic| gateway.open(&chat(&words(topic, 100)).with("max_tokens", 1200)));
    gateway.wait_for_metric("queued_requests", 1);
    assert_eq!(gateway.metric("backend_in_flight"), 1.0);
    gate.next().ok();
    gate.next().ok();
    assert_eq!(clients.map(|mut client| client.finish().status), [200; 2]);
}

#[test]
fn llamacpps_default_shared_kv_pool_is_never_overfilled() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let props = capture("llamacpp/props.json").replace("\"total_slots\":2", "\"total_slots\":4");
    mocks[0].page("/props", 200, props);
    assert_long_requests_take_turns(&Gateway::over(&mocks, ""), &mocks);
}

#[test]
fn one_overflow_teaches_that_llamacpps_slots_share_their_kv() {
    let mocks = [Mock::new("a", Face::LlamaCpp)];
    let gateway = Gateway::over(&mocks, "");
    mocks[0].answer(|call| call.replay(&capture("llamacpp/kv-full.sse")));
    assert_eq!(
        gateway.call(&stream("Hi")).error_event()["message"],
        "Context size has been exceeded."
    );
    // A health check follows each survey, so two from now the lesson has been adopted.
    let checks = mocks[0].hits("/health");
    wait_until("it has been surveyed again", || mocks[0].hits("/health") >= checks + 2);
    assert_long_requests_take_turns(&gateway, &mocks);
}
