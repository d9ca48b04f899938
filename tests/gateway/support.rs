mod call;
mod client;
mod data;
mod emulated;
mod experiment;
mod face;
mod gateway;
mod mock;
mod process;
mod wire;

use std::time::{Duration, Instant};

pub use call::{Call, DONE, FINISH, ROLE, USAGE, delta, token};
pub use client::{Client, Reply, Request};
pub use data::{DAY_US, JOURNAL};
pub use emulated::Emulated;
pub use experiment::{A_B, experiment_report, requests_in, turn};
pub use face::{Face, capture};
pub use gateway::{Gateway, Setup, config_for};
pub use mock::{Gate, Mock};
pub use process::{Process, Sandbox, has_ended};
pub use serde_json::{Value, json};

/// What every face calls its model.
pub const MODEL: &str = "smollm2";
pub const CHAT: &str = "/v1/chat/completions";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        pause(10);
    }
}

/// For time that must pass. Nothing may rely on it being short.
pub fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

pub fn chat(text: &str) -> Request {
    Request::post(CHAT, json!({"model": MODEL, "messages": [{"role": "user", "content": text}]}))
}

pub fn stream(text: &str) -> Request {
    chat(text).with("stream", true)
}

pub fn completion(prompt: Value) -> Request {
    Request::post("/v1/completions", json!({"model": MODEL, "prompt": prompt}))
}

pub fn embedding(input: Value) -> Request {
    Request::post("/v1/embeddings", json!({"model": MODEL, "input": input}))
}

pub fn response(text: &str) -> Request {
    Request::post("/v1/responses", json!({"model": MODEL, "input": text}))
}

pub fn message(text: &str) -> Request {
    Request::post("/v1/messages", chat(text).body).with("max_tokens", 4)
}

pub fn rerank(query: &str) -> Request {
    Request::post("/v1/rerank", json!({"model": MODEL, "query": query, "documents": ["a", "b"]}))
}

/// About one token a word, by the gateway's estimate and by the emulator's count.
pub fn words(topic: usize, count: usize) -> String {
    format!("topic{topic}{}", " word".repeat(count))
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
