//! What-if: recorded traffic, replayed on backends that are fitted to their records.

mod candidate;
mod page;
mod replay;

use std::collections::BTreeMap;

use anyhow::ensure;
use serde::Serialize;
use tailwise_analysis::{Key, Report, Row};
use tailwise_core::{OnOverload, Policy, Record, Slo};
use tailwise_workload::Recording;

use super::{Fitted, Fleet, SUPPORTED_SHARE, sweep};
use crate::ceiling::{ceiling, depends_on_order};
use candidate::{Beyond, Candidate, Candidates};
use replay::{Replay, is_refused};

const LEAST_REQUESTS: usize = 50;
/// A replay that misses the recorded attainment by more, or the median end-to-end time by a larger
/// share, supports no forecast.
const WORST_ATTAINMENT_ERROR: f64 = 0.15;
const WORST_E2E_ERROR: f64 = 0.5;

pub struct History {
    /// One model's, with their prefix hashes.
    pub records: Vec<Record>,
    /// The user has named the backends, so none is taken to have left.
    pub is_fleet_named: bool,
    /// From benchmarks: backends that can be added.
    pub measured: Vec<Record>,
    pub policy: Policy,
    pub on_overload: OnOverload,
}

pub struct Change {
    pub scale: f64,
    /// How many more of each.
    pub add: Vec<(String, usize)>,
    pub remove: Vec<String>,
    /// Of some backends, in tokens.
    pub contexts: BTreeMap<String, u32>,
    pub slo: Slo,
}

#[derive(Serialize)]
pub struct Forecast {
    backends: Vec<Backend>,
    /// Requests a second, as are the next four.
    recorded_rate: f64,
    pub rate: f64,
    /// `None` here and below is a figure that the records do not support.
    pub capacity: Option<f64>,
    pub capacity_at_least: Option<f64>,
    /// What no router could beat, if the traffic had no bursts. It is given with `capacity`.
    pub ceiling: Option<f64>,
    pub holds: Option<bool>,
    recorded: Row,
    /// The recorded traffic on the recorded fleet, simulated.
    replayed: Row,
    /// Its `client_errors` are the requests that are too long for every backend.
    pub forecast: Option<Row>,
    /// Replayed over recorded, less one.
    pub errors: BTreeMap<&'static str, Option<f64>>,
    /// Why a figure is not given, and what would settle it.
    pub withheld: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
struct Backend {
    name: String,
    count: usize,
    delay_ms: f64,
    prefill_tokens_per_s: f64,
    step_ms: f64,
    per_sequence_ms: f64,
    per_1k_context_ms: f64,
    slots: u32,
    kv_tokens: u32,
    context: Option<u32>,
    fit_error: f64,
}

type Figure = (&'static str, &'static str, fn(&Row) -> Option<f64>);

const COMPARED: [Figure; 6] = [
    ("slo_attainment", "SLO attainment", |row| row.slo_attainment),
    ("ttft_p50", "median TTFT", |row| row.ttft_ms.p50),
    ("ttft_p99", "P99 TTFT", |row| row.ttft_ms.p99),
    ("tpot_p50", "median TPOT", |row| row.tpot_ms.p50),
    ("e2e_p50", "median end-to-end", |row| row.e2e_ms.p50),
    ("mean_concurrency", "concurrency", |row| row.mean_concurrency),
];

impl History {
    pub fn forecast(mut self, change: &Change) -> anyhow::Result<Forecast> {
        ensure!(change.slo.has_target(), "the traffic had no latency target; give one with --slo");
        ensure!((1e-3..=1e3).contains(&change.scale), "--scale must be from 0.001 to 1000");
        self.records.retain(Recording::wants);
        let is_served_here = |record: &&Record| !record.batch && record.spilled_from.is_none();
        let count = self.records.iter().filter(is_served_here).count();
        ensure!(
            count >= LEAST_REQUESTS,
            "a forecast needs {LEAST_REQUESTS} recorded requests that are neither spilled nor \
             batch work, and there are {count}"
        );
        self.records.sort_by_key(|record| record.arrived_at);
        let fleet = if self.is_fleet_named { Fleet::of_all } else { Fleet::of_present };
        let (fleet, measured) = (fleet(&self.records)?, Fleet::of_all(&self.measured)?);
        let candidates = Candidates::new(&fleet, &measured, change)?;
        let (before, after) = (Vec::from_iter(&candidates.recorded), candidates.changed(change)?);
        // Batch work has shown the backends' speed, but it gives way and so needs no capacity.
        self.records.retain(|record| !record.batch);
        let recorded_slo = self.records[self.records.len() - 1].slo;
        let replay = Replay::new(&mut self, &before, recorded_slo)?;
        let recorded_rate = replay.trace.rate();

        // The replay is compared with what the gateway saw; the forecast is judged on true times.
        // The backends never saw what spilled, so that is only in the forecast.
        let stayed: Vec<_> = self.records.iter().filter(is_served_here).cloned().collect();
        let check = replay.of_only(&stayed);
        let as_recorded = check.scenario(&before, recorded_slo, Beyond::Concurrency);
        let recorded = row("recorded", &stayed[check.warm_up()..])?;
        let replayed = row("replayed", &check.records(&as_recorded, check.trace.rate(), true)?)?;
        let error = |pick: fn(&Row) -> Option<f64>| {
            Some(pick(&replayed)? / pick(&recorded).filter(|figure| *figure > 0.0)? - 1.0)
        };
        let mut forecast = Forecast {
            backends: distinct(&after).map(|backend| describe(backend, &after)).collect(),
            recorded_rate,
            rate: recorded_rate * change.scale,
            capacity: None,
            capacity_at_least: None,
            ceiling: None,
            holds: None,
            errors: COMPARED.map(|(field, _, pick)| (field, error(pick))).into(),
            forecast: None,
            recorded,
            replayed,
            withheld: Vec::new(),
            notes: fleet.notes,
        };
        if let spilled @ 1.. = self.records.len() - count {
            forecast.notes.push(format!(
                "{spilled} requests spilled. The forecast is of serving them too, with no spill; \
                 the recorded and replayed rows are without them."
            ));
        }
        if !forecast.replays_well() {
            forecast.withheld.push(
                "The replay is too far from the record. With --since, pick a period with no \
                 failures, outside traffic or change of the fleet; and check --policy."
                    .into(),
            );
            return Ok(forecast);
        }
        for backend in distinct(&after).filter(|backend| backend.fitted.is_too_fast) {
            let Fitted { name, peak_concurrency, .. } = &backend.fitted;
            forecast.withheld.push(format!(
                "{name} was slower at some loads than any engine that fits it. With --since, pick \
                 a period with no failures or outside traffic; or run {}, and give that file to \
                 --bench.",
                sweep::command(name, &self.records, change.slo, *peak_concurrency)
            ));
        }
        if !forecast.withheld.is_empty() {
            return Ok(forecast);
        }
        forecast.decide(&replay, &after, change.slo, candidates.unfitted.is_empty())?;
        if forecast.capacity.is_none() || forecast.forecast.is_none() {
            let sweep = |name: &str, seen| sweep::command(name, &self.records, change.slo, seen);
            forecast.withheld = doubts(&replay, &after, &candidates.unfitted, sweep);
        }
        Ok(forecast)
    }
}

impl Forecast {
    fn replays_well(&self) -> bool {
        let attainments = self.replayed.slo_attainment.zip(self.recorded.slo_attainment);
        attainments.is_none_or(|(replayed, recorded)| {
            (replayed - recorded).abs() <= WORST_ATTAINMENT_ERROR
        }) && self.errors["e2e_p50"].is_none_or(|error| error.abs() <= WORST_E2E_ERROR)
    }

    /// Gives the figures that do not depend on what backends do beyond their records.
    fn decide(
        &mut self,
        replay: &Replay,
        fleet: &[&Candidate],
        slo: Slo,
        is_whole: bool,
    ) -> anyhow::Result<()> {
        let scenario = |beyond| replay.scenario(fleet, slo, beyond);
        let (cautious, hopeful) = (scenario(Beyond::Nothing), scenario(Beyond::Context));
        let least = replay.capacity(&cautious, 2.0 * self.recorded_rate)?;
        let most = if hopeful.fleet == cautious.fleet {
            least
        } else {
            replay.capacity(&hopeful, least.max(self.recorded_rate))?
        };
        self.capacity_at_least = Some(least);
        self.capacity = (is_whole && least >= SUPPORTED_SHARE * most).then_some(least.max(most));
        // A replay that ends with work undone can come out slightly over a steady state's ceiling.
        self.ceiling = self
            .capacity
            .filter(|capacity| *capacity > 0.0 && !depends_on_order(&hopeful.fleet, &replay.trace))
            .and_then(|capacity| Some(ceiling(&hopeful.fleet, slo, &replay.trace)?.max(capacity)));

        let run = |beyond| replay.records(&scenario(beyond), self.rate, false);
        let records = run(Beyond::Concurrency)?;
        let figures = row("forecast", &records)?;
        let is_held = figures.slo_held == Some(true);
        let best = run(Beyond::FreeBatching)?;
        let refused =
            |records: &[Record]| records.iter().filter(|record| is_refused(record)).count();
        let fails_at_best = is_whole && row("", &best)?.slo_held == Some(false);
        self.holds = match self.capacity {
            Some(capacity) => Some(self.rate <= capacity && is_held),
            None if self.rate <= least && is_held => Some(true),
            None => fails_at_best.then_some(false),
        };
        let is_within_records = self.capacity.is_some() || self.rate <= least;
        self.forecast =
            (is_within_records && refused(&records) == refused(&best)).then_some(figures);
        Ok(())
    }
}

fn row(name: &str, records: &[Record]) -> anyhow::Result<Row> {
    let total = Report::from_records(records, &[])?.total;
    Ok(Row { keys: vec![(Key::Load, Some(name.into()))], ..total })
}

/// What the records leave open about each backend, and how to settle it.
fn doubts(
    replay: &Replay,
    fleet: &[&Candidate],
    unfitted: &[String],
    sweep: impl Fn(&str, u32) -> String,
) -> Vec<String> {
    let mut doubts = Vec::new();
    for backend in distinct(fleet) {
        let (name, seen) = (&backend.fitted.name, backend.fitted.peak_concurrency);
        if seen < backend.fitted.profile.slots {
            doubts.push(format!(
                "{name} was seen only up to {seen} at once. Run {}, and give that file to --bench.",
                sweep(name, seen)
            ));
        }
        if let Some(longest) = backend.untried_past(&replay.trace) {
            doubts.push(format!(
                "{name} served no prompt over {longest} tokens, and its context is not recorded. \
                 Give --context {name}=TOKENS."
            ));
        }
    }
    for name in unfitted {
        doubts.push(format!(
            "{name} served too few requests to tell its speed. Give --remove {name}, or run {} \
             and give that file to --bench.",
            sweep(name, 0)
        ));
    }
    doubts
}

fn distinct<'a>(fleet: &[&'a Candidate]) -> impl Iterator<Item = &'a Candidate> + use<'a> {
    let by_name: BTreeMap<_, _> =
        fleet.iter().map(|backend| (&backend.fitted.name, *backend)).collect();
    by_name.into_values()
}

fn describe(backend: &Candidate, fleet: &[&Candidate]) -> Backend {
    let (fitted, profile) = (&backend.fitted, backend.fitted.profile);
    Backend {
        name: fitted.name.clone(),
        count: fleet.iter().filter(|other| other.fitted.name == fitted.name).count(),
        delay_ms: fitted.delay.as_secs_f64() * 1e3,
        prefill_tokens_per_s: profile.prefill_tokens_per_s,
        step_ms: profile.base_ms,
        per_sequence_ms: profile.per_sequence_ms,
        per_1k_context_ms: profile.per_1k_context_ms,
        slots: profile.slots,
        kv_tokens: profile.kv_tokens,
        context: backend.context,
        fit_error: fitted.error,
    }
}
