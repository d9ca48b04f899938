//! `experiments.json`: each experiment's epochs, and the arms that are stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Error, replace_file};

const FILE: &str = "experiments.json";
const VERSION: u32 = 1;
/// Past these, the oldest are forgotten.
const MAX_EPOCHS: usize = 64;
const MAX_ENDED_EXPERIMENTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct History {
    version: u32,
    pub experiments: BTreeMap<String, Log>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Log {
    /// Oldest first.
    pub epochs: Vec<Epoch>,
    /// By arm.
    pub stopped: BTreeMap<String, Stop>,
}

/// A stretch of time with the same arms and shares.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Epoch {
    pub number: u32,
    /// In seconds since 1970, as is [`Stop::at`].
    pub started_at: u64,
    /// A hash of all that decides who is sent where.
    pub design: String,
    /// The control first, then those that got traffic.
    pub arms: Vec<EpochArm>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct EpochArm {
    pub name: String,
    pub backends: Vec<String>,
    /// Of the conversations: those that it serves or, as a shadow, gets copies of.
    pub share: f64,
    pub shadow: bool,
    #[serde(flatten)]
    pub facts: ArmFacts,
}

/// Every value that its backends had in the epoch; none if they did not tell.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct ArmFacts {
    pub engines: BTreeSet<String>,
    pub quantizations: BTreeSet<String>,
    pub contexts: BTreeSet<u32>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Stop {
    pub at: u64,
    pub reason: String,
}

impl Default for History {
    fn default() -> Self {
        Self { version: VERSION, experiments: BTreeMap::new() }
    }
}

impl History {
    /// A folder without the file has had no experiment.
    pub fn read(data_dir: &Path) -> Result<Self, Error> {
        let path = data_dir.join(FILE);
        let bad = |detail: String| Error::BadHistory { path: path.clone(), detail };
        let text = match std::fs::read_to_string(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            Err(cause) if cause.kind() == ErrorKind::InvalidData => Err(bad(cause.to_string())),
            text => text.map_err(|cause| Error::io(&path, cause)),
        }?;
        let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| bad(cause.to_string()))?;
        if json["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            return Err(bad("it is from a newer release of Tailwise".into()));
        }
        Self::deserialize(json).map_err(|cause| bad(cause.to_string()))
    }

    pub fn write(&self, data_dir: &Path) -> Result<(), Error> {
        let path = data_dir.join(FILE);
        let write = || replace_file(&path, &serde_json::to_vec_pretty(self)?);
        write().map_err(|cause| Error::io(&path, cause))
    }

    pub fn forget_oldest(&mut self, is_running: impl Fn(&str) -> bool) {
        let ended = self.experiments.iter().filter(|(name, _)| !is_running(name));
        let mut ended: Vec<_> = ended
            .map(|(name, log)| (log.epochs.last().map(|it| it.started_at), name.clone()))
            .collect();
        ended.sort();
        for (_, name) in ended.iter().rev().skip(MAX_ENDED_EXPERIMENTS) {
            self.experiments.remove(name);
        }
    }
}

impl Log {
    /// Zero before the first.
    pub fn epoch(&self) -> u32 {
        self.epochs.last().map_or(0, |epoch| epoch.number)
    }

    /// Starts an epoch, unless the last one is the same. Returns whether it did.
    pub fn begin(&mut self, design: &str, arms: Vec<EpochArm>, now: u64) -> bool {
        let is_same = |last: &Epoch| {
            last.design == design
                && last.arms.iter().map(|it| &it.name).eq(arms.iter().map(|it| &it.name))
        };
        if self.epochs.last().is_some_and(is_same) {
            return false;
        }
        let number = self.epoch().saturating_add(1);
        self.epochs.push(Epoch { number, started_at: now, design: design.into(), arms });
        self.epochs.drain(..self.epochs.len().saturating_sub(MAX_EPOCHS));
        true
    }

    /// The last in which arms could be compared: after a stop, the one that led to it.
    pub fn latest_comparison(&self) -> Option<&Epoch> {
        let last = self.epochs.last()?;
        let mut alike = self.epochs.iter().rev().take_while(|epoch| epoch.design == last.design);
        alike.find(|epoch| epoch.arms.len() > 1).or(Some(last))
    }
}

impl Epoch {
    pub fn start(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.started_at.min(u32::MAX.into()))
    }
}
