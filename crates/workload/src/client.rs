//! Reads streamed replies with the gateway's own stream observer, and sends plain HTTP requests.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_TYPE, HOST};
use http::request::Builder;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tailwise_core::{Endpoint, Moment};
use tailwise_protocol::{StreamEnd, StreamObserver, StreamOptions, sse};
use tokio::net::TcpStream;
use tokio::time::Instant;

pub const MAX_REPLY_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Transport(#[from] Box<dyn std::error::Error + Send + Sync>),
    #[error("no whole reply within {0:?}")]
    Timeout(Duration),
    #[error("status {0}: {1:.200}")]
    Refused(StatusCode, String),
    #[error("{0:.200}")]
    Broken(String),
}

/// For a chat or a completion with one choice.
pub fn stream_observer(model: &str) -> StreamObserver {
    StreamObserver::new(&StreamOptions {
        endpoint: Endpoint::Chat,
        public_model: model,
        keep_usage: true,
        choices: 1,
        cut_count: None,
        max_event_bytes: MAX_REPLY_BYTES,
    })
}

/// Reads up to the stream's last event, with times counted from `due`. Returns the reply's text
/// only if it is wanted, since that takes a full parse of every event.
pub async fn read_stream(
    body: &mut (impl Body<Data = Bytes, Error: std::error::Error + Send + Sync + 'static> + Unpin),
    observer: &mut StreamObserver,
    due: Instant,
    wants_text: bool,
) -> Result<String, Failure> {
    let mut text = String::new();
    while observer.end.is_none() {
        let frame = body.frame().await.transpose().map_err(transport)?;
        let now = Moment::ORIGIN + due.elapsed();
        let events = match frame {
            Some(frame) => observer.feed(now, frame.into_data().unwrap_or_default()),
            None => observer.close(now),
        };
        if wants_text && text.len() < MAX_REPLY_BYTES {
            text.extend(sse::each_data(&events).filter_map(|data| text_of_event(&data)));
        }
    }
    match &observer.end {
        Some(StreamEnd::Complete) => Ok(text),
        Some(StreamEnd::Failed(error)) => {
            Err(Failure::Broken(format!("an error in the stream: {}", error.message)))
        }
        _ => Err(Failure::Broken("the reply is no whole stream of events".into())),
    }
}

fn text_of_event(data: &[u8]) -> Option<String> {
    let event: Value = serde_json::from_str(&String::from_utf8_lossy(data)).ok()?;
    let choice = &event["choices"][0];
    choice["delta"]["content"].as_str().or(choice["text"].as_str()).map(Into::into)
}

/// Sends a request on a connection of its own, and gives a successful reply to [`read_stream`].
pub(crate) async fn post(
    target: SocketAddr,
    head: Builder,
    body: String,
    timeout: Duration,
    observer: &mut StreamObserver,
    due: Instant,
    wants_text: bool,
) -> Result<String, Failure> {
    let head = head.header(HOST, target.to_string()).header(CONTENT_TYPE, "application/json");
    let request = head.body(Full::new(Bytes::from(body))).map_err(transport)?;
    let whole_exchange = async {
        let socket = TcpStream::connect(target).await.map_err(transport)?;
        socket.set_nodelay(true).map_err(transport)?;
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(socket)).await.map_err(transport)?;
        let exchange = async move {
            let reply = sender.send_request(request).await.map_err(transport)?;
            let (head, mut body) = reply.into_parts();
            if !head.status.is_success() {
                return Err(Failure::Refused(head.status, whole(body).await?));
            }
            let text = read_stream(&mut body, observer, due, wants_text).await?;
            // Hanging up before the body's end would look to the server like a cancellation.
            whole(body).await?;
            Ok(text)
        };
        // Not spawned, so that dropping this future closes the socket. The exchange sees its errors.
        tokio::join!(exchange, connection).0
    };
    tokio::time::timeout(timeout, whole_exchange).await.map_err(|_| Failure::Timeout(timeout))?
}

fn transport(error: impl std::error::Error + Send + Sync + 'static) -> Failure {
    Failure::Transport(error.into())
}

async fn whole(body: Incoming) -> Result<String, Failure> {
    let bytes = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
    Ok(String::from_utf8_lossy(&bytes).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_stream_that_ends_well_gives_text() {
        let text = ": ping\n\ndata: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n".repeat(2);
        for (ending, expected) in [
            ("data: [DONE]\n\n", "aa"),
            ("", "the reply is no whole stream of events"),
            ("data: {\"error\":\"lost\"}\n\ndata: [DONE]\n\n", "an error in the stream: lost"),
        ] {
            let mut body = Full::new(Bytes::from(text.clone() + ending));
            let read =
                read_stream(&mut body, &mut stream_observer("m"), Instant::now(), true).await;
            assert_eq!(read.unwrap_or_else(|failure| failure.to_string()), expected);
        }
    }
}
