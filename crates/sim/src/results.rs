use std::ops::Range;
use std::time::{Duration, SystemTime};

use tailwise_core::{Endpoint, Outcome, Record, Slo, TokenCount, Verdict};

/// What became of one request. Its times are the true ones, whether or not it streamed.
#[derive(Clone, Debug, PartialEq)]
pub struct Fate {
    pub tenant: usize,
    pub arrived: Duration,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub cached_tokens: u32,
    pub backend: Option<usize>,
    pub outcome: Outcome,
    pub verdict: Verdict,
    pub held: Duration,
    pub predicted_ttft: Option<Duration>,
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
    pub e2e: Duration,
    pub streamed: bool,
    pub slo: Slo,
    /// Its backend counted as slowed when it was sent.
    pub backend_slowed: bool,
    pub spilled: bool,
    /// How many times it was cancelled to make way for others.
    pub preemptions: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Results {
    /// In order of arrival.
    pub fates: Vec<Fate>,
    pub warm_up: usize,
    /// For each backend, the most of the gateway's requests that it ever had.
    pub peak_in_flight: Vec<u32>,
    /// The same for each tenant.
    pub tenant_peaks: Vec<u32>,
    /// For each backend, how many requests the scheduler thought at the end that it runs at once.
    pub believed_slots: Vec<Option<u32>>,
    /// What the scheduler still counted as running or queued after the last request had ended.
    pub leaked: usize,
    /// Decisions about requests that were running or had been refused, which must be none.
    pub stray_decisions: usize,
    pub preemptions: u64,
    /// By the scenario's stopwatch: arrivals, first tokens, ends, ticks and engines' reports.
    pub scheduling_time: Duration,
    /// What the scheduler told an autoscaler when the last request arrived.
    pub backends_needed: Option<f64>,
}

impl Fate {
    /// With its true times, or with only those that a gateway would have seen.
    pub fn to_record(&self, as_seen: bool) -> Record {
        let (streamed, is_served) = (self.streamed || !as_seen, self.outcome == Outcome::Ok);
        let count = |tokens| TokenCount { tokens, estimated: false };
        let mut record = Record {
            backend: self.backend.map(|index| index.to_string().into()),
            outcome: self.outcome,
            streamed,
            dispatched_after: self.backend.map(|_| self.held),
            ttft: self.ttft.filter(|_| streamed),
            tpot: self.tpot.filter(|_| streamed),
            e2e: self.e2e,
            prompt_tokens: Some(count(self.prompt_tokens)),
            cached_tokens: is_served.then_some(self.cached_tokens),
            output_tokens: is_served.then(|| count(self.output_tokens)),
            ..Record::new(
                "".into(),
                SystemTime::UNIX_EPOCH + self.arrived,
                Endpoint::Chat,
                self.slo,
            )
        };
        record.verdict = self.slo.judge(&record);
        record
    }
}

impl Results {
    /// The scored requests, as a journal would have them.
    pub fn records(&self) -> Vec<Record> {
        self.scored().iter().map(|fate| fate.to_record(true)).collect()
    }

    pub fn scored(&self) -> &[Fate] {
        self.fates.get(self.warm_up..).unwrap_or_default()
    }

    /// One tenant's scored requests.
    pub fn of_tenant(&self, tenant: usize) -> Self {
        let fates = self.scored().iter().filter(|fate| fate.tenant == tenant).cloned().collect();
        Self { fates, warm_up: 0, ..self.clone() }
    }

    /// The requests that arrived in a period.
    pub fn during(&self, period: Range<Duration>) -> Self {
        let fates = self.fates.iter().filter(|fate| period.contains(&fate.arrived));
        Self { fates: fates.cloned().collect(), warm_up: 0, ..self.clone() }
    }

    /// The requests that were served in a period, for each second of it.
    pub fn throughput(&self, period: Range<Duration>) -> f64 {
        let served = self.fates.iter().filter(|fate| fate.outcome == Outcome::Ok);
        let count = served.filter(|fate| period.contains(&(fate.arrived + fate.e2e))).count();
        count as f64 / (period.end - period.start).as_secs_f64()
    }

    /// The time within which this `share` of the scored requests had their first token, or ended.
    pub fn ttft_quantile(&self, share: f64) -> Duration {
        let mut waits: Vec<_> = self.scored().iter().map(|it| it.ttft.unwrap_or(it.e2e)).collect();
        waits.sort_unstable();
        let rank = (waits.len() as f64 * share).ceil() as usize;
        waits.get(rank.saturating_sub(1)).copied().unwrap_or_default()
    }

    pub fn attainment(&self) -> f64 {
        let met = self.count(Verdict::Met);
        met / (met + self.count(Verdict::Missed)).max(1.0)
    }

    /// Requests inside the SLO for each second of arrivals.
    pub fn goodput(&self) -> f64 {
        match self.scored() {
            [first, .., last] => {
                self.count(Verdict::Met) / (last.arrived - first.arrived).as_secs_f64()
            }
            _ => 0.0,
        }
    }

    pub fn cache_hit_rate(&self) -> f64 {
        let served = || self.scored().iter().filter(|fate| fate.outcome == Outcome::Ok);
        let cached: f64 = served().map(|fate| f64::from(fate.cached_tokens)).sum();
        cached / served().map(|fate| f64::from(fate.prompt_tokens)).sum::<f64>().max(1.0)
    }

    fn count(&self, verdict: Verdict) -> f64 {
        self.scored().iter().filter(|fate| fate.verdict == verdict).count() as f64
    }
}
