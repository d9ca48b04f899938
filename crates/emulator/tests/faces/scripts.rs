//! Scripted replies and tool calls.

use serde_json::{Value, json};
use tailwise_emulator::{Emulator, Options, Script};

use crate::client::*;

const ARGUMENTS: &str = r#"{"command":"cat \"a note\""}"#;
const ANSWER: &str = "It says:\n\t\"42\" é";

async fn scripted(profile: &str) -> Emulator {
    let arguments: Value = serde_json::from_str(ARGUMENTS).unwrap();
    let rules = json!([
        {"when": "Read", "call": "run", "arguments": arguments},
        {"when": "Read", "say": "I cannot."},
        {"when": "42", "say": ANSWER},
    ]);
    start(Options { script: rules.to_string().parse().unwrap(), ..options(profile, 1000.0) }).await
}

fn with_tool(path: &str, limit: u32, stream: bool) -> Value {
    let tool = json!({"name": "run"});
    let tool = if path == CHAT { json!({"type": "function", "function": tool}) } else { tool };
    any_api("Read it", limit, json!({"tools": [tool], "stream": stream}))
}

#[tokio::test]
async fn a_whole_reply_calls_the_tool_in_each_api() {
    let engine = scripted(VLLM).await;
    let ask = async |path| post(&engine, path, with_tool(path, 100, false)).await.json();

    let choice = ask(CHAT).await["choices"][0].take();
    assert_eq!(choice["finish_reason"], "tool_calls");
    let function = &choice["message"]["tool_calls"][0]["function"];
    assert_eq!(*function, json!({"name": "run", "arguments": ARGUMENTS}));

    let message = ask(MESSAGES).await;
    assert_eq!(message["stop_reason"], "tool_use");
    assert_eq!(message["content"][0]["name"], "run");
    assert_eq!(message["content"][0]["input"].to_string(), ARGUMENTS);

    let response = ask(RESPONSES).await;
    assert_eq!(response["status"], "completed");
    assert_eq!(response["output"][0]["name"], "run");
    assert_eq!(response["output"][0]["arguments"], ARGUMENTS);
    assert_eq!(response["usage"]["output_tokens"], 3);
}

#[tokio::test]
async fn arguments_stream_in_fragments_except_on_ollama() {
    for (profile, fragments) in [(VLLM, 3), (LLAMACPP, 3), (OLLAMA, 1)] {
        let engine = scripted(profile).await;
        for (path, name, arguments, ending, reason) in [
            (
                CHAT,
                "/choices/0/delta/tool_calls/0/function/name",
                "/choices/0/delta/tool_calls/0/function/arguments",
                "/choices/0/finish_reason",
                "tool_calls",
            ),
            (
                MESSAGES,
                "/content_block/name",
                "/delta/partial_json",
                "/delta/stop_reason",
                "tool_use",
            ),
            (
                RESPONSES,
                "/response/output/0/name",
                "/delta",
                "/response/output/0/status",
                "completed",
            ),
        ] {
            let reply = post(&engine, path, with_tool(path, 100, true)).await;
            let events = if path == CHAT { reply.chunks() } else { reply.events() };
            let mut pieces = strings(&events, arguments);
            pieces.retain(|piece| !piece.is_empty());
            assert_eq!(
                (pieces.len(), &*pieces.concat()),
                (fragments, ARGUMENTS),
                "{profile} {path}"
            );
            assert_eq!(strings(&events, name), ["run"], "{profile} {path}");
            assert_eq!(strings(&events, ending), [reason], "{profile} {path}");
        }
    }
}

#[tokio::test]
async fn the_first_rule_that_fits_the_last_turn_and_the_tools_applies() {
    let engine = scripted(VLLM).await;
    let mut body = chat("Read it", json!({"stream": true}));
    let text = async |body: &Value| {
        strings(&post(&engine, CHAT, body).await.chunks(), "/choices/0/delta/content").concat()
    };
    assert_eq!(text(&body).await, "I cannot.");

    body["messages"].as_array_mut().unwrap().extend([
        json!({"role": "assistant"}),
        json!({"role": "tool", "content": "42"}),
        json!({"role": "system", "content": "a reminder"}),
    ]);
    assert_eq!(text(&body).await, ANSWER);

    let unscripted = chat("hi", json!({"stream": true, "max_tokens": 50}));
    assert_eq!(text(&unscripted).await.split(' ').count(), 50);
}

#[tokio::test]
async fn a_call_that_the_limit_cuts_is_text() {
    let engine = scripted(VLLM).await;
    let cut = post(&engine, MESSAGES, with_tool(MESSAGES, 2, false)).await.json();
    assert_eq!(cut["stop_reason"], "max_tokens");
    assert_eq!(cut["content"], json!([{"type": "text", "text": r#"{"command":"cat \"a "#}]));
    let whole = post(&engine, MESSAGES, with_tool(MESSAGES, 3, false)).await.json();
    assert_eq!(whole["stop_reason"], "tool_use");
}

#[test]
fn a_bad_script_says_what_is_wrong() {
    for (script, problem) in [
        (r#"[{"when": "a"}]"#, "a rule needs either"),
        (r#"[{"say": ""}]"#, "a rule needs either"),
        (r#"[{"say": "a", "call": "b"}]"#, "a rule needs either"),
        (r#"[{"say": "a", "arguments": {}}]"#, "a rule needs either"),
        (r#"[{"call": "a", "arguments": "b"}]"#, "expected a map at line 1"),
        (r#"[{"if": "a"}]"#, "unknown field `if`"),
    ] {
        let error = script.parse::<Script>().unwrap_err().to_string();
        assert!(error.contains(problem), "{script}: {error}");
    }
}
