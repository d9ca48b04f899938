//! What `check` prints for people.

use std::fmt::{Error, Write as _};

use bytesize::ByteSize;
use tailwise_config::{Backend, Config};
use tailwise_engines::ModelFacts;
use tailwise_gateway::{BackendFindings, Findings, ModelFindings};

pub fn of_config(config: &Config) -> Result<String, Error> {
    let mut out = String::new();
    for backend in &config.backends {
        writeln!(out, "backend {} at {}", backend.name, backend.url)?;
    }
    for group in &config.groups {
        writeln!(out, "backends {} from {}", group.name, group.source)?;
    }
    for model in &config.models {
        writeln!(out, "model {}, policy {}", model.name, model.routing.policy)?;
    }
    for tenant in &config.tenants {
        writeln!(out, "tenant {}, keys: {}", tenant.name, tenant.keys.len())?;
    }
    for experiment in &config.experiments {
        writeln!(out, "experiment {} on {}", experiment.name, experiment.model)?;
    }
    writeln!(out, "The config is valid. No backend was contacted.")?;
    Ok(out)
}

pub fn of_findings(config: &Config, findings: &Findings) -> Result<String, Error> {
    let mut out = String::new();
    for (backend, found) in config.backends.iter().zip(&findings.backends) {
        print_backend(&mut out, backend, found)?;
    }
    findings.models.iter().try_for_each(|model| print_model(&mut out, model))?;
    for finding in findings.warnings.iter().map(|warning| &warning.finding) {
        writeln!(out, "warning: {}", finding.text)?;
        if !finding.evidence.is_empty() {
            writeln!(out, "  {}", finding.evidence)?;
        }
    }
    findings.errors.iter().try_for_each(|error| writeln!(out, "error: {error}"))?;
    if findings.errors.is_empty() {
        writeln!(out, "The config is valid and usable.")?;
    }
    Ok(out)
}

fn print_backend(out: &mut String, backend: &Backend, found: &BackendFindings) -> std::fmt::Result {
    writeln!(out, "backend {} at {}", backend.name, backend.url)?;
    let Ok(facts) = &found.facts else { return writeln!(out, "  down\n") };
    writeln!(
        out,
        "  engine     {} (version {})",
        facts.engine,
        or_unknown(facts.version.as_ref())
    )?;
    let seen = match found.runs_side_by_side {
        Some(true) => " (seen to run several at once)",
        Some(false) => " (seen to run one at a time)",
        None => "",
    };
    writeln!(out, "  slots      {}{seen}", or_unknown(facts.slots))?;
    writeln!(out, "  KV tokens  {}", or_unknown(facts.kv_tokens))?;
    if let Some(kind) = &facts.kv_cache_type {
        writeln!(out, "  KV type    {kind}")?;
    }
    let load = found.load.map(|load| format!("{} running, {} waiting", load.running, load.waiting));
    writeln!(out, "  load       {}", or_unknown(load))?;
    if let Some(cause) = &found.not_timed {
        writeln!(out, "  not timed  {cause}")?;
    }
    facts.models.iter().try_for_each(|model| print_listed_model(out, model))?;
    for (key, value) in &backend.labels {
        writeln!(out, "  label      {key} = {value:?}")?;
    }
    writeln!(out)
}

fn print_listed_model(out: &mut String, model: &ModelFacts) -> std::fmt::Result {
    let state = if model.unloaded { ", not loaded" } else { "" };
    writeln!(out, "  model      {} (context {}{state})", model.id, or_unknown(model.context))?;
    let weights = [
        model.quantization.clone(),
        model.weights.dtype.clone(),
        model.weights.bytes.map(|bytes| ByteSize(bytes).to_string()),
    ];
    let weights: Vec<_> = weights.into_iter().flatten().collect();
    if !weights.is_empty() {
        writeln!(out, "    weights  {}", weights.join(", "))?;
    }
    if let Some((memory, weights)) = model.memory.zip(model.weights.bytes) {
        let (all, rest) = (ByteSize(memory), ByteSize(memory.saturating_sub(weights)));
        writeln!(
            out,
            "    memory   {all}, of which {rest} is for KV (context x slots) and buffers"
        )?;
    }
    Ok(())
}

fn print_model(out: &mut String, model: &ModelFindings) -> std::fmt::Result {
    writeln!(out, "model {}, policy {}", model.name, model.policy)?;
    writeln!(out, "  tokens     {}", model.tokenizer.as_deref().unwrap_or("estimated"))?;
    for (backend, own_name, context) in &model.members {
        writeln!(out, "  backend    {backend} as {own_name} (context {})", or_unknown(*context))?;
    }
    writeln!(out)
}

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "unknown".into(), |value| value.to_string())
}
