//! What to measure. It is stored in each result, which can so be run again.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use tailwise_core::{Labels, Slo};
use tailwise_workload::{MAX_IN_FLIGHT, TimeUnit};

use crate::Lengths;
use crate::contract::check_factors;

pub(crate) const MAX_REQUESTS: u32 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Spec {
    pub targets: Vec<TargetSpec>,
    /// It uses `/v1/completions` and not chat.
    pub completions: bool,
    pub tokenizer: Option<String>,
    pub workload: Workload,
    pub load: Load,
    /// A target skips the higher levels once its throughput has stopped growing.
    #[serde(default)]
    pub stops_at_plateau: bool,
    /// In each run; `None` for as many as suit the load.
    pub requests: Option<u32>,
    pub warm_up: u32,
    pub repeats: u32,
    /// Of lengths and arrivals, and with a `temperature`, of the engine's sampling.
    pub seed: u64,
    /// `None` leaves sampling to each engine.
    pub temperature: Option<f64>,
    /// The factors under test.
    #[serde(default)]
    pub vary: Vec<String>,
    pub slo: Targets,
    pub timeout_s: f64,
    pub ignore_eos: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct TargetSpec {
    pub name: String,
    pub url: String,
    /// `None` for the only one that it lists.
    pub model: Option<String>,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    Generated { input: Lengths, output: Lengths, shared_prefix: f64, turns: u32 },
    Trace { path: PathBuf, max_tokens: Option<u32>, unit: Option<TimeUnit> },
    Prompts { path: PathBuf, output: Lengths, verbatim: bool },
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    Concurrency(Vec<u32>),
    /// Requests a second.
    Rate(Vec<f64>),
    /// Times the trace's own pace.
    Speed(Vec<f64>),
    Search,
}

/// An SLO, as the file has it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Targets {
    ttft_ms: Option<f64>,
    ttft_per_1k_tokens_ms: f64,
    tpot_ms: Option<f64>,
    e2e_ms: Option<f64>,
    pub percentile: f64,
}

impl Spec {
    pub(crate) fn validate(&self) -> anyhow::Result<()> {
        let is_sane = |value: &f64| (1e-4..=1e6).contains(value);
        match &self.load {
            Load::Concurrency(levels) => {
                ensure!(
                    levels.iter().all(|clients| (1..=MAX_IN_FLIGHT).contains(clients)),
                    "--concurrency must be from 1 to {MAX_IN_FLIGHT}"
                );
                let least =
                    levels.iter().max().map_or(0, |clients| *clients as usize * self.turns());
                ensure!(
                    self.requests.is_none_or(|count| count as usize >= least),
                    "--requests must be at least {least}, or that concurrency is never reached"
                );
            }
            Load::Rate(values) | Load::Speed(values) => ensure!(
                values.iter().all(is_sane),
                "--rate and --speed must be from 0.0001 to 1000000"
            ),
            Load::Search => {
                ensure!(Slo::from(self.slo).has_target(), "--search needs a target in --slo");
            }
        }
        if let Workload::Generated { shared_prefix, turns, .. } = self.workload {
            ensure!((0.0..=1.0).contains(&shared_prefix), "--shared-prefix must be from 0 to 1");
            ensure!((1..=1000).contains(&turns), "--turns must be from 1 to 1000");
        }
        let has_trace = matches!(self.workload, Workload::Trace { .. });
        ensure!(has_trace || !matches!(self.load, Load::Speed(_)), "--speed needs --trace");
        check_factors(&self.vary, self.targets.iter().map(|target| &target.labels))?;
        let counts = [self.requests.unwrap_or(1), self.repeats, self.warm_up.max(1)];
        ensure!(
            counts.iter().all(|count| (1..=MAX_REQUESTS).contains(count)),
            "--requests and --repeats must be from 1 to {MAX_REQUESTS}, and --warm-up no more"
        );
        ensure!(self.timeout_s > 0.0, "--timeout must be longer than zero");
        for (at, TargetSpec { name, .. }) in self.targets.iter().enumerate() {
            let is_new = self.targets[..at].iter().all(|other| other.name != *name);
            ensure!(is_new, "two targets are named {name:?}; write --url NAME=URL");
        }
        Ok(())
    }

    pub(crate) fn turns(&self) -> usize {
        match self.workload {
            Workload::Generated { turns, .. } => turns as usize,
            Workload::Trace { .. } | Workload::Prompts { .. } => 1,
        }
    }
}

impl Targets {
    /// The fewest requests in which one miss would still hold the SLO's percentile.
    pub(crate) fn least_requests(self) -> usize {
        if self.percentile < 100.0 {
            (100.0 / (100.0 - self.percentile)).round() as usize
        } else {
            1
        }
    }
}

impl fmt::Display for Targets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = Some(self.ttft_per_1k_tokens_ms).filter(|more| *more > 0.0);
        let more = more.map(|ms| format!(" and {ms} ms for each 1,000 prompt tokens"));
        let targets = [
            self.ttft_ms.map(|ms| format!("TTFT {ms} ms{}", more.unwrap_or_default())),
            self.tpot_ms.map(|ms| format!("TPOT {ms} ms")),
            self.e2e_ms.map(|ms| format!("end-to-end {ms} ms")),
        ];
        let targets = targets.into_iter().flatten().reduce(|all, one| format!("{all}, {one}"));
        write!(
            f,
            "{}, for {}% of requests",
            targets.as_deref().unwrap_or("success"),
            self.percentile
        )
    }
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

/// Zero for a negative number, and at most about a year.
pub(crate) fn duration(milliseconds: f64) -> Duration {
    Duration::from_micros((milliseconds * 1e3).round().min(3e13) as u64)
}

impl From<Slo> for Targets {
    fn from(slo: Slo) -> Self {
        Self {
            ttft_ms: slo.ttft.map(milliseconds),
            ttft_per_1k_tokens_ms: milliseconds(slo.ttft_per_1k_tokens),
            tpot_ms: slo.tpot.map(milliseconds),
            e2e_ms: slo.e2e.map(milliseconds),
            percentile: slo.percentile,
        }
    }
}

impl From<Targets> for Slo {
    fn from(targets: Targets) -> Self {
        Self {
            ttft: targets.ttft_ms.map(duration),
            ttft_per_1k_tokens: duration(targets.ttft_per_1k_tokens_ms),
            tpot: targets.tpot_ms.map(duration),
            e2e: targets.e2e_ms.map(duration),
            percentile: targets.percentile,
        }
    }
}
