//! Requests to one server, one at a time, in the form that it takes.

use std::time::Duration;

use serde_json::{Map, Value, json};
use tailwise_core::{Endpoint, EngineKind};
use tailwise_engines::client::{Client, Prober};
use tailwise_engines::{Blame, Fetch, ProbeError, blame};
use tailwise_protocol::EngineError;

use crate::pool::{Member, client_of};
use crate::prompts::{QUESTIONS, SYSTEMS, message};
use crate::reply::Reply;

/// The most that every engine with log-probabilities gives.
const TOP_LOGPROBS: u32 = 5;
/// The waits after each answer that the server is busy. After the last it is given up.
const BUSY_PAUSES: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_secs(2), Duration::from_secs(8)];
/// Enough for a model that reasons to show it.
const GREETING_TOKENS: u32 = 4;

/// Why nothing more can be asked of a server.
#[derive(Debug)]
pub(crate) enum Failure {
    /// It serves embeddings, and no chat.
    Embeds,
    Error(String),
}

/// A server's error for one request. The message may quote the prompt.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub status: u16,
    pub message: String,
    pub is_overflow: bool,
}

pub(crate) type Outcome = Result<Reply, Refusal>;

pub(crate) struct Session<'a> {
    member: &'a Member,
    defaults: &'a Map<String, Value>,
    client: Client,
    timeout: Duration,
    takes_logprobs: bool,
    takes_system: bool,
    /// The model reasons before it answers.
    pub reasons: bool,
}

impl From<Refusal> for Failure {
    fn from(Refusal { status, message, .. }: Refusal) -> Self {
        Self::Error(format!("it answered {status}: {message}"))
    }
}

impl<'a> Session<'a> {
    /// Finds out whether the server takes log-probabilities and a system message.
    pub async fn open(
        member: &'a Member,
        defaults: &'a Map<String, Value>,
        timeout: Duration,
    ) -> Result<Self, Failure> {
        let mut session = Self {
            member,
            defaults,
            client: client_of(&member.backend),
            timeout,
            takes_logprobs: true,
            takes_system: true,
            reasons: false,
        };
        let mut outcome = session.greet().await?;
        for takes in [(true, false), (false, true), (false, false)] {
            if outcome.is_err() {
                (session.takes_system, session.takes_logprobs) = takes;
                outcome = session.greet().await?;
            }
        }
        let embedding = json!({"model": member.model, "input": "Hi"});
        let embeds = |json: Value| json["data"][0]["embedding"].is_array();
        if outcome.is_err() && session.post("/v1/embeddings", &embedding).await?.is_ok_and(embeds) {
            return Err(Failure::Embeds);
        }
        let reply = outcome?;
        session.reasons = !reply.reasoning.is_empty() || reply.reasons_in_content();
        Ok(session)
    }

    pub fn messages(&self, system: &str, user: &str) -> Vec<Value> {
        if self.takes_system {
            vec![message("system", system), message("user", user)]
        } else {
            vec![message("user", &format!("{system}\n\n{user}"))]
        }
    }

    pub async fn greedy(&self, messages: &[Value], max_tokens: u32) -> Result<Outcome, Failure> {
        self.ranked(messages, max_tokens, json!({"temperature": 0})).await
    }

    /// With log-probabilities if the server has them.
    pub async fn ranked(
        &self,
        messages: &[Value],
        max_tokens: u32,
        mut fields: Value,
    ) -> Result<Outcome, Failure> {
        if self.takes_logprobs {
            fields["logprobs"] = true.into();
            fields["top_logprobs"] = TOP_LOGPROBS.into();
        }
        self.chat(messages, max_tokens, fields).await
    }

    pub async fn chat(
        &self,
        messages: &[Value],
        max_tokens: u32,
        fields: Value,
    ) -> Result<Outcome, Failure> {
        let mut body = self.defaults.clone();
        body.insert("model".into(), self.member.model.as_str().into());
        body.insert("messages".into(), messages.into());
        body.insert("max_tokens".into(), max_tokens.into());
        body.extend(fields.as_object().cloned().unwrap_or_default());
        self.generate("/v1/chat/completions", &body.into()).await
    }

    /// The token that follows `text`, with no template around it.
    pub async fn next_token(&self, text: &str) -> Result<Outcome, Failure> {
        let model = &self.member.model;
        // Ollama's /v1/completions applies the chat template.
        if self.member.engine() == EngineKind::Ollama {
            let body = json!({
                "model": model, "prompt": text, "raw": true, "stream": false,
                "logprobs": true, "top_logprobs": TOP_LOGPROBS,
                "options": {"temperature": 0, "num_predict": 1},
            });
            return self.generate("/api/generate", &body).await;
        }
        let mut body = json!({"model": model, "prompt": text, "temperature": 0, "max_tokens": 1});
        if self.takes_logprobs {
            body["logprobs"] = TOP_LOGPROBS.into();
        }
        self.generate("/v1/completions", &body).await
    }

    async fn greet(&self) -> Result<Outcome, Failure> {
        self.greedy(&self.messages(SYSTEMS[0], QUESTIONS[0]), GREETING_TOKENS).await
    }

    async fn generate(&self, path: &str, body: &Value) -> Result<Outcome, Failure> {
        Ok(self.post(path, body).await?.and_then(|json| {
            let message = "its body is not a completion".into();
            Reply::read(&json).ok_or(Refusal { status: 200, message, is_overflow: false })
        }))
    }

    async fn post(&self, path: &str, body: &Value) -> Result<Result<Value, Refusal>, Failure> {
        let server = Prober { client: &self.client, timeout: self.timeout };
        let (mut pauses, mut may_retry) = (BUSY_PAUSES.into_iter(), true);
        loop {
            let page =
                server.fetch(path, Some(body.to_string().into())).await.map_err(|error| {
                    let is_late = matches!(error, ProbeError::Timeout(_));
                    Failure::Error(format!(
                        "{error}{}",
                        if is_late { "; raise --timeout" } else { "" }
                    ))
                })?;
            let status = page.status;
            if status == 200 {
                return Ok(Ok(serde_json::from_slice(&page.body).unwrap_or_default()));
            }
            let error = EngineError::read(&page.body);
            let blame = blame(self.member.engine(), Endpoint::Chat, status, &error);
            let is_overflow = matches!(blame, Blame::Overflow(_));
            let message = match blame {
                Blame::Busy => {
                    let busy = || Failure::Error(format!("it stays busy (status {status})"));
                    tokio::time::sleep(pauses.next().ok_or_else(busy)?).await;
                    continue;
                }
                // A passing failure would otherwise read as a limit that only this server has.
                Blame::Backend if std::mem::take(&mut may_retry) => continue,
                // Its own message may quote the key.
                Blame::Account => "the key is missing or wrong, or has no credit".into(),
                _ => error.message,
            };
            return Ok(Err(Refusal { status, message, is_overflow }));
        }
    }
}
