//! The results file: a line of JSON for each run.

use std::fmt;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailwise_workload::{Lag, Lateness};

use crate::score::Score;

/// A thirtieth of the open loop's TTFT target.
const STARVED_ABOVE_MS: f64 = 100.0;

/// What makes one run a repeat of another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub case: String,
    pub contender: String,
    /// A hash of tailwise's binary, so that a new build is raced afresh.
    pub build: Option<String>,
    /// Requests a second of the engines' time.
    pub rate: f64,
    pub speed: f64,
    pub requests: usize,
    pub seed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub point: Point,
    /// Always `emulated`, for whoever finds the file without its docs.
    pub engines: String,
    #[serde(flatten)]
    pub score: Score,
    pub cache_hit_share: f64,
    pub prompt_tokens_by_engine: Vec<u64>,
    #[serde(flatten)]
    pub timeliness: Timeliness,
}

/// Whether a run had the CPU that it needed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timeliness {
    pub sends_late_ms: LagMs,
    /// Of the timers that pace emulated engines. For real ones it only shows how busy the CPU was.
    pub engines_late_ms: LagMs,
    /// Short of CPU, and so not trusted.
    pub starved: bool,
}

/// In the engines' time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LagMs {
    pub p99: f64,
    pub worst: f64,
}

impl Timeliness {
    pub fn of(lateness: Lateness, speed: f64) -> Self {
        let ms = |late: Duration| (late.as_secs_f64() * speed * 1e3).round();
        let [sends_late_ms, engines_late_ms] = [lateness.sends, lateness.timers]
            .map(|Lag { p99, worst }| LagMs { p99: ms(p99), worst: ms(worst) });
        let starved = sends_late_ms.p99.max(engines_late_ms.p99) > STARVED_ABOVE_MS;
        Self { sends_late_ms, engines_late_ms, starved }
    }
}

/// Fails if there are none.
pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Vec<T>> {
    let outcomes = so_far(path)?;
    ensure!(!outcomes.is_empty(), "{} has no results", path.display());
    Ok(outcomes)
}

pub fn so_far<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Vec<T>> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(number, line)| {
            serde_json::from_str(line).with_context(|| {
                format!("{}, line {number}: not a result of this kind of race", path.display())
            })
        })
        .collect()
}

/// Each call is one write, so that several races can share a file.
pub fn append(path: &Path, text: &str) -> anyhow::Result<()> {
    let file = OpenOptions::new().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// The attainment, with what qualifies it.
impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let bound = if self.score.is_bound() { "<" } else { "" };
        write!(out, "{bound}{:.2}%", self.score.attainment())?;
        if self.score.failed > 0 {
            write!(out, " ({} failed)", self.score.failed)?;
        }
        if self.timeliness.starved { write!(out, " (starved)") } else { Ok(()) }
    }
}
