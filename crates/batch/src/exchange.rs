//! Sends one request, and says what its reply means for the run.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use serde::de::IgnoredAny;
use serde_json::Value;
use tailwise_core::{Endpoint, Priority};
use tailwise_engines::client::{Client, JSON, ReadError, SendError, retry_after};

use crate::Settings;
use crate::request::Problem;

/// The gateway's default `max_reply`.
pub(crate) const MAX_REPLY_BYTES: u64 = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough of an error's message to act on. The whole of it is in the reply's body.
const MAX_MESSAGE_CHARS: usize = 500;

pub(crate) struct Reply {
    pub status: StatusCode,
    pub request_id: Option<String>,
    /// JSON on one line. A body that was not JSON is a string.
    pub body: String,
}

pub(crate) enum Outcome {
    Succeeded(Reply),
    /// The line is at fault.
    Rejected(Reply, Problem),
    /// The line names what it may not have, or else the key or the URL is wrong.
    Denied(Reply, Problem),
    /// A backend failed, which engines also do on a request that they cannot parse.
    Faulted(Reply, Problem),
    /// The gateway has no room now.
    Busy {
        cause: String,
        retry_after: Option<Duration>,
    },
    /// No whole reply came.
    Unreachable(String),
    /// No line can be answered until someone acts.
    Stopped(String),
}

pub(crate) struct Gateway {
    name: String,
    client: Client,
    headers: HeaderMap,
    timeout: Duration,
}

impl Gateway {
    pub fn new(settings: &Settings) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, JSON);
        headers.insert("x-tailwise-priority", HeaderValue::from_static(Priority::Batch.as_str()));
        Self {
            name: settings.gateway.url.short_name(),
            client: Client::new(&settings.gateway, CONNECT_TIMEOUT),
            headers,
            timeout: settings.timeout,
        }
    }

    pub async fn send(&self, endpoint: Endpoint, body: Bytes) -> Outcome {
        match tokio::time::timeout(self.timeout, self.exchange(endpoint, body)).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(cause)) => Outcome::Unreachable(format!("{}: {cause}", self.name)),
            Err(_) => {
                let cause = format!("no reply within {:?} (--timeout)", self.timeout);
                Outcome::Busy { cause, retry_after: None }
            }
        }
    }

    async fn exchange(&self, endpoint: Endpoint, body: Bytes) -> Result<Outcome, String> {
        let sent = self.client.send(Method::POST, endpoint.path(), &self.headers, vec![body]).await;
        // The client words these two for a gateway's operator.
        let response = sent.map_err(|error| match error {
            SendError::ConnectTimeout(limit) => format!("no connection within {limit:?}"),
            SendError::Exhausted(error) => format!("cannot connect: {error}"),
            error => error.to_string(),
        })?;
        let (head, body) = response.into_parts();
        let request_id = head.headers.get("x-request-id").and_then(|id| id.to_str().ok());
        let reply =
            |body| Reply { status: head.status, request_id: request_id.map(Into::into), body };
        let bytes = match body.read_whole(MAX_REPLY_BYTES).await {
            Ok(bytes) => bytes,
            Err(ReadError::Broken(error)) => return Err(format!("the reply broke off: {error}")),
            Err(ReadError::TooLarge | ReadError::NoRoom) => {
                let message = format!("the reply is over {} MiB", MAX_REPLY_BYTES >> 20);
                let problem = Problem::new("invalid_reply", message);
                return Ok(Outcome::Rejected(reply("null".into()), problem));
            }
        };
        let text = String::from_utf8_lossy(&bytes);
        let is_json = serde_json::from_str::<IgnoredAny>(&text).is_ok();
        // In JSON a line break can only be white space.
        let reply = reply(match is_json {
            true => text.replace(['\n', '\r'], ""),
            false => Value::from(text).to_string(),
        });
        Ok(match (head.status.is_success(), is_json) {
            (true, true) => Outcome::Succeeded(reply),
            (true, false) => {
                Outcome::Denied(reply, Problem::new("invalid_reply", "the reply is not JSON"))
            }
            (false, _) => failure(reply, &head.headers),
        })
    }
}

fn failure(reply: Reply, headers: &HeaderMap) -> Outcome {
    let problem = problem_in(&reply);
    let stop = |fix: &str| Outcome::Stopped(format!("{}{fix}", problem.message));
    let busy =
        || Outcome::Busy { cause: problem.message.clone(), retry_after: retry_after(headers) };
    match reply.status.as_u16() {
        300..400 => stop("; check --url"),
        401 => stop("; name the variable that holds a valid key with --api-key-env"),
        402 | 407 => stop(""),
        429 if problem.code == "insufficient_quota" => stop(""),
        408 | 429 | 503 => busy(),
        403..=405 => Outcome::Denied(reply, problem),
        400..500 => Outcome::Rejected(reply, problem),
        _ if headers.contains_key("x-tailwise-backend") => Outcome::Faulted(reply, problem),
        // No backend was tried, as when a proxy answers for a gateway that is away.
        _ => busy(),
    }
}

/// Engines put the details under `error`, or at the top, or give `error` as text.
fn problem_in(reply: &Reply) -> Problem {
    let body: Value = serde_json::from_str(&reply.body).unwrap_or_default();
    let error = body.get("error").unwrap_or(&body);
    let mut message = format!("status {}", reply.status.as_u16());
    if let Some(said) = error["message"].as_str().or(body["error"].as_str()) {
        // It may go to a terminal.
        let printable = said.chars().map(|letter| if letter.is_control() { ' ' } else { letter });
        message.extend(": ".chars().chain(printable.take(MAX_MESSAGE_CHARS)));
    }
    Problem::new(error["code"].as_str().unwrap_or("request_failed"), message)
}
