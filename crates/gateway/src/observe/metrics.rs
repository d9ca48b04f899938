//! The Prometheus metrics. Every label value comes from the config, the catalog or a fixed list.

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::ArcSwap;
use metrics::{counter, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use parking_lot::Mutex;
use tailwise_core::{Failover, Gaps, Outcome, Record, Verdict};
use tailwise_scheduler::{Failure, Lack};

use super::labels::Escaping;
use super::metrics_help;
use super::series::Handles;
use crate::snapshot::Snapshot;

/// How many backends that have gone may keep their series.
const MAX_FORMER_BACKENDS: usize = 256;
/// Bucket edges in each decade, in tenths. None is more than a third above the one before, and
/// round targets such as 50 ms, 2 s and 3 s are edges.
const EDGES: [f64; 11] = [10.0, 12.0, 15.0, 20.0, 25.0, 30.0, 40.0, 50.0, 60.0, 70.0, 80.0];

pub(crate) struct Metrics {
    recorder: ArcSwap<PrometheusRecorder>,
    /// Locked while the recorder is replaced, so that it never has an earlier one's.
    handles: Mutex<Handles>,
    /// Those that it may have series for.
    backend_names: Mutex<HashSet<Arc<str>>>,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            recorder: recorder().into(),
            handles: Mutex::default(),
            backend_names: Mutex::default(),
        }
    }

    pub fn observe(&self, record: &Record) {
        let backend = |failover: Option<&Failover>| {
            failover.map(|it| it.backend.clone()).or_else(|| record.backend.clone())
        };
        let mut handles = self.handles.lock();
        self.record(|| {
            if record.verdict != Verdict::Excluded {
                let series = handles.of(&record.model, &backend(record.missed_by_failover()));
                let mut count =
                    |name| series.counter(name, "verdict", record.verdict.as_str()).increment(1);
                count("tailwise_slo_requests_total");
                if !record.streamed {
                    count("tailwise_slo_unstreamed_requests_total");
                }
            }
            let series = handles.of(&record.model, &record.backend);
            series
                .counter("tailwise_requests_total", "outcome", record.outcome.as_str())
                .increment(1);
            if !record.used_tokens() {
                return;
            }
            for (kind, tokens) in [
                ("prompt", record.prompt_tokens.map(|count| count.tokens)),
                ("cached", record.cached_tokens),
                // Only where the engine reports its hits, so that the two can be compared.
                (
                    "predicted_cached",
                    record
                        .cached_tokens
                        .and(record.prediction)
                        .map(|predicted| predicted.cached_tokens),
                ),
                ("output", record.output_tokens.map(|count| count.tokens)),
            ] {
                if let Some(tokens) = tokens {
                    series.counter("tailwise_tokens_total", "kind", kind).increment(tokens.into());
                }
            }
            if !record.counts_for_latency() {
                return;
            }
            // The first token of a resumed stream, and its longest gap, are not the last backend's.
            let first = backend(record.failover.as_ref().filter(|_| record.resumes > 0));
            let series = handles.of(&record.model, &first);
            for (name, time) in [
                ("tailwise_queue_seconds", Some(record.queued)),
                ("tailwise_ttft_seconds", record.ttft),
                (
                    "tailwise_ttft_error_seconds",
                    record
                        .ttft
                        .zip(record.prediction)
                        .map(|(ttft, predicted)| ttft.abs_diff(predicted.ttft)),
                ),
                ("tailwise_tpot_seconds", record.tpot),
                ("tailwise_e2e_seconds", Some(record.e2e)),
            ] {
                if let Some(time) = time {
                    series.histogram(name).record(time);
                }
            }
            if !record.gaps.buckets().is_empty() {
                let gaps = series.histogram("tailwise_itl_seconds");
                for &(bucket, count) in record.gaps.buckets() {
                    gaps.record_many(Gaps::value_of(bucket), count as usize);
                }
            }
        });
    }

    pub fn attempt_failed(&self, backend: &Arc<str>, failure: Failure) {
        let cause = match failure {
            Failure::Unreachable => "unreachable",
            Failure::Fault | Failure::Erred => "fault",
            Failure::Lacks(Lack::Endpoint(_)) => "unsupported",
            Failure::Declined | Failure::BadOutput | Failure::Lacks(_) => "declined",
            Failure::Busy => "busy",
        };
        self.record(|| {
            counter!("tailwise_failed_attempts_total", "backend" => backend.clone(), "cause" => cause).increment(1);
        });
    }

    pub fn attempt_overdue(&self, backend: &Arc<str>) {
        self.record(|| {
            counter!("tailwise_overdue_attempts_total", "backend" => backend.clone()).increment(1)
        });
    }

    pub fn stream_broke(&self, backend: &Arc<str>, result: &'static str) {
        self.record(|| {
            counter!("tailwise_broken_streams_total", "backend" => backend.clone(), "result" => result).increment(1);
        });
    }

    pub fn fell_back(&self, model: &Arc<str>) {
        self.record(|| counter!("tailwise_fallbacks_total", "model" => model.clone()).increment(1));
    }

    pub fn spilled(&self, model: &Arc<str>) {
        self.record(|| counter!("tailwise_spills_total", "model" => model.clone()).increment(1));
    }

    pub fn spill_failed(&self, model: &Arc<str>) {
        let model = model.clone();
        self.record(|| counter!("tailwise_failed_spills_total", "model" => model).increment(1));
    }

    pub fn preempted(&self, backend: &Arc<str>) {
        let backend = backend.clone();
        self.record(|| {
            counter!("tailwise_batch_preemptions_total", "backend" => backend).increment(1)
        });
    }

    pub fn auth_failed(&self, listener: &'static str) {
        self.record(|| {
            counter!("tailwise_auth_failures_total", "listener" => listener).increment(1)
        });
    }

    pub fn reloaded(&self, is_ok: bool) {
        let result = if is_ok { "ok" } else { "error" };
        self.record(|| counter!("tailwise_config_reloads_total", "result" => result).increment(1));
    }

    /// The recorder keeps every sample until this sorts them into buckets.
    pub fn fold_samples(&self) {
        self.recorder.load().handle().run_upkeep();
    }

    /// A series cannot be removed, so once many backends have come and gone the counts start
    /// again from zero, as after a restart.
    pub fn limit_labels(&self, snapshot: &Snapshot) {
        let mut names = self.backend_names.lock();
        if names.len() > snapshot.all_backends.len() + MAX_FORMER_BACKENDS {
            names.clear();
            let mut handles = self.handles.lock();
            *handles = Handles::default();
            self.recorder.store(recorder());
        }
        names.extend(snapshot.backend_names.iter().cloned());
    }

    /// Prometheus sees no increase in a series that it has not seen at zero, so it would miss
    /// the first burst of failures.
    pub fn start_at_zero(&self, model: &Arc<str>, backend: &Arc<str>) {
        if !backend.is_empty() {
            self.record(|| {
                counter!("tailwise_overdue_attempts_total", "backend" => backend.clone())
                    .increment(0)
            });
        }
        for (name, key, value) in [
            ("tailwise_slo_requests_total", "verdict", Verdict::Met.as_str()),
            ("tailwise_slo_requests_total", "verdict", Verdict::Missed.as_str()),
            ("tailwise_requests_total", "outcome", Outcome::Error.as_str()),
            ("tailwise_requests_total", "outcome", Outcome::Rejected.as_str()),
        ] {
            let (model, backend) = (model.clone(), backend.clone());
            self.record(|| {
                counter!(name, "model" => model, "backend" => backend, key => value).increment(0)
            });
        }
    }

    /// The page, with the series that `read_off` sets. Those last for this page alone.
    pub fn render(&self, read_off: impl FnOnce()) -> String {
        let present = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&Escaping(&present), || {
            metrics_help::describe();
            read_off();
        });
        present.handle().render() + &self.recorder.load().handle().render()
    }

    fn record(&self, act: impl FnOnce()) {
        with_local_recorder(&Escaping(&**self.recorder.load()), act);
    }
}

fn recorder() -> Arc<PrometheusRecorder> {
    let decades = [1e4, 1e3, 1e2, 1e1, 1.0, 0.1];
    let buckets: Vec<f64> =
        decades.iter().flat_map(|per_second| EDGES.map(|edge| edge / per_second)).collect();
    let builder = PrometheusBuilder::new().set_buckets(&buckets).unwrap_or_default();
    let recorder = builder.build_recorder();
    with_local_recorder(&recorder, metrics_help::describe);
    Arc::new(recorder)
}
