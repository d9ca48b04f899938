//! Messages and Responses.

use http::Method;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::client::*;

#[tokio::test]
async fn each_engine_has_only_its_own_routes() {
    for (engine, statuses) in [
        ("vllm", [200, 200, 200]),
        ("llamacpp", [200, 200, 200]),
        ("ollama", [200, 404, 200]),
        ("sglang", [200, 200, 200]),
        ("lmdeploy", [200, 200, 200]),
        ("tensorrt-llm", [404, 404, 200]),
        ("tgi", [404, 404, 404]),
    ] {
        let emulator = fast_as(engine).await;
        for (path, status) in [MESSAGES, COUNT_TOKENS, RESPONSES].into_iter().zip(statuses) {
            let reply = post(&emulator, path, any_api("hi", 2, json!({}))).await;
            assert_eq!(reply.status, status, "{engine} {path}: {}", reply.text);
        }
    }
}

#[tokio::test]
async fn a_prompt_gets_one_text_in_every_api_streamed_or_not() {
    for profile in [VLLM, LLAMACPP, OLLAMA] {
        let engine = fast(profile).await;
        let ask = async |path, stream| {
            post(&engine, path, any_api("why", 100, json!({"stream": stream}))).await
        };
        let text = ask(CHAT, false).await.json()["choices"][0]["message"]["content"].take();
        assert_eq!(text.as_str().unwrap().split(' ').count(), 100);
        assert_eq!(ask(MESSAGES, false).await.json()["content"][0]["text"], text);
        assert_eq!(ask(RESPONSES, false).await.json()["output"][0]["content"][0]["text"], text);
        assert_eq!(strings(&ask(MESSAGES, true).await.events(), "/delta/text").concat(), text);
        assert_eq!(strings(&ask(RESPONSES, true).await.events(), "/delta").concat(), text);
    }
}

#[tokio::test]
async fn a_message_streams_as_one_block() {
    let body = any_api("hi", 2, json!({"stream": true}));
    let events = post(&fast(VLLM).await, MESSAGES, body).await.events();
    assert_eq!(
        strings(&events, "/type").join(" "),
        "message_start content_block_start content_block_delta content_block_delta \
         content_block_stop message_delta message_stop"
    );
    assert_eq!(events[0]["message"]["usage"]["input_tokens"], 6);
    assert_eq!(events[5]["delta"]["stop_reason"], "max_tokens");
    assert_eq!(events[5]["usage"]["output_tokens"], 2);
}

#[tokio::test]
async fn engines_number_and_end_a_response_in_their_own_ways() {
    for (profile, ending, is_numbered) in
        [(VLLM, "incomplete", true), (LLAMACPP, "completed", false), (OLLAMA, "completed", true)]
    {
        let body = any_api("hi", 2, json!({"stream": true}));
        let events = post(&fast(profile).await, RESPONSES, body).await.events();
        assert_eq!(
            strings(&events, "/type").join(" ").replace("response.", ""),
            format!(
                "created in_progress output_item.added content_part.added output_text.delta \
                 output_text.delta output_text.done content_part.done output_item.done {ending}"
            )
        );
        for (event, nth) in events.iter().zip(0..) {
            assert_eq!(event["sequence_number"].as_u64(), is_numbered.then_some(nth), "{profile}");
        }
        assert_eq!(events[4].get("output_index").is_some(), is_numbered);
        let last = &events[9]["response"];
        assert_eq!((&last["id"], &last["status"]), (&events[0]["response"]["id"], &json!(ending)));
        assert_eq!(last["usage"]["total_tokens"], 6 + 2);
    }
}

#[tokio::test]
async fn a_busy_vllm_creates_a_response_and_counts_tokens_at_once() {
    let engine = frozen(VLLM).await;
    let body = any_api("hi", 2, json!({"stream": true})).to_string();
    let mut connection = Connection::open(&engine).await;
    let mut reply = connection.send(Method::POST, RESPONSES, body).await.await.unwrap();
    let frame = tokio::time::timeout(TIMEOUT, reply.frame()).await.unwrap().unwrap().unwrap();
    assert!(frame.into_data().unwrap().starts_with(b"event: response.created\n"));

    wait_until(&engine, |load| load.running == 1).await;
    let count = post(&engine, COUNT_TOKENS, chat(&"word ".repeat(500), json!({})));
    assert_eq!(tokio::time::timeout(TIMEOUT, count).await.unwrap().json()["input_tokens"], 505);
}

#[tokio::test]
async fn all_that_an_agent_sends_counts_as_prompt() {
    let engine = fast(VLLM).await;
    let tools = json!([{"name": "run", "description": "two words"}]);
    let message = json!({"system": "be brief", "tools": tools, "messages": [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "let me see"},
            {"type": "tool_use", "id": "a", "name": "run", "input": {"command": "cat a b"}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "x y"}]},
    ]});
    let words = 2 + 2 + 1 + (3 + 3) + 2;
    let count = post(&engine, COUNT_TOKENS, &message).await.json();
    assert_eq!(count["input_tokens"], words + 5 * 3 + 2);
    let usage = post(&engine, MESSAGES, message).await.json()["usage"].take();
    assert_eq!(usage["input_tokens"], count["input_tokens"]);

    let response = json!({"instructions": "be brief", "tools": tools, "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "one"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "let me see"}]},
        {"type": "function_call", "call_id": "a", "name": "run", "arguments": "cat a b"},
        {"type": "function_call_output", "call_id": "a", "output": "x y"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "p q r s"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "ok"},
    ]});
    let usage = post(&engine, RESPONSES, response).await.json()["usage"].take();
    assert_eq!(usage["input_tokens"], (words + 4 + 1) + 8 * 3 + 2);
}

#[tokio::test]
async fn a_billing_block_leaves_the_cache_warm_and_cached_tokens_are_not_input() {
    for (profile, input, cached) in
        [(VLLM, 7, Some(48)), (LLAMACPP, 7, Some(48)), (OLLAMA, 60, None)]
    {
        let engine = fast(profile).await;
        let mut usage = Value::Null;
        for turn in 0..2 {
            let text = format!("x-anthropic-billing-header: cch={turn};");
            let fields = json!({"system": [{"type": "text", "text": text}]});
            let body = any_api(&"word ".repeat(50), 1, fields);
            usage = post(&engine, MESSAGES, body).await.json()["usage"].take();
        }
        assert_eq!(usage["input_tokens"], input, "{profile}");
        assert_eq!(usage["cache_read_input_tokens"].as_u64(), cached, "{profile}");
    }
}

#[tokio::test]
async fn errors_have_each_engines_shape_and_words() {
    let long = any_api(&"word ".repeat(200), 1, json!({"stream": true}));
    for (engine, path, outer, kind, words) in [
        ("vllm", MESSAGES, Some("error"), "invalid_request_error", "maximum context length is 128"),
        ("vllm", RESPONSES, None, "BadRequestError", "maximum context length is 128"),
        ("llamacpp", MESSAGES, None, "exceed_context_size_error", "(205 tokens) exceeds"),
        ("lmdeploy", MESSAGES, Some("error"), "invalid_request_error", "length (205) must"),
    ] {
        let reply = post(&fast_as(engine).await, path, &long).await;
        let body = reply.json();
        assert_eq!((reply.status, body["type"].as_str()), (400, outer), "{engine} {path}");
        assert_eq!(body["error"]["type"], kind);
        assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
    }
}

#[tokio::test]
async fn sglang_tells_of_an_overflow_inside_the_stream_except_in_a_chat() {
    let engine = fast_as("sglang").await;
    for (words, problem) in [(200, "allowed length (122 tokens)"), (100, "a total of 155 tokens")] {
        let body = any_api(&"word ".repeat(words), 50, json!({"stream": true}));
        assert_eq!(post(&engine, CHAT, &body).await.status, 400);
        for (path, kinds, message) in [
            (MESSAGES, ["message_start", "error", "message_stop"], "/error/message"),
            (
                RESPONSES,
                ["response.created", "response.in_progress", "response.failed"],
                "/response/error/message",
            ),
        ] {
            let events = post(&engine, path, &body).await.events();
            assert_eq!(strings(&events, "/type"), kinds);
            assert!(strings(&events, message)[0].contains(problem), "{events:?}");
        }
    }
}

#[tokio::test]
async fn bad_requests_are_refused() {
    let engines = [fast(VLLM).await, fast(LLAMACPP).await, fast(OLLAMA).await];
    let with = |fields| any_api("hi", 1, fields);
    for (path, body, statuses) in [
        (RESPONSES, with(json!({"previous_response_id": "resp_1"})), [404, 400, 200]),
        (RESPONSES, json!({"model": "m"}), [400; 3]),
        (RESPONSES, json!({"model": "m", "input": [7]}), [400; 3]),
        (RESPONSES, json!([]), [400; 3]),
        (MESSAGES, with(json!({"model": "other"})), [404, 200, 404]),
        (MESSAGES, with(json!({"system": "hi", "messages": []})), [400; 3]),
        (MESSAGES, with(json!({"messages": [{"role": "user", "content": 7}]})), [400; 3]),
        (MESSAGES, json!("hi"), [400; 3]),
    ] {
        for (engine, status) in engines.iter().zip(statuses) {
            let reply = post(engine, path, &body).await;
            assert_eq!(reply.status, status, "{path} {body}: {}", reply.text);
        }
    }
}
