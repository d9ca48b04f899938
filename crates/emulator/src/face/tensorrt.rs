//! TensorRT-LLM's `trtllm-serve`, with its Prometheus metrics turned on.

use http::StatusCode;
use serde_json::json;

use super::sketch::{Sketch, USUAL, flat_error, kv_usage, listing, metrics_page};
use super::{Identity, Page, json_page, metric};
use crate::api::Dialect;
use crate::fault::Fault;
use crate::model::{BLOCK_TOKENS, Load};

const SAMPLING_FIELDS: [&str; 16] = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "stop",
    "user",
    "logprobs",
    "ignore_eos",
    "min_tokens",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "response_format",
    "tool_choice",
    "chat_template_kwargs",
];

pub(super) const SKETCH: Sketch = Sketch {
    dialect: Dialect { messages: false, count_tokens: false, ..Dialect::USUAL },
    takes_salt: true,
    describe,
    check: |_, call| match call.others.keys().find(|key| !SAMPLING_FIELDS.contains(&key.as_str())) {
        Some(key) => Err(Fault::invalid(
            "body",
            format!("[{{'type': 'extra_forbidden', 'loc': ('body', '{key}')}}]"),
        )),
        None => Ok(()),
    },
    refuse: |fault| match fault {
        Fault::Invalid { param: Some("body"), message } => {
            json_page(StatusCode::BAD_REQUEST, &json!({"error": message}))
        }
        other => flat_error(other),
    },
    ..USUAL
};

fn describe(engine: &Identity, path: &str, load: Load) -> Option<Page> {
    let samples = [
        ("trtllm_num_requests_running", load.running as f64),
        ("trtllm_num_requests_waiting", load.waiting as f64),
        ("trtllm_kv_cache_utilization", kv_usage(load)),
        ("trtllm_kv_cache_max_blocks", load.capacity_blocks as f64),
        ("trtllm_kv_cache_tokens_per_block", BLOCK_TOKENS.into()),
    ];
    let body = match path {
        "/prometheus/metrics" => {
            let labels =
                format!("{{max_model_len=\"{}\",quantization=\"none\"}}", engine.profile.context);
            let info = metric("trtllm_model_config_info", &labels, 1.0);
            return Some(metrics_page("{engine_type=\"trtllm\"}", &samples, &info));
        }
        "/metrics" => json!([]),
        "/version" => json!({"version": "1.4.0rc4"}),
        "/v1/models" => listing(engine, "tensorrt_llm", None),
        _ => return None,
    };
    Some(json_page(StatusCode::OK, &body))
}
