use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, Serializer};
use tailwise_core::Labels;

use crate::{Key, Latency};

/// The figures of one group of requests, or of all. `docs/reference/reports.md` defines them.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Row {
    /// The group's value for each key, `None` where its requests have none. Empty in the total.
    #[serde(flatten, serialize_with = "keys_as_fields")]
    pub keys: Vec<(Key, Option<String>)>,
    /// The backend's labels. Only a group by backend has the field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,

    /// The sum of the five outcomes below.
    pub requests: u64,
    pub ok: u64,
    /// The fleet's failures only.
    pub errors: u64,
    pub client_errors: u64,
    pub rejected: u64,
    pub cancelled: u64,
    pub error_rate: Option<f64>,

    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    /// Requests that added an estimate to `prompt_tokens` or `output_tokens`.
    pub estimated_requests: u64,
    pub mean_prompt_tokens: Option<f64>,
    pub mean_output_tokens: Option<f64>,
    /// Among the requests whose engine reported its hits.
    pub cache_hit_rate: Option<f64>,
    pub kv_usage_peak: Option<f64>,
    pub preemptions: Option<u64>,

    pub output_tokens_per_s: Option<f64>,
    /// `output_tokens_per_s` divided by `mean_concurrency`.
    pub per_user_tokens_per_s: Option<f64>,
    pub mean_concurrency: Option<f64>,

    /// From 0 to 1.
    pub slo_attainment: Option<f64>,
    pub slo_met: u64,
    pub slo_missed: u64,
    pub slo_unjudged: u64,
    /// Those of the unjudged whose clients left a reply that may have been late.
    pub slo_unjudged_cancelled: u64,
    /// The highest that applied to a judged request, in percent.
    pub slo_percentile: Option<f64>,
    /// Whether `slo_attainment` reaches `slo_percentile`. `None` if that depends on the unjudged
    /// cancels.
    pub slo_held: Option<bool>,

    pub ttft_ms: Latency,
    pub tpot_ms: Latency,
    pub itl_ms: Latency,
    pub e2e_ms: Latency,
    /// The names of the latencies above that have some samples, but too few for a P99.
    pub few_samples: Vec<&'static str>,
    /// The part of the `slo_` figures that is of replies which do not stream.
    pub unstreamed_slo_attainment: Option<f64>,
    pub unstreamed_slo_met: u64,
    pub unstreamed_slo_missed: u64,
    /// Requests that failed on this backend and went on to another. They are not in `requests`.
    pub failed_over: u64,
    /// `None` unless every request that used tokens had a price.
    pub cost: Option<f64>,
    /// Of the requests that had one.
    pub priced_cost: Option<f64>,
    pub unpriced_requests: u64,
    /// `None` if some request's was not recorded.
    pub gpu_seconds: Option<f64>,
    /// From 0 to 1, among the groups of the same hour, day or month.
    pub gpu_share: Option<f64>,
    /// The model of nearly all of its requests, if there is such a one.
    #[serde(skip)]
    pub main_model: Option<Arc<str>>,
    /// Something besides load affects this point's throughput, so it is not compared with others.
    #[serde(skip)]
    pub is_confounded: bool,
    /// The first arrival and the last finish, from the Unix epoch.
    #[serde(skip)]
    pub window: Option<(Duration, Duration)>,
}

impl Row {
    /// Zero if it was not observed, like [`Self::throughput`].
    pub fn concurrency(&self) -> f64 {
        self.mean_concurrency.unwrap_or(0.0)
    }

    pub fn throughput(&self) -> f64 {
        self.output_tokens_per_s.unwrap_or(0.0)
    }

    /// Whether it is the unjudged cancels that leave `slo_held` open.
    pub fn is_slo_undecided(&self) -> bool {
        self.slo_held.is_none() && self.slo_unjudged_cancelled > 0
    }

    /// This group's value for a key, such as a backend's name.
    pub fn key(&self, key: Key) -> Option<&str> {
        self.keys.iter().find(|(candidate, _)| *candidate == key)?.1.as_deref()
    }
}

fn keys_as_fields<S: Serializer>(
    keys: &[(Key, Option<String>)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let value =
        |key: Key, text: &Option<String>| match (key, text.as_deref().map(str::parse::<u32>)) {
            (Key::Concurrency, Some(Ok(level))) => serde_json::Value::from(level),
            (Key::Translated, _) => (text.as_deref() == Some("true")).into(),
            _ => text.as_deref().into(),
        };
    serializer.collect_map(keys.iter().map(|(key, text)| (key.as_str(), value(*key, text))))
}
