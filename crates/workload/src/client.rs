//! One streamed chat request, on a connection of its own.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

const MAX_REPLY_BYTES: usize = 1 << 20;
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Transport(#[from] Box<dyn std::error::Error + Send + Sync>),
    #[error("no whole reply within {REPLY_TIMEOUT:?}")]
    Timeout,
    #[error("status {0}: {1:.200}")]
    Refused(StatusCode, String),
    #[error("the stream broke: {0:.200}")]
    Broken(String),
}

/// Returns the reply's text.
pub(crate) async fn chat(
    target: SocketAddr,
    session: u64,
    body: String,
) -> Result<String, Failure> {
    let exchange = tokio::time::timeout(REPLY_TIMEOUT, post(target, session, body));
    let (status, reply) = exchange.await.map_err(|_| Failure::Timeout)??;
    let reply = String::from_utf8_lossy(&reply);
    if !status.is_success() {
        return Err(Failure::Refused(status, reply.into()));
    }
    streamed_text(&reply)
}

async fn post(
    target: SocketAddr,
    session: u64,
    body: String,
) -> Result<(StatusCode, Bytes), Box<dyn std::error::Error + Send + Sync>> {
    let request = Request::post("/v1/chat/completions")
        .header(HOST, target.to_string())
        .header(CONTENT_TYPE, "application/json")
        .header("x-session-id", format!("{session:016x}"))
        .body(Full::new(Bytes::from(body)))?;
    let socket = TcpStream::connect(target).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes()))
    };
    // Not spawned, so that dropping this future closes the socket. The exchange sees its errors.
    tokio::join!(exchange, connection).0
}

fn streamed_text(events: &str) -> Result<String, Failure> {
    let mut text = String::new();
    for data in events.lines().filter_map(|line| line.strip_prefix("data:")).map(str::trim) {
        if data == "[DONE]" {
            return Ok(text);
        }
        match serde_json::from_str::<Value>(data) {
            Ok(chunk) if chunk["error"].is_null() => {
                text.extend(chunk["choices"][0]["delta"]["content"].as_str());
            }
            _ => return Err(Failure::Broken(data.into())),
        }
    }
    Err(Failure::Broken("it ended without [DONE]".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stream_that_ends_well_gives_text() {
        let text = ": ping\n\ndata: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n".repeat(2);
        assert_eq!(streamed_text(&format!("{text}data: [DONE]\n\n")).unwrap(), "aa");
        assert!(streamed_text(&text).is_err());
        assert!(
            streamed_text(&format!("{text}data: {{\"error\":1}}\n\ndata: [DONE]\n\n")).is_err()
        );
    }
}
