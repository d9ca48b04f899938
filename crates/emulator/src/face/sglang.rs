//! SGLang 1.0.1, started with `--enable-cache-report`.

use http::StatusCode;
use serde_json::{Value, json};

use super::sketch::{Size, Sketch, USUAL, kv_usage, listing};
use super::{Identity, Page, json_page};
use crate::fault::Fault;
use crate::model::Load;

/// A prompt must leave this much of the context free.
const RESERVED_TOKENS: usize = 6;

pub(super) const SKETCH: Sketch = Sketch {
    early_headers: false,
    takes_salt: true,
    describe,
    check_size,
    embeddings: || Ok(()),
    refuse_in_stream,
    ..USUAL
};

fn check_size(Size { path, prompt, limit, context }: Size) -> Result<(), Fault> {
    if limit > context && matches!(path, "/v1/chat/completions" | "/v1/messages") {
        return Err(Fault::unreadable(format!(
            "max_completion_tokens is too large: {limit}.This model supports at most {context} \
             completion tokens."
        )));
    }
    let (most, total) = (context.saturating_sub(RESERVED_TOKENS), prompt + limit);
    let maximum =
        |tokens| format!("This model's maximum context length is {tokens} tokens on this server.");
    if prompt > most {
        return Err(Fault::Overflow(format!(
            "Input length ({prompt} tokens) exceeds the maximum allowed length ({most} tokens). {}",
            maximum(most)
        )));
    }
    if total > context {
        return Err(Fault::Overflow(format!(
            "Requested token count exceeds the model's maximum context length. {} You requested a \
             total of {total} tokens: {prompt} tokens from the input messages and {limit} tokens \
             for the completion.",
            maximum(context)
        )));
    }
    Ok(())
}

fn refuse_in_stream(path: &str, fault: &Fault) -> Option<Value> {
    let error = match fault {
        Fault::QueueFull => {
            json!({"object": "error", "message": "The request queue is full.", "code": 503})
        }
        Fault::Overflow(message) if matches!(path, "/v1/messages" | "/v1/responses") => {
            json!({"type": "invalid_request_error", "message": message})
        }
        _ => return None,
    };
    Some(json!({"error": error}))
}

fn describe(engine: &Identity, path: &str, load: Load) -> Option<Page> {
    let profile = &engine.profile;
    let body = match path {
        "/ready" => return Some(Page::default()),
        "/v1/models" => listing(engine, "sglang", Some(profile.context)),
        "/api/tags" => json!({"models": [{"name": engine.model}]}),
        "/server_info" | "/get_server_info" => json!({
            "version": "1.0.1",
            "max_total_num_tokens": profile.kv_tokens,
            "internal_states": [{"effective_max_running_requests_per_dp": profile.slots}],
        }),
        "/v1/loads" => json!({"loads": [{
            "dp_rank": 0,
            "num_running_reqs": load.running,
            "num_waiting_reqs": load.waiting,
            "token_usage": kv_usage(load),
        }]}),
        _ => return None,
    };
    Some(json_page(StatusCode::OK, &body))
}
