//! The Prometheus metrics. Every label value comes from the config, the catalog or a fixed list.

use std::sync::Arc;

use metrics::{
    counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
    with_local_recorder,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tailwise_core::{Gaps, Outcome, Record, Verdict};
use tailwise_scheduler::{Failure, Health};

use crate::Gateway;
use crate::backend::Backend;

/// Bucket edges in each decade, in tenths. None is more than a third above the one before, and
/// round targets such as 50 ms, 2 s and 3 s are edges.
const EDGES: [f64; 11] = [10.0, 12.0, 15.0, 20.0, 25.0, 30.0, 40.0, 50.0, 60.0, 70.0, 80.0];

pub(crate) struct Metrics(PrometheusRecorder);

impl Metrics {
    pub fn new() -> Self {
        let decades = [1e4, 1e3, 1e2, 1e1, 1.0, 0.1];
        let buckets: Vec<f64> =
            decades.iter().flat_map(|per_second| EDGES.map(|edge| edge / per_second)).collect();
        let builder = PrometheusBuilder::new().set_buckets(&buckets).unwrap_or_default();
        let recorder = builder.build_recorder();
        with_local_recorder(&recorder, describe);
        Self(recorder)
    }

    pub fn observe(&self, record: &Record) {
        let label =
            |name: &Option<Arc<str>>| name.clone().map_or("".into(), metrics::SharedString::from);
        let route = [("model", label(&record.model)), ("backend", label(&record.backend))];
        let with = |key: &'static str, value: &'static str| {
            [route[0].clone(), route[1].clone(), (key, value.into())]
        };
        with_local_recorder(&self.0, || {
            counter!("tailwise_requests_total", &with("outcome", record.outcome.as_str()))
                .increment(1);
            if record.verdict != Verdict::Excluded {
                counter!("tailwise_slo_requests_total", &with("verdict", record.verdict.as_str()))
                    .increment(1);
            }
            if record.outcome != Outcome::Ok {
                return;
            }
            for (kind, tokens) in [
                ("prompt", record.prompt_tokens.map(|count| count.tokens)),
                ("cached", record.cached_tokens),
                // Only where the engine reports its hits, so that the two can be compared.
                (
                    "predicted_cached",
                    record.cached_tokens.and(record.prediction).map(|it| it.cached_tokens),
                ),
                ("output", record.output_tokens.map(|count| count.tokens)),
            ] {
                if let Some(tokens) = tokens {
                    counter!("tailwise_tokens_total", &with("kind", kind)).increment(tokens.into());
                }
            }
            for (name, time) in [
                ("tailwise_queue_seconds", Some(record.queued)),
                ("tailwise_ttft_seconds", record.ttft),
                (
                    "tailwise_ttft_error_seconds",
                    record.ttft.zip(record.prediction).map(|(ttft, it)| ttft.abs_diff(it.ttft)),
                ),
                ("tailwise_tpot_seconds", record.tpot),
                ("tailwise_e2e_seconds", Some(record.e2e)),
            ] {
                if let Some(time) = time {
                    histogram!(name, &route).record(time);
                }
            }
            if !record.gaps.buckets().is_empty() {
                let gaps = histogram!("tailwise_itl_seconds", &route);
                for &(bucket, count) in record.gaps.buckets() {
                    gaps.record_many(Gaps::value_of(bucket), count as usize);
                }
            }
        });
    }

    pub fn attempt_failed(&self, backend: &Arc<str>, failure: Failure) {
        let cause = match failure {
            Failure::Unreachable => "unreachable",
            Failure::Fault => "fault",
            Failure::Busy => "busy",
            Failure::Unsupported => "unsupported",
        };
        with_local_recorder(&self.0, || {
            counter!("tailwise_failed_attempts_total", "backend" => backend.clone(), "cause" => cause).increment(1);
        });
    }

    /// The recorder keeps every sample until this sorts them into buckets.
    pub fn fold_samples(&self) {
        self.0.handle().run_upkeep();
    }

    /// Gauges go into a recorder of their own, so that a series ends with what it describes.
    pub fn render(&self, gateway: &Gateway) -> String {
        let present = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&present, || {
            describe();
            gateway.backends.iter().for_each(|backend| report_backend(gateway, backend));
            for route in gateway.catalog.listed() {
                let queued = gateway.dispatcher.with(|scheduler, _| scheduler.queued(route.pool));
                gauge!("tailwise_queued_requests", "model" => route.name.clone())
                    .set(queued as f64);
                gauge!("tailwise_slo_target_ratio", "model" => route.name.clone())
                    .set(route.slo.percentile / 100.0);
            }
            let journal = gateway.journal.stats();
            counter!("tailwise_journal_records_total").absolute(journal.written);
            counter!("tailwise_journal_dropped_total").absolute(journal.dropped);
            counter!("tailwise_tokenized_bytes_total")
                .absolute(gateway.tokenizers.tokenized_bytes());
        });
        present.handle().render() + &self.0.handle().render()
    }
}

fn report_backend(gateway: &Gateway, backend: &Backend) {
    let status = gateway.dispatcher.with(|scheduler, now| scheduler.status(now, backend.id));
    let load = *backend.load.lock();
    for (name, value) in [
        ("tailwise_backend_up", Some(f64::from(status.health == Health::Up))),
        ("tailwise_backend_in_flight", Some(status.in_flight.into())),
        ("tailwise_backend_outside_requests", Some(status.outside.into())),
        ("tailwise_backend_slots", status.slots.map(f64::from)),
        ("tailwise_backend_prefix_blocks", Some(status.prefix_blocks as f64)),
        ("tailwise_backend_kv_usage_ratio", load.and_then(|load| load.kv_usage)),
    ] {
        if let Some(value) = value {
            gauge!(name, "backend" => backend.name.clone()).set(value);
        }
    }
    for learnt in gateway.learnt_about(backend) {
        let Some(route) = gateway.catalog.listed().into_iter().find(|it| it.pool == learnt.pool)
        else {
            continue;
        };
        for (name, value) in [
            ("tailwise_backend_prefill_tokens_per_second", Some(learnt.prefill_tokens_per_s)),
            ("tailwise_backend_decode_tokens_per_second", Some(learnt.decode_tokens_per_s)),
            ("tailwise_backend_cache_tokens", learnt.cache_tokens.map(|tokens| tokens as f64)),
            ("tailwise_backend_slowdown_ratio", Some(learnt.slowdown)),
            ("tailwise_backend_slowed", Some(learnt.slowed.into())),
        ] {
            if let Some(value) = value {
                gauge!(name, "model" => route.name.clone(), "backend" => backend.name.clone())
                    .set(value);
            }
        }
    }
    if let Some(facts) = &*backend.facts.read() {
        let version = facts.version.clone().unwrap_or_default();
        gauge!("tailwise_backend_info", "backend" => backend.name.clone(), "engine" => facts.engine.as_str(), "version" => version).set(1);
    }
}

fn describe() {
    describe_counter!("tailwise_requests_total", "Requests that have ended, by outcome.");
    describe_counter!(
        "tailwise_slo_requests_total",
        "Requests by SLO verdict: met, missed or unjudged."
    );
    describe_counter!(
        "tailwise_tokens_total",
        "Tokens of successes: prompt, cached, predicted_cached, output."
    );
    describe_counter!(
        "tailwise_failed_attempts_total",
        "Attempts that failed before the first token."
    );
    describe_counter!("tailwise_journal_records_total", "Records written to the journal.");
    describe_counter!("tailwise_journal_dropped_total", "Records that the journal lost.");
    describe_counter!(
        "tailwise_tokenized_bytes_total",
        "Text that was tokenized rather than remembered."
    );
    describe_histogram!("tailwise_queue_seconds", "Time in the gateway's queue.");
    describe_histogram!("tailwise_ttft_seconds", "From arrival to the first token.");
    describe_histogram!("tailwise_tpot_seconds", "Time for each output token after the first.");
    describe_histogram!("tailwise_itl_seconds", "Gaps between a stream's chunks.");
    describe_histogram!("tailwise_e2e_seconds", "From arrival to the end of the reply.");
    describe_gauge!("tailwise_queued_requests", "Requests waiting at the gateway.");
    describe_gauge!("tailwise_slo_target_ratio", "The share of requests that must meet the SLO.");
    describe_gauge!("tailwise_backend_up", "1 unless the backend is down or ejected.");
    describe_gauge!("tailwise_backend_in_flight", "Requests that the gateway has on the backend.");
    describe_gauge!(
        "tailwise_backend_outside_requests",
        "Requests on the backend that came from elsewhere."
    );
    describe_gauge!("tailwise_backend_slots", "How many requests the backend runs at once.");
    describe_gauge!(
        "tailwise_backend_prefix_blocks",
        "Blocks that the backend is believed to have cached."
    );
    describe_gauge!(
        "tailwise_backend_kv_usage_ratio",
        "KV memory in use, as the engine reports it."
    );
    describe_histogram!("tailwise_ttft_error_seconds", "How far the predicted TTFT was off.");
    describe_gauge!("tailwise_backend_prefill_tokens_per_second", "The learnt prefill rate.");
    describe_gauge!(
        "tailwise_backend_decode_tokens_per_second",
        "The learnt speed of one stream alone."
    );
    describe_gauge!("tailwise_backend_cache_tokens", "The learnt size of the prefix cache.");
    describe_gauge!("tailwise_backend_slowdown_ratio", "Recent times over the usual ones.");
    describe_gauge!("tailwise_backend_slowed", "1 while the backend is much slower than usual.");
    describe_gauge!("tailwise_backend_info", "The backend's engine and version.");
}
