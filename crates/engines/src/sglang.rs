use serde_json::Value;
use tailwise_core::{Endpoint, EngineKind};

use crate::fetch::{name, optional, positive};
use crate::generic::{self, Listing};
use crate::prometheus::Metrics;
use crate::{Blame, Cache, Facts, Fetch, Load, ProbeError, Quirks};

pub(crate) const QUIRKS: Quirks = Quirks {
    // `/health` generates a token, and takes a second or more. Versions without this give a 404.
    health_path: Some("/ready"),
    takes_cache_salt: Endpoint::ALL,
    // It would serve a chat under any name.
    takes_prefill: &[Endpoint::Chat, Endpoint::Completions],
    lists_every_model: true,
    blame: |_, message| {
        message.contains("not appear to be an embedding model").then_some(Blame::NoEndpoint)
    },
    ..generic::QUIRKS
};

pub(crate) const LOADS: &str = "/v1/loads?include=core";

pub(crate) fn recognise(listing: &Listing) -> bool {
    listing.owner() == "sglang"
}

pub(crate) async fn facts(listing: &Listing, server: &impl Fetch, older: Option<&Facts>) -> Facts {
    let mut info = optional(server, "/server_info").await;
    if info.is_null() {
        info = optional(server, "/get_server_info").await;
    }
    let mut models = listing.models();
    for model in &mut models {
        // Under an adapter's bare name it would run the base model.
        model.selector =
            name(&listing.entry(&model.id)["parent"]).map(|base| format!("{base}:{}", model.id));
        model.quantization = name(&info["quantization"]);
        model.revision = name(&info["revision"]);
        model.weights.dtype = name(&info["dtype"]).filter(|dtype| dtype != "auto");
    }
    let ranks = info["internal_states"].as_array().map_or(&[][..], Vec::as_slice);
    Facts {
        version: name(&info["version"]),
        models,
        slots: sum(ranks, "effective_max_running_requests_per_dp").filter(|slots| *slots > 0),
        kv_tokens: positive(&info["max_total_num_tokens"])
            .map(|each| each.saturating_mul(ranks.len().max(1) as u32)),
        ranks: crate::ranks::of_sglang(&info, older),
        cache: if info["disable_radix_cache"] == true { Cache::Off } else { Cache::Recent },
        kv_cache_type: name(&info["kv_cache_dtype"]),
        ..Facts::unknown(EngineKind::Sglang)
    }
}

/// From the current route, the old one, or the metrics, which need a flag.
pub(crate) async fn load(server: &impl Fetch) -> Result<Load, ProbeError> {
    let current = server.fetch(LOADS, None).await?.json();
    if let Some(load) = current["loads"].as_array().and_then(|ranks| load_in(ranks)) {
        return Ok(load);
    }
    if let Some(ranks) = optional(server, "/get_load").await.as_array()
        && let Some((all, waiting)) = sum(ranks, "num_reqs").zip(sum(ranks, "num_waiting_reqs"))
    {
        return Ok(Load {
            running: all.saturating_sub(waiting),
            waiting,
            kv_usage: None,
            preemptions: None,
            finished: None,
        });
    }
    // A priority's series is a part of the total, and a later pipeline stage repeats the first.
    let is_total = |series: &str| {
        let is_absent_or = |label: &str, value: &str| {
            series.split_once(label).is_none_or(|(_, rest)| rest.starts_with(value))
        };
        is_absent_or("priority=", "\"\"") && is_absent_or("pp_rank=", "\"0\"")
    };
    let metrics = Metrics::fetch(server, "/metrics").await?.only(is_total);
    Ok(Load {
        running: metrics.total("sglang:num_running_reqs")?,
        waiting: metrics.total("sglang:num_queue_reqs")?,
        kv_usage: metrics.highest("sglang:token_usage"),
        preemptions: metrics.total("sglang:num_retracted_requests_total").ok(),
        finished: metrics.total("sglang:num_requests_total").ok(),
    })
}

pub(crate) fn load_in(ranks: &[Value]) -> Option<Load> {
    let (running, waiting) = (sum(ranks, "num_running_reqs")?, sum(ranks, "num_waiting_reqs")?);
    let kv_usage = ranks.iter().filter_map(|rank| rank["token_usage"].as_f64()).reduce(f64::max);
    Some(Load { running, waiting, kv_usage, preemptions: None, finished: None })
}

/// Over the data-parallel ranks; `None` if one does not say.
fn sum(ranks: &[Value], key: &str) -> Option<u32> {
    let add = |sum: u32, rank: &Value| sum.checked_add(rank[key].as_u64()?.try_into().ok()?);
    ranks.iter().try_fold(0, add)
}
