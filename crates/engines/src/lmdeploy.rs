//! LMDeploy tells neither its context nor its memory, nor whether its prefix cache is on.

use std::time::Duration;

use tailwise_core::Endpoint;

use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Fetch, Load, OutputLimit, Page, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: Some("/health"),
    output_limit: OutputLimit::Any,
    lacks: &[Endpoint::Embeddings, Endpoint::Rerank],
    // Its gauges are refreshed no more often.
    load_period: Duration::from_secs(9),
    dies_of_empty_prompt: true,
    lists_every_model: true,
    blame,
    ..generic::QUIRKS
};

pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner() == "lmdeploy"
}

pub(crate) fn is_asleep(health: &Page) -> bool {
    health.json()["status"] == "sleeping"
}

pub(crate) async fn load(server: &impl Fetch) -> Result<Load, ProbeError> {
    let metrics = Metrics::fetch(server, "/metrics").await?;
    let before_the_engine = metrics.total("lmdeploy:num_api_requests_waiting").unwrap_or(0);
    Ok(Load {
        running: metrics.total("lmdeploy:num_requests_running")?,
        waiting: metrics.total("lmdeploy:num_requests_waiting")?.saturating_add(before_the_engine),
        kv_usage: metrics.highest("lmdeploy:gpu_cache_usage_perc"),
        preemptions: None,
        finished: None,
    })
}

/// It takes no token ids as a completion's prompt, and gives logprobs only with a flag.
fn blame(status: u16, message: &str) -> Option<Blame> {
    let is_its_own =
        ["preprocessing failed", "logprobs_mode"].iter().any(|phrase| message.contains(phrase));
    (status == 400 && is_its_own).then_some(Blame::Mismatch)
}
