//! llama-server b9222, started with `--metrics --embeddings` and a context for each slot.

use std::time::Duration;

use http::header::{CONNECTION, SERVER};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};
use tailwise_core::Endpoint;

use super::{
    Face, HttpBehaviour, Identity, PARAMETERS, Page, WEIGHTS_BYTES, chunk, completion, json_page,
    lenient_limit, literal_prompt, metric, page, refuse_overflow, usage_chunk, usage_with_cache,
    usual_status, with,
};
use crate::api::Dialect;
use crate::call::Call;
use crate::fault::Fault;
use crate::job::{Job, Order};
use crate::model::Load;
use crate::pacer::Progress;
use crate::tokens::Token;

const BUILD: &str = "b9222-emulated";
const TEMPLATE: &str =
    "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}assistant:";
const REQUESTS_PER_CONNECTION: u64 = 100;

pub(super) struct LlamaCpp(pub Identity);

fn metrics(load: Load) -> String {
    let samples = [
        ("llamacpp:prompt_tokens_total", load.totals.prompt_tokens - load.totals.cached_tokens),
        ("llamacpp:tokens_predicted_total", load.totals.output_tokens),
        ("llamacpp:requests_processing", load.running as u64),
        ("llamacpp:requests_deferred", load.waiting as u64),
    ];
    samples.map(|(name, value)| metric(name, "", value)).concat()
}

fn timings(job: &Job, done: &Progress) -> Value {
    let mut timings = json!({"cache_n": done.cached_tokens});
    for (phase, tokens, time) in [
        ("prompt", job.prompt_tokens - done.cached_tokens, done.prefill_time),
        ("predicted", job.output_tokens, done.decode_time),
    ] {
        let ms = (time.as_secs_f64() * 1e3).max(0.001);
        timings[format!("{phase}_n")] = tokens.into();
        timings[format!("{phase}_ms")] = ms.into();
        timings[format!("{phase}_per_token_ms")] = (ms / f64::from(tokens)).into();
        timings[format!("{phase}_per_second")] = (f64::from(tokens) / ms * 1e3).into();
    }
    timings
}

fn signed(reply: Value) -> Value {
    with(reply, "system_fingerprint", BUILD)
}

impl Face for LlamaCpp {
    fn http_behaviour(&self) -> HttpBehaviour {
        HttpBehaviour {
            idle_close: Some(Duration::from_secs(5)),
            early_headers: false,
            closes_after_stream: true,
            holds_tool_calls: false,
            stream_type: "text/event-stream",
        }
    }

    fn dialect(&self) -> Dialect {
        Dialect {
            anthropic_errors: false,
            skips_billing_block: true,
            reports_incomplete: false,
            numbers_events: false,
            previous_response: |_| {
                Err(Fault::unreadable("llama.cpp does not support 'previous_response_id'."))
            },
            ..Dialect::USUAL
        }
    }

    fn stamp(&self, reply: &mut http::response::Parts, nth: u64) {
        reply.headers.insert(SERVER, HeaderValue::from_static("llama.cpp"));
        if reply.status.is_success() && nth < REQUESTS_PER_CONNECTION {
            reply.headers.insert("keep-alive", HeaderValue::from_static("timeout=5, max=100"));
        } else {
            reply.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
    }

    fn describe(&self, path: &str, load: Load) -> Option<Page> {
        let Identity { profile, model, created, .. } = &self.0;
        let body = match path {
            "/" => {
                let html = "<!doctype html><title>llama.cpp (emulated)</title>";
                return Some(page(StatusCode::OK, "text/html; charset=utf-8", html));
            }
            "/metrics" => {
                return Some(page(StatusCode::OK, "text/plain; version=0.0.4", metrics(load)));
            }
            "/health" => json!({"status": "ok"}),
            "/props" => json!({
                "default_generation_settings": {
                    "params": {
                        "temperature": 0.8_f32, "top_k": 40, "top_p": 0.95_f32, "min_p": 0.05_f32,
                        "repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0,
                    },
                    "n_ctx": profile.context,
                },
                "chat_template": TEMPLATE,
                "total_slots": profile.slots,
                "model_alias": model,
                "model_path": format!("{model}.gguf"),
                "modalities": {"vision": true, "audio": false},
                "endpoint_slots": false,
                "endpoint_metrics": true,
                "build_info": BUILD,
                "is_sleeping": false,
            }),
            "/v1/models" => json!({
                "models": [{
                    "name": model, "model": model, "type": "model", "capabilities": ["completion"],
                }],
                "object": "list",
                "data": [{
                    "id": model, "aliases": [model], "object": "model", "created": created,
                    "owned_by": "llamacpp",
                    "meta": {
                        "n_ctx": profile.context, "n_ctx_train": profile.context,
                        "n_params": PARAMETERS, "size": WEIGHTS_BYTES,
                    },
                }],
            }),
            _ => return None,
        };
        Some(json_page(StatusCode::OK, &body))
    }

    fn refuse(&self, fault: Fault) -> Page {
        let status = match fault {
            Fault::MalformedJson(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => usual_status(&fault),
        };
        let error = |kind: &str, message: &str| json!({"code": status.as_u16(), "message": message, "type": kind});
        let error = match fault {
            Fault::UnknownPath => error("not_found_error", "File Not Found"),
            Fault::MalformedJson(problem) => {
                error("server_error", &format!("[json.exception.parse_error.101] {problem}"))
            }
            Fault::PromptTooLong { tokens, context } => {
                let message = format!(
                    "request ({tokens} tokens) exceeds the available context size ({context} \
                     tokens), try increasing it"
                );
                let error = error("exceed_context_size_error", &message);
                with(with(error, "n_prompt_tokens", tokens), "n_ctx", context)
            }
            Fault::QueueFull => error("unavailable_error", "no slot available"),
            other => error("invalid_request_error", &other.to_string()),
        };
        json_page(status, &json!({"error": error}))
    }

    /// Any name will do.
    fn resolve_model(&self, _call: &Call) -> Result<String, Fault> {
        Ok(self.0.model.clone())
    }

    fn order(&self, endpoint: Endpoint, _head: &Parts, call: &Call) -> Result<Order, Fault> {
        let suffix: String = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
        Ok(Order {
            reply_id: format!("chatcmpl-{suffix}"),
            model: self.resolve_model(call)?,
            prompt: self.fit(literal_prompt(endpoint, call)?)?,
            max_tokens: lenient_limit(call.max_completion_tokens.or(call.max_tokens)),
            cache_salt: 0,
            shifts_context: false,
        })
    }

    fn fit(&self, prompt: Vec<Token>) -> Result<Vec<Token>, Fault> {
        refuse_overflow(prompt, self.0.profile.context)
    }

    fn whole_reply(&self, job: &Job, done: &Progress) -> Value {
        with(signed(completion(job, usage_with_cache(job, done))), "timings", timings(job, done))
    }

    fn role_chunk(&self, job: &Job) -> Option<Value> {
        Some(signed(chunk(job, json!({"role": "assistant", "content": null}), None)))
    }

    fn text_chunk(&self, job: &Job, text: &str) -> Value {
        signed(chunk(job, json!({"content": text}), None))
    }

    fn closing_chunks(&self, job: &Job, last_text: &str, done: &Progress) -> Vec<Value> {
        let mut chunks = vec![self.text_chunk(job, last_text)];
        let finish = signed(chunk(job, json!({}), Some(job.finish_reason)));
        let last = match (job.include_usage, job.is_chat) {
            (false, _) => finish,
            (true, false) => with(finish, "usage", usage_with_cache(job, done)),
            (true, true) => {
                chunks.push(finish);
                signed(usage_chunk(job, usage_with_cache(job, done)))
            }
        };
        chunks.push(with(last, "timings", timings(job, done)));
        chunks
    }
}
