use tailwise_core::{Endpoint, EngineKind};

use crate::fetch::{answer, name, optional, positive};
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Facts, Fetch, Load, ModelFacts, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    health_path: Some("/health"),
    text_prompts_only: true,
    takes_one_limit: true,
    lacks: &[Endpoint::Embeddings, Endpoint::Rerank, Endpoint::CountTokens],
    is_chat_only: true,
    blame,
    ..generic::QUIRKS
};

pub(crate) async fn recognise(server: &impl Fetch) -> bool {
    let info = optional(server, "/info").await;
    info["router"].is_string() && info["max_total_tokens"].is_u64()
}

pub(crate) async fn facts(listing: &Listing, server: &impl Fetch) -> Result<Facts, ProbeError> {
    let info = answer(server, "/info").await?.json();
    let metrics = Metrics::fetch(server, "/metrics").await.unwrap_or_default();
    let id = name(&info["model_id"]).or_else(|| Some(listing.models().pop()?.id));
    let model = |id: String| ModelFacts {
        origin: Some(id.clone()),
        id,
        context: positive(&info["max_total_tokens"]),
        revision: name(&info["model_sha"]),
        ..ModelFacts::default()
    };
    Ok(Facts {
        version: name(&info["version"]),
        models: id.map(model).into_iter().collect(),
        // TGI refuses requests beyond this number, and does not queue them.
        slots: positive(&info["max_concurrent_requests"]),
        kv_tokens: metrics.total("tgi_batch_max_total_tokens").ok().filter(|tokens| *tokens > 0),
        ..Facts::unknown(EngineKind::Tgi)
    })
}

/// A gauge appears only once it has been set.
pub(crate) async fn load(server: &impl Fetch) -> Result<Load, ProbeError> {
    let metrics = Metrics::fetch(server, "/metrics").await?;
    let tokens = metrics
        .highest("tgi_batch_current_max_tokens")
        .zip(metrics.highest("tgi_batch_max_total_tokens"));
    Ok(Load {
        running: metrics.total("tgi_batch_current_size").unwrap_or(0),
        waiting: metrics.total("tgi_queue_size").unwrap_or(0),
        kv_usage: tokens.filter(|(_, all)| *all > 0.0).map(|(used, all)| (used / all).min(1.0)),
        preemptions: None,
        finished: None,
    })
}

/// In a stream every error says 422, so only the message tells them apart.
fn blame(status: u16, message: &str) -> Option<Blame> {
    match status {
        413 => Some(Blame::Mismatch),
        422 if message.contains("overloaded") => Some(Blame::Busy),
        422 if message.contains("during generation")
            || message.contains("Incomplete generation") =>
        {
            Some(Blame::Backend)
        }
        424 => Some(Blame::Backend),
        _ => None,
    }
}
