use http::Method;
use serde_json::json;
use tailwise_emulator::{Emulator, Options};

use crate::client::*;

#[tokio::test]
async fn engines_disagree_on_what_is_a_bad_request() {
    let engines = [fast(VLLM).await, fast(LLAMACPP).await, fast(OLLAMA).await];
    let with = |fields| chat("hi", fields).to_string();
    for (body, statuses) in [
        (with(json!({"model": "other"})), [404, 200, 404]),
        (with(json!({"model": "M:latest"})), [404, 200, 200]),
        (with(json!({"model": null})), [200, 200, 400]),
        (with(json!({"messages": []})), [400, 400, 400]),
        (with(json!({"max_tokens": "many"})), [400, 400, 400]),
        (with(json!({"max_tokens": 129})), [400, 200, 200]),
        (with(json!({"stream_options": {}})), [400, 200, 200]),
        (with(json!({"n": 2})), [400, 400, 200]),
        (chat("[[tokens=0]]", json!({})).to_string(), [400, 400, 400]),
        (chat(&"word ".repeat(122), json!({})).to_string(), [200, 200, 200]),
        (chat(&"word ".repeat(123), json!({"stream": true})).to_string(), [400, 400, 200]),
        (r#"{"model":"#.into(), [400, 500, 400]),
        (" ".repeat((16 << 20) + 1), [413, 413, 413]),
    ] {
        for (engine, status) in engines.iter().zip(statuses) {
            let reply = post(engine, CHAT, &body).await;
            assert_eq!(reply.status, status, "{body:.200}: {}", reply.text);
        }
    }
}

#[tokio::test]
async fn errors_have_each_engines_shape() {
    let long = chat(&"word ".repeat(200), json!({}));
    let error = post(&fast(VLLM).await, CHAT, &long).await.json()["error"].take();
    assert_eq!((&error["param"], &error["code"]), (&json!("input_tokens"), &json!(400)));

    let reply = post(&fast(LLAMACPP).await, CHAT, &long).await;
    let error = &reply.json()["error"];
    assert_eq!(error["type"], "exceed_context_size_error");
    assert_eq!((&error["n_prompt_tokens"], &error["n_ctx"]), (&json!(205), &json!(128)));
    assert_eq!(reply.headers["connection"], "close");

    let reply = post(&fast(OLLAMA).await, CHAT, chat("hi", json!({"model": "nope"}))).await;
    let expected = r#"{"error":{"message":"model 'nope' not found","type":"not_found_error","param":null,"code":null}}"#;
    assert_eq!(reply.text, expected);
}

#[tokio::test]
async fn engines_disagree_on_a_limit_that_does_not_fit() {
    // The prompt has 100 tokens, and the context 128.
    let prompt = "word ".repeat(95);
    for (engine, statuses) in [
        ("vllm", [200, 200, 200, 400]),
        ("llamacpp", [200; 4]),
        ("ollama", [200; 4]),
        ("sglang", [200, 400, 400, 400]),
        ("tgi", [200, 422, 422, 422]),
    ] {
        let emulator = fast_as(engine).await;
        let paths = if engine == "tgi" { &[CHAT][..] } else { &[CHAT, MESSAGES, RESPONSES] };
        for (limit, status) in [28, 29, 128, 129].into_iter().zip(statuses) {
            for path in paths {
                let reply = post(&emulator, path, any_api(&prompt, limit, json!({}))).await;
                assert_eq!(reply.status, status, "{engine} {path} {limit}: {}", reply.text);
            }
        }
    }
    let vllm = fast(VLLM).await;
    for (path, name) in [
        (CHAT, "max_tokens"),
        (MESSAGES, "max_completion_tokens"),
        (RESPONSES, "max_output_tokens"),
    ] {
        let text = post(&vllm, path, any_api("hi", 129, json!({}))).await.text;
        assert!(text.contains(&format!("\"{name}=129 cannot be greater than")), "{text}");
    }
}

#[tokio::test]
async fn a_full_queue_gives_503() {
    let engine = frozen(VLLM).await;
    let body = chat("hi", json!({"stream": true})).to_string();
    let (mut first, mut second) =
        (Connection::open(&engine).await, Connection::open(&engine).await);
    let _running = first.send(Method::POST, CHAT, body.clone()).await.await.unwrap();
    wait_until(&engine, |load| load.running == 1).await;
    let _waiting = second.send(Method::POST, CHAT, body.clone()).await.await.unwrap();
    assert_eq!(post(&engine, CHAT, body).await.status, 503);
}

#[tokio::test]
async fn bad_options_say_what_is_wrong() {
    let taken = fast(VLLM).await;
    let good = || options(VLLM, 1.0);
    for (options, problem) in [
        (Options { speed: f64::NAN, ..good() }, "the speed must be from 0.001 to 1000"),
        (Options { model: "a\"b".into(), ..good() }, "cannot name a model"),
        (good(), "cannot listen on 127.0.0.1:"),
    ] {
        let error = Emulator::start(taken.address(), options).await.err().unwrap().to_string();
        assert!(error.contains(problem), "{error}");
    }
}
