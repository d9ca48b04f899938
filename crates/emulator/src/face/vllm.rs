//! vLLM 0.35.0.

use std::time::Duration;

use http::header::{CONTENT_TYPE, SERVER};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};
use tailwise_core::Endpoint;

use super::{
    Face, HttpBehaviour, Identity, Page, chunk, completion, json_page, literal_prompt, metric,
    page, refuse_overflow, usage, usage_chunk, usage_with_cache, usual_status, with,
};
use crate::api::Dialect;
use crate::call::Call;
use crate::fault::Fault;
use crate::job::{Job, Order};
use crate::model::{BLOCK_TOKENS, Load};
use crate::pacer::Progress;
use crate::tokens::{self, Token};

const VERSION: &str = "0.35.0";
const FINGERPRINT: &str = "vllm-0.35.0-emulated";

pub(super) struct Vllm(pub Identity);

impl Vllm {
    fn usage(&self, job: &Job, done: &Progress) -> Value {
        match self.0.prompt_tokens_details {
            true => usage_with_cache(job, done),
            false => usage(job.prompt_tokens, job.output_tokens),
        }
    }

    fn metrics(&self, load: Load) -> String {
        let labels = format!(r#"{{engine="0",model_name="{}"}}"#, self.0.model);
        let samples = [
            ("vllm:num_requests_running", load.running as f64),
            ("vllm:num_requests_waiting", load.waiting as f64),
            ("vllm:kv_cache_usage_perc", load.used_blocks as f64 / load.capacity_blocks as f64),
            ("vllm:prefix_cache_queries_total", load.totals.prompt_tokens as f64),
            ("vllm:prefix_cache_hits_total", load.totals.cached_tokens as f64),
            ("vllm:num_preemptions_total", load.totals.preemptions as f64),
            ("vllm:prompt_tokens_total", load.totals.prompt_tokens as f64),
            ("vllm:generation_tokens_total", load.totals.output_tokens as f64),
        ];
        let blocks = load.capacity_blocks;
        let tokens = blocks * BLOCK_TOKENS as usize;
        let cache = format!(
            "{{block_size=\"{BLOCK_TOKENS}\",cache_dtype=\"auto\",\
             enable_prefix_caching=\"True\",engine=\"0\",\
             kv_cache_size_tokens=\"{tokens}\",num_gpu_blocks=\"{blocks}\"}}"
        );
        samples.map(|(name, value)| metric(name, &labels, value)).concat()
            + &metric("vllm:cache_config_info", &cache, 1.0)
    }

    /// The limit may not pass the context, but its sum with the prompt may.
    fn max_tokens(&self, path: &str, call: &Call) -> Result<Option<u32>, Fault> {
        let Some(limit) = call.max_completion_tokens.or(call.max_tokens) else { return Ok(None) };
        let context = self.0.profile.context;
        let name = match (path, call.max_completion_tokens) {
            ("/v1/responses", _) => "max_output_tokens",
            ("/v1/messages", _) | (_, Some(_)) => "max_completion_tokens",
            _ => "max_tokens",
        };
        let message = match u32::try_from(limit) {
            Ok(limit) if (1..=context).contains(&limit) => return Ok(Some(limit)),
            _ if limit < 1 => format!("max_tokens must be at least 1, got {limit}."),
            _ => format!(
                "{name}={limit} cannot be greater than max_model_len={context}. Please \
                 request fewer output tokens. (parameter={name}, value={limit})"
            ),
        };
        Err(Fault::invalid(name, message))
    }
}

impl Face for Vllm {
    fn http_behaviour(&self) -> HttpBehaviour {
        HttpBehaviour {
            idle_close: Some(Duration::from_secs(5)),
            early_headers: true,
            closes_after_stream: false,
            holds_tool_calls: false,
            stream_type: "text/event-stream; charset=utf-8",
        }
    }

    fn dialect(&self) -> Dialect {
        Dialect { skips_billing_block: true, ..Dialect::USUAL }
    }

    fn stamp(&self, reply: &mut http::response::Parts, _nth: u64) {
        reply.headers.insert(SERVER, HeaderValue::from_static("uvicorn"));
    }

    fn describe(&self, path: &str, load: Load) -> Option<Page> {
        let Identity { profile, model, created, .. } = &self.0;
        let body = match path {
            "/health" | "/ping" => return Some(Page::default()),
            "/metrics" => {
                let content_type = "text/plain; version=1.0.0; charset=utf-8";
                return Some(page(StatusCode::OK, content_type, self.metrics(load)));
            }
            "/version" => json!({"version": VERSION}),
            "/v1/models" => json!({"object": "list", "data": [{
                "id": model, "object": "model", "created": created, "owned_by": "vllm",
                "root": model, "parent": null, "max_model_len": profile.context, "permission": [],
            }]}),
            _ => return None,
        };
        Some(json_page(StatusCode::OK, &body))
    }

    fn refuse(&self, fault: Fault) -> Page {
        let status = usual_status(&fault);
        let (kind, param, message) = match fault {
            Fault::UnknownPath => return json_page(status, &json!({"detail": "Not Found"})),
            Fault::UnknownModel(message) => ("NotFoundError", Some("model"), message),
            Fault::UnknownResponse(_) => {
                ("invalid_request_error", Some("response_id"), fault.to_string())
            }
            Fault::Invalid { param: Some(param), message } => {
                ("BadRequestError", Some(param), message)
            }
            Fault::PromptTooLong { tokens, context } => {
                let message = format!(
                    "This model's maximum context length is {context} tokens. However, your \
                     prompt contains at least {tokens} input tokens, which exceeds this limit \
                     even without any output tokens. Please reduce the length of the input \
                     prompt. (parameter=input_tokens, value={tokens})"
                );
                ("BadRequestError", Some("input_tokens"), message)
            }
            Fault::QueueFull => {
                let message = "The engine is currently busy and cannot accept new requests. \
                               Please try again later or on a different instance.";
                ("Service Unavailable", None, message.into())
            }
            other => ("Bad Request", None, format!("1 validation error:\n  {other}")),
        };
        let error =
            json!({"message": message, "type": kind, "param": param, "code": status.as_u16()});
        json_page(status, &json!({"error": error}))
    }

    fn resolve_model(&self, call: &Call) -> Result<String, Fault> {
        let served = &self.0.model;
        match &call.model {
            Some(asked) if asked != served => Err(Fault::UnknownModel(format!(
                "The model `{asked}` does not exist. Valid aliases: {served}."
            ))),
            _ => Ok(served.clone()),
        }
    }

    fn order(&self, endpoint: Endpoint, head: &Parts, call: &Call) -> Result<Order, Fault> {
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        if header(CONTENT_TYPE.as_str()).is_some_and(|kind| !kind.starts_with("application/json")) {
            let message = "Unsupported Media Type: Only 'application/json' is allowed";
            return Err(Fault::unreadable(message));
        }
        if call.stream_options.is_some() && !call.is_stream() {
            let message =
                "Stream options can only be defined when `stream=True`. (parameter=stream_options)";
            return Err(Fault::invalid("stream_options", message));
        }
        let prefix = if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Ok(Order {
            reply_id: match header("x-request-id") {
                Some(id) => format!("{prefix}-{id}"),
                None => format!("{prefix}-{:016x}", fastrand::u64(..)),
            },
            model: self.resolve_model(call)?,
            max_tokens: self.max_tokens(head.uri.path(), call)?,
            prompt: self.fit(literal_prompt(endpoint, call)?)?,
            cache_salt: call.cache_salt.as_deref().map_or(0, tokens::word),
            shifts_context: false,
        })
    }

    fn fit(&self, prompt: Vec<Token>) -> Result<Vec<Token>, Fault> {
        refuse_overflow(prompt, self.0.profile.context)
    }

    fn whole_reply(&self, job: &Job, done: &Progress) -> Value {
        with(completion(job, self.usage(job, done)), "system_fingerprint", FINGERPRINT)
    }

    fn role_chunk(&self, job: &Job) -> Option<Value> {
        Some(chunk(job, json!({"role": "assistant", "content": ""}), None))
    }

    fn text_chunk(&self, job: &Job, text: &str) -> Value {
        chunk(job, json!({"content": text}), None)
    }

    fn closing_chunks(&self, job: &Job, last_text: &str, done: &Progress) -> Vec<Value> {
        let finish = |text| chunk(job, json!({"content": text}), Some(job.finish_reason));
        // A natural end is a token of its own, with no text.
        let mut chunks = match job.finish_reason {
            "length" => vec![finish(last_text)],
            _ => vec![self.text_chunk(job, last_text), finish("")],
        };
        if job.include_usage {
            chunks.push(usage_chunk(job, self.usage(job, done)));
        }
        if let Some(last) = chunks.last_mut() {
            last["system_fingerprint"] = FINGERPRINT.into();
        }
        chunks
    }
}
