//! One streamed request, on a connection of its own.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::request::Builder;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tailwise_protocol::sse;
use tokio::net::TcpStream;

pub(crate) const MAX_REPLY_BYTES: usize = 1 << 20;
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Transport(#[from] Box<dyn std::error::Error + Send + Sync>),
    #[error("no whole reply within {0:?}")]
    Timeout(Duration),
    #[error("status {0}: {1:.200}")]
    Refused(StatusCode, String),
    #[error("the stream broke: {0:.200}")]
    Broken(String),
}

/// Returns the reply's text.
pub(crate) async fn chat(
    target: SocketAddr,
    api_key: Option<&str>,
    session: u64,
    body: String,
) -> Result<String, Failure> {
    let head =
        Request::post("/v1/chat/completions").header("x-session-id", format!("{session:016x}"));
    let head = api_key.iter().fold(head, |head, key| head.header("x-api-key", *key));
    let read = async |reply| streamed_text(&whole(reply).await?);
    post(target, head, body, REPLY_TIMEOUT, read).await
}

/// Gives a successful reply's body to `read`.
pub(crate) async fn post<T, F: Future<Output = Result<T, Failure>>>(
    target: SocketAddr,
    head: Builder,
    body: String,
    timeout: Duration,
    read: impl FnOnce(Incoming) -> F,
) -> Result<T, Failure> {
    let head = head.header(HOST, target.to_string()).header(CONTENT_TYPE, "application/json");
    let request = head.body(Full::new(Bytes::from(body))).map_err(transport)?;
    let whole_exchange = async {
        let socket = TcpStream::connect(target).await.map_err(transport)?;
        socket.set_nodelay(true).map_err(transport)?;
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(socket)).await.map_err(transport)?;
        let exchange = async move {
            let (head, body) = sender.send_request(request).await.map_err(transport)?.into_parts();
            if head.status.is_success() {
                read(body).await
            } else {
                Err(Failure::Refused(head.status, whole(body).await?))
            }
        };
        // Not spawned, so that dropping this future closes the socket. The exchange sees its errors.
        tokio::join!(exchange, connection).0
    };
    tokio::time::timeout(timeout, whole_exchange).await.map_err(|_| Failure::Timeout(timeout))?
}

pub(crate) fn transport(error: impl std::error::Error + Send + Sync + 'static) -> Failure {
    Failure::Transport(error.into())
}

async fn whole(body: Incoming) -> Result<String, Failure> {
    let bytes = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn streamed_text(events: &str) -> Result<String, Failure> {
    let mut text = String::new();
    for data in sse::each_data(events.as_bytes()) {
        if *data == *b"[DONE]" {
            return Ok(text);
        }
        match serde_json::from_slice::<Value>(&data) {
            Ok(chunk) if chunk["error"].is_null() => {
                text.extend(chunk["choices"][0]["delta"]["content"].as_str());
            }
            _ => return Err(Failure::Broken(String::from_utf8_lossy(&data).into())),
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
