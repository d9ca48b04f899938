//! llama-swap starts a server for a model on demand. Any question about a model would start it, so
//! only its own pages are read.

use serde_json::Value;
use tailwise_core::EngineKind;

use crate::generic::{self, Listing};
use crate::{Facts, Fetch, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: Some("/health"),
    works_unseen: true,
    swaps_models: true,
    ..generic::QUIRKS
};

pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner() == "llama-swap"
}

/// `/running` also has each server's command line, which may hold a key, so none of it is kept.
pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Result<Facts, ProbeError> {
    let page = server.fetch("/running", None).await?.json();
    let mut facts = generic::facts(listing, EngineKind::LlamaSwap);
    for model in &mut facts.models {
        let is_ready = |entry: &Value| entry["model"] == *model.id && entry["state"] == "ready";
        let is_stopped = page["running"].as_array().is_some_and(|all| !all.iter().any(is_ready));
        model.is_remote = listing.entry(&model.id)["meta"]["llamaswap"]["peerID"].is_string();
        model.unloaded = is_stopped && !model.is_remote;
    }
    Ok(facts)
}
