mod fit;

use serde_json::Value;
use tailwise_core::EngineKind;

use crate::fetch::{answer, name, positive};
use crate::generic::{self, Listing};
use crate::{Blame, Cache, Facts, Fetch, OutputLimit, ProbeError, Quirks};
pub use fit::would_truncate;

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: Some("/api/version"),
    output_limit: OutputLimit::Any,
    buffers_tool_calls: true,
    blame: |_, message| message.contains("no input provided").then_some(Blame::Request),
    truncates: true,
    default_context: Some(4096),
    default_slots: Some(1),
    text_prompts_only: true,
    ignores_max_completion_tokens: true,
    forgets_responses: true,
    has_slots: true,
    lists_every_model: true,
    ..generic::QUIRKS
};

/// Ollama tells a model's context only while it is loaded. A request of up to this many tokens
/// is sent without knowing; a longer one waits for [`load_model`]. Small embedding models have
/// contexts as short as this.
pub const SAFE_UNKNOWN_CONTEXT: u32 = 128;

/// Many servers imitate its routes. Only its own models each have an owner and a tag.
pub(crate) async fn recognise(listing: &Listing, server: &impl Fetch) -> Result<bool, ProbeError> {
    let is_its_own = |entry: &Value| {
        let is_tagged = entry["id"].as_str().is_some_and(|id| id.contains(':'));
        entry["owned_by"] == "library" || (is_tagged && entry["owned_by"].is_string())
    };
    if !listing.entries().iter().all(is_its_own) {
        return Ok(false);
    }
    match server.fetch("/api/version", None).await {
        Ok(page) => Ok(page.json()["version"].is_string() && page.json()["commit"].is_null()),
        // Fail rather than guess: an Ollama treated as a generic server would silently cut prompts.
        Err(error) if listing.owner() == "library" => Err(error),
        Err(_) => Ok(false),
    }
}

pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Result<Facts, ProbeError> {
    let version = name(&answer(server, "/api/version").await?.json()["version"]);
    let running = answer(server, "/api/ps").await?.json();
    let mut models = listing.models();
    for model in &mut models {
        let mut entries = running["models"].as_array().into_iter().flatten();
        let entry = entries.find(|entry| entry["name"] == *model.id || entry["model"] == *model.id);
        model.is_remote = model.id.ends_with(":cloud") || model.id.ends_with("-cloud");
        model.unloaded = entry.is_none() && !running.is_null() && !model.is_remote;
        if let Some(entry) = entry {
            model.context = positive(&entry["context_length"]);
            model.quantization = name(&entry["details"]["quantization_level"]);
            model.revision = name(&entry["digest"]);
            let sizes = entry["size_vram"].as_f64().zip(entry["size"].as_f64());
            model.on_gpu = sizes.filter(|(_, size)| *size > 0.0).map(|(vram, size)| vram / size);
        }
    }
    Ok(Facts { version, models, cache: Cache::PerSlot, ..Facts::unknown(EngineKind::Ollama) })
}

/// Has Ollama load a model without running it. Call it only for a request that would load the
/// model anyway, since loading may evict another.
pub async fn load_model(server: &impl Fetch, model: &str, embeds: bool) -> Result<(), ProbeError> {
    let path = if embeds { "/api/embed" } else { "/api/generate" };
    // With no options, it is loaded as `/v1` would load it, whatever context it has now.
    let request = serde_json::json!({"model": model, "stream": false});
    match server.fetch(path, Some(request.to_string().into())).await?.status {
        status @ (500 | 502..) => Err(ProbeError::Status(path.into(), status)),
        _ => Ok(()),
    }
}
