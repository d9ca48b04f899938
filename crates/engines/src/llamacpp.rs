use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tailwise_core::{Endpoint, EngineKind};
use xxhash_rust::xxh3::xxh3_64;

use crate::fetch::{answer, name, optional, positive};
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Facts, Fetch, Load, ModelFacts, OutputLimit, ProbeError, Quirks, sampling};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: Some("/health"),
    closes_after_stream: true,
    takes_prefill: &[Endpoint::Chat, Endpoint::Completions],
    repeats_prefill: true,
    lists_every_model: true,
    has_slots: true,
    output_limit: OutputLimit::Any,
    blame,
    ..generic::QUIRKS
};

/// Started without `-np`, it runs this many slots in one KV pool and reports the whole pool as
/// each slot's context. `-np 4` reports the same, so four slots are taken to share.
const SLOTS_THAT_SHARE: u32 = 4;

pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner() == "llamacpp"
}

pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Result<Facts, ProbeError> {
    let props = answer(server, "/props").await?.json();
    let mut models = listing.models();
    // The slots and the context of each model that runs.
    let mut running = Vec::new();
    if props["role"] == "router" {
        for model in models.iter_mut().filter(|model| !model.unloaded) {
            let props = optional(server, &of_model("/props", &model.id)).await;
            running.push(describe(model, &props));
        }
    } else if let [model] = &mut models[..] {
        running.push(describe(model, &props));
    } else {
        running.push((positive(&props["total_slots"]), None));
    }
    let kv_tokens = |&(slots, context): &(Option<u32>, Option<u32>)| match slots? {
        SLOTS_THAT_SHARE => context,
        slots => Some(context?.saturating_mul(slots)),
    };
    Ok(Facts {
        version: name(&props["build_info"]),
        answers_any_name: props["role"] != "router",
        max_models: max_models(&props, running.len()),
        models,
        slots: total(running.iter().map(|(slots, _)| *slots)),
        kv_tokens: total(running.iter().map(kv_tokens)),
        kv_overflow_is_fatal: matches!(running[..], [(Some(SLOTS_THAT_SHARE), _)]),
        ..Facts::unknown(EngineKind::LlamaCpp)
    })
}

/// A router at its limit evicts a model in the middle of its streams. So one that does not state
/// the limit is taken to have room only for those that it has `loaded`.
fn max_models(props: &Value, loaded: usize) -> Option<u32> {
    let is_unlimited = props["max_instances"] == 0;
    let evicts = props["role"] == "router" && props["models_autoload"] != false && !is_unlimited;
    evicts.then(|| positive(&props["max_instances"]).unwrap_or(loaded.max(1) as u32))
}

/// Returns its slots and its context.
fn describe(model: &mut ModelFacts, props: &Value) -> (Option<u32>, Option<u32>) {
    model.context = positive(&props["default_generation_settings"]["n_ctx"]).or(model.context);
    model.unloaded |= props["is_sleeping"] == true;
    model.origin = name(&props["model_path"])
        .and_then(|path| Some(path.rsplit_once('/')?.0.to_owned()))
        .filter(|folder| folder.starts_with('/'));
    model.file = name(&props["model_path"]);
    model.quantization =
        model.file.as_deref().and_then(|file| model.weights.quantization_of_gguf(file));
    model.template = props["chat_template"].as_str().map(|text| xxh3_64(text.as_bytes()));
    let defaults = props["default_generation_settings"]["params"].as_object();
    model.sampling = defaults.map(|it| sampling::from_numbers(|key| it.get(key)?.as_f64()));
    (positive(&props["total_slots"]), model.context)
}

fn total(parts: impl Iterator<Item = Option<u32>>) -> Option<u32> {
    parts.reduce(|a, b| a?.checked_add(b?)).flatten()
}

/// A router's page for one model. Without `autoload=false`, asking would load the model.
fn of_model(path: &str, model: &str) -> String {
    format!("{path}?model={}&autoload=false", utf8_percent_encode(model, NON_ALPHANUMERIC))
}

/// On older builds a scrape wakes a sleeping model, so `/props` is asked first.
pub(crate) async fn load(server: &impl Fetch) -> Result<Option<Load>, ProbeError> {
    let props = answer(server, "/props").await?.json();
    if props["is_sleeping"] == true
        || props["endpoint_metrics"] == false
        || props["role"] == "router"
    {
        return Ok(None);
    }
    let metrics = Metrics::fetch(server, "/metrics").await?;
    Ok(Some(Load {
        running: metrics.total("llamacpp:requests_processing")?,
        waiting: metrics.total("llamacpp:requests_deferred")?,
        kv_usage: None,
        preemptions: None,
        finished: None,
    }))
}

/// A full KV pool fails every stream at once, and the server recovers straight after.
fn blame(status: u16, message: &str) -> Option<Blame> {
    match status {
        _ if is_shared_pool_overflow(EngineKind::LlamaCpp, message) => Some(Blame::Busy),
        // A router's answer for a model that it no longer has.
        400 if message.starts_with("model '") && message.ends_with("not found") => {
            Some(Blame::Mismatch)
        }
        _ => None,
    }
}

/// Whether an error's message proves that the slots share one KV pool, as with `--kv-unified`.
pub fn is_shared_pool_overflow(engine: EngineKind, message: &str) -> bool {
    engine == EngineKind::LlamaCpp && message.starts_with("Context size has been exceeded")
}
