//! What differs between engines on the wire, and the shapes that they share.

mod llamacpp;
mod lmdeploy;
mod ollama;
mod sglang;
mod sketch;
mod tensorrt;
mod tgi;
mod vllm;

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use serde_json::{Value, json};
use tailwise_core::{Endpoint, EngineKind};

use crate::Profile;
use crate::api::Dialect;
use crate::call::Call;
use crate::fault::Fault;
use crate::job::{Job, Order};
use crate::model::Load;
use crate::pacer::Progress;
use crate::tokens::{self, Passage, Token};

/// A reply that is complete before it is sent.
pub(crate) type Page = Response<Bytes>;

/// Writes the whole reply to a chat on an engine's own API.
pub(crate) type NativeReply = fn(&Job, &Progress) -> Value;

/// The emulated model is Qwen2.5-7B at 4 bits.
const PARAMETERS: u64 = 7_615_616_512;
const WEIGHTS_BYTES: u64 = 4_677_120_000;

/// What an engine knows about itself.
pub(crate) struct Identity {
    pub profile: Profile,
    pub model: String,
    pub created: u64,
    pub prompt_tokens_details: bool,
}

pub(crate) struct HttpBehaviour {
    /// After how long a connection with no request is closed.
    pub idle_close: Option<Duration>,
    /// Whether a stream's headers go at once. Otherwise they wait for the first token.
    pub early_headers: bool,
    pub closes_after_stream: bool,
    /// Whether a stream is silent while a tool call is written, and then has all of it.
    pub holds_tool_calls: bool,
    pub stream_type: &'static str,
}

pub(crate) trait Face: Send + Sync {
    fn http_behaviour(&self) -> HttpBehaviour;

    fn dialect(&self) -> Dialect;

    /// Adds the headers of every reply. `nth` counts a connection's requests from 1.
    fn stamp(&self, _reply: &mut http::response::Parts, _nth: u64) {}

    /// Answers a GET, if the engine has the path.
    fn describe(&self, path: &str, load: Load) -> Option<Page>;

    /// Answers a POST to a path that is not an OpenAI endpoint.
    fn post_native(&self, _path: &str, _body: &[u8]) -> Result<Page, Fault> {
        Err(Fault::UnknownPath)
    }

    /// Reads such a POST if it asks for a generation.
    fn native_chat(&self, _path: &str, _body: &[u8]) -> Result<Option<(Call, NativeReply)>, Fault> {
        Ok(None)
    }

    fn refuse(&self, fault: Fault) -> Page;

    /// The error for a stream to `path`, if the engine would have sent its 200 by then.
    fn refuse_in_stream(&self, _path: &str, _fault: &Fault) -> Option<Value> {
        None
    }

    fn serves_embeddings(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// Checks the model that a call names, and gives its name in the reply.
    fn resolve_model(&self, call: &Call) -> Result<String, Fault>;

    /// Reads a chat or completions call. The order's prompt fits the context.
    fn order(&self, endpoint: Endpoint, head: &Parts, call: &Call) -> Result<Order, Fault>;

    /// Makes a prompt fit the context, or refuses it.
    fn fit(&self, prompt: Vec<Token>) -> Result<Vec<Token>, Fault>;

    fn whole_reply(&self, job: &Job, done: &Progress) -> Value;

    /// The chunk that goes before a chat's first text.
    fn role_chunk(&self, job: &Job) -> Option<Value>;

    fn text_chunk(&self, job: &Job, text: &str) -> Value;

    /// The last token and all that follows it, short of `[DONE]`.
    fn closing_chunks(&self, job: &Job, last_text: &str, done: &Progress) -> Vec<Value>;
}

pub(crate) fn for_engine(identity: Identity) -> Option<Box<dyn Face>> {
    match identity.profile.engine {
        EngineKind::Vllm => Some(Box::new(vllm::Vllm(identity))),
        EngineKind::LlamaCpp => Some(Box::new(llamacpp::LlamaCpp(identity))),
        EngineKind::Ollama => Some(Box::new(ollama::Ollama(identity, Default::default()))),
        EngineKind::LmDeploy => Some(Box::new(sketch::Sketched(identity, lmdeploy::SKETCH))),
        EngineKind::Sglang => Some(Box::new(sketch::Sketched(identity, sglang::SKETCH))),
        EngineKind::Tgi => Some(Box::new(sketch::Sketched(identity, tgi::SKETCH))),
        EngineKind::TensorRtLlm => Some(Box::new(sketch::Sketched(identity, tensorrt::SKETCH))),
        _ => None,
    }
}

pub(crate) fn page(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Page {
    let mut page = Response::new(body.into());
    *page.status_mut() = status;
    page.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    page
}

pub(crate) fn json_page(status: StatusCode, body: &Value) -> Page {
    page(status, "application/json", body.to_string())
}

/// The status that most engines give a fault.
fn usual_status(fault: &Fault) -> StatusCode {
    match fault {
        Fault::UnknownPath | Fault::UnknownModel(_) | Fault::UnknownResponse(_) => {
            StatusCode::NOT_FOUND
        }
        Fault::BodyTooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
        Fault::QueueFull => StatusCode::SERVICE_UNAVAILABLE,
        Fault::MalformedJson(_)
        | Fault::Invalid { .. }
        | Fault::PromptTooLong { .. }
        | Fault::Overflow(_) => StatusCode::BAD_REQUEST,
    }
}

pub(crate) fn chat_prompt(conversation: Vec<Passage>) -> Vec<Token> {
    let history = conversation.into_iter().flat_map(|passage| passage.tokens);
    history.chain(tokens::reply_opening()).collect()
}

/// The prompt on an engine that neither drops turns nor puts a template around completions.
fn literal_prompt(endpoint: Endpoint, call: &Call) -> Result<Vec<Token>, Fault> {
    if call.n.is_some_and(|choices| choices != 1) {
        return Err(Fault::invalid("n", "the emulator gives one choice a request"));
    }
    match endpoint {
        Endpoint::Chat if call.prefill_length().is_some() => {
            let passages = call.conversation()?.into_iter();
            let mut prompt: Vec<_> = passages.flat_map(|passage| passage.tokens).collect();
            // The last message is left open.
            prompt.pop();
            Ok(prompt)
        }
        Endpoint::Chat => call.conversation().map(chat_prompt),
        _ => Ok(call.single_prompt()?.tokens()),
    }
}

fn refuse_overflow(prompt: Vec<Token>, context: u32) -> Result<Vec<Token>, Fault> {
    if prompt.len() < context as usize {
        Ok(prompt)
    } else {
        Err(Fault::PromptTooLong { tokens: prompt.len(), context })
    }
}

/// llama.cpp and Ollama read a negative limit as none.
fn lenient_limit(limit: Option<i64>) -> Option<u32> {
    limit.filter(|&limit| limit >= 0).map(|limit| limit.clamp(1, u32::MAX.into()) as u32)
}

fn envelope(job: &Job, chat_object: &str, choices: Value) -> Value {
    json!({
        "id": job.id,
        "object": if job.is_chat { chat_object } else { "text_completion" },
        "created": job.created,
        "model": job.model,
        "choices": choices,
    })
}

/// A stream's chunk with one choice: `delta` in a chat, and its content as `text` otherwise.
fn chunk(job: &Job, delta: Value, finish_reason: Option<&str>) -> Value {
    let (key, value) = if job.is_chat {
        ("delta", delta)
    } else {
        ("text", json!(delta["content"].as_str().unwrap_or_default()))
    };
    let choice = json!({"index": 0, key: value, "finish_reason": finish_reason});
    envelope(job, "chat.completion.chunk", json!([choice]))
}

fn usage_chunk(job: &Job, usage: Value) -> Value {
    with(envelope(job, "chat.completion.chunk", json!([])), "usage", usage)
}

fn completion(job: &Job, usage: Value) -> Value {
    let (key, value) = if job.is_chat {
        ("message", json!({"role": "assistant", "content": job.text()}))
    } else {
        ("text", json!(job.text()))
    };
    let choice = json!({"index": 0, key: value, "finish_reason": job.finish_reason});
    with(envelope(job, "chat.completion", json!([choice])), "usage", usage)
}

fn usage(prompt_tokens: u32, output_tokens: u32) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    })
}

fn usage_with_cache(job: &Job, done: &Progress) -> Value {
    let details = json!({"cached_tokens": done.cached_tokens});
    with(usage(job.prompt_tokens, job.output_tokens), "prompt_tokens_details", details)
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

/// One Prometheus sample with its `# TYPE` line. The type is inferred from the name's suffix.
fn metric(name: &str, labels: &str, value: impl std::fmt::Debug) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# TYPE {name} {kind}\n{name}{labels} {value:?}\n")
}
