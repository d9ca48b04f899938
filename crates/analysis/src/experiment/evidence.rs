//! The requests of one epoch, in little memory.

use std::hash::BuildHasher;
use std::path::Path;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use foldhash::fast::FixedState;
use tailwise_core::signs::{Reading, tenant_hash};
use tailwise_core::{EngineKind, Metric, Outcome, Record, Role, Sign, Trial, Verdict};
use tailwise_store::journal::{Period, Position, Query, Reader, request_key};
use tailwise_store::state::{Epoch, InService};

use crate::{Error, Missing};

/// Past this, every other conversation is dropped, and again as often as it takes.
const MAX_OBSERVATIONS: usize = 1 << 18;

pub struct Evidence {
    pub(super) experiment: String,
    /// Its facts may be replaced with newer ones.
    pub epoch: Epoch,
    /// In the order in which they ended.
    pub(super) observations: Vec<Observation>,
    pub(super) one_in: u64,
    pub(super) missing: Vec<Missing>,
    pub(super) journals: u32,
    /// The epoch's batch requests, which count only as load.
    pub(super) batch_requests: u64,
    /// By arm.
    pub(super) work: Vec<Work>,
    /// By [`request_key`].
    pub(super) scores: HashMap<u64, f32>,
    position: Position,
    scores_position: i64,
}

/// The seconds for which requests ran on an arm's backends.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    own: f64,
    /// Those of other tenants and models.
    others: f64,
    /// The same since the epoch's last record, which may be from after its end.
    others_since: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub conversation: u64,
    /// Its [`request_key`].
    pub request: u64,
    /// A hash of its name.
    pub tenant: u32,
    pub pair: Option<u64>,
    pub arm: u8,
    /// A hash of its name.
    pub backend: u32,
    /// Its place among those that were merged.
    pub journal: u32,
    /// In seconds from the epoch's start.
    pub arrived: f64,
    pub outcome: Outcome,
    pub verdict: Verdict,
    /// It took a second attempt, or a backend outside its arm.
    pub failed_over: bool,
    /// Its arm had no room for it in time, and another model served it. It has then failed over.
    pub spilled: bool,
    pub ttft_ms: Option<f32>,
    pub tpot_ms: Option<f32>,
    pub e2e_ms: f32,
    pub running_ms: f32,
    pub queued_ms: f32,
    pub prompt_tokens: u32,
    pub cached_tokens: Option<u32>,
    pub predicted_cached_tokens: u32,
    pub output_tokens: Option<u32>,
    /// Its share of its backend's time, and what that cost.
    pub busy_seconds: Option<f32>,
    pub cost: Option<f32>,
    pub reading: Option<Reading>,
    pub agreement: Option<f32>,
    /// On its arm's backend when it was sent there.
    pub concurrency: Option<u32>,
    pub slots: Option<u32>,
}

impl Evidence {
    pub fn new(experiment: &str, epoch: Epoch) -> Self {
        let (observations, position) = (Vec::new(), Position::default());
        Self {
            experiment: experiment.into(),
            work: vec![Work::default(); epoch.arms.len()],
            journals: 1,
            batch_requests: 0,
            epoch,
            observations,
            one_in: 1,
            missing: Vec::new(),
            scores: HashMap::default(),
            position,
            scores_position: 0,
        }
    }

    /// Takes in what has been written since the last call.
    pub fn read(&mut self, data_dir: &Path) -> Result<(), Error> {
        let reader = Reader::open(data_dir)?;
        // Every record: others load the arms too, and a clock that was set back hides the start.
        let query = Query { shadows: true, ..Query::default() };
        let Some(mut records) = reader.records_after(&mut self.position, query)? else {
            *self = Self::new(&self.experiment, self.epoch.clone());
            return self.read(data_dir);
        };
        records.try_for_each(|it| it.map(|record| self.add(&record)))?;
        let scores = &mut self.scores;
        reader.scores_after(&mut self.scores_position, |request, score| {
            scores.insert(request, score as f32);
        })?;
        self.forget_others_scores();
        let period = Period { since: Some(self.epoch.start()), until: None };
        // Damage shows only to the read that meets it.
        let missing = Missing::of(reader.losses(period)?);
        if missing.len() >= self.missing.len() {
            self.missing = missing;
        }
        Ok(())
    }

    /// Batch work, and a record of another experiment, count only as load on the arms' backends.
    pub fn add(&mut self, record: &Record) {
        let trial = record.trial.as_ref().filter(|trial| *trial.experiment == self.experiment);
        let is_own = trial.is_some_and(|trial| trial.epoch == self.epoch.number);
        self.batch_requests += u64::from(is_own && record.batch);
        let seconds = running_time(record).as_secs_f64();
        match trial.filter(|_| !(is_own && record.batch)) {
            Some(trial) if trial.epoch == self.epoch.number => {
                let Some(arm) = self.arm_of(record) else { return };
                self.work[arm].own += if trial.role == Role::Diverted { 0.0 } else { seconds };
                for work in &mut self.work {
                    work.others += std::mem::take(&mut work.others_since);
                }
                let observation = self.observe(record, trial, arm);
                self.observations
                    .extend(observation.filter(|it| it.conversation % self.one_in == 0));
                self.thin_out();
            }
            None if !self.observations.is_empty() => {
                if let Some(arm) = record.backend.as_deref().and_then(|name| self.arm_with(name)) {
                    self.work[arm].others_since += seconds;
                }
            }
            _ => {}
        }
    }

    /// A client's score for the request of this record.
    pub fn add_score(&mut self, record: &Record, score: f32) {
        self.scores.insert(request_key(record), score);
    }

    /// Those of other traffic would pile up for as long as the experiment is followed. A score that
    /// comes ahead of its record just then is lost with them.
    fn forget_others_scores(&mut self) {
        if self.scores.len() > 2 * MAX_OBSERVATIONS {
            let own = |it: &Observation| Some((it.request, *self.scores.get(&it.request)?));
            self.scores = self.observations.iter().filter_map(own).collect();
        }
    }

    /// Adds another replica's requests of the same trial. Nothing more may be read after it.
    pub fn merge(&mut self, other: Self) {
        let (shift, journal) = (self.seconds_until(other.epoch.start()), self.journals);
        let shifted =
            |seen: &Observation| Observation { arrived: seen.arrived + shift, journal, ..*seen };
        self.observations.extend(other.observations.iter().map(shifted));
        self.one_in = self.one_in.max(other.one_in);
        self.observations.retain(|seen| seen.conversation % self.one_in == 0);
        self.observations.sort_by(|a, b| a.ended().total_cmp(&b.ended()));
        self.thin_out();
        for (work, others) in self.work.iter_mut().zip(other.work) {
            (work.own, work.others) = (work.own + others.own, work.others + others.others);
        }
        self.epoch.in_service = fewest(&self.epoch.in_service, &other.epoch.in_service);
        self.missing.extend(other.missing);
        self.scores.extend(other.scores);
        self.batch_requests += other.batch_requests;
        self.journals += 1;
    }

    fn thin_out(&mut self) {
        // The hashes are keyed, so their last bits are a fair draw.
        while self.observations.len() > MAX_OBSERVATIONS && self.one_in < 1 << 32 {
            self.one_in *= 2;
            self.observations.retain(|it| it.conversation % self.one_in == 0);
        }
        self.observations.truncate(MAX_OBSERVATIONS);
    }

    fn arm_of(&self, record: &Record) -> Option<usize> {
        self.epoch.arms.iter().position(|arm| Some(&*arm.name) == record.arm.as_deref())
    }

    /// A discovered backend is named `ENTRY/ADDRESS`.
    fn arm_with(&self, backend: &str) -> Option<usize> {
        let is_it = |entry: &String| {
            backend.strip_prefix(entry).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.epoch.arms.iter().position(|arm| arm.backends.iter().any(is_it))
    }

    pub(super) fn is_shadowed(&self) -> bool {
        self.epoch.arms.iter().any(|arm| arm.shadow)
    }

    pub(super) fn seconds_until(&self, time: SystemTime) -> f64 {
        let since = time.duration_since(self.epoch.start());
        since.map_or_else(|before| -before.duration().as_secs_f64(), |it| it.as_secs_f64())
    }

    fn observe(&self, record: &Record, trial: &Trial, arm: usize) -> Option<Observation> {
        let conversation = match self.is_shadowed() {
            true => trial.pair.and(record.conversation),
            // Unlike the journal's own name for it, this one is the same on every replica.
            false => trial.pair.or(record.conversation),
        };
        let request = request_key(record);
        // A copy starts when its original is sent, so both are timed from then.
        let from_dispatch = self.is_shadowed().then(|| without_queueing(record));
        let record = from_dispatch.as_ref().unwrap_or(record);
        let ms = |time: Duration| time.as_secs_f32() * 1e3;
        // A hosted API is recorded with none, as it runs on its provider's GPUs.
        let gpu_time = record.gpu_time.filter(|_| record.engine != Some(EngineKind::Hosted));
        let busy_seconds = gpu_time.map(|time| time.as_secs_f32());
        let shows_any = |it: &Reading| Sign::ALL.iter().any(|sign| it.value(*sign).is_some());
        Some(Observation {
            conversation: conversation?,
            request,
            tenant: tenant_hash(record),
            pair: trial.pair,
            arm: arm as u8,
            backend: FixedState::default().hash_one(&record.backend) as u32,
            journal: 0,
            arrived: self.seconds_until(record.arrived_at),
            outcome: record.outcome,
            verdict: record.verdict,
            failed_over: trial.role == Role::Diverted || record.attempts > 1,
            spilled: record.spilled_from.is_some(),
            ttft_ms: record.ttft.map(ms),
            tpot_ms: record.tpot.map(ms),
            e2e_ms: ms(record.e2e),
            running_ms: ms(running_time(record)),
            queued_ms: ms(record.queued),
            prompt_tokens: record.prompt_tokens.map_or(0, |count| count.tokens),
            cached_tokens: record.cached_tokens,
            predicted_cached_tokens: record.prediction.map_or(0, |guess| guess.cached_tokens),
            output_tokens: record.output_tokens.map(|count| count.tokens),
            busy_seconds,
            cost: (busy_seconds.zip(record.cost_per_hour))
                .map(|(seconds, hourly)| seconds / 3600.0 * hourly as f32),
            reading: Reading::of(record).filter(shows_any),
            agreement: record.quality.agreement.map(|share| share as f32),
            concurrency: record.concurrency.filter(|_| trial.role != Role::Diverted),
            slots: record.engine_state.slots.filter(|_| trial.role != Role::Diverted),
        })
    }
}

fn running_time(record: &Record) -> Duration {
    record.e2e.saturating_sub(record.dispatched_after.unwrap_or(record.e2e))
}

fn without_queueing(record: &Record) -> Record {
    let mut shifted = Record { queued: Duration::ZERO, ..record.clone() };
    shifted.leave_out_wait(record.queued);
    shifted
}

/// At each moment, the fewer backends of those that two replicas had in service. A backend that
/// one replica drains gets less load, and the others more.
fn fewest(own: &[InService], others: &[InService]) -> Vec<InService> {
    let at = |changes: &[InService], moment: u64| {
        let begun = changes.partition_point(|change| change.at_ms <= moment);
        changes.get(begun.saturating_sub(1)).map(|change| change.backends.clone())
    };
    let mut changes = [own, others].concat();
    changes.sort_by_key(|change| change.at_ms);
    for InService { at_ms, backends } in &mut changes {
        for seen in [own, others].into_iter().filter_map(|replica| at(replica, *at_ms)) {
            backends.iter_mut().zip(seen).for_each(|(count, seen)| *count = seen.min(*count));
        }
    }
    changes
}

impl Work {
    /// One if it has done none of its own.
    pub fn in_all_over_own(&self) -> f64 {
        if self.own > 0.0 { 1.0 + self.others / self.own } else { 1.0 }
    }
}

impl Observation {
    pub fn ended(&self) -> f64 {
        self.arrived + f64::from(self.e2e_ms) / 1e3
    }

    /// Its arm gave it a whole reply, at the first try.
    pub fn is_served(&self) -> bool {
        self.outcome == Outcome::Ok && !self.failed_over
    }

    /// By the engine's count of cache hits, or else by the gateway's prediction.
    pub fn uncached_tokens(&self) -> u32 {
        self.prompt_tokens
            .saturating_sub(self.cached_tokens.unwrap_or(self.predicted_cached_tokens))
    }

    pub fn served_tokens(&self) -> Option<f64> {
        self.output_tokens.filter(|_| self.is_served()).map(f64::from)
    }

    /// Its tokens if it met the SLO, over its share of its backend's time.
    pub fn goodput(&self) -> Option<[f64; 2]> {
        let tokens = if self.has_met()? { self.output_tokens? } else { 0 };
        Some([tokens.into(), self.busy_seconds.filter(|_| !self.failed_over)?.into()])
    }

    /// The time of a request that failed is paid for too.
    pub fn cost_of_serving(&self) -> Option<[f64; 2]> {
        Some([self.cost.filter(|_| !self.failed_over)?.into(), self.is_served().into()])
    }

    /// An error, a timeout, a 503 or a failover. `None` if it says nothing about its arm.
    pub fn has_failed(&self) -> Option<bool> {
        let is_lost = matches!(self.outcome, Outcome::Error | Outcome::Rejected);
        match (self.outcome, self.verdict) {
            (_, Verdict::Excluded) | (Outcome::Cancelled, Verdict::Unjudged) => None,
            _ => Some(is_lost || self.failed_over),
        }
    }

    /// Its client left, or an engine refused it. That is the client's doing, unless one arm has
    /// more of them than another.
    pub fn is_unanswered(&self) -> bool {
        matches!(self.outcome, Outcome::Cancelled | Outcome::ClientError)
    }

    pub fn has_met(&self) -> Option<bool> {
        match self.verdict {
            Verdict::Excluded | Verdict::Unjudged => None,
            verdict => Some(verdict == Verdict::Met && !self.failed_over),
        }
    }

    pub fn latency_ms(&self, metric: Metric) -> Option<f64> {
        let latency = match metric {
            Metric::Ttft => self.ttft_ms,
            Metric::Tpot => self.tpot_ms,
            _ => Some(self.e2e_ms),
        };
        latency.filter(|_| self.is_served()).map(f64::from)
    }
}
