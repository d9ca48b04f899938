use tailwise_core::{Endpoint, EngineKind};

use crate::fetch::{name, optional, positive};
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Cache, Facts, Fetch, Load, OutputLimit, Overflow, ProbeError, Quirks, sleep};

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
pub(crate) async fn facts(
    listing: &Listing,
    server: &impl Fetch,
    older: Option<&Facts>,
) -> Result<Facts, ProbeError> {
    let version = optional(server, "/version").await;
    let metrics = Metrics::fetch(server, "/metrics").await.unwrap_or_default();
    let setting = |label| metrics.label("vllm:cache_config_info", label);
    let number = |label| setting(label)?.parse::<u32>().ok().filter(|number| *number > 0);
    // Blocks times their size is wrong for hybrid models, but it is all that old versions give.
    // The blocks are those of all ranks together.
    let in_blocks = || number("num_gpu_blocks")?.checked_mul(number("block_size")?);
    let caching_off =
        setting("enable_prefix_caching").is_some_and(|on| on.eq_ignore_ascii_case("false"));
    // Each data-parallel rank has a series, and a memory, of its own.
    let ranks = metrics.count("vllm:cache_config_info");
    let version = name(&version["version"]);
    let mut facts = Facts {
        ranks: crate::ranks::of_vllm(listing, server, version.as_deref(), &metrics, older).await,
        version,
        models: listing.models(),
        kv_tokens: number("kv_cache_size_tokens")
            .map(|each| each.saturating_mul(ranks))
            .or_else(in_blocks),
        cache: if caching_off { Cache::Off } else { Cache::Recent },
        kv_cache_type: setting("cache_dtype").and_then(|dtype| name(&dtype.into())),
        ..Facts::unknown(EngineKind::Vllm)
    };
    match older {
        Some(older) => keep_config(&mut facts, older),
        None => read_config(&mut facts, server, ranks).await,
    }
    sleep::describe(&mut facts, &metrics, server, older).await?;
    Ok(facts)
}

/// The page exists only with `VLLM_SERVER_DEV_MODE=1`, so it is asked for once in a server's life.
async fn read_config(facts: &mut Facts, server: &impl Fetch, ranks: u32) {
    let info = optional(server, "/server_info?config_format=json").await;
    let (config, of_model) = (&info["vllm_config"], &info["vllm_config"]["model_config"]);
    let slots = positive(&config["scheduler_config"]["max_num_seqs"]);
    facts.slots = slots.map(|each| each.saturating_mul(ranks.max(1)));
    for model in &mut facts.models {
        model.quantization = name(&of_model["quantization"]);
        model.revision = name(&of_model["revision"]);
        model.weights.dtype = name(&of_model["dtype"]).map(|dtype| dtype.replace("torch.", ""));
    }
}

fn keep_config(facts: &mut Facts, older: &Facts) {
    for model in &mut facts.models {
        if let Some(old) = older.models.iter().find(|old| old.origin == model.origin) {
            model.quantization.clone_from(&old.quantization);
            model.revision.clone_from(&old.revision);
            model.weights.clone_from(&old.weights);
        }
    }
}

pub(crate) async fn load(server: &impl Fetch) -> Result<Load, ProbeError> {
    load_in(&Metrics::fetch(server, "/metrics").await?)
}

pub(crate) fn load_in(metrics: &Metrics) -> Result<Load, ProbeError> {
    let usage = metrics.values("vllm:kv_cache_usage_perc");
    Ok(Load {
        running: metrics.total("vllm:num_requests_running")?,
        waiting: metrics.total("vllm:num_requests_waiting")?,
        kv_usage: usage.chain(metrics.values("vllm:gpu_cache_usage_perc")).reduce(f64::max),
        preemptions: metrics.total("vllm:num_preemptions_total").ok(),
        finished: metrics.total("vllm:request_success_total").ok(),
    })
}
