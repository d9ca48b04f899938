//! Each experiment's epochs, and the arms that are stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tailwise_core::Metric;
use utoipa::ToSchema;

use super::{Entry, Rollout, State};
use crate::{Error, lock_folder};

/// Where release 0.1 kept them.
const RELEASED_FILE: &str = "experiments.json";
/// Past these, the oldest are forgotten.
const MAX_EPOCHS: usize = 64;
const MAX_EXPERIMENTS: usize = 1024;
/// Of the backends in service, in one epoch. Past this, the earliest requests no longer count.
const MAX_CHANGES: usize = 128;
/// Discovered backends come and go, so an arm that has had this many hosts notes no more.
const MAX_HOSTS: usize = 64;

/// By the experiment's name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Log {
    /// Oldest first.
    pub epochs: Vec<Epoch>,
    /// By arm.
    pub stopped: BTreeMap<String, Stop>,
    #[serde(default)]
    pub rollout: Option<Rollout>,
    /// The epoch that was its last when it left the config.
    #[serde(default)]
    pub ended_in: u32,
}

/// A stretch of time with the same arms, shares, settings and question. The fields with a default
/// are those that earlier releases did not store.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Epoch {
    pub number: u32,
    /// In seconds since 1970, as is [`Stop::at`].
    pub started_at: u64,
    /// A hash of all that decides who is sent where.
    pub design: String,
    /// The same without the shares.
    #[serde(default)]
    pub layout: String,
    /// The public name.
    #[serde(default)]
    pub model: String,
    /// The control first, then those that got traffic.
    pub arms: Vec<EpochArm>,
    #[serde(default)]
    pub question: Option<Question>,
    /// The facts in which the arms are meant to differ.
    #[serde(default)]
    pub may_differ: BTreeSet<String>,
    /// What is known of the arms' backends, under names such as `big version`.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    /// Oldest first. The first also stands for the time before it.
    #[serde(default)]
    pub in_service: Vec<InService>,
    /// As reports stored them, by the number of journals that they merged.
    #[serde(default)]
    pub verdicts: BTreeMap<u32, serde_json::Value>,
}

/// What is asked of an experiment.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct Question {
    #[serde(serialize_with = "write_name", deserialize_with = "read_name")]
    #[schema(value_type = String)]
    pub metric: Metric,
    /// A smaller difference does not matter: in attainment or score, or else as a share.
    pub margin: f64,
}

/// How many backends each arm had in service, from a moment on.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct InService {
    /// In milliseconds since 1970.
    pub at_ms: u64,
    pub backends: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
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
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct ArmFacts {
    pub engines: BTreeSet<String>,
    #[serde(default)]
    pub versions: BTreeSet<String>,
    #[serde(default)]
    pub revisions: BTreeSet<String>,
    pub quantizations: BTreeSet<String>,
    pub contexts: BTreeSet<u32>,
    #[serde(default)]
    pub hosts: BTreeSet<String>,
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
        let json: serde_json::Value = serde_json::from_str(&tailwise_core::without_bom(&text))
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

    /// The number of the first epoch from `wanted.number` on that is like it, which takes in what
    /// `wanted` knows. If there is none, `wanted` is added under the next free number.
    pub fn find_or_begin(&mut self, wanted: Epoch) -> u32 {
        let is_it = |epoch: &&mut Epoch| epoch.number >= wanted.number && epoch.is_like(&wanted);
        if let Some(found) = self.epochs.iter_mut().find(is_it) {
            found.take_in(&wanted);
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
        if after.rollout.as_ref().is_some_and(|it| it.is_later_than(self.rollout.as_ref())) {
            self.rollout.clone_from(&after.rollout);
        }
        self.ended_in = self.ended_in.max(after.ended_in);
        for epoch in after.epochs.iter().filter(|it| !before.epochs.contains(it)) {
            let number = self.find_or_begin(epoch.clone());
            let was = before.epochs.iter().find(|it| it.number == epoch.number);
            if was.is_none_or(|was| was.may_differ != epoch.may_differ) {
                self.set_may_differ(number, &epoch.may_differ);
            }
        }
    }

    /// It is the operator's word and no observation, so the latest replaces the earlier.
    pub fn set_may_differ(&mut self, epoch: u32, facts: &BTreeSet<String>) {
        if let Some(epoch) = self.epochs.iter_mut().find(|it| it.number == epoch) {
            epoch.may_differ.clone_from(facts);
        }
    }

    /// The last in which arms could be compared: after a stop or a promotion, the one before.
    pub fn latest_comparison(&self) -> Option<&Epoch> {
        let last = self.epochs.last()?;
        let mut alike = self.epochs.iter().rev().take_while(|epoch| epoch.has_layout_of(last));
        alike.find(|epoch| epoch.arms.len() > 1).or(Some(last))
    }

    /// The epochs before `number` that only a change of shares ended, the latest first.
    pub fn earlier_steps(&self, number: u32) -> impl Iterator<Item = &Epoch> {
        let pairs = self.epochs.windows(2).rev().skip_while(move |pair| pair[1].number != number);
        let is_step = |earlier: &Epoch, later: &Epoch| {
            earlier.design != later.design
                && earlier.has_layout_of(later)
                && earlier.question == later.question
                && earlier.changed_setting(later).is_none()
        };
        pairs.take_while(move |pair| is_step(&pair[0], &pair[1])).map(|pair| &pair[0])
    }

    /// The epoch that is the same trial as one of another replica's log, which has its own
    /// numbers. Of several, it is the one that ran longest at the same time.
    pub fn counterpart(&self, epoch: &Epoch, in_log: &Self) -> Option<&Epoch> {
        let overlap = |own: &Epoch| {
            let end = self.end_of(own).min(in_log.end_of(epoch));
            end.checked_sub(own.started_at.max(epoch.started_at))
        };
        let alike = self.epochs.iter().filter(|own| own.is_like(epoch) && overlap(own).is_some());
        alike.max_by_key(|own| overlap(own))
    }

    fn end_of(&self, epoch: &Epoch) -> u64 {
        let next = self.epochs.iter().find(|later| later.number > epoch.number);
        next.map_or(u64::MAX, |next| next.started_at)
    }
}

impl Epoch {
    pub fn start(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.started_at.min(u32::MAX.into()))
    }

    /// Whether the two have the same arms, whatever their shares.
    pub fn has_layout_of(&self, other: &Self) -> bool {
        self.design == other.design || (!self.layout.is_empty() && self.layout == other.layout)
    }

    /// A setting that both know, with other values.
    pub fn changed_setting<'a>(&self, other: &'a Self) -> Option<&'a str> {
        let differs = |(name, value): &(&String, &String)| {
            self.settings.get(*name).is_some_and(|own| own != *value)
        };
        other.settings.iter().find(differs).map(|(name, _)| name.as_str())
    }

    pub fn note_in_service(&mut self, change: InService) {
        let last = self.in_service.last();
        if last.is_none_or(|last| last.backends != change.backends) {
            // They stay in order even if the clock is set back.
            let at_ms = last.map_or(change.at_ms, |last| change.at_ms.max(last.at_ms + 1));
            self.in_service.push(InService { at_ms, ..change });
        }
        if self.in_service.len() > MAX_CHANGES {
            self.in_service.remove(0);
            self.in_service[0].backends.fill(0);
        }
    }

    /// What only one of the two knows is no difference: a probe may fail, or not have come yet.
    fn is_like(&self, other: &Self) -> bool {
        self.design == other.design
            && self.arms.iter().map(|arm| &arm.name).eq(other.arms.iter().map(|arm| &arm.name))
            && self.question.zip(other.question).is_none_or(|(own, others)| own == others)
            && self.changed_setting(other).is_none()
    }

    fn take_in(&mut self, other: &Self) {
        for (own, EpochArm { facts, .. }) in self.arms.iter_mut().zip(&other.arms) {
            own.facts.engines.extend(facts.engines.iter().cloned());
            own.facts.versions.extend(facts.versions.iter().cloned());
            own.facts.revisions.extend(facts.revisions.iter().cloned());
            own.facts.quantizations.extend(facts.quantizations.iter().cloned());
            own.facts.contexts.extend(&facts.contexts);
            if own.facts.hosts.len() < MAX_HOSTS {
                own.facts.hosts.extend(facts.hosts.iter().cloned());
            }
        }
        if self.layout.is_empty() {
            (self.layout, self.model) = (other.layout.clone(), other.model.clone());
        }
        self.question = self.question.or(other.question);
        self.settings.extend(other.settings.clone());
        let known_until = self.in_service.last().map(|last| last.at_ms);
        for change in other.in_service.iter().filter(|change| Some(change.at_ms) > known_until) {
            self.note_in_service(change.clone());
        }
    }
}

impl InService {
    pub fn at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.at_ms)
    }
}

fn write_name<S: Serializer>(metric: &Metric, output: S) -> Result<S::Ok, S::Error> {
    output.serialize_str(metric.as_str())
}

fn read_name<'de, D: Deserializer<'de>>(input: D) -> Result<Metric, D::Error> {
    String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
}
