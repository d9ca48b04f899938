//! The figures that add up. Rollups and reports both count with this code, so they agree.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tailwise_core::{Outcome, Record, Slo, Verdict};

/// Costs are summed as integers, so that the order of adding cannot change a bill.
const PARTS_PER_COST: f64 = 1e12;

/// The order and the types of its fields are part of the journal's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums {
    pub outcomes: [u64; Outcome::ALL.len()],
    pub verdicts: [u64; Verdict::ALL.len()],
    pub unstreamed_verdicts: [u64; Verdict::ALL.len()],
    pub unjudged_cancelled: u64,
    pub slo_percentile: Option<f64>,
    /// The SLOs that applied, in rising order, up to [`Self::MAX_TARGETS`].
    pub targets: Vec<Targets>,
    pub failed_over: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    pub estimated_requests: u64,
    /// Requests whose tokens are in the sums.
    pub counted: u64,
    /// The prompt tokens of those whose engine reported its hits.
    pub cacheable_tokens: u64,
    pub kv_usage_peak: Option<f64>,
    pub preemptions: Option<u64>,
    /// The first arrival and the last finish, from the Unix epoch.
    pub window: Option<(Duration, Duration)>,
    pub on_backends: Duration,
    cost_parts: Option<u128>,
    /// Requests that used tokens, and had no price.
    pub unpriced: u64,
    pub gpu_time: Duration,
    /// Requests that reached a backend under a release that recorded no GPU time.
    pub untimed: u64,
    /// The part of the prompt and the output tokens that backends with a `cost_per_hour` served.
    pub costed_tokens: [u64; 2],
}

/// An [`Slo`] as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Targets {
    pub ttft: Option<Duration>,
    pub ttft_per_1k_tokens: Duration,
    pub tpot: Option<Duration>,
    pub e2e: Option<Duration>,
    pub percentile: f64,
}

impl Sums {
    pub const MAX_TARGETS: usize = 8;

    pub fn requests(&self) -> u64 {
        self.outcomes.iter().sum()
    }

    /// Of the requests that had a price.
    pub fn priced_cost(&self) -> Option<f64> {
        self.cost_parts.map(|parts| parts as f64 / PARTS_PER_COST)
    }

    pub fn add(&mut self, record: &Record) {
        let state = &record.engine_state;
        combine(&mut self.kv_usage_peak, state.kv_usage, f64::max);
        combine(&mut self.preemptions, state.preemptions.map(u64::from), u64::saturating_add);
        self.outcomes[record.outcome as usize] += 1;
        self.add_verdict(record);

        let arrival = record.arrived_at.duration_since(UNIX_EPOCH).unwrap_or_default();
        combine(&mut self.window, Some((arrival, arrival.saturating_add(record.e2e))), spanning);
        if let Some(waited) = record.dispatched_after {
            self.on_backends = self.on_backends.saturating_add(record.e2e.saturating_sub(waited));
        }
        match record.gpu_time {
            Some(time) => self.gpu_time = self.gpu_time.saturating_add(time),
            None => self.untimed += u64::from(record.backend.is_some()),
        }
        let parts = record.cost.map(|cost| (cost * PARTS_PER_COST).round() as u128);
        combine(&mut self.cost_parts, parts, u128::saturating_add);
        if record.used_tokens() {
            self.add_tokens(record);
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
            let Slo { ttft, ttft_per_1k_tokens, tpot, e2e, percentile } = record.slo;
            combine(&mut self.slo_percentile, Some(percentile), f64::max);
            self.add_targets(Targets { ttft, ttft_per_1k_tokens, tpot, e2e, percentile });
        }
    }

    fn add_targets(&mut self, targets: Targets) {
        if !self.targets.contains(&targets) {
            self.targets.insert(self.targets.partition_point(|lower| *lower < targets), targets);
            self.targets.truncate(Self::MAX_TARGETS);
        }
    }

    fn add_tokens(&mut self, record: &Record) {
        let counts = [record.prompt_tokens, record.output_tokens];
        let [prompt, output] = counts.map(|count| count.map_or(0, |count| u64::from(count.tokens)));
        self.prompt_tokens += prompt;
        self.output_tokens += output;
        self.counted += 1;
        self.cacheable_tokens += record.cached_tokens.map_or(0, |_| prompt);
        combine(&mut self.cached_tokens, record.cached_tokens.map(u64::from), u64::saturating_add);
        self.estimated_requests += u64::from(counts.iter().flatten().any(|count| count.estimated));
        self.unpriced += u64::from(record.cost.is_none() && prompt + output > 0);
        if record.cost_per_hour.is_some() {
            add_each(&mut self.costed_tokens, [prompt, output]);
        }
    }

    pub fn absorb(&mut self, other: &Self) {
        add_each(&mut self.outcomes, other.outcomes);
        add_each(&mut self.verdicts, other.verdicts);
        add_each(&mut self.unstreamed_verdicts, other.unstreamed_verdicts);
        self.unjudged_cancelled += other.unjudged_cancelled;
        combine(&mut self.slo_percentile, other.slo_percentile, f64::max);
        other.targets.iter().for_each(|targets| self.add_targets(*targets));
        self.failed_over += other.failed_over;
        self.prompt_tokens += other.prompt_tokens;
        combine(&mut self.cached_tokens, other.cached_tokens, u64::saturating_add);
        self.output_tokens += other.output_tokens;
        self.estimated_requests += other.estimated_requests;
        self.counted += other.counted;
        self.cacheable_tokens += other.cacheable_tokens;
        combine(&mut self.kv_usage_peak, other.kv_usage_peak, f64::max);
        combine(&mut self.preemptions, other.preemptions, u64::saturating_add);
        combine(&mut self.window, other.window, spanning);
        self.on_backends = self.on_backends.saturating_add(other.on_backends);
        combine(&mut self.cost_parts, other.cost_parts, u128::saturating_add);
        self.unpriced += other.unpriced;
        self.gpu_time = self.gpu_time.saturating_add(other.gpu_time);
        self.untimed += other.untimed;
        add_each(&mut self.costed_tokens, other.costed_tokens);
    }
}

fn add_each<const N: usize>(counters: &mut [u64; N], more: [u64; N]) {
    counters.iter_mut().zip(more).for_each(|(counter, more)| *counter += more);
}

/// `None` stands for nothing observed, so it stays only until something is.
fn combine<T: Copy>(so_far: &mut Option<T>, more: Option<T>, both: impl Fn(T, T) -> T) {
    if let Some(more) = more {
        *so_far = Some(so_far.map_or(more, |so_far| both(so_far, more)));
    }
}

fn spanning(a: (Duration, Duration), b: (Duration, Duration)) -> (Duration, Duration) {
    (a.0.min(b.0), a.1.max(b.1))
}
