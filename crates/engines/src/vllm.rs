use tailwise_core::{Endpoint, EngineKind};

use crate::fetch::{name, optional};
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Cache, Facts, Fetch, Load, OutputLimit, Overflow, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: Some("/health"),
    output_limit: OutputLimit::Context,
    takes_cache_salt: Endpoint::ALL,
    takes_prefill: &[Endpoint::Chat, Endpoint::Completions],
    lists_every_model: true,
    // vLLM's message for a prompt that fills the context exactly.
    blame: |_, message| {
        message.contains("must be at least 1, got 0").then(|| Blame::Overflow(Overflow::default()))
    },
    ..generic::QUIRKS
};

/// The Rust frontend says `vllm-frontend-rs`.
pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner().starts_with("vllm")
}

/// Only the listing is needed; a proxy in front may hide the other routes.
pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Result<Facts, ProbeError> {
    let version = optional(server, "/version").await;
    let metrics = Metrics::fetch(server, "/metrics").await.unwrap_or_default();
    let setting = |label| metrics.label("vllm:cache_config_info", label);
    let number = |label| setting(label)?.parse::<u32>().ok().filter(|number| *number > 0);
    // Blocks times their size is wrong for hybrid models, but it is all that old versions give.
    let in_blocks = || number("num_gpu_blocks")?.checked_mul(number("block_size")?);
    let caching_off =
        setting("enable_prefix_caching").is_some_and(|on| on.eq_ignore_ascii_case("false"));
    // Each data-parallel rank has a series, and a memory, of its own.
    let ranks = metrics.count("vllm:cache_config_info");
    let facts = Facts {
        version: name(&version["version"]),
        models: listing.models(),
        kv_tokens: number("kv_cache_size_tokens")
            .or_else(in_blocks)
            .map(|each| each.saturating_mul(ranks)),
        cache: if caching_off { Cache::Off } else { Cache::Recent },
        ..Facts::unknown(EngineKind::Vllm)
    };
    // `/health` passes while it sleeps.
    let awake = metrics.only(|series| series.contains("sleep_state=\"awake\""));
    match awake.highest("vllm:engine_sleep_state") {
        Some(0.0) => Err(ProbeError::Asleep),
        _ => Ok(facts),
    }
}

pub(crate) async fn load(server: &impl Fetch) -> Result<Load, ProbeError> {
    let metrics = Metrics::fetch(server, "/metrics").await?;
    let usage = metrics.values("vllm:kv_cache_usage_perc");
    Ok(Load {
        running: metrics.total("vllm:num_requests_running")?,
        waiting: metrics.total("vllm:num_requests_waiting")?,
        kv_usage: usage.chain(metrics.values("vllm:gpu_cache_usage_perc")).reduce(f64::max),
        preemptions: metrics.total("vllm:num_preemptions_total").ok(),
    })
}
