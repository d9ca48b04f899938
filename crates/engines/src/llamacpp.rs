use tailwise_core::EngineKind;

use crate::fetch::{answer, name, positive};
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Facts, Fetch, Load, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: "/health",
    closes_after_stream: true,
    lists_every_model: true,
    has_slots: true,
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
    let slots = positive(&props["total_slots"]);
    let mut models = listing.models();
    // In router mode it lists models that it would have to load.
    for model in &mut models {
        let status = listing.entry(&model.id)["status"]["value"].as_str();
        model.unloaded = status.is_some_and(|status| status != "loaded");
    }
    let mut context = None;
    if let [model] = &mut models[..] {
        model.context = positive(&props["default_generation_settings"]["n_ctx"]).or(model.context);
        model.unloaded |= props["is_sleeping"] == true;
        model.origin = name(&props["model_path"])
            .and_then(|path| Some(path.rsplit_once('/')?.0.to_owned()))
            .filter(|folder| folder.starts_with('/'));
        model.quantization = name(&props["model_path"]).and_then(|path| quantization_in(&path));
        context = model.context;
    }
    let shared = slots == Some(SLOTS_THAT_SHARE);
    Ok(Facts {
        version: name(&props["build_info"]),
        models,
        slots,
        kv_tokens: if shared {
            context
        } else {
            context.zip(slots).map(|(c, s)| c.saturating_mul(s))
        },
        kv_overflow_is_fatal: shared,
        ..Facts::unknown(EngineKind::LlamaCpp)
    })
}

/// It does not tell, but GGUF files are named for it by convention, as in `Qwen3-8B-Q4_K_M.gguf`.
fn quantization_in(path: &str) -> Option<String> {
    let is_one = |part: &&str| {
        let rest = ["IQ", "Q", "BF", "F"].iter().find_map(|prefix| part.strip_prefix(prefix));
        rest.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    path.rsplit('/').next()?.to_ascii_uppercase().split(['-', '.']).rfind(is_one).map(Into::into)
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
    }))
}

/// It answers 500 to much that is the request's fault.
fn blame(status: u16, message: &str) -> Option<Blame> {
    let has = |parts: &[&str]| status == 500 && parts.iter().any(|part| message.contains(part));
    if has(&["requires --jinja", "input is not supported", "increase the physical batch size"]) {
        Some(Blame::Mismatch)
    } else {
        has(&[
            "[json.exception",
            "Jinja Exception",
            "Failed to parse tools",
            "Failed to parse messages",
        ])
        .then_some(Blame::Request)
    }
}

/// Whether an error's message proves that the slots share one KV pool, as with `--kv-unified`.
pub fn is_shared_pool_overflow(engine: EngineKind, message: &str) -> bool {
    engine == EngineKind::LlamaCpp && message.starts_with("Context size has been exceeded")
}
