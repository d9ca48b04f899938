//! Times one tiny chat on a model that is already loaded, for `check`.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tailwise_core::{Endpoint, EngineKind, Moment};
use tailwise_diagnosis::{Observation, Stream};
use tailwise_protocol::{StreamEnd, StreamObserver, StreamOptions};
use tokio::time::{Instant, sleep, timeout};

use crate::client::{Client, JSON, Prober};
use crate::fetch::optional;
use crate::{Fetch, ModelFacts, ProbeError, quirks, read_load};

const PROMPT: &str = "Count from 1 to 100, with commas. Do not stop early. ";
/// Engines that cache in blocks need a prompt of a few blocks to hit.
const REPEATS_FOR_BLOCKS: usize = 12;
const OUTPUT_TOKENS: u32 = 16;
/// On a CPU with one slot, the last request of a burst waits for all the others.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_EVENT_BYTES: usize = 1 << 20;
/// Ollama notes that a model is idle just after its last reply has gone out.
const OLLAMA_SETTLES: Duration = Duration::from_millis(100);
const CHAT: &str = "/v1/chat/completions";

pub struct Trial<'a> {
    client: &'a Client,
    engine: EngineKind,
    model: &'a ModelFacts,
    origin: Instant,
}

/// What came of an attempt to have the engine to oneself.
pub enum Turn {
    Alone(Observation),
    /// Other clients may have slowed it, so only its counts hold.
    PerhapsShared(Observation),
    /// The engine is serving others, whom further requests would delay.
    Busy,
    /// A request would load the model again.
    Unloaded,
}

impl<'a> Trial<'a> {
    /// `None` if a request might cost money or load the model.
    pub fn new(client: &'a Client, engine: EngineKind, model: &'a ModelFacts) -> Option<Self> {
        use EngineKind::{LlamaCpp, LmDeploy, Ollama, Sglang, TensorRtLlm, Tgi, Vllm};
        let is_loaded = match engine {
            Ollama => model.context.is_some(),
            LlamaCpp | Vllm | Sglang | LmDeploy | Tgi | TensorRtLlm => true,
            _ => false,
        };
        (is_loaded && !model.unloaded && !model.is_remote).then(|| Self {
            client,
            engine,
            model,
            origin: Instant::now(),
        })
    }

    /// Sends one request, unless the engine says that it has others.
    pub async fn run_alone(&self) -> Result<Turn, ProbeError> {
        if self.engine == EngineKind::Ollama {
            return self.run_alone_on_ollama().await;
        }
        let was_idle = self.is_idle().await;
        if was_idle == Some(false) {
            return Ok(Turn::Busy);
        }
        let request = self.run().await?;
        let was_alone = was_idle == Some(true) && self.is_idle().await == Some(true);
        Ok(if was_alone { Turn::Alone(request) } else { Turn::PerhapsShared(request) })
    }

    /// Ollama reports no load, but it puts off a model's expiry only when its last request ends.
    async fn run_alone_on_ollama(&self) -> Result<Turn, ProbeError> {
        let before = self.ollama_expiry().await;
        if before.is_empty() {
            return Ok(Turn::Unloaded);
        }
        let request = self.run().await?;
        if self.ollama_expiry().await == before {
            sleep(OLLAMA_SETTLES).await;
        }
        Ok(if self.ollama_expiry().await == before { Turn::Busy } else { Turn::Alone(request) })
    }

    /// Every request has the same prompt.
    pub async fn run(&self) -> Result<Observation, ProbeError> {
        let repeats = if quirks(self.engine).has_slots { 1 } else { REPEATS_FOR_BLOCKS };
        let model = self.model.selector.as_ref().unwrap_or(&self.model.id);
        let chat = json!({"model": model, "messages": [{"role": "user", "content": PROMPT.repeat(repeats)}]});
        let sent = self.now();
        let request = match self.engine {
            EngineKind::Ollama => self.native_chat(chat).await?,
            _ => timeout(TIMEOUT, self.streamed_chat(chat))
                .await
                .map_err(|_| ProbeError::Timeout(CHAT.into()))??,
        };
        Ok(Observation { sent, ended: self.now(), repeats_prefix: true, ..request })
    }

    fn now(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    /// `None` if the engine does not say.
    async fn is_idle(&self) -> Option<bool> {
        let prober = Prober::new(self.client);
        match read_load(&prober, self.engine).await {
            Ok(Some(load)) => Some(load.running == 0 && load.waiting == 0),
            // Its metrics are off by default, and this page is on.
            _ if self.engine == EngineKind::LlamaCpp => optional(&prober, "/slots")
                .await
                .as_array()
                .map(|slots| slots.iter().all(|slot| slot["is_processing"] == false)),
            _ => None,
        }
    }

    /// A model may be loaded under another of its names, which the same context gives away.
    async fn ollama_expiry(&self) -> Vec<Value> {
        let page = optional(&Prober::new(self.client), "/api/ps").await;
        let loaded = page["models"].as_array().into_iter().flatten();
        let is_listed = loaded.clone().any(|entry| entry["name"] == *self.model.id);
        let own = loaded.filter(|entry| match is_listed {
            true => entry["name"] == *self.model.id,
            false => entry["context_length"] == json!(self.model.context),
        });
        own.map(|entry| entry["expires_at"].clone()).collect()
    }

    /// `/v1` would load the model again if another client had chosen its context.
    async fn native_chat(&self, mut chat: Value) -> Result<Observation, ProbeError> {
        const PATH: &str = "/api/chat";
        chat["stream"] = false.into();
        chat["options"] =
            json!({"num_ctx": self.model.context, "num_predict": OUTPUT_TOKENS, "temperature": 0});
        let prober = Prober { client: self.client, timeout: TIMEOUT };
        let page = prober.fetch(PATH, Some(chat.to_string().into())).await?;
        if page.status != 200 {
            return Err(ProbeError::Status(PATH.into(), page.status));
        }
        let (reply, last_token) = (page.json(), self.now());
        let count = |key: &str| u32::try_from(reply[key].as_u64()?).ok();
        let (tokens, nanos) = count("eval_count")
            .zip(reply["eval_duration"].as_f64())
            .ok_or(ProbeError::Unexpected(PATH.into()))?;
        Ok(Observation {
            stream: Some(Stream { first_token: last_token - nanos / 1e9, last_token, tokens }),
            prompt_tokens: count("prompt_eval_count").unwrap_or(0),
            ..Observation::default()
        })
    }

    async fn streamed_chat(&self, mut chat: Value) -> Result<Observation, ProbeError> {
        (chat["stream"], chat["stream_options"]) = (true.into(), json!({"include_usage": true}));
        (chat["max_tokens"], chat["temperature"]) = (OUTPUT_TOKENS.into(), 0.into());
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, JSON)]);
        let sent =
            self.client.send(Method::POST, CHAT, &headers, vec![chat.to_string().into()]).await;
        let reply = sent.map_err(|error| ProbeError::Unreachable(error.to_string()))?;
        if !reply.status().is_success() {
            return Err(ProbeError::Status(CHAT.into(), reply.status().as_u16()));
        }
        let mut observer = StreamObserver::new(&StreamOptions {
            endpoint: Endpoint::Chat,
            public_model: &self.model.id,
            keep_usage: true,
            choices: 1,
            cut_count: None,
            max_event_bytes: MAX_EVENT_BYTES,
        });
        let mut reply = reply.into_body();
        while observer.end.is_none() {
            let (frame, now) = (reply.body.frame().await, Moment::ORIGIN + self.origin.elapsed());
            match frame {
                Some(Ok(frame)) => observer.feed(now, frame.into_data().unwrap_or_default()),
                _ => observer.close(now),
            };
        }
        if observer.end != Some(StreamEnd::Complete) {
            return Err(ProbeError::Unexpected(CHAT.into()));
        }
        let seconds = |moment: Moment| moment.since(Moment::ORIGIN).as_secs_f64();
        let stream = |first_token| Stream {
            first_token: seconds(first_token),
            last_token: seconds(observer.last_token),
            tokens: observer.usage.output.unwrap_or(observer.least_tokens()),
        };
        Ok(Observation {
            stream: observer.first_token.map(stream),
            prompt_tokens: observer.usage.prompt.unwrap_or(0),
            cached_tokens: observer.usage.cached,
            ..Observation::default()
        })
    }
}
