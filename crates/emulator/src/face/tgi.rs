//! TGI 3.3.7.

use http::StatusCode;
use serde_json::json;

use super::sketch::{Size, Sketch, USUAL, kv_usage, listing, metrics_page};
use super::{Identity, Page, json_page};
use crate::api::Dialect;
use crate::fault::Fault;
use crate::model::Load;

pub(super) const SKETCH: Sketch = Sketch {
    repeats_role: true,
    dialect: Dialect {
        messages: false,
        count_tokens: false,
        responses: false,
        reports_cache: false,
        ..Dialect::USUAL
    },
    describe,
    check: |_, call| match call.max_tokens.and(call.max_completion_tokens) {
        Some(_) => Err(Fault::unreadable("duplicate field `max_tokens`")),
        None => Ok(()),
    },
    check_size: |Size { prompt, limit, context, .. }| {
        if limit > 0 && prompt + limit > context {
            Err(Fault::Overflow(format!(
                "`inputs` tokens + `max_new_tokens` must be <= {context}. Given: {prompt} `inputs` \
             tokens and {limit} `max_new_tokens`"
            )))
        } else {
            Ok(())
        }
    },
    refuse: |fault| {
        let (status, kind, message) = word(&fault);
        json_page(status, &json!({"error": message, "error_type": kind}))
    },
    refuse_in_stream: |_, fault| {
        Some(json!({"error": {"message": word(fault).2, "http_status_code": 422}}))
    },
    ..USUAL
};

fn word(fault: &Fault) -> (StatusCode, &'static str, String) {
    match fault {
        Fault::UnknownPath => (StatusCode::NOT_FOUND, "not_found", String::new()),
        Fault::QueueFull => {
            (StatusCode::TOO_MANY_REQUESTS, "overloaded", "Model is overloaded".into())
        }
        _ => (
            StatusCode::UNPROCESSABLE_ENTITY,
            "validation",
            format!("Input validation error: {fault}"),
        ),
    }
}

fn describe(engine: &Identity, path: &str, load: Load) -> Option<Page> {
    let Identity { profile, model, .. } = engine;
    let samples = [
        ("tgi_batch_current_size", load.running as f64),
        ("tgi_queue_size", load.waiting as f64),
        ("tgi_batch_current_max_tokens", kv_usage(load) * f64::from(profile.kv_tokens)),
        ("tgi_batch_max_total_tokens", profile.kv_tokens.into()),
    ];
    let body = match path {
        "/metrics" => return Some(metrics_page("", &samples, "")),
        "/v1/models" => listing(engine, model, None),
        "/info" => json!({
            "model_id": model,
            "router": "text-generation-router",
            "version": "3.3.7",
            "max_concurrent_requests": profile.slots,
            "max_input_tokens": profile.context - 1,
            "max_total_tokens": profile.context,
        }),
        _ => return None,
    };
    Some(json_page(StatusCode::OK, &body))
}
