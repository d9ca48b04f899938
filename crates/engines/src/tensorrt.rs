use tailwise_core::{Endpoint, EngineKind};

use crate::fetch::{name, optional};
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Facts, Fetch, Load, ProbeError, Quirks};

/// Reading `/metrics` would drain the iteration figures that others rely on.
const METRICS: &str = "/prometheus/metrics";

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: Some("/health"),
    takes_one_limit: true,
    takes_cache_salt: &[Endpoint::Chat],
    // It would serve any name.
    lists_every_model: true,
    blame,
    ..generic::QUIRKS
};

pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner() == "tensorrt_llm"
}

pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Facts {
    let version = optional(server, "/version").await;
    let metrics = Metrics::fetch(server, METRICS).await.unwrap_or_default();
    let setting = |label| metrics.label("trtllm_model_config_info", label);
    let mut models = listing.models();
    for model in &mut models {
        let context = setting("max_model_len").and_then(|tokens| tokens.parse().ok());
        model.context = model.context.or(context).filter(|tokens| *tokens > 0);
        let quantization =
            setting("quantization").filter(|method| !method.eq_ignore_ascii_case("none"));
        model.quantization = quantization.and_then(|method| name(&method.into()));
        model.weights.dtype = setting("dtype").and_then(|dtype| name(&dtype.into()));
    }
    let blocks = metrics.total("trtllm_kv_cache_max_blocks").ok();
    let kv_tokens = blocks.zip(metrics.highest("trtllm_kv_cache_tokens_per_block"));
    Facts {
        version: name(&version["version"]),
        models,
        kv_tokens: kv_tokens
            .map(|(blocks, each)| blocks.saturating_mul(each as u32))
            .filter(|tokens| *tokens > 0),
        ..Facts::unknown(EngineKind::TensorRtLlm)
    }
}

pub(crate) async fn load(server: &impl Fetch) -> Result<Load, ProbeError> {
    let metrics = Metrics::fetch(server, METRICS).await?;
    Ok(Load {
        running: metrics.total("trtllm_num_requests_running")?,
        waiting: metrics.total("trtllm_num_requests_waiting")?,
        kv_usage: metrics.highest("trtllm_kv_cache_utilization"),
        preemptions: None,
        finished: None,
    })
}

/// It refuses fields that it does not know, which every other engine ignores.
fn blame(status: u16, message: &str) -> Option<Blame> {
    let is_unknown_field = message.contains("extra_forbidden") || message.contains("Extra inputs");
    (status == 400 && is_unknown_field).then_some(Blame::Mismatch)
}
