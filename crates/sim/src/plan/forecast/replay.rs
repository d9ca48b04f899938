//! The recorded traffic, run on fitted backends.

use std::time::Duration;

use tailwise_core::{Outcome, Record, Slo, Verdict};
use tailwise_emulator::InvalidProfile;
use tailwise_workload::{Call, Recording, Trace};

use super::History;
use super::candidate::{Beyond, Candidate};
use crate::plan::fit::uncached_tokens;
use crate::{Fate, Scenario, capacity};

/// A longer silence is cut to this, so that rates are those of the time in use.
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// In thin traffic it is cut to this many median gaps, or else the arrivals would become regular.
const LONGEST_GAP_IN_MEDIANS: u32 = 10;
/// To find a capacity, fewer requests are repeated up to this many: several times what a large
/// engine runs at once, so that a queue has to form.
const SUSTAINED_REQUESTS: usize = 2000;

pub(super) struct Replay {
    pub trace: Trace,
    /// With no fleet yet.
    template: Scenario,
    /// The journal has prefixes only in coarse blocks, so a replay misses the cache where the
    /// engines hit it. Prefill is sped up by this much to make up for that.
    prefill_speedup: f64,
}

impl Replay {
    /// It also closes the long silences in the records, which must be in order of arrival.
    pub fn new(
        history: &mut History,
        fleet: &[&Candidate],
        slo: Slo,
    ) -> Result<Self, InvalidProfile> {
        close_silences(&mut history.records);
        let records = &history.records;
        let streams = records.iter().filter(|record| record.streamed).count();
        let mut template = Scenario {
            on_overload: history.on_overload,
            streaming: streams as f64 / records.len() as f64,
            ..Scenario::new(Vec::new())
        };
        template.rules.policy = history.policy;
        template.warm_up = template.warm_up.min(records.len() / 10);
        let trace = trace_of(records);
        // Real engines serve a prompt that fits, and end its reply at the context.
        template.reply_room = trace.calls.iter().map(|call| call.output_tokens).max().unwrap_or(0);
        let mut replay = Self { trace, template, prefill_speedup: 1.0 };

        let fates = replay.scenario(fleet, slo, Beyond::Concurrency).run(&replay.trace)?.fates;
        let prefilled = |record: &Record| {
            uncached_tokens(record).filter(|_| record.outcome == Outcome::Ok).map(f64::from)
        };
        let pairs = records
            .iter()
            .zip(&fates)
            .filter(|(real, _)| real.spilled_from.is_none())
            .filter_map(|(real, fate)| prefilled(real).zip(prefilled(&fate.to_record(true))));
        let (real, replayed) =
            pairs.fold((1.0, 1.0), |sums, pair| (sums.0 + pair.0, sums.1 + pair.1));
        replay.prefill_speedup = (replayed / real).clamp(0.1, 10.0);
        Ok(replay)
    }

    /// The same, for some of its records.
    pub fn of_only(&self, records: &[Record]) -> Self {
        let warm_up = self.template.warm_up.min(records.len() / 10);
        let template = Scenario { warm_up, ..self.template.clone() };
        Self { trace: trace_of(records), template, prefill_speedup: self.prefill_speedup }
    }

    pub fn warm_up(&self) -> usize {
        self.template.warm_up
    }

    pub fn scenario(&self, fleet: &[&Candidate], slo: Slo, beyond: Beyond) -> Scenario {
        let mut scenario = self.template.clone();
        scenario.rules.slo = slo;
        for backend in fleet {
            let mut profile = backend.profile(&self.trace, beyond);
            profile.prefill_tokens_per_s *= self.prefill_speedup;
            scenario.fleet.push(profile);
            scenario.delays.push(backend.fitted.delay);
        }
        scenario
    }

    /// The scored requests. One that is too long for every backend has missed the SLO.
    pub fn records(
        &self,
        scenario: &Scenario,
        rate: f64,
        as_seen: bool,
    ) -> Result<Vec<Record>, InvalidProfile> {
        let record = |fate: &Fate| match fate.to_record(as_seen) {
            record if is_refused(&record) => Record { verdict: Verdict::Missed, ..record },
            record => record,
        };
        Ok(scenario.run(&self.trace.at_rate(rate))?.scored().iter().map(record).collect())
    }

    /// The highest rate, in requests a second, at which the SLO holds and no queue builds up.
    /// The search starts at `guess`.
    pub fn capacity(&self, scenario: &Scenario, guess: f64) -> Result<f64, InvalidProfile> {
        let records = self.records(scenario, self.trace.rate(), false)?;
        let refused = records.iter().filter(|record| is_refused(record)).count() as f64;
        let percentile = scenario.rules.slo.percentile / (1.0 - refused / records.len() as f64);
        if percentile > 100.0 {
            return Ok(0.0);
        }
        let mut scenario = scenario.clone();
        scenario.rules.slo.percentile = percentile;
        let trace = self.sustained();
        let mut rate = capacity(&scenario, &self.trace, guess)?;
        if rate > 0.0 && trace.calls.len() > self.trace.calls.len() {
            rate = capacity(&scenario, &trace, rate)?;
        }
        if rate == 0.0 {
            return Ok(rate);
        }
        // A loose SLO also holds while a queue grows, for as long as a replay lasts.
        let fates = scenario.run(&trace.at_rate(rate))?.fates;
        let started = fates.iter().map(|fate| fate.arrived + fate.ttft.unwrap_or_default()).max();
        Ok(rate.min(fates.len() as f64 / started.unwrap_or_default().as_secs_f64()))
    }

    /// Each repeat has prefixes of its own, so that it does not find an earlier one's cached.
    fn sustained(&self) -> Trace {
        let calls = &self.trace.calls;
        let period = Duration::from_secs_f64((calls.len() + 1) as f64 / self.trace.rate());
        let repeat = |nth: u32| {
            calls.iter().map(move |call| Call {
                at: call.at + period * nth,
                block_ids: call.block_ids.iter().map(|id| id ^ u64::from(nth)).collect(),
                ..*call
            })
        };
        let repeats = SUSTAINED_REQUESTS.div_ceil(calls.len()) as u32;
        Trace { calls: (0..repeats).flat_map(repeat).collect(), ..self.trace }
    }
}

fn trace_of(records: &[Record]) -> Trace {
    let mut recording = Recording::default();
    records.iter().for_each(|record| recording.add(record));
    recording.into_trace()
}

fn close_silences(records: &mut [Record]) {
    let gap = |[earlier, later]: &[Record; 2]| later.arrived_at.duration_since(earlier.arrived_at);
    let gaps: Vec<_> = records.array_windows().map(|pair| gap(pair).unwrap_or_default()).collect();
    let mut sorted = gaps.clone();
    sorted.sort();
    let median = sorted.get(sorted.len() / 2).copied().unwrap_or_default();
    let (longest, mut cut) = (LONGEST_GAP.max(median * LONGEST_GAP_IN_MEDIANS), Duration::ZERO);
    for (record, gap) in records.iter_mut().skip(1).zip(gaps) {
        cut += gap.saturating_sub(longest);
        record.arrived_at -= cut;
    }
}

/// The recorded requests were all valid, so in a replay only their length gets them refused.
pub(super) fn is_refused(record: &Record) -> bool {
    record.outcome == Outcome::ClientError
}
