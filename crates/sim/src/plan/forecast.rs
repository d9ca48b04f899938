//! What-if: recorded traffic, replayed on backends that are fitted to their records.

mod page;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;
use tailwise_analysis::{Key, Report, Row};
use tailwise_core::{OnOverload, Outcome, Policy, Record, Slo};
use tailwise_workload::{Recording, Trace};

use super::{Fitted, fit, keep_present};
use crate::{Results, Scenario, capacity};

/// A longer silence is cut to this, so that rates are those of the time in use.
const LONGEST_GAP: Duration = Duration::from_secs(60);
const LEAST_REQUESTS: usize = 50;
const MAX_BACKENDS: usize = 1024;
/// A replay is short if it lasts under this many of the waits that the SLO allows.
const SHORT_RUN: f64 = 10.0;

pub struct History {
    /// One model's, with their prefix hashes.
    pub records: Vec<Record>,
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
    pub slo: Slo,
}

#[derive(Serialize)]
pub struct Forecast {
    backends: Vec<Backend>,
    /// Requests a second, as are the next two.
    recorded_rate: f64,
    rate: f64,
    pub capacity: f64,
    recorded: Row,
    /// The recorded traffic on the recorded fleet, simulated.
    replayed: Row,
    forecast: Row,
    /// Replayed over recorded, less one.
    pub errors: BTreeMap<&'static str, Option<f64>>,
    notes: Vec<String>,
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
        self.records.retain(Recording::wants);
        let models: BTreeSet<_> =
            self.records.iter().filter_map(|it| it.model.as_deref()).collect();
        ensure!(
            models.len() <= 1,
            "the traffic is for several models; pick one with --model: {models:?}"
        );
        let count = self.records.len();
        ensure!(
            count >= LEAST_REQUESTS,
            "a forecast needs {LEAST_REQUESTS} recorded requests, and there are {count}"
        );
        self.records.sort_by_key(|record| record.arrived_at);
        let mut present = Report::from_records(&self.records, &[])?.curves;
        let mut notes = keep_present(&mut present);
        let (mut fleet, spare) =
            (fit_all(&self.records, &mut notes), fit_all(&self.measured, &mut notes));
        fleet.retain(|it| present.iter().any(|curve| curve.backend == it.name));
        ensure!(!fleet.is_empty(), "no backend has served enough to tell its speed");
        let changed = change.applied_to(&fleet, &spare)?;

        let trace = self.trace();
        let (recorded_slo, warm_up) = (self.records[count - 1].slo, (count / 10).min(200));
        let mut replay = Scenario {
            warm_up,
            ..self.scenario(&fleet.iter().collect::<Vec<_>>(), &trace, recorded_slo)
        };
        let mut what_if = Scenario { warm_up, ..self.scenario(&changed, &trace, change.slo) };
        let excess = self.excess_prefill(&replay.run(&trace.at_rate(trace.rate()))?);
        for profile in replay.fleet.iter_mut().chain(&mut what_if.fleet) {
            profile.prefill_tokens_per_s *= excess;
        }
        let rate = trace.rate() * change.scale;
        let row = |name: &str, records: &mut dyn Iterator<Item = &Record>| {
            let total = Report::from_records(records, &[])?.total;
            anyhow::Ok(Row { keys: vec![(Key::Load, Some(name.into()))], ..total })
        };
        // The replay is compared with what the gateway saw; the forecast is judged on true times.
        let simulated = |name, scenario: &Scenario, rate, as_seen| {
            let results = scenario.run(&trace.at_rate(rate))?;
            let records: Vec<_> = results.scored().iter().map(|it| it.to_record(as_seen)).collect();
            row(name, &mut records.iter())
        };
        let (recorded, replayed) = (
            row("recorded", &mut self.records[warm_up..].iter())?,
            simulated("replayed", &replay, trace.rate(), true)?,
        );
        let error = |pick: fn(&Row) -> Option<f64>| {
            Some(pick(&replayed)? / pick(&recorded).filter(|it| *it > 0.0)? - 1.0)
        };
        let capacity = capacity(&what_if, &trace, trace.rate() * 2.0)?;
        if count as f64 / capacity.max(rate) < SHORT_RUN * change.slo.patience().as_secs_f64() {
            notes.push(format!(
                "At these rates {count} requests are over before a queue shows, \
                 so the forecast is too kind. Record more."
            ));
        }
        let peaks = what_if.run(&trace.at_rate(capacity.max(rate)))?.peak_in_flight;
        let strained =
            changed.iter().zip(peaks).filter(|(it, peak)| *peak > 4 * it.peak_concurrency);
        let strained: BTreeSet<_> = strained.map(|(it, _)| it.name.as_str()).collect();
        notes.extend(strained.iter().map(|name| {
            format!(
                "{name} is forecast at over four times any concurrency that it was seen at; \
                 a `tailwise bench` sweep of it through the gateway would firm that up."
            )
        }));
        let mut backends: Vec<_> =
            fleet.iter().chain(&spare).map(|it| describe(it, &changed)).collect();
        backends.retain(|backend| backend.count > 0);
        Ok(Forecast {
            backends,
            recorded_rate: trace.rate(),
            rate,
            capacity,
            errors: COMPARED.map(|(field, _, pick)| (field, error(pick))).into(),
            forecast: simulated("forecast", &what_if, rate, false)?,
            recorded,
            replayed,
            notes,
        })
    }

    /// How many times more prefill a replay does than was really done. The journal has prefixes
    /// only in coarse blocks, so a replay misses the cache where the engines hit it.
    fn excess_prefill(&self, replay: &Results) -> f64 {
        let uncached = |record: &Record| {
            let cached = record.cached_tokens.or(record.prediction.map(|it| it.cached_tokens));
            let prompt = record.prompt_tokens.filter(|_| record.outcome == Outcome::Ok)?;
            Some(f64::from(prompt.tokens.saturating_sub(cached.unwrap_or(0))))
        };
        let pairs = self.records.iter().zip(&replay.fates);
        let both =
            pairs.filter_map(|(real, fate)| uncached(real).zip(uncached(&fate.to_record(true))));
        let (real, replayed) = both.fold((1.0, 1.0), |sums, it| (sums.0 + it.0, sums.1 + it.1));
        (replayed / real).clamp(0.1, 10.0)
    }

    /// It also closes the long silences in the records.
    fn trace(&mut self) -> Trace {
        let (mut recording, mut cut) = (Recording::default(), Duration::ZERO);
        let mut previous = self.records[0].arrived_at;
        for record in &mut self.records {
            let gap = record.arrived_at.duration_since(previous).unwrap_or_default();
            (previous, cut) = (record.arrived_at, cut + gap.saturating_sub(LONGEST_GAP));
            record.arrived_at -= cut;
            recording.add(record);
        }
        recording.into_trace()
    }

    /// Every backend is given the context for every request.
    fn scenario(&self, fleet: &[&Fitted], trace: &Trace, slo: Slo) -> Scenario {
        let longest =
            trace.calls.iter().map(|it| it.input_tokens.saturating_add(it.output_tokens)).max();
        let context = longest.unwrap_or(0).saturating_add(64);
        let profile = |it: &&Fitted| tailwise_emulator::Profile {
            context,
            kv_tokens: it.profile.kv_tokens.max(context),
            ..it.profile
        };
        let mut scenario = Scenario::new(fleet.iter().map(profile).collect());
        (scenario.rules.slo, scenario.rules.policy) = (slo, self.policy);
        let streams = self.records.iter().filter(|record| record.streamed).count();
        Scenario {
            delays: fleet.iter().map(|it| it.delay).collect(),
            on_overload: self.on_overload,
            streaming: streams as f64 / self.records.len() as f64,
            ..scenario
        }
    }
}

fn fit_all(records: &[Record], notes: &mut Vec<String>) -> Vec<Fitted> {
    let mut by_backend: BTreeMap<&str, Vec<&Record>> = BTreeMap::new();
    for record in records {
        record.backend.iter().for_each(|name| by_backend.entry(name).or_default().push(record));
    }
    let fitted = |(name, records): (&str, Vec<&Record>)| {
        let fitted = fit(name, &records);
        notes.extend(fitted.is_none().then(|| {
            format!("{name} is left out: {} requests do not tell its speed.", records.len())
        }));
        fitted
    };
    by_backend.into_iter().filter_map(fitted).collect()
}

impl Change {
    fn applied_to<'a>(
        &self,
        fleet: &'a [Fitted],
        spare: &'a [Fitted],
    ) -> anyhow::Result<Vec<&'a Fitted>> {
        ensure!((1e-3..=1e3).contains(&self.scale), "--scale must be from 0.001 to 1000");
        let find = |name: &str, among: &[&'a Fitted]| {
            let known: Vec<_> = among.iter().map(|it| &it.name).collect();
            among
                .iter()
                .find(|it| it.name == name)
                .copied()
                .with_context(|| format!("{name:?} is not one of: {known:?}"))
        };
        let (mut changed, all): (Vec<_>, Vec<_>) =
            (fleet.iter().collect(), spare.iter().chain(fleet).collect());
        for name in &self.remove {
            find(name, &changed)?;
            changed.retain(|it| it.name != *name);
        }
        for (name, count) in &self.add {
            changed.extend(std::iter::repeat_n(find(name, &all)?, (*count).min(MAX_BACKENDS + 1)));
        }
        ensure!(
            (1..=MAX_BACKENDS).contains(&changed.len()),
            "keep the fleet from 1 to {MAX_BACKENDS} backends"
        );
        Ok(changed)
    }
}

fn describe(fitted: &Fitted, fleet: &[&Fitted]) -> Backend {
    let profile = fitted.profile;
    Backend {
        name: fitted.name.clone(),
        count: fleet.iter().filter(|it| std::ptr::eq(**it, fitted)).count(),
        delay_ms: fitted.delay.as_secs_f64() * 1e3,
        prefill_tokens_per_s: profile.prefill_tokens_per_s,
        step_ms: profile.base_ms,
        per_sequence_ms: profile.per_sequence_ms,
        per_1k_context_ms: profile.per_1k_context_ms,
        slots: profile.slots,
        kv_tokens: profile.kv_tokens,
        fit_error: fitted.error,
    }
}
