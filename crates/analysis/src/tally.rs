use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tailwise_core::{Labels, Outcome, Record, Verdict};
use tailwise_store::journal::{Histograms, Part, Rollup, Sums};

use crate::latency::{PooledGaps, Samples};
use crate::{Key, Latency, Row};

/// One sample in this many lies above a P99.
const SAMPLES_FOR_P99: u64 = 100;

/// A model with this share of a group's requests accounts for its figures.
const MAIN_MODEL_SHARE: f64 = 0.9;

/// The running sums and the samples behind a [`Row`].
#[derive(Default)]
pub struct Tally {
    pub sums: Sums,
    labels: BTreeSet<Arc<Labels>>,
    last_labels: Option<Arc<Labels>>,
    /// Requests by model. Only served models are recorded, which bounds its size.
    models: BTreeMap<Arc<str>, u64>,
    ttft: Samples,
    tpot: Samples,
    itl: PooledGaps,
    e2e: Samples,
    /// Some of its requests came from a month's rollup.
    lacks_latencies: bool,
}

impl Tally {
    /// Its percentiles are exact only up to some thousands of requests, and its memory is bounded.
    pub fn bounded() -> Self {
        let [ttft, tpot, e2e] = [(); 3].map(|()| Samples::bounded());
        Self { ttft, tpot, e2e, ..Self::default() }
    }

    pub fn has_several_models(&self) -> bool {
        self.models.len() > 1
    }

    pub fn requests_of(&self, model: &str) -> u64 {
        self.models.get(model).copied().unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.sums.requests() + self.sums.failed_over == 0
    }

    pub fn add(&mut self, record: &Record) {
        let is_last = |labels: &Arc<_>| {
            self.last_labels.as_ref().is_some_and(|last| Arc::ptr_eq(last, labels))
        };
        if let Some(labels) = record.labels.as_ref().filter(|labels| !is_last(labels)) {
            self.labels.insert(labels.clone());
            self.last_labels = Some(labels.clone());
        }
        self.sums.add(record);
        self.count_model(record, 1);
        if record.counts_for_latency() {
            self.ttft.add(record.ttft);
            self.tpot.add(record.tpot);
            self.itl.add(&record.gaps);
            self.e2e.add(Some(record.e2e));
        }
    }

    pub fn add_part(&mut self, part: &Part) {
        match part {
            Part::Last(record) => self.add(record),
            Part::Failed(record) => self.sums.add_failed_attempt(record),
        }
    }

    pub fn add_rollup(&mut self, rollup: &Rollup) {
        self.sums.absorb(&rollup.sums);
        self.count_model(&rollup.names, rollup.sums.requests());
        let Some(Histograms { latencies: [ttft, tpot, itl, e2e], labels }) = &rollup.histograms
        else {
            self.lacks_latencies = true;
            return;
        };
        self.labels.extend(labels.iter().cloned());
        self.ttft.add_histogram(ttft);
        self.tpot.add_histogram(tpot);
        self.itl.add(itl);
        self.e2e.add_histogram(e2e);
    }

    fn count_model(&mut self, record: &Record, requests: u64) {
        match record.model.as_ref().map(|model| (model, self.models.get_mut(model))) {
            Some((_, Some(count))) => *count += requests,
            Some((model, None)) => drop(self.models.insert(model.clone(), requests)),
            None => {}
        }
    }

    pub fn absorb(&mut self, other: Self) {
        self.sums.absorb(&other.sums);
        for (model, count) in other.models {
            *self.models.entry(model).or_default() += count;
        }
        self.labels.extend(other.labels);
        self.ttft.absorb(other.ttft);
        self.tpot.absorb(other.tpot);
        self.itl.absorb(other.itl);
        self.e2e.absorb(other.e2e);
        self.lacks_latencies |= other.lacks_latencies;
    }

    /// A label that changed shows every value, since the figures mix them.
    fn merged_labels(&self) -> Labels {
        let mut values = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (name, value) in self.labels.iter().flat_map(|labels| labels.iter()) {
            values.entry(name).or_default().insert(value);
        }
        values
            .into_iter()
            .map(|(name, all)| (name.into(), Vec::from_iter(all).join(" | ")))
            .collect()
    }

    /// `None` if it would not hold with the unjudged cancels counted as misses, and does without.
    fn slo_held(&self, met: u64, missed: u64) -> Option<bool> {
        let holds_with = |missed: u64| {
            let share = ratio(met as f64, (met + missed) as f64)?;
            // The margin absorbs rounding error, so that 999 of 1,000 holds a percentile of 99.9.
            Some(share * 100.0 >= self.sums.slo_percentile? - 1e-10)
        };
        holds_with(missed)
            .filter(|held| holds_with(missed + self.sums.unjudged_cancelled) == Some(*held))
    }

    /// TTFT, TPOT, ITL and end-to-end, and the names of those that have too few samples.
    fn latencies(&mut self) -> ([Latency; 4], Vec<&'static str>) {
        if self.lacks_latencies {
            return Default::default();
        }
        let samples = [
            ("ttft_ms", self.ttft.len()),
            ("tpot_ms", self.tpot.len()),
            ("itl_ms", self.itl.len()),
            ("e2e_ms", self.e2e.len()),
        ];
        let too_few = |(field, count)| (1..SAMPLES_FOR_P99).contains(&count).then_some(field);
        (
            [self.ttft.summary(), self.tpot.summary(), self.itl.summary(), self.e2e.summary()],
            samples.into_iter().filter_map(too_few).collect(),
        )
    }

    pub fn row(&mut self, keys: Vec<(Key, Option<String>)>) -> Row {
        let ([ttft_ms, tpot_ms, itl_ms, e2e_ms], few_samples) = self.latencies();
        let (sums, requests) = (&self.sums, self.sums.requests());
        let ended = |outcome: Outcome| sums.outcomes[outcome as usize];
        let judged = |verdict: Verdict| sums.verdicts[verdict as usize];
        let (met, missed) = (judged(Verdict::Met), judged(Verdict::Missed));
        let [unstreamed_met, unstreamed_missed] = [Verdict::Met, Verdict::Missed]
            .map(|verdict| sums.unstreamed_verdicts[verdict as usize]);
        let is_main = |count: u64| count as f64 >= MAIN_MODEL_SHARE * requests as f64;
        let main_model = self.models.iter().find(|(_, count)| is_main(**count));
        let window = sums.window.map_or(0.0, |(first, last)| (last - first).as_secs_f64());
        let on_backends = sums.on_backends.as_secs_f64();
        Row {
            labels: keys.iter().any(|(key, _)| *key == Key::Backend).then(|| self.merged_labels()),
            keys,
            requests,
            ok: ended(Outcome::Ok),
            errors: ended(Outcome::Error),
            client_errors: ended(Outcome::ClientError),
            rejected: ended(Outcome::Rejected),
            cancelled: ended(Outcome::Cancelled),
            error_rate: ratio(ended(Outcome::Error) as f64, requests as f64),
            prompt_tokens: sums.prompt_tokens,
            cached_tokens: sums.cached_tokens,
            output_tokens: sums.output_tokens,
            estimated_requests: sums.estimated_requests,
            mean_prompt_tokens: ratio(sums.prompt_tokens as f64, sums.counted as f64),
            mean_output_tokens: ratio(sums.output_tokens as f64, sums.counted as f64),
            cache_hit_rate: ratio(
                sums.cached_tokens.unwrap_or(0) as f64,
                sums.cacheable_tokens as f64,
            ),
            kv_usage_peak: sums.kv_usage_peak,
            preemptions: sums.preemptions,
            output_tokens_per_s: ratio(sums.output_tokens as f64, window),
            per_user_tokens_per_s: ratio(sums.output_tokens as f64, on_backends),
            mean_concurrency: ratio(on_backends, window),
            slo_attainment: ratio(met as f64, (met + missed) as f64),
            slo_met: met,
            slo_missed: missed,
            slo_unjudged: judged(Verdict::Unjudged),
            slo_unjudged_cancelled: sums.unjudged_cancelled,
            slo_percentile: sums.slo_percentile,
            slo_held: self.slo_held(met, missed),
            few_samples,
            unstreamed_slo_attainment: ratio(
                unstreamed_met as f64,
                (unstreamed_met + unstreamed_missed) as f64,
            ),
            unstreamed_slo_met: unstreamed_met,
            unstreamed_slo_missed: unstreamed_missed,
            failed_over: sums.failed_over,
            cost: sums.priced_cost().filter(|_| sums.unpriced == 0),
            priced_cost: sums.priced_cost(),
            unpriced_requests: sums.unpriced,
            gpu_seconds: (sums.untimed == 0).then_some(sums.gpu_time.as_secs_f64()),
            gpu_share: None,
            main_model: main_model.map(|(model, _)| model.clone()),
            is_confounded: false,
            window: sums.window,
            ttft_ms,
            tpot_ms,
            itl_ms,
            e2e_ms,
        }
    }
}

pub(crate) fn ratio(amount: f64, per: f64) -> Option<f64> {
    (per > 0.0).then(|| amount / per)
}
