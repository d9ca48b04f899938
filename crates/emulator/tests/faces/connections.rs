use std::time::Duration;

use http::Method;
use http_body_util::BodyExt;
use serde_json::json;
use tailwise_emulator::Emulator;
use tokio::time::timeout;

use crate::client::*;

fn streamed_chat() -> String {
    chat("hi", json!({"stream": true, "max_tokens": 100})).to_string()
}

async fn models(connection: &mut Connection) -> Reply {
    connection.exchange(Method::GET, "/v1/models", String::new()).await
}

#[tokio::test]
async fn only_vllm_sends_headers_before_the_first_token() {
    for (profile, early) in [(VLLM, true), (LLAMACPP, false), (OLLAMA, false)] {
        let engine = frozen(profile).await;
        let mut connection = Connection::open(&engine).await;
        let head = connection.send(Method::POST, CHAT, streamed_chat()).await;
        wait_until(&engine, |load| load.running == 1).await;
        // The engine shares this thread, so any headers are out once it has answered another call.
        models(&mut Connection::open(&engine).await).await;
        let wait = if early { TIMEOUT } else { Duration::from_millis(100) };
        assert_eq!(timeout(wait, head).await.is_ok(), early, "{profile}");
    }
}

#[tokio::test]
async fn a_client_that_leaves_before_its_first_token_frees_the_slot() {
    for profile in [VLLM, LLAMACPP, OLLAMA] {
        let engine = frozen(profile).await;
        for stream in [true, false] {
            let mut connection = Connection::open(&engine).await;
            let body = chat("hi", json!({"stream": stream})).to_string();
            let head = connection.send(Method::POST, CHAT, body).await;
            wait_until(&engine, |load| load.running + load.waiting == 1).await;
            drop((connection, head));
            wait_until(&engine, |load| load.running + load.waiting == 0).await;
            assert_eq!(engine.load().used_blocks, 0);
        }
    }
}

/// Ten thousand tokens take it minutes.
async fn in_mid_stream() -> (Emulator, Connection, hyper::body::Incoming) {
    let mut options = options(OLLAMA, 1.0);
    options.profile.context = 16_384;
    let engine = start(options).await;
    let mut connection = Connection::open(&engine).await;
    let body = chat("hi", json!({"stream": true, "max_tokens": 10_000})).to_string();
    let mut body = connection.send(Method::POST, CHAT, body).await.await.unwrap().into_body();
    body.frame().await.unwrap().unwrap();
    (engine, connection, body)
}

#[tokio::test]
async fn a_client_that_leaves_in_mid_stream_stops_the_generation() {
    let (engine, connection, body) = in_mid_stream().await;
    drop((connection, body));
    wait_until(&engine, |load| load.running == 0).await;
    assert!(engine.load().totals.output_tokens < 10_000);
}

#[tokio::test]
async fn stopping_breaks_open_streams_and_frees_the_port() {
    let (engine, _connection, body) = in_mid_stream().await;
    let address = engine.address();
    engine.stop().await;
    assert!(timeout(TIMEOUT, body.collect()).await.unwrap().is_err());
    let again = Emulator::start(address, options(VLLM, 1.0)).await.unwrap();
    assert_eq!(get(&again, "/health").await.status, 200);
}

#[tokio::test]
async fn llamacpp_alone_closes_after_a_stream_and_does_not_say_so() {
    for profile in [VLLM, OLLAMA] {
        let engine = fast(profile).await;
        let mut connection = Connection::open(&engine).await;
        connection.exchange(Method::POST, CHAT, streamed_chat()).await;
        assert_eq!(models(&mut connection).await.status, 200);
    }
    let engine = fast(LLAMACPP).await;
    let mut connection = Connection::open(&engine).await;
    let reply = connection.exchange(Method::POST, CHAT, streamed_chat()).await;
    assert_eq!(reply.chunks().len(), 102);
    assert!(reply.headers.contains_key("keep-alive") && !reply.headers.contains_key("connection"));
    // Sooner than the idle close would.
    assert!(timeout(Duration::from_secs(4), &mut connection.socket).await.is_ok());
}

#[tokio::test]
async fn llamacpp_serves_a_hundred_requests_a_connection() {
    let engine = fast(LLAMACPP).await;
    let mut connection = Connection::open(&engine).await;
    for nth in 1..=100 {
        assert_eq!(models(&mut connection).await.headers.contains_key("connection"), nth == 100);
    }
}

#[tokio::test]
async fn idle_connections_close_except_on_ollama_and_busy_ones_stay() {
    let engines = [frozen(OLLAMA).await, frozen(VLLM).await, frozen(LLAMACPP).await];
    let mut busy = Connection::open(&engines[1]).await;
    let _stream = busy.send(Method::POST, CHAT, streamed_chat()).await.await.unwrap();
    let mut idle = Vec::new();
    for engine in &engines {
        let mut connection = Connection::open(engine).await;
        models(&mut connection).await;
        idle.push(connection);
    }
    for connection in &mut idle[1..] {
        assert!(timeout(TIMEOUT, &mut connection.socket).await.is_ok());
    }
    assert_eq!(models(&mut idle[0]).await.status, 200);
    assert!(!busy.socket.is_finished());
}
