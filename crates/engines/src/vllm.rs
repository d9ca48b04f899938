use tailwise_core::EngineKind;

use crate::fetch::name;
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Cache, Facts, Fetch, Load, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: "/health",
    takes_cache_salt: true,
    lists_every_model: true,
    ..generic::QUIRKS
};

/// The Rust frontend says `vllm-frontend-rs`.
pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner().starts_with("vllm")
}

/// Only the listing is needed; a proxy in front may hide the other routes.
pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Facts {
    let version = server.fetch("/version", None).await.ok();
    let metrics = Metrics::fetch(server).await.unwrap_or_default();
    let setting = |label| metrics.label("vllm:cache_config_info", label);
    let number = |label| setting(label)?.parse::<u32>().ok().filter(|number| *number > 0);
    // Blocks times their size is wrong for hybrid models, but it is all that old versions give.
    let in_blocks = || number("num_gpu_blocks")?.checked_mul(number("block_size")?);
    let caching_off =
        setting("enable_prefix_caching").is_some_and(|on| on.eq_ignore_ascii_case("false"));
    // Each data-parallel rank has a series, and a memory, of its own.
    let ranks = metrics.count("vllm:cache_config_info");
    Facts {
        version: version.and_then(|page| name(&page.json()["version"])),
        models: listing.models(),
        kv_tokens: number("kv_cache_size_tokens")
            .or_else(in_blocks)
            .map(|each| each.saturating_mul(ranks)),
        cache: if caching_off { Cache::Off } else { Cache::Recent },
        ..Facts::unknown(EngineKind::Vllm)
    }
}

pub(crate) async fn load(server: &impl Fetch) -> Result<Load, ProbeError> {
    let metrics = Metrics::fetch(server).await?;
    let usage = metrics.values("vllm:kv_cache_usage_perc");
    Ok(Load {
        running: metrics.total("vllm:num_requests_running")?,
        waiting: metrics.total("vllm:num_requests_waiting")?,
        kv_usage: usage.chain(metrics.values("vllm:gpu_cache_usage_perc")).reduce(f64::max),
        preemptions: metrics.total("vllm:num_preemptions_total").ok(),
    })
}
