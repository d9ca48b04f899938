use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tailwise_core::{Labels, Outcome, Record, Verdict};

use crate::latency::{PooledGaps, Samples};
use crate::{Key, Row};

/// One sample in this many lies above a P99.
const SAMPLES_FOR_P99: u64 = 100;

/// A model with this share of a group's requests accounts for its figures.
const MAIN_MODEL_SHARE: f64 = 0.9;

/// The running sums behind a [`Row`].
#[derive(Default)]
pub struct Tally {
    labels: BTreeSet<Arc<Labels>>,
    last_labels: Option<Arc<Labels>>,
    outcomes: [u64; Outcome::ALL.len()],
    verdicts: [u64; Verdict::ALL.len()],
    unstreamed_verdicts: [u64; Verdict::ALL.len()],
    unjudged_cancelled: u64,
    slo_percentile: Option<f64>,
    failed_over: u64,
    /// Requests by model. Only served models are recorded, which bounds its size.
    models: BTreeMap<Arc<str>, u64>,
    prompt_tokens: u64,
    cached_tokens: Option<u64>,
    output_tokens: u64,
    estimated_requests: u64,
    /// Requests whose tokens are in the sums.
    counted: u64,
    /// The prompt tokens of those whose engine reported its hits.
    cacheable_tokens: u64,
    kv_usage_peak: Option<f64>,
    preemptions: Option<u64>,
    /// The first arrival and the last finish, from the Unix epoch.
    window: Option<(Duration, Duration)>,
    on_backends: Duration,
    ttft: Samples,
    tpot: Samples,
    itl: PooledGaps,
    e2e: Samples,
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

    pub fn is_empty(&self) -> bool {
        self.requests() + self.failed_over == 0
    }

    fn requests(&self) -> u64 {
        self.outcomes.iter().sum()
    }

    pub fn add(&mut self, record: &Record) {
        let is_last = |labels: &Arc<_>| {
            self.last_labels.as_ref().is_some_and(|last| Arc::ptr_eq(last, labels))
        };
        if let Some(labels) = record.labels.as_ref().filter(|labels| !is_last(labels)) {
            self.labels.insert(labels.clone());
            self.last_labels = Some(labels.clone());
        }
        combine(&mut self.kv_usage_peak, record.engine_state.kv_usage, f64::max);
        combine(
            &mut self.preemptions,
            record.engine_state.preemptions.map(u64::from),
            u64::saturating_add,
        );
        self.outcomes[record.outcome as usize] += 1;
        self.add_verdict(record);
        match record.model.as_ref().map(|model| (model, self.models.get_mut(model))) {
            Some((_, Some(count))) => *count += 1,
            Some((model, None)) => drop(self.models.insert(model.clone(), 1)),
            None => {}
        }

        let arrival = record.arrived_at.duration_since(UNIX_EPOCH).unwrap_or_default();
        combine(&mut self.window, Some((arrival, arrival.saturating_add(record.e2e))), spanning);
        if let Some(waited) = record.dispatched_after {
            self.on_backends = self.on_backends.saturating_add(record.e2e.saturating_sub(waited));
        }

        if record.used_tokens() {
            self.add_tokens(record);
        }
        if record.outcome == Outcome::Ok {
            self.ttft.add(record.ttft);
            self.tpot.add(record.tpot);
            self.itl.add(&record.gaps);
            self.e2e.add(Some(record.e2e));
        }
    }

    pub fn add_failed_attempt(&mut self, record: &Record) {
        self.failed_over += 1;
        self.add_verdict(record);
    }

    fn add_verdict(&mut self, record: &Record) {
        self.verdicts[record.verdict as usize] += 1;
        self.unstreamed_verdicts[record.verdict as usize] += u64::from(!record.streamed);
        let may_have_missed =
            (record.outcome, record.verdict) == (Outcome::Cancelled, Verdict::Unjudged);
        self.unjudged_cancelled += u64::from(may_have_missed);
        if may_have_missed || matches!(record.verdict, Verdict::Met | Verdict::Missed) {
            combine(&mut self.slo_percentile, Some(record.slo.percentile), f64::max);
        }
    }

    fn add_tokens(&mut self, record: &Record) {
        let counts = [record.prompt_tokens, record.output_tokens];
        let [prompt, output] = counts.map(|count| count.map_or(0, |count| count.tokens));
        self.prompt_tokens += u64::from(prompt);
        self.output_tokens += u64::from(output);
        self.counted += 1;
        self.cacheable_tokens += record.cached_tokens.map_or(0, |_| prompt.into());
        combine(&mut self.cached_tokens, record.cached_tokens.map(u64::from), u64::saturating_add);
        self.estimated_requests += u64::from(counts.iter().flatten().any(|count| count.estimated));
    }

    pub fn absorb(&mut self, other: Self) {
        let counters = self.outcomes.iter_mut().zip(other.outcomes);
        let counters = counters.chain(self.verdicts.iter_mut().zip(other.verdicts));
        for (counter, more) in
            counters.chain(self.unstreamed_verdicts.iter_mut().zip(other.unstreamed_verdicts))
        {
            *counter += more;
        }
        self.failed_over += other.failed_over;
        self.unjudged_cancelled += other.unjudged_cancelled;
        for (model, count) in other.models {
            *self.models.entry(model).or_default() += count;
        }
        combine(&mut self.slo_percentile, other.slo_percentile, f64::max);
        self.prompt_tokens += other.prompt_tokens;
        combine(&mut self.cached_tokens, other.cached_tokens, u64::saturating_add);
        self.output_tokens += other.output_tokens;
        self.estimated_requests += other.estimated_requests;
        self.counted += other.counted;
        self.cacheable_tokens += other.cacheable_tokens;
        self.labels.extend(other.labels);
        combine(&mut self.kv_usage_peak, other.kv_usage_peak, f64::max);
        combine(&mut self.preemptions, other.preemptions, u64::saturating_add);
        combine(&mut self.window, other.window, spanning);
        self.on_backends = self.on_backends.saturating_add(other.on_backends);
        self.ttft.absorb(other.ttft);
        self.tpot.absorb(other.tpot);
        self.itl.absorb(other.itl);
        self.e2e.absorb(other.e2e);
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
            Some(share * 100.0 >= self.slo_percentile? - 1e-10)
        };
        holds_with(missed)
            .filter(|held| holds_with(missed + self.unjudged_cancelled) == Some(*held))
    }

    pub fn row(&mut self, keys: Vec<(Key, Option<String>)>) -> Row {
        let ended = |outcome: Outcome| self.outcomes[outcome as usize];
        let judged = |verdict: Verdict| self.verdicts[verdict as usize];
        let (met, missed) = (judged(Verdict::Met), judged(Verdict::Missed));
        let attainment = ratio(met as f64, (met + missed) as f64);
        let [unstreamed_met, unstreamed_missed] = [Verdict::Met, Verdict::Missed]
            .map(|verdict| self.unstreamed_verdicts[verdict as usize]);
        let is_main = |count: u64| count as f64 >= MAIN_MODEL_SHARE * self.requests() as f64;
        let main_model = self.models.iter().find(|(_, count)| is_main(**count));
        let window = self.window.map_or(0.0, |(first, last)| (last - first).as_secs_f64());
        let on_backends = self.on_backends.as_secs_f64();
        let samples = [
            ("ttft_ms", self.ttft.len()),
            ("tpot_ms", self.tpot.len()),
            ("itl_ms", self.itl.len()),
            ("e2e_ms", self.e2e.len()),
        ];
        let too_few = |(field, count)| (1..SAMPLES_FOR_P99).contains(&count).then_some(field);
        Row {
            labels: keys.iter().any(|(key, _)| *key == Key::Backend).then(|| self.merged_labels()),
            keys,
            requests: self.requests(),
            ok: ended(Outcome::Ok),
            errors: ended(Outcome::Error),
            client_errors: ended(Outcome::ClientError),
            rejected: ended(Outcome::Rejected),
            cancelled: ended(Outcome::Cancelled),
            error_rate: ratio(ended(Outcome::Error) as f64, self.requests() as f64),
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            output_tokens: self.output_tokens,
            estimated_requests: self.estimated_requests,
            mean_prompt_tokens: ratio(self.prompt_tokens as f64, self.counted as f64),
            mean_output_tokens: ratio(self.output_tokens as f64, self.counted as f64),
            cache_hit_rate: ratio(
                self.cached_tokens.unwrap_or(0) as f64,
                self.cacheable_tokens as f64,
            ),
            kv_usage_peak: self.kv_usage_peak,
            preemptions: self.preemptions,
            output_tokens_per_s: ratio(self.output_tokens as f64, window),
            per_user_tokens_per_s: ratio(self.output_tokens as f64, on_backends),
            mean_concurrency: ratio(on_backends, window),
            slo_attainment: attainment,
            slo_met: met,
            slo_missed: missed,
            slo_unjudged: judged(Verdict::Unjudged),
            slo_unjudged_cancelled: self.unjudged_cancelled,
            slo_percentile: self.slo_percentile,
            slo_held: self.slo_held(met, missed),
            few_samples: samples.into_iter().filter_map(too_few).collect(),
            unstreamed_slo_attainment: ratio(
                unstreamed_met as f64,
                (unstreamed_met + unstreamed_missed) as f64,
            ),
            unstreamed_slo_met: unstreamed_met,
            unstreamed_slo_missed: unstreamed_missed,
            failed_over: self.failed_over,
            main_model: main_model.map(|(model, _)| model.clone()),
            is_confounded: false,
            window: self.window,
            ttft_ms: self.ttft.summary(),
            tpot_ms: self.tpot.summary(),
            itl_ms: self.itl.summary(),
            e2e_ms: self.e2e.summary(),
        }
    }
}

/// `None` stands for nothing observed, so it stays only until something is.
fn combine<T: Copy>(so_far: &mut Option<T>, more: Option<T>, both: impl Fn(T, T) -> T) {
    *so_far = so_far.iter().copied().chain(more).reduce(both);
}

fn spanning(a: (Duration, Duration), b: (Duration, Duration)) -> (Duration, Duration) {
    (a.0.min(b.0), a.1.max(b.1))
}

fn ratio(amount: f64, per: f64) -> Option<f64> {
    (per > 0.0).then(|| amount / per)
}
