//! Data-parallel ranks: several caches and queues behind one address, of which a header picks one.
//!
//! An engine that ignores the header would run a request on another rank than the one that it is
//! counted on. So whatever is not known to obey it counts as having one rank.

use std::collections::BTreeMap;

use http::HeaderName;
use serde_json::Value;
use tailwise_core::EngineKind;

use crate::generic::Listing;
use crate::prometheus::Metrics;
use crate::{Facts, Fetch, Load, ProbeError, sglang, vllm};

/// It counts the ranks at one address from 0, whatever their numbers are in a larger group.
pub(crate) const HEADER: HeaderName = HeaderName::from_static("x-data-parallel-rank");

/// The first releases that are known to obey the header, and to refuse a rank that they lack.
const VLLM_SINCE: [u32; 3] = [0, 15, 0];
const SGLANG_SINCE: [u32; 3] = [0, 5, 20];

impl Facts {
    /// Ranks are alike, so each has an equal part of the slots and of the KV memory.
    pub fn of_one_rank(self) -> Self {
        let part = |all: u32| (all / self.ranks).max(1);
        Self { slots: self.slots.map(part), kv_tokens: self.kv_tokens.map(part), ..self }
    }

    /// The reverse of [`Self::of_one_rank`].
    pub fn of_all_ranks(self) -> Self {
        let all = |part: u32| part.saturating_mul(self.ranks);
        Self { slots: self.slots.map(all), kv_tokens: self.kv_tokens.map(all), ..self }
    }
}

/// The load of each rank in order, from one page.
pub async fn read_rank_loads(
    server: &impl Fetch,
    engine: EngineKind,
) -> Result<Vec<Load>, ProbeError> {
    match engine {
        EngineKind::Vllm => {
            let ranks = Metrics::fetch(server, "/metrics").await?.split_by("engine");
            ranks.values().map(vllm::load_in).collect()
        }
        EngineKind::Sglang => {
            let page = server.fetch(sglang::LOADS, None).await?.json();
            let read = |rank: &Value| {
                Some((rank["dp_rank"].as_u64()?, sglang::load_in(std::slice::from_ref(rank))?))
            };
            let ranks: Option<BTreeMap<_, _>> =
                page["loads"].as_array().and_then(|ranks| ranks.iter().map(read).collect());
            Ok(ranks.ok_or(ProbeError::Unexpected(sglang::LOADS.into()))?.into_values().collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// Its metrics have the ranks that this address balances over: all of them, one node's in hybrid
/// mode, or one in external mode.
pub(crate) async fn of_vllm(
    listing: &Listing,
    server: &impl Fetch,
    version: Option<&str>,
    metrics: &Metrics,
    older: Option<&Facts>,
) -> u32 {
    let listed = metrics.numbers_in("vllm:cache_config_info", "engine").len() as u32;
    let known = older.map_or(1, |older| older.ranks);
    // A page that timed out lists none.
    if listed == 0 || listed == known {
        return known;
    }
    // The Rust frontend has another name.
    if listed == 1 || listing.owner() != "vllm" || !is_at_least(version, VLLM_SINCE) {
        return 1;
    }
    // Embeddings ignore the header. Their route exists only for such a model, and refuses a GET.
    match server.fetch("/v1/embeddings", None).await {
        Ok(page) if page.status != 405 => listed,
        _ => 1,
    }
}

/// `info` is its `/server_info`, which is null if that timed out.
pub(crate) fn of_sglang(info: &Value, older: Option<&Facts>) -> u32 {
    let Some(listed) = info["internal_states"].as_array().map(Vec::len) else {
        return older.map_or(1, |older| older.ranks);
    };
    // With a port for each rank, an address has fewer than `dp_size`.
    let obeys = info["dp_size"] == listed
        && info["is_embedding"] != true
        && is_at_least(info["version"].as_str(), SGLANG_SINCE);
    if obeys { listed.max(1) as u32 } else { 1 }
}

fn is_at_least(version: Option<&str>, least: [u32; 3]) -> bool {
    let parts = version.unwrap_or_default().split(|c: char| !c.is_ascii_digit());
    parts.map_while(|part| part.parse::<u32>().ok()).ge(least)
}
