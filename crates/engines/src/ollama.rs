mod fit;
mod show;

use serde_json::Value;
use tailwise_core::EngineKind;

use crate::fetch::{answer, name, optional, positive};
use crate::generic::{self, Listing};
use crate::{Blame, Cache, Facts, Fetch, ModelFacts, OutputLimit, ProbeError, Quirks};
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
    swaps_models: true,
    ..generic::QUIRKS
};

/// Ollama tells a model's context only while it is loaded. A request of up to this many tokens
/// is sent without knowing; a longer one waits for [`load_model`]. Small embedding models have
/// contexts as short as this.
pub const SAFE_UNKNOWN_CONTEXT: u32 = 128;

/// How many models a single probe asks `/api/show` about, and how many each of a series does.
pub(crate) const MAX_DESCRIBED_AT_ONCE: usize = 32;
pub(crate) const MAX_DESCRIBED_IN_TURN: usize = 2;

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

pub(crate) async fn facts(
    listing: &Listing,
    server: &impl Fetch,
    older: Option<&Facts>,
    max_described: usize,
) -> Result<Facts, ProbeError> {
    let version = name(&answer(server, "/api/version").await?.json()["version"]);
    let running = answer(server, "/api/ps").await?.json();
    let installed = optional(server, "/api/tags").await;
    let (mut models, mut undescribed) = (listing.models(), Vec::new());
    for (index, model) in models.iter_mut().enumerate() {
        let (loaded, tag) = (entry_of(&running, &model.id), entry_of(&installed, &model.id));
        // A model that was created from a cloud model may have any name.
        model.is_remote = model.id.ends_with(":cloud")
            || model.id.ends_with("-cloud")
            || tag.is_some_and(|tag| name(&tag["remote_host"]).is_some());
        model.unloaded = loaded.is_none() && !running.is_null() && !model.is_remote;
        if let Some(entry) = tag.or(loaded) {
            model.quantization = name(&entry["details"]["quantization_level"]);
            model.revision = name(&entry["digest"]);
        }
        model.weights.bytes = tag.and_then(|tag| tag["size"].as_u64());
        let old = older.and_then(|older| older.model(&model.id));
        match old.filter(|old| old.revision == model.revision && old.runner.is_some()) {
            Some(old) => show::copy(old, model),
            // Ollama would ask its cloud about a remote model.
            None if tag.is_some() && !model.is_remote => undescribed.push(index),
            None => {}
        }
    }
    undescribed.sort_by_key(|index| models[*index].unloaded);
    for index in undescribed.into_iter().take(max_described) {
        if show::describe(server, &mut models[index]).await.is_err() {
            break;
        }
    }
    note_loaded(&mut models, &running);
    Ok(Facts { version, models, cache: Cache::PerSlot, ..Facts::unknown(EngineKind::Ollama) })
}

fn entry_of<'a>(page: &'a Value, id: &str) -> Option<&'a Value> {
    page["models"].as_array()?.iter().find(|entry| entry["name"] == id || entry["model"] == id)
}

/// Two Modelfiles on one file share a runner, which `/api/ps` lists under the first one's name.
fn note_loaded(models: &mut [ModelFacts], running: &Value) {
    let runners = models.iter().filter_map(|model| model.runner.zip(entry_of(running, &model.id)));
    let runners: Vec<_> = runners.collect();
    for model in models {
        let shared = runners.iter().find(|(runner, _)| model.runner == Some(*runner));
        let Some(entry) = entry_of(running, &model.id).or(shared.map(|(_, entry)| *entry)) else {
            continue;
        };
        model.unloaded = false;
        model.context = positive(&entry["context_length"]);
        model.memory = entry["size"].as_u64().filter(|size| *size > 0);
        let sizes = entry["size_vram"].as_f64().zip(model.memory);
        model.on_gpu = sizes.map(|(vram, size)| vram / size as f64);
    }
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
