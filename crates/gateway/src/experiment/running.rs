//! An experiment in force: its epoch, its counts and its guardrail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, SystemTime};

use tailwise_config::Experiment;
use tailwise_core::Sign;
use tailwise_core::signs::{Contrast, Reading, Tally};
use tailwise_scheduler::Harms;
use tailwise_store::state::{Epoch, EpochArm, InService, Log, Question, Stop};

use super::inventory::Inventory;
use crate::fleet::CONTROL;
use crate::observe::{Readings, Recent};

/// A schedule leaves a step only after each arm has had this many requests in it. It is about
/// what the guardrail needs to stop a broken one.
const LEAST_REQUESTS_IN_STEP: usize = 25;

pub(super) struct Running {
    pub spec: Arc<Experiment>,
    pub design: String,
    pub layout: String,
    /// The last of its log, unless another gateway on this folder runs it with another design.
    pub epoch: u32,
    /// Empty from a reload until the next is taken.
    pub inventory: Inventory,
    /// The epoch and the backends in service that this gateway last noted. Another on this folder
    /// may see other numbers.
    pub noted: Option<(u32, Vec<u32>)>,
    /// The config's `may_differ` is written to the epoch once. Otherwise two gateways on this folder
    /// would keep undoing each other's.
    pub has_set_may_differ: bool,
    /// By arm, in this epoch.
    pub watched: Vec<Watched>,
    pub conversations: Recent<()>,
    pub counts: BTreeMap<Arc<str>, Counts>,
    pub copies: Arc<AtomicU32>,
}

/// What the guardrail has seen of an arm.
#[derive(Default)]
pub(super) struct Watched {
    pub harms: Harms,
    pub readings: Readings,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub met: u64,
    pub missed: u64,
    pub failed_over: u64,
    pub unjudged: u64,
    pub skipped: u64,
}

impl Running {
    /// Starts an epoch if the arms that run, their settings or the metric are not the last one's.
    pub fn update_epoch(&mut self, log: &mut Log) {
        let spec = &self.spec;
        let (arms, left_out): (Vec<_>, Vec<_>) =
            spec.arms.iter().enumerate().partition(|(at, _)| runs(spec, Some(log), *at));
        let serving = left_out.iter().filter(|(_, arm)| arm.max_copies.is_none());
        let taken_over: f64 = serving.map(|(_, arm)| arm.share).sum();
        let describe = |(at, arm): (usize, &tailwise_config::Arm)| EpochArm {
            name: arm.name.to_string(),
            backends: arm.backends.clone(),
            share: arm.share + if at == CONTROL { taken_over } else { 0.0 },
            shadow: arm.max_copies.is_some(),
            facts: self.inventory.facts.get(at).cloned().unwrap_or_default(),
        };
        let in_service: Option<Vec<_>> =
            arms.iter().map(|(at, _)| self.inventory.in_service.get(*at).copied()).collect();
        let wanted = Epoch {
            number: self.epoch,
            started_at: now(),
            design: self.design.clone(),
            layout: self.layout.clone(),
            model: spec.model.clone(),
            arms: arms.into_iter().map(describe).collect(),
            question: Some(Question { metric: spec.metric, margin: spec.margin }),
            may_differ: spec.may_differ.clone(),
            settings: self.inventory.settings.clone(),
            ..Epoch::default()
        };
        let current = log.epochs.iter().find(|epoch| epoch.number == self.epoch);
        let changed = current.and_then(|epoch| epoch.changed_setting(&wanted)).map(str::to_owned);
        let epoch = log.find_or_begin(wanted);
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            tracing::info!(experiment = &*spec.name, epoch, changed, "a new epoch begins");
            self.watched.clear();
        }
        self.watched.resize_with(spec.arms.len(), Watched::default);
        if let Some(backends) = in_service {
            // Only the inventory shows whether a reload also ended the epoch, which keeps its own.
            if !std::mem::replace(&mut self.has_set_may_differ, true) {
                log.set_may_differ(epoch, &spec.may_differ);
            }
            self.note_in_service(log, backends);
        }
    }

    fn note_in_service(&mut self, log: &mut Log, backends: Vec<u32>) {
        let seen = Some((self.epoch, backends.clone()));
        let epoch = log.epochs.iter_mut().find(|epoch| epoch.number == self.epoch);
        if let Some(epoch) = epoch.filter(|_| self.noted != seen) {
            epoch.note_in_service(InService { at_ms: now_ms(), backends });
            self.noted = seen;
        }
    }

    /// The log as it bears on this gateway: without later epochs, or stops of others' arms.
    pub fn own_part(&self, log: &Log) -> Log {
        let mut own = log.clone();
        own.epochs.retain(|epoch| epoch.number <= self.epoch);
        own.stopped.retain(|arm, _| self.can_stop(arm));
        own
    }

    pub fn can_stop(&self, arm: &str) -> bool {
        self.spec.arms[CONTROL + 1..].iter().any(|other| *other.name == *arm)
    }

    /// Whether the guardrail has seen enough of the arm, and nothing that it may yet stop it for.
    pub fn may_grow(&self, log: &Log, arm: &str) -> bool {
        let Some(at) = self.spec.arms.iter().position(|other| *other.name == *arm) else {
            return false;
        };
        let has_enough =
            |at: usize| self.watched[at].harms.recent_requests() >= LEAST_REQUESTS_IN_STEP;
        let is_in_doubt = |sign: Sign| match self.contrast(at, sign) {
            Some(contrast) => contrast.difference() > 0.0 && contrast.is_suspect(),
            None => self.watched[at].readings.iter().any(|it| it.value(sign) > Some(0.0)),
        };
        runs(&self.spec, Some(log), at)
            && has_enough(at)
            && has_enough(CONTROL)
            && !Sign::FAULTS.into_iter().any(is_in_doubt)
    }

    fn contrast(&self, arm: usize, sign: Sign) -> Option<Contrast> {
        let tally = |arm: usize| Tally::of(sign, self.watched[arm].readings.iter());
        tally(arm).against(&tally(CONTROL))
    }

    /// Why the arm must be stopped, if it must. Only the faults in `latest` are looked into.
    fn objection(&self, arm: usize, latest: Option<Reading>, excess: f64) -> Option<String> {
        if let Some([own, usual]) =
            self.watched[arm].harms.exceeds(&self.watched[CONTROL].harms, excess)
        {
            return Some(format!(
                "{:.0} of {:.0} recent requests failed or missed the SLO, against the control's \
                 {:.0} of {:.0}",
                own.harmed, own.all, usual.harmed, usual.all
            ));
        }
        let latest = latest?;
        let faults = Sign::FAULTS.into_iter().filter(|sign| latest.value(*sign) > Some(0.0));
        let mut contrasts = faults.filter_map(|sign| self.contrast(arm, sign));
        let contrast = contrasts.find(|contrast| contrast.blames_first(excess))?;
        Some(contrast.describe([arm, CONTROL].map(|at| &*self.spec.arms[at].name)))
    }

    /// Returns whether it stopped an arm. The control is never stopped: it is where users go.
    pub fn apply_guardrail(&mut self, log: &mut Log, latest: Option<Reading>) -> bool {
        let Some(excess) = self.spec.guardrail else { return false };
        let harmful = |at: usize| Some((at, self.objection(at, latest, excess)?));
        let Some((at, reason)) = (CONTROL + 1..self.watched.len()).find_map(harmful) else {
            return false;
        };
        let (experiment, arm) = (&*self.spec.name, &*self.spec.arms[at].name);
        tracing::error!(
            experiment,
            arm,
            reason,
            "GUARDRAIL: the arm is stopped, and the control has its users until it is resumed"
        );
        log.stopped.insert(arm.into(), Stop { at: now(), reason });
        self.update_epoch(log);
        true
    }
}

/// Whether the arm gets traffic.
pub(super) fn runs(spec: &Experiment, log: Option<&Log>, arm: usize) -> bool {
    let is_stopped = log.is_some_and(|log| log.stopped.contains_key(&*spec.arms[arm].name));
    arm == CONTROL || (spec.arms[arm].share > 0.0 && !is_stopped)
}

pub(super) fn now_ms() -> u64 {
    since_1970().as_millis() as u64
}

pub(super) fn now() -> u64 {
    since_1970().as_secs()
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
