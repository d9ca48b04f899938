//! The requests of one epoch, in little memory.

use std::path::Path;
use std::time::{Duration, SystemTime};

use tailwise_core::{Metric, Outcome, Record, Role, Verdict};
use tailwise_store::journal::{Period, Position, Query, Reader};
use tailwise_store::state::Epoch;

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
    position: Position,
}

#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub conversation: u64,
    pub pair: Option<u64>,
    pub arm: u8,
    /// In seconds from the epoch's start.
    pub arrived: f32,
    pub outcome: Outcome,
    pub verdict: Verdict,
    /// It took a second attempt, or another arm's backend.
    pub failed_over: bool,
    pub ttft_ms: Option<f32>,
    pub tpot_ms: Option<f32>,
    pub e2e_ms: f32,
    pub running_ms: f32,
    pub prompt_tokens: u32,
    pub cached_tokens: Option<u32>,
    pub output_tokens: u32,
    /// On its arm's backend when it was sent there.
    pub concurrency: Option<u32>,
}

impl Evidence {
    pub fn new(experiment: &str, epoch: Epoch) -> Self {
        let (observations, position) = (Vec::new(), Position::default());
        Self {
            experiment: experiment.into(),
            epoch,
            observations,
            one_in: 1,
            missing: Vec::new(),
            position,
        }
    }

    /// Takes in what has been written since the last call.
    pub fn read(&mut self, data_dir: &Path) -> Result<(), Error> {
        let reader = Reader::open(data_dir)?;
        // By its number and not its start, which a clock that was set back would put too late.
        let query = Query { epoch: Some(self.epoch.number), shadows: true, ..Query::default() };
        let Some(mut records) = reader.records_after(&mut self.position, query)? else {
            *self = Self::new(&self.experiment, self.epoch.clone());
            return self.read(data_dir);
        };
        records.try_for_each(|it| it.map(|record| self.add(&record)))?;
        let period = Period { since: Some(self.epoch.start()), until: None };
        // Damage shows only to the read that meets it.
        let missing = Missing::of(reader.losses(period)?);
        if missing.len() >= self.missing.len() {
            self.missing = missing;
        }
        Ok(())
    }

    /// Records of other experiments and epochs are passed over.
    pub fn add(&mut self, record: &Record) {
        let observation = self.observe(record);
        self.observations.extend(observation.filter(|it| it.conversation % self.one_in == 0));
        // The hashes are keyed, so their last bits are a fair draw.
        while self.observations.len() > MAX_OBSERVATIONS && self.one_in < 1 << 32 {
            self.one_in *= 2;
            self.observations.retain(|it| it.conversation % self.one_in == 0);
        }
        self.observations.truncate(MAX_OBSERVATIONS);
    }

    pub(super) fn is_shadowed(&self) -> bool {
        self.epoch.arms.iter().any(|arm| arm.shadow)
    }

    pub(super) fn seconds_until(&self, time: SystemTime) -> f32 {
        let since = time.duration_since(self.epoch.start());
        since.map_or_else(|before| -before.duration().as_secs_f32(), |it| it.as_secs_f32())
    }

    fn observe(&self, record: &Record) -> Option<Observation> {
        let trial = record.trial.as_ref()?;
        let is_ours = *trial.experiment == self.experiment && trial.epoch == self.epoch.number;
        if !is_ours || (self.is_shadowed() && trial.pair.is_none()) {
            return None;
        }
        let arm = self.epoch.arms.iter().position(|it| Some(&*it.name) == record.arm.as_deref())?;
        // A copy starts when its original is sent, so both are timed from then.
        let from_dispatch = self.is_shadowed().then(|| without_queueing(record));
        let record = from_dispatch.as_ref().unwrap_or(record);
        let ms = |time: Duration| time.as_secs_f32() * 1e3;
        Some(Observation {
            conversation: record.conversation?,
            pair: trial.pair,
            arm: arm as u8,
            arrived: self.seconds_until(record.arrived_at),
            outcome: record.outcome,
            verdict: record.verdict,
            failed_over: trial.role == Role::Diverted || record.attempts > 1,
            ttft_ms: record.ttft.map(ms),
            tpot_ms: record.tpot.map(ms),
            e2e_ms: ms(record.e2e),
            running_ms: ms(record
                .e2e
                .saturating_sub(record.dispatched_after.unwrap_or(record.e2e))),
            prompt_tokens: record.prompt_tokens.map_or(0, |count| count.tokens),
            cached_tokens: record.cached_tokens,
            output_tokens: record.output_tokens.map_or(0, |count| count.tokens),
            concurrency: record.concurrency.filter(|_| trial.role != Role::Diverted),
        })
    }
}

fn without_queueing(record: &Record) -> Record {
    let less = |time: Duration| time.saturating_sub(record.queued);
    let (ttft, dispatched_after) = (record.ttft.map(less), record.dispatched_after.map(less));
    let record = Record { ttft, dispatched_after, e2e: less(record.e2e), ..record.clone() };
    Record { verdict: record.slo.judge(&record), ..record }
}

impl Observation {
    /// Its arm gave it a whole reply, at the first try.
    pub fn is_served(&self) -> bool {
        self.outcome == Outcome::Ok && !self.failed_over
    }

    /// An error, a timeout, a 503 or a failover. `None` if it says nothing about its arm.
    pub fn has_failed(&self) -> Option<bool> {
        let is_lost = matches!(self.outcome, Outcome::Error | Outcome::Rejected);
        (self.verdict != Verdict::Excluded).then_some(is_lost || self.failed_over)
    }

    /// Its client left, or an engine refused it. That is the client's doing, unless one arm has
    /// more of them than another.
    pub fn is_unanswered(&self) -> bool {
        matches!(self.outcome, Outcome::Cancelled | Outcome::ClientError)
    }

    pub fn has_met(&self) -> Option<bool> {
        match self.verdict {
            Verdict::Excluded => None,
            _ if self.failed_over => Some(false),
            Verdict::Unjudged => None,
            verdict => Some(verdict == Verdict::Met),
        }
    }

    pub fn latency_ms(&self, metric: Metric) -> Option<f64> {
        let latency = match metric {
            Metric::Ttft => self.ttft_ms,
            Metric::Tpot => self.tpot_ms,
            Metric::E2e | Metric::SloAttainment => Some(self.e2e_ms),
        };
        latency.filter(|_| self.is_served()).map(f64::from)
    }
}
