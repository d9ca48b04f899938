//! Starts conversations on a schedule that slow replies do not hold back.

use std::convert::Infallible;
use std::net::SocketAddr;

use fastrand::Rng;
use http::Request;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Duration, Instant, sleep, sleep_until};

use crate::chat::{Conversation, Generator};
use crate::client;
use crate::random::exponential;

const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

/// Streamed multi-turn chat against an OpenAI server, over plain HTTP.
#[derive(Clone, Debug)]
pub struct ChatLoad {
    pub target: SocketAddr,
    pub model: String,
    pub api_key: Option<String>,
    /// The mean rate of Poisson arrivals. A conversation has four turns on average.
    pub conversations_per_second: f64,
    /// While this many are under way, thinking included, new arrivals are skipped.
    pub max_conversations: usize,
    pub seed: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidLoad {
    #[error("the rate must be from 0.001 to 1000 conversations a second, not {0}")]
    Rate(f64),
    #[error("at least one conversation must be allowed at a time")]
    NoConversations,
}

impl ChatLoad {
    /// Runs until it is dropped, which closes every connection. A failed turn is logged, and ends
    /// its conversation.
    pub async fn run(self) -> Result<Infallible, InvalidLoad> {
        if !(0.001..=1000.0).contains(&self.conversations_per_second) {
            return Err(InvalidLoad::Rate(self.conversations_per_second));
        }
        if self.max_conversations == 0 {
            return Err(InvalidLoad::NoConversations);
        }
        let mut rng = Rng::with_seed(self.seed);
        let mut generator = Generator::new(rng.fork());
        let mut under_way = JoinSet::new();
        let mut due = Instant::now();
        loop {
            // Drawn even when skipped, so that the server's speed cannot change later ones.
            let conversation = generator.conversation();
            while under_way.try_join_next().is_some() {}
            if under_way.len() < self.max_conversations {
                under_way.spawn(converse(self.clone(), conversation));
            }
            let gap = exponential(&mut rng, 1.0) / self.conversations_per_second;
            due += Duration::from_secs_f64(gap);
            sleep_until(due).await;
        }
    }
}

async fn converse(load: ChatLoad, conversation: Conversation) {
    let ChatLoad { target, model, api_key, .. } = load;
    let mut messages = vec![json!({"role": "system", "content": *conversation.system_prompt})];
    let mut pause = Duration::ZERO;
    for turn in conversation.turns {
        sleep(std::mem::replace(&mut pause, turn.think_time)).await;
        messages.push(json!({"role": "user", "content": turn.question}));
        let body = json!({
            "model": model, "messages": messages, "max_tokens": turn.reply_tokens, "stream": true,
        });
        let mut head = Request::post("/v1/chat/completions")
            .header("x-session-id", format!("{:016x}", conversation.id));
        if let Some(key) = &api_key {
            head = head.header("x-api-key", key);
        }
        let (body, stream) = (body.to_string(), &mut client::stream_observer(&model));
        match client::post(target, head, body, REPLY_TIMEOUT, stream, Instant::now(), true).await {
            Ok(reply) => messages.push(json!({"role": "assistant", "content": reply})),
            Err(failure) => return tracing::warn!("a generated request failed: {failure}"),
        }
    }
}
