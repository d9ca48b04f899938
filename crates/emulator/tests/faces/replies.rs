use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::client::*;

/// Each chunk as the names of what it carries.
fn outline(reply: &Reply) -> Vec<String> {
    let parts = |chunk: &Value| {
        let choice = &chunk["choices"][0];
        let text = choice["delta"]["content"].as_str().or(choice["text"].as_str());
        let usage = chunk["usage"]["total_tokens"].as_u64();
        let parts = [
            choice["delta"]["role"].as_str().and(Some("role")),
            text.filter(|text| !text.is_empty()).and(Some("text")),
            choice["finish_reason"].as_str(),
            usage.map(|total| if total == 0 { "zeros" } else { "usage" }),
            chunk.get("timings").and(Some("timings")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("+")
    };
    reply.chunks().iter().map(parts).collect()
}

#[tokio::test]
async fn each_engine_lays_out_its_stream_in_its_own_way() {
    for (profile, path, include_usage, expected) in [
        (VLLM, CHAT, false, "role text text+length"),
        (VLLM, CHAT, true, "role text text+length usage"),
        (VLLM, COMPLETIONS, true, "text text+length usage"),
        (LLAMACPP, CHAT, false, "role text text length+timings"),
        (LLAMACPP, CHAT, true, "role text text length usage+timings"),
        (LLAMACPP, COMPLETIONS, true, "text text length+usage+timings"),
        (OLLAMA, CHAT, false, "role+text role+text role+length"),
        (OLLAMA, CHAT, true, "role+text role+text role+length usage"),
        (OLLAMA, COMPLETIONS, true, "text+zeros text+zeros length+zeros usage"),
    ] {
        let fields = json!({
            "prompt": "hi", "max_tokens": 2, "stream": true,
            "stream_options": {"include_usage": include_usage},
        });
        let reply = post(&fast(profile).await, path, chat("hi", fields)).await;
        assert_eq!(outline(&reply).join(" "), expected, "{profile} {path}");
    }
    let natural =
        post(&fast(VLLM).await, CHAT, chat("[[tokens=2]]", json!({"stream": true}))).await;
    assert_eq!(outline(&natural).join(" "), "role text text stop");
}

#[tokio::test]
async fn a_prompt_gets_one_text_from_every_engine_streamed_or_not() {
    let question = "why is that [[tokens=100]]";
    let whole = post(&fast(VLLM).await, CHAT, chat(question, json!({}))).await.json();
    let text = whole["choices"][0]["message"]["content"].as_str().unwrap();
    assert_eq!(text.split(' ').count(), 100);
    assert_eq!(whole["usage"]["prompt_tokens"], 4 + 3 + 2);
    for profile in [VLLM, LLAMACPP, OLLAMA] {
        let reply = post(&fast(profile).await, CHAT, chat(question, json!({"stream": true}))).await;
        let chunks = reply.chunks();
        let pieces = chunks.iter().filter_map(|c| c["choices"][0]["delta"]["content"].as_str());
        assert_eq!(pieces.collect::<String>(), text, "{profile}");
    }
}

#[tokio::test]
async fn the_limit_then_the_marker_then_the_context_set_the_length() {
    for (profile, fields, marker, length, reason) in [
        (VLLM, json!({"max_tokens": 9}), 5, 9, "length"),
        (VLLM, json!({"max_completion_tokens": 3}), 5, 3, "length"),
        (VLLM, json!({}), 500, 122, "length"),
        (LLAMACPP, json!({"max_completion_tokens": 3}), 5, 3, "length"),
        (LLAMACPP, json!({"max_tokens": -1}), 5, 5, "stop"),
        (LLAMACPP, json!({"max_tokens": 5_000}), 5, 122, "length"),
        (OLLAMA, json!({"max_completion_tokens": 3}), 5, 5, "stop"),
        (OLLAMA, json!({"max_tokens": 125}), 5, 125, "length"),
    ] {
        let body = chat(&format!("[[tokens={marker}]]"), fields);
        let reply = post(&fast(profile).await, CHAT, &body).await.json();
        assert_eq!(reply["usage"]["completion_tokens"], length, "{profile} {body}");
        assert_eq!(reply["choices"][0]["finish_reason"], reason, "{profile} {body}");
    }
}

#[tokio::test]
async fn a_second_turn_reports_the_first_and_its_reply_as_cached() {
    for (profile, cached, cached_with_salt) in
        [(VLLM, Some(64), Some(0)), (LLAMACPP, Some(64), Some(64)), (OLLAMA, None, None)]
    {
        let engine = fast(profile).await;
        let mut body = chat(&"word ".repeat(25), json!({"max_tokens": 40}));
        let answer = post(&engine, CHAT, &body).await.json()["choices"][0]["message"].take();
        let follow_up = json!({"role": "user", "content": "and then"});
        body["messages"].as_array_mut().unwrap().extend([answer, follow_up]);
        for (salt, expected) in [(None, cached), (Some("other"), cached_with_salt)] {
            body["cache_salt"] = salt.into();
            let usage = post(&engine, CHAT, &body).await.json()["usage"].take();
            let reported = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
            assert_eq!(reported, expected, "{profile} {salt:?}");
        }
    }
}

#[tokio::test]
async fn vllm_without_prompt_tokens_details_reports_no_cached_tokens() {
    let options =
        tailwise_emulator::Options { prompt_tokens_details: false, ..options(VLLM, 1000.0) };
    let engine = start(options).await;
    for fields in [json!({}), json!({"stream": true, "stream_options": {"include_usage": true}})] {
        let reply = post(&engine, CHAT, &chat(&"word ".repeat(25), fields)).await.text;
        assert!(reply.contains("prompt_tokens") && !reply.contains("cached_tokens"), "{reply}");
    }
    assert!(engine.load().totals.cached_tokens > 0);
}

#[tokio::test]
async fn tools_and_images_count_as_prompt() {
    let mut options = options(VLLM, 1000.0);
    options.profile.context = 1_024;
    let image = json!({"type": "image_url", "image_url": {"url": "data:,a b c"}});
    let body = json!({
        "tools": [{"description": "two words"}],
        "messages": [{"role": "user", "content": [image, {"text": "look [[tokens=4]]"}]}],
    });
    let usage = post(&start(options).await, CHAT, body).await.json()["usage"].take();
    assert_eq!(usage["prompt_tokens"], (2 + 3) + (256 + 2 + 3) + 2);
    assert_eq!(usage["completion_tokens"], 4);
}

#[tokio::test]
async fn completions_are_raw_except_on_ollama() {
    for (profile, text_tokens, id_tokens) in
        [(VLLM, 2, Some(3)), (LLAMACPP, 2, Some(3)), (OLLAMA, 7, None)]
    {
        let engine = fast(profile).await;
        for (prompt, expected) in [(json!("a b"), Some(text_tokens)), (json!([4, 5, 6]), id_tokens)]
        {
            let reply = post(&engine, COMPLETIONS, json!({"model": "m", "prompt": prompt})).await;
            assert_eq!(reply.status, if expected.is_some() { 200 } else { 400 });
            assert_eq!(reply.json()["usage"]["prompt_tokens"].as_u64(), expected, "{profile}");
        }
    }
}

#[tokio::test]
async fn ollama_drops_old_turns_and_cuts_a_long_one_in_silence() {
    let engine = fast(OLLAMA).await;
    let turn = |role, words| json!({"role": role, "content": "word ".repeat(words)});
    let history = [turn("system", 10), turn("user", 100), turn("assistant", 20), turn("user", 5)];
    for (messages, kept) in [(json!(history), 13 + 23 + 8 + 2), (json!([turn("user", 500)]), 128)] {
        let body = json!({"model": "m", "messages": messages, "max_tokens": 4});
        let usage = post(&engine, CHAT, body).await.json()["usage"].take();
        assert_eq!(
            (&usage["prompt_tokens"], &usage["completion_tokens"]),
            (&json!(kept), &json!(4))
        );
    }
}

#[tokio::test]
async fn ollamas_native_chat_tells_whether_a_prompt_fits() {
    let engine = fast(OLLAMA).await;
    // With 114 words, the prompt is exactly as long as the context.
    for (words, start, status) in [(114, "first", 200), (115, "word", 400)] {
        let messages = ["first".into(), "word ".repeat(words)]
            .map(|text| json!({"role": "user", "content": text}));
        let body = |key: &str, value| json!({"model": "m", "messages": messages, "tools": [{"name": "a b"}], key: value});
        let rendered = post(&engine, "/api/chat", body("_debug_render_only", true)).await.json();
        assert!(rendered["_debug_info"]["rendered_template"].as_str().unwrap().starts_with(start));
        assert_eq!(post(&engine, "/api/chat", body("truncate", false)).await.status, status);
    }
}

#[tokio::test]
async fn embeddings_follow_their_input_in_either_encoding() {
    for profile in [VLLM, LLAMACPP, OLLAMA] {
        let engine = fast(profile).await;
        let mut body = json!({"model": "m", "input": ["a b", "c", "a b"], "dimensions": 8});
        let reply = post(&engine, "/v1/embeddings", &body).await.json();
        let vector = |index: usize| reply["data"][index]["embedding"].as_array().unwrap();
        assert_eq!((vector(0).len(), &reply["usage"]["prompt_tokens"]), (8, &json!(5)));
        assert!(vector(0) == vector(2) && vector(0) != vector(1));

        body["encoding_format"] = "base64".into();
        let packed = post(&engine, "/v1/embeddings", &body).await.json();
        let bytes =
            BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
        assert_eq!(bytes[..4], (vector(0)[0].as_f64().unwrap() as f32).to_le_bytes());
    }
}
