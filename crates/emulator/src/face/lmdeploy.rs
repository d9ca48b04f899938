//! LMDeploy 0.18.0, started with `--enable-prefix-caching`.

use http::StatusCode;
use serde_json::json;

use super::sketch::{Size, Sketch, USUAL, kv_usage, listing, metrics_page};
use super::{Identity, Page, json_page};
use crate::fault::Fault;
use crate::model::Load;

pub(super) const SKETCH: Sketch = Sketch {
    repeats_role: true,
    describe,
    check: |engine, call| match &call.model {
        Some(name) if *name == engine.model => Ok(()),
        name => Err(Fault::UnknownModel(format!("The model {name:?} does not exist."))),
    },
    check_size: |Size { prompt, context, .. }| {
        if prompt < context {
            Ok(())
        } else {
            Err(Fault::Overflow(format!(
                "Input length ({prompt}) must be smaller than the model context length ({context})."
            )))
        }
    },
    embeddings: || Err(Fault::unreadable("Unsupported by turbomind.")),
    ..USUAL
};

fn describe(engine: &Identity, path: &str, load: Load) -> Option<Page> {
    let samples = [
        ("lmdeploy:num_requests_running", load.running as f64),
        ("lmdeploy:num_requests_waiting", load.waiting as f64),
        ("lmdeploy:num_api_requests_waiting", 0.0),
        ("lmdeploy:gpu_cache_usage_perc", kv_usage(load)),
    ];
    match path {
        "/health" => Some(json_page(StatusCode::OK, &json!({"status": "healthy"}))),
        "/v1/models" => Some(json_page(StatusCode::OK, &listing(engine, "lmdeploy", None))),
        "/metrics" => Some(metrics_page("{engine=\"0\"}", &samples, "")),
        _ => None,
    }
}
