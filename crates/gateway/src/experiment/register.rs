//! What outlives a config: the experiments in force, and the file of their epochs and stops.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;
use tailwise_config::{Config, Experiment};
use tailwise_core::{Record, Role, Verdict};
use tailwise_scheduler::Harm;
use tailwise_store::Error;
use tailwise_store::state::{History, Log, Stop};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::CONTROL;
use super::running::{Counts, Running, runs};

pub(crate) struct Register {
    data_dir: PathBuf,
    state: Mutex<State>,
    /// What the file holds, and whether the last write failed. The lock keeps writes apart.
    saved: Mutex<(Option<History>, bool)>,
    pub(super) save_now: Notify,
    pub shadows: Mutex<JoinSet<()>>,
}

#[derive(Default)]
struct State {
    /// The file is not read until there is an experiment.
    history: Option<History>,
    running: BTreeMap<Arc<str>, Running>,
}

pub(crate) struct ArmStatus {
    pub experiment: Arc<str>,
    pub arm: Arc<str>,
    pub is_stopped: bool,
    pub counts: Counts,
}

impl Register {
    pub fn new(data_dir: PathBuf) -> Self {
        Self {
            data_dir,
            state: Mutex::default(),
            saved: Mutex::default(),
            save_now: Notify::new(),
            shadows: Mutex::default(),
        }
    }

    /// An unreadable file is an error, as it may hold a stop. Blocks on the disk.
    pub fn load_for(&self, config: &Config) -> Result<(), Error> {
        if !config.experiments.is_empty() && !self.is_loaded() {
            let history = History::read(&self.data_dir)?;
            self.saved.lock().0 = Some(history.clone());
            self.state.lock().history = Some(history);
        }
        Ok(())
    }

    pub fn is_loaded(&self) -> bool {
        self.state.lock().history.is_some()
    }

    /// [`Self::load_for`] comes first.
    pub fn configure(&self, config: &Config) {
        let State { history: Some(history), running } = &mut *self.state.lock() else { return };
        let mut before = std::mem::take(running);
        for spec in &config.experiments {
            let (counts, copies, harms) = before
                .remove(&spec.name)
                .map_or_else(Default::default, |it| (it.counts, it.copies, it.harms));
            let design = spec.design(config);
            let mut new = Running { spec: spec.clone(), design, harms, counts, copies };
            new.counts.retain(|name, _| spec.arms.iter().any(|arm| arm.name == *name));
            let log = history.experiments.entry(spec.name.to_string()).or_default();
            log.stopped
                .retain(|name, _| spec.arms[CONTROL + 1..].iter().any(|it| *it.name == *name));
            for (arm, Stop { reason, .. }) in &log.stopped {
                tracing::warn!(experiment = &*spec.name, arm, reason, "this arm is still stopped");
            }
            new.settle(log);
            running.insert(spec.name.clone(), new);
        }
        history.forget_oldest(|name| running.contains_key(name));
        self.save_now.notify_one();
    }

    /// The epoch, and for each arm whether it gets traffic.
    pub fn standing(&self, spec: &Experiment) -> (u32, Vec<bool>) {
        let state = self.state.lock();
        let log = state.history.as_ref().and_then(|it| it.experiments.get(&*spec.name));
        (log.map_or(0, Log::epoch), (0..spec.arms.len()).map(|at| runs(spec, log, at)).collect())
    }

    /// Counts a request that has ended, and stops its arm if that clearly does harm.
    pub fn observe(&self, record: &Record, harm: Option<Harm>) {
        let Some((trial, arm)) = record.trial.as_ref().zip(record.arm.as_ref()) else { return };
        self.with(&trial.experiment, |running, log| {
            let at = running.spec.arms.iter().position(|it| it.name == *arm)?;
            let counts = running.counts.entry(arm.clone()).or_default();
            match record.verdict {
                Verdict::Excluded => {}
                _ if trial.role == Role::Diverted || record.attempts > 1 => counts.failed_over += 1,
                Verdict::Met => counts.met += 1,
                Verdict::Missed => counts.missed += 1,
                Verdict::Unjudged => counts.unjudged += 1,
            }
            let harm = harm.filter(|_| trial.epoch == log.epoch())?;
            running.harms[at].note(record.conversation?, harm);
            if running.guard(log) {
                self.save_now.notify_one();
            }
            Some(())
        });
    }

    pub fn copies_of(&self, experiment: &str) -> Arc<AtomicU32> {
        self.with(experiment, |running, _| Some(running.copies.clone())).unwrap_or_default()
    }

    pub fn skipped_copy(&self, experiment: &str, arm: &Arc<str>) {
        self.with(experiment, |running, _| {
            running.counts.entry(arm.clone()).or_default().skipped += 1;
            Some(())
        });
    }

    pub fn arms(&self) -> Vec<ArmStatus> {
        let State { history: Some(history), running } = &*self.state.lock() else {
            return Vec::new();
        };
        let arms = running.values().flat_map(|it| it.spec.arms.iter().map(move |arm| (it, arm)));
        let status = |(running, arm): (&Running, &tailwise_config::Arm)| ArmStatus {
            experiment: running.spec.name.clone(),
            arm: arm.name.clone(),
            is_stopped: (history.experiments.get(&*running.spec.name))
                .is_some_and(|log| log.stopped.contains_key(&*arm.name)),
            counts: running.counts.get(&arm.name).copied().unwrap_or_default(),
        };
        arms.map(status).collect()
    }

    /// Blocks on the disk.
    pub fn save(&self) -> Result<(), Error> {
        let (saved, is_failing) = &mut *self.saved.lock();
        let state = self.state.lock();
        let Some(history) = state.history.as_ref().filter(|it| Some(*it) != saved.as_ref()) else {
            return Ok(());
        };
        let history = history.clone();
        drop(state);
        let written = history.write(&self.data_dir);
        match &written {
            Ok(()) => *saved = Some(history),
            Err(_) if *is_failing => {}
            Err(error) => tracing::error!(%error, "a restart now would forget epochs and stops"),
        }
        *is_failing = written.is_err();
        written
    }

    pub(super) fn with<T>(
        &self,
        experiment: &str,
        act: impl FnOnce(&mut Running, &mut Log) -> Option<T>,
    ) -> Option<T> {
        let State { history, running } = &mut *self.state.lock();
        act(running.get_mut(experiment)?, history.as_mut()?.experiments.get_mut(experiment)?)
    }
}
