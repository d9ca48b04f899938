//! `/v1/models`, in OpenAI's shape and Anthropic's at once.

use std::sync::Arc;

use serde_json::{Value, json};
use tailwise_protocol::{ApiError, ErrorCode};

use crate::fleet::Route;
use crate::proxy::Proxy;
use crate::tenants::Caller;

pub(super) fn list(proxy: &Proxy, caller: &Caller) -> Value {
    let listed = proxy.fleet.catalog.listed_for(caller);
    let models: Vec<_> = listed.iter().map(|route| describe(proxy, route)).collect();
    let id = |route: Option<&Arc<Route>>| route.map(|route| route.name.to_string());
    let (first, last) = (id(listed.first()), id(listed.last()));
    json!({"object": "list", "data": models, "has_more": false, "first_id": first, "last_id": last})
}

pub(super) fn one(proxy: &Proxy, caller: &Caller, name: &str) -> Result<Value, ApiError> {
    let catalog = &proxy.fleet.catalog;
    let route = catalog.find(name).filter(|route| caller.may_use(&route.name));
    let route = route.ok_or_else(|| catalog.refuse(ErrorCode::ModelNotFound, name, caller))?;
    Ok(describe(proxy, &route))
}

/// Clients look for the context under Anthropic's key, vLLM's or OpenRouter's.
fn describe(proxy: &Proxy, route: &Route) -> Value {
    let context = route.context(&proxy.experiments.serving_arms(route));
    json!({
        "id": &*route.name,
        "object": "model",
        "created": route.created,
        "owned_by": "tailwise",
        "max_model_len": context,
        "context_length": context,
        "type": "model",
        "display_name": &*route.name,
        "created_at": jiff::Timestamp::from_second(route.created as i64).unwrap_or_default().to_string(),
        "max_input_tokens": context,
    })
}
