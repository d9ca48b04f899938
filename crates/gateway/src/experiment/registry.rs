//! What outlives a config: the experiments in force, with their epochs and stops.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use parking_lot::Mutex;
use tailwise_config::{Config, Experiment};
use tailwise_core::signs::{Reading, tenant_hash};
use tailwise_core::{Record, Role, Verdict};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::{Harm, PoolId};
use tailwise_store::Error;
use tailwise_store::journal::Reader;
use tailwise_store::state::{self, Log, Stop};
use tokio::sync::Notify;

use super::feedback::Feedback;
use super::inventory::Inventory;
use super::losers;
use super::rollouts::Applied;
use super::running::{Counts, Running, now, runs};
use super::stops::SharedStops;
use crate::fleet::{Arms, CONTROL, Fleet, Route};
use crate::observe::Recent;
use crate::supervisor::Supervisor;

const REFRESH_PERIOD: Duration = Duration::from_millis(500);

pub struct Experiments {
    fleet: Arc<Fleet>,
    data_dir: PathBuf,
    pub(crate) feedback: Arc<Feedback>,
    pub(super) state: Mutex<State>,
    /// Each log as it was last stored, and whether the last write failed. The lock keeps writes
    /// apart.
    saved: Mutex<(BTreeMap<String, Log>, bool)>,
    pub(super) save_now: Notify,
    /// Keeps inventories in order, so that an old one cannot pass for a change.
    taking_inventory: Mutex<()>,
}

#[derive(Default)]
pub(super) struct State {
    /// Of the experiments that run, that are about to, that have a rollout, or that have ended and
    /// are not yet saved.
    pub logs: BTreeMap<String, Log>,
    /// The epoch that each experiment of the coming config goes on from.
    coming: BTreeMap<Arc<str>, u32>,
    pub running: BTreeMap<Arc<str>, Running>,
    pub applied: Applied,
}

pub(crate) struct ArmStatus {
    pub experiment: Arc<str>,
    pub arm: Arc<str>,
    pub is_stopped: bool,
    pub counts: Counts,
}

impl Experiments {
    pub(crate) fn new(fleet: Arc<Fleet>, data_dir: PathBuf) -> Self {
        Self {
            feedback: Feedback::new(data_dir.clone(), fleet.router.cluster().cloned()),
            fleet,
            data_dir,
            state: Mutex::default(),
            saved: Mutex::default(),
            save_now: Notify::new(),
            taking_inventory: Mutex::default(),
        }
    }

    /// Each experiment in force, with its epochs and stops.
    pub fn in_force(&self) -> Vec<(Arc<Experiment>, Log)> {
        let logged = |spec: &Arc<Experiment>| {
            let State { logs, running, applied, .. } = &*self.state.lock();
            let running = running.get(&spec.name)?;
            let mut log = running.own_part(logs.get(&*spec.name)?);
            log.ignore_ramp_unless_for(&applied.configured(&spec.name)?.shares());
            Some((running.spec.clone(), log))
        };
        self.fleet.snapshot().config.experiments.iter().filter_map(logged).collect()
    }

    /// Blocks on the disk.
    pub fn set_stopped(&self, experiment: &str, arm: &str, stopped: bool) -> Result<(), ApiError> {
        // Another gateway on this folder may have made the stop that this is to end.
        let _ = self.save();
        let changed = self.with(experiment, |running, log| {
            if running.spec.arms.iter().position(|other| *other.name == *arm)? == CONTROL {
                let why = "the control, or an arm that was promoted, always runs; drain its backends, \
                    or promote another arm";
                return Some(Err(ErrorCode::InvalidRequest.because(why)));
            } else if stopped {
                let reason = "it was stopped through the admin API".into();
                log.stopped.entry(arm.into()).or_insert(Stop { at: now(), reason });
                tracing::info!(experiment, arm, "arm stopped");
            } else if log.stopped.remove(arm).is_some() {
                tracing::info!(experiment, arm, "arm resumed");
            }
            running.update_epoch(log);
            Some(Ok(()))
        });
        let unknown = "no experiment has these names; see /api/experiments";
        self.close_stopped_arms();
        changed.unwrap_or_else(|| Err(ErrorCode::NotFound.because(unknown)))?;
        self.save_change()
    }

    /// Blocks on the disk.
    pub(super) fn save_change(&self) -> Result<(), ApiError> {
        self.save().map_err(|error| {
            ErrorCode::Overloaded.because(format!("it is in force, but not yet saved: {error}"))
        })
    }

    /// Takes over another replica's stop, or its resumption.
    pub(super) fn follow_replica(&self, experiment: &str, arm: &str, stop: Option<Stop>) {
        self.with(experiment, |running, log| {
            if let Some(stop) = stop {
                tracing::warn!(experiment, arm, reason = stop.reason, "a replica stopped this arm");
                log.stopped.insert(arm.into(), stop);
            } else if log.stopped.remove(arm).is_some() {
                tracing::info!(experiment, arm, "a replica resumed this arm");
            }
            running.update_epoch(log);
            Some(())
        });
        self.close_stopped_arms();
        self.save_now.notify_one();
    }

    /// Returns once it has taken over the other replicas' stops and rollouts, and goes on doing so.
    pub(crate) async fn share_stops(self: &Arc<Self>, supervisor: &Supervisor) {
        if let Some(cluster) = self.fleet.router.cluster() {
            let mut stops = SharedStops::new(self.clone(), cluster.clone());
            stops.synchronise().await;
            supervisor.spawn("shared stops", move || stops.clone().keep_synchronising());
            let feedback = self.feedback.clone();
            supervisor.spawn("shared feedback", move || feedback.clone().keep_collecting());
        }
    }

    /// Notes the arms' backends as they are now, and starts an epoch if one has changed. It is
    /// called periodically, and when a backend is drained, resumed, found down or found up.
    pub(crate) fn take_inventory(&self) {
        let _in_order = self.taking_inventory.lock();
        let snapshot = self.fleet.snapshot();
        for spec in &snapshot.config.experiments {
            let inventory = Inventory::of(&self.fleet.router, &snapshot, spec);
            self.with(&spec.name, |running, log| {
                // A reload may have come between.
                Arc::ptr_eq(&running.spec, spec).then(|| {
                    running.inventory = inventory;
                    running.update_epoch(log);
                })
            });
        }
    }

    /// Takes the inventory and saves. Blocks on the disk. A failure is logged, and the next call
    /// tries again.
    pub(crate) fn refresh(&self) {
        self.close_stopped_arms();
        self.take_inventory();
        let _ = self.save();
        // Another gateway on this folder may have stopped or resumed one.
        self.close_stopped_arms();
    }

    fn close_stopped_arms(&self) {
        let running = |arms: &Arms| self.epoch_and_running_arms(&arms.spec).1;
        self.fleet.catalog.close_stopped_arms(&self.fleet.router, running);
    }

    pub(crate) async fn keep_refreshing(self: Arc<Self>) {
        loop {
            let _ = tokio::time::timeout(REFRESH_PERIOD, self.save_now.notified()).await;
            if !self.state.lock().logs.is_empty() {
                let this = self.clone();
                let _ = tokio::task::spawn_blocking(move || this.refresh()).await;
            }
        }
    }

    /// Those that answer clients, which a shadow or a stopped arm does not.
    pub(crate) fn serving_arms(&self, route: &Route) -> Vec<usize> {
        let Some(Arms { spec, .. }) = route.arms.as_deref() else { return vec![CONTROL] };
        let (_, running) = self.epoch_and_running_arms(spec);
        (0..running.len())
            .filter(|arm| running[*arm] && spec.arms[*arm].max_copies.is_none())
            .collect()
    }

    pub(crate) fn serving_pools(&self, route: &Route) -> Vec<PoolId> {
        self.serving_arms(route).iter().map(|arm| route.pools[*arm]).collect()
    }

    /// State that cannot be read is an error, as it may hold a stop. Blocks on the disk.
    pub(crate) fn load_for(&self, config: &Config) -> Result<(), Error> {
        let _ = self.save();
        let store = state::State::at(&self.data_dir);
        if config.experiments.is_empty() {
            self.load_ended(store.all().unwrap_or_default());
            return Ok(());
        }
        let mut stored = store.experiments()?;
        let is_wanted = |name: &str| config.experiments.iter().any(|spec| *spec.name == *name);
        let tidied = store.import_experiments().and(store.forget_oldest_experiments(is_wanted));
        if let Err(error) = tidied {
            tracing::warn!(%error, "cannot store the earlier experiments");
        }
        self.load_ended(stored.extract_if(.., |name, _| !is_wanted(name)).collect());
        let (saved, _) = &mut *self.saved.lock();
        for spec in &config.experiments {
            let name = spec.name.to_string();
            let log = stored.remove(&name).unwrap_or_default();
            // If the state was deleted, the journal may still have records of the old epochs.
            let last_recorded = || Reader::open(&self.data_dir)?.last_epoch_of(&name);
            let epoch = match log.epoch() {
                0 => last_recorded().unwrap_or(0).saturating_add(1),
                last => last,
            };
            let State { logs, coming, .. } = &mut *self.state.lock();
            coming.insert(spec.name.clone(), epoch);
            saved.entry(name.clone()).or_insert_with(|| log.clone());
            logs.entry(name).or_insert(log);
        }
        Ok(())
    }

    /// Keeps those of the experiments outside the config that still bear on routing.
    fn load_ended(&self, stored: BTreeMap<String, Log>) {
        let (saved, _) = &mut *self.saved.lock();
        let State { logs, .. } = &mut *self.state.lock();
        for (name, log) in stored {
            let mut ended = log.clone();
            losers::note_end(&mut ended);
            if ended.rollout.is_some() {
                saved.entry(name.clone()).or_insert(log.clone());
                logs.entry(name).or_insert(log);
            }
        }
    }

    /// [`Self::load_for`] comes first, unless the experiments are the same.
    pub(crate) fn configure(&self, config: &Config) {
        let State { logs, coming, running, .. } = &mut *self.state.lock();
        let (mut before, coming) = (std::mem::take(running), std::mem::take(coming));
        for spec in &config.experiments {
            let log = logs.entry(spec.name.to_string()).or_default();
            let mut new = Running {
                spec: spec.clone(),
                design: spec.design(config),
                layout: spec.layout(config),
                epoch: coming.get(&spec.name).copied().unwrap_or(1).max(log.epoch()),
                inventory: Inventory::default(),
                noted: None,
                has_set_may_differ: false,
                watched: Vec::new(),
                conversations: Recent::default(),
                counts: BTreeMap::new(),
                copies: Arc::default(),
            };
            if let Some(old) = before.remove(&spec.name) {
                // A stop ends with its arm. Those of arms that it never had are not its to end.
                log.stopped.retain(|arm, _| new.can_stop(arm) || !old.can_stop(arm));
                if old.design == new.design {
                    (new.epoch, new.watched) = (old.epoch, old.watched);
                }
                if old.spec.salt == spec.salt {
                    new.conversations = old.conversations;
                }
                (new.counts, new.copies) = (old.counts, old.copies);
                new.counts.retain(|name, _| spec.arms.iter().any(|arm| arm.name == *name));
            }
            for (arm, Stop { reason, .. }) in
                log.stopped.iter().filter(|(arm, _)| new.can_stop(arm))
            {
                tracing::warn!(experiment = &*spec.name, arm, reason, "this arm is still stopped");
            }
            new.update_epoch(log);
            running.insert(spec.name.clone(), new);
        }
        self.save_now.notify_one();
    }

    /// The epoch, and for each arm whether it gets traffic.
    pub(super) fn epoch_and_running_arms(&self, spec: &Experiment) -> (u32, Vec<bool>) {
        let state = self.state.lock();
        let log = state.logs.get(&*spec.name);
        let epoch = state.running.get(&spec.name).map_or(0, |running| running.epoch);
        (epoch, (0..spec.arms.len()).map(|at| runs(spec, log, at)).collect())
    }

    pub(super) fn is_new_conversation(&self, experiment: &str, conversation: u64) -> bool {
        let note = |running: &mut Running, _: &mut Log| {
            Some(running.conversations.insert(conversation, ()))
        };
        self.with(experiment, note).unwrap_or(false)
    }

    /// Counts a request that has ended, and stops its arm if that clearly does harm.
    pub(super) fn observe(&self, record: &Record, harm: Option<Harm>, reading: Option<Reading>) {
        let Some((trial, arm)) = record.trial.as_ref().zip(record.arm.as_ref()) else { return };
        self.with(&trial.experiment, |running, log| {
            let at = running.spec.arms.iter().position(|other| other.name == *arm)?;
            let counts = running.counts.entry(arm.clone()).or_default();
            match record.verdict {
                Verdict::Excluded => {}
                _ if trial.role == Role::Diverted || record.attempts > 1 => counts.failed_over += 1,
                Verdict::Met => counts.met += 1,
                Verdict::Missed => counts.missed += 1,
                Verdict::Unjudged => counts.unjudged += 1,
            }
            let harm = harm.filter(|_| trial.epoch == running.epoch)?;
            let watched = &mut running.watched[at];
            watched.harms.note(tenant_hash(record), record.conversation?, harm);
            if let Some(reading) = reading {
                watched.readings.push(reading);
            }
            if running.apply_guardrail(log, reading.filter(|_| at != CONTROL)) {
                self.save_now.notify_one();
            }
            Some(())
        });
    }

    pub(super) fn running_copies(&self, experiment: &str) -> Arc<AtomicU32> {
        self.with(experiment, |running, _| Some(running.copies.clone())).unwrap_or_default()
    }

    pub(super) fn skipped_copy(&self, experiment: &str, arm: &Arc<str>) {
        self.with(experiment, |running, _| {
            running.counts.entry(arm.clone()).or_default().skipped += 1;
            Some(())
        });
    }

    pub(crate) fn arms(&self) -> Vec<ArmStatus> {
        let State { logs, running, .. } = &*self.state.lock();
        let arms = running
            .values()
            .flat_map(|running| running.spec.arms.iter().map(move |arm| (running, arm)));
        let status = |(running, arm): (&Running, &tailwise_config::Arm)| ArmStatus {
            experiment: running.spec.name.clone(),
            arm: arm.name.clone(),
            is_stopped: running.can_stop(&arm.name)
                && logs
                    .get(&*running.spec.name)
                    .is_some_and(|log| log.stopped.contains_key(&*arm.name)),
            counts: running.counts.get(&arm.name).copied().unwrap_or_default(),
        };
        arms.map(status).collect()
    }

    /// Stores what has changed here, and takes in what other gateways on this folder have stored.
    /// Blocks on the disk.
    pub(super) fn save(&self) -> Result<(), Error> {
        let (saved, is_failing) = &mut *self.saved.lock();
        let logs: Vec<_> = {
            let State { logs, running, .. } = &*self.state.lock();
            let is_settled = |name: &str, log: &Log| {
                log.rollout.is_some() && !running.contains_key(name) && saved.get(name) == Some(log)
            };
            let open = logs.iter().filter(|(name, log)| !is_settled(name, log));
            open.map(|(name, log)| (name.clone(), log.clone())).collect()
        };
        let mut result = Ok(());
        for (name, log) in logs {
            result = result.and(self.save_one(name, log, saved));
        }
        if let (Err(error), false) = (&result, *is_failing) {
            tracing::error!(%error, "a restart now would forget epochs and stops");
        }
        *is_failing = result.is_err();
        result
    }

    fn save_one(
        &self,
        name: String,
        sent: Log,
        saved: &mut BTreeMap<String, Log>,
    ) -> Result<(), Error> {
        let before = saved.get(&name).cloned().unwrap_or_default();
        let merge = |stored: Option<Log>| {
            let mut log = stored.unwrap_or_else(|| before.clone());
            log.merge(&before, &sent);
            Some(log).filter(|log| !log.epochs.is_empty() || log.rollout.is_some())
        };
        let stored = state::State::at(&self.data_dir).update(&name, merge)?.unwrap_or_default();
        let State { logs, coming, running, .. } = &mut *self.state.lock();
        // The guardrail may have acted while the disk was busy.
        let mut log = stored.clone();
        log.merge(&sent, logs.get(&name).unwrap_or(&sent));
        if let Some(running) = running.get_mut(&*name) {
            running.update_epoch(&mut log);
        } else if log == stored && log.rollout.is_none() && !coming.contains_key(&*name) {
            logs.remove(&name);
            saved.remove(&name);
            return Ok(());
        }
        logs.insert(name.clone(), log);
        saved.insert(name, stored);
        Ok(())
    }

    fn with<T>(
        &self,
        experiment: &str,
        act: impl FnOnce(&mut Running, &mut Log) -> Option<T>,
    ) -> Option<T> {
        let State { logs, running, .. } = &mut *self.state.lock();
        act(running.get_mut(experiment)?, logs.get_mut(experiment)?)
    }
}
