//! The results file: a line of JSON for each run.

use std::fmt;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::score::Score;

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
    pub sends_late_ms: LagMs,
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

pub fn read(path: &Path) -> anyhow::Result<Vec<Outcome>> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(number, line)| {
            serde_json::from_str(line)
                .with_context(|| format!("{}, line {number}: not a result", path.display()))
        })
        .collect()
}

/// Each call is one write, so that several races can share a file.
pub fn append(path: &Path, text: &str) -> anyhow::Result<()> {
    let file = OpenOptions::new().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

impl fmt::Display for Point {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {} at {} req/s", self.case, self.contender, self.rate)
    }
}

/// The attainment, with what qualifies it.
impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let bound = if self.score.is_bound() { "<" } else { "" };
        write!(out, "{bound}{:.2}%", self.score.attainment())?;
        if self.score.failed > 0 {
            write!(out, " ({} failed)", self.score.failed)?;
        }
        if self.starved { write!(out, " (starved)") } else { Ok(()) }
    }
}
