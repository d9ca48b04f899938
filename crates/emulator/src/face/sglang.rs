//! SGLang 1.0.1, started with `--enable-cache-report`.

use http::StatusCode;
use serde_json::json;

use super::sketch::{Sketch, USUAL, kv_usage, listing};
use super::{Identity, Page, json_page};
use crate::fault::Fault;
use crate::model::Load;

pub(super) const SKETCH: Sketch = Sketch {
    early_headers: false,
    takes_salt: true,
    describe,
    sum_too_long: |prompt, limit, context| {
        Some(format!(
            "Requested token count exceeds the model's maximum context length. This model's \
             maximum context length is {context} tokens on this server. You requested a total of \
             {} tokens: {prompt} tokens from the input messages and {limit} tokens for the \
             completion.",
            prompt + limit as usize
        ))
    },
    embeddings: || Ok(()),
    refuse_in_stream: |fault| {
        let error =
            json!({"object": "error", "message": "The request queue is full.", "code": 503});
        matches!(fault, Fault::QueueFull).then(|| json!({"error": error}))
    },
    ..USUAL
};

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
