//! What `check` prints for programs.

use serde_json::{Value, json};
use tailwise_config::{Backend, Config};
use tailwise_engines::ModelFacts;
use tailwise_gateway::{BackendFindings, Findings, ModelFindings};

/// `findings` is `None` if nothing was contacted.
pub fn of(config: &Config, findings: Option<&Findings>) -> Value {
    let none = Findings::default();
    let Findings { backends, models, warnings, errors } = findings.unwrap_or(&none);
    let backend = |(index, configured)| backend(configured, backends.get(index));
    json!({
        "usable": findings.map(|_| errors.is_empty()),
        "backends": Value::from_iter(config.backends.iter().enumerate().map(backend)),
        "models": Value::from_iter(models.iter().map(model)),
        "warnings": warnings,
        "errors": errors,
    })
}

fn backend(backend: &Backend, found: Option<&BackendFindings>) -> Value {
    let facts = found.and_then(|found| found.facts.as_ref().ok());
    let load = found.and_then(|found| found.load);
    json!({
        "name": backend.name,
        "url": backend.url.to_string(),
        "labels": backend.labels,
        "up": found.map(|_| facts.is_some()),
        "engine": facts.map(|facts| facts.engine.as_str()),
        "version": facts.map(|facts| &facts.version),
        "slots": facts.map(|facts| facts.slots),
        "kv_tokens": facts.map(|facts| facts.kv_tokens),
        "kv_cache_type": facts.map(|facts| &facts.kv_cache_type),
        "prefix_cache": facts.map(|facts| facts.prefix_cache()),
        "running": load.map(|load| load.running),
        "waiting": load.map(|load| load.waiting),
        "runs_side_by_side": found.map(|found| found.runs_side_by_side),
        "not_timed": found.map(|found| &found.not_timed),
        "models": Value::from_iter(facts.iter().flat_map(|facts| &facts.models).map(listed_model)),
    })
}

fn listed_model(model: &ModelFacts) -> Value {
    json!({
        "id": model.id,
        "loaded": !model.unloaded,
        "context": model.context,
        "quantization": model.quantization,
        "dtype": model.weights.dtype,
        "revision": model.revision,
        "digest": model.weights.digest,
        "parameters": model.weights.parameters,
        "weights_bytes": model.weights.bytes,
        "memory_bytes": model.memory,
        "on_gpu": model.on_gpu,
        "template": model.template.map(|hash| format!("{hash:016x}")),
        "sampling": model.sampling,
    })
}

fn model(model: &ModelFindings) -> Value {
    let member = |(backend, own_name, context): &(String, String, Option<u32>)| json!({"name": backend, "backend_model": own_name, "context": context});
    json!({
        "name": model.name,
        "policy": model.policy.to_string(),
        "tokenizer": model.tokenizer,
        "backends": Value::from_iter(model.members.iter().map(member)),
    })
}
