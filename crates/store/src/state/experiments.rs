//! Each experiment's epochs, and the arms that are stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{Entry, State};
use crate::{Error, lock_folder};

/// Where release 0.1 kept them.
const RELEASED_FILE: &str = "experiments.json";
/// Past these, the oldest are forgotten.
const MAX_EPOCHS: usize = 64;
const MAX_EXPERIMENTS: usize = 1024;

/// By the experiment's name.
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

impl Entry for Log {
    const KIND: &'static str = "experiment";
}

impl State {
    /// With those of a released gateway's folder that have not been imported yet.
    pub fn experiments(&self) -> Result<BTreeMap<String, Log>, Error> {
        let mut logs = self.released_experiments()?.unwrap_or_default();
        logs.extend(self.all()?);
        Ok(logs)
    }

    /// The file is renamed only once all of it is stored, and never replaces a stored experiment.
    pub fn import_experiments(&self) -> Result<(), Error> {
        let _lock = lock_folder(&self.data_dir)?;
        let Some(logs) = self.released_experiments()? else { return Ok(()) };
        for (name, log) in &logs {
            self.update(name, |stored| stored.or_else(|| Some(log.clone())))?;
        }
        let path = self.data_dir.join(RELEASED_FILE);
        let kept_as = path.with_added_extension("imported");
        fs::rename(&path, &kept_as).map_err(|cause| Error::io(&path, cause))?;
        tracing::info!(experiments = logs.len(), ?kept_as, "imported {RELEASED_FILE}");
        Ok(())
    }

    pub fn forget_oldest_experiments(
        &self,
        is_running: impl Fn(&str) -> bool,
    ) -> Result<(), Error> {
        let mut logs: Vec<_> = self.all::<Log>()?.into_iter().collect();
        let excess = logs.len().saturating_sub(MAX_EXPERIMENTS);
        logs.retain(|(name, _)| !is_running(name));
        logs.sort_by_key(|(_, log)| log.epochs.last().map(|epoch| epoch.started_at));
        for (name, _) in logs.iter().take(excess) {
            self.set::<Log>(name, None)?;
            tracing::warn!(
                experiment = name,
                "forgot it, to keep to {MAX_EXPERIMENTS} experiments"
            );
        }
        Ok(())
    }

    fn released_experiments(&self) -> Result<Option<BTreeMap<String, Log>>, Error> {
        let path = self.data_dir.join(RELEASED_FILE);
        let bad = |detail: String| Error::BadState { path: path.clone(), detail };
        let text = match fs::read_to_string(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            Err(cause) if cause.kind() == ErrorKind::InvalidData => Err(bad(cause.to_string())),
            text => text.map_err(|cause| Error::io(&path, cause)),
        }?;
        let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| bad(cause.to_string()))?;
        if json["version"] != 1 {
            return Err(bad("it is not version 1, and may be from a newer release".into()));
        }
        BTreeMap::deserialize(&json["experiments"]).map(Some).map_err(|it| bad(it.to_string()))
    }
}

impl Log {
    /// The last one's number; zero before the first.
    pub fn epoch(&self) -> u32 {
        self.epochs.last().map_or(0, |epoch| epoch.number)
    }

    /// The number of the first epoch from `wanted.number` on that has its design and arms. If
    /// there is none, `wanted` is added under the next free number.
    pub fn find_or_begin(&mut self, wanted: Epoch) -> u32 {
        if let Some(found) = self.like(&wanted) {
            return found.number;
        }
        let number = wanted.number.max(self.epoch().saturating_add(1));
        self.epochs.push(Epoch { number, ..wanted });
        self.epochs.drain(..self.epochs.len().saturating_sub(MAX_EPOCHS));
        number
    }

    /// Takes in the changes that led from `before` to `after`, and keeps any others. An epoch
    /// whose number another gateway has used meanwhile gets a later one.
    pub fn merge(&mut self, before: &Self, after: &Self) {
        for arm in before.stopped.keys().chain(after.stopped.keys()) {
            match after.stopped.get(arm) {
                stop if stop == before.stopped.get(arm) => None,
                Some(stop) => self.stopped.insert(arm.clone(), stop.clone()),
                None => self.stopped.remove(arm),
            };
        }
        for epoch in after.epochs.iter().filter(|it| !before.epochs.contains(it)) {
            match self.like(epoch) {
                Some(same) => same.add_facts_of(epoch),
                None => _ = self.find_or_begin(epoch.clone()),
            }
        }
    }

    /// The last in which arms could be compared: after a stop, the one that led to it.
    pub fn latest_comparison(&self) -> Option<&Epoch> {
        let last = self.epochs.last()?;
        let mut alike = self.epochs.iter().rev().take_while(|epoch| epoch.design == last.design);
        alike.find(|epoch| epoch.arms.len() > 1).or(Some(last))
    }

    fn like(&mut self, wanted: &Epoch) -> Option<&mut Epoch> {
        self.epochs.iter_mut().find(|epoch| {
            epoch.number >= wanted.number
                && epoch.design == wanted.design
                && epoch.arms.iter().map(|it| &it.name).eq(wanted.arms.iter().map(|it| &it.name))
        })
    }
}

impl Epoch {
    pub fn start(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.started_at.min(u32::MAX.into()))
    }

    fn add_facts_of(&mut self, other: &Self) {
        for (own, EpochArm { facts, .. }) in self.arms.iter_mut().zip(&other.arms) {
            own.facts.engines.extend(facts.engines.iter().cloned());
            own.facts.quantizations.extend(facts.quantizations.iter().cloned());
            own.facts.contexts.extend(&facts.contexts);
        }
    }
}
