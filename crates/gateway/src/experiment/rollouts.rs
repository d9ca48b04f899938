//! Ramps, promotions and rollbacks. They are laid over the config, as the admin API's edits are, so
//! the rest of the gateway sees only an experiment with other shares.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tailwise_config::{Config, Experiment};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::{LeftOut, Log, Ramp, Rollout};

use super::registry::State;
use super::running::now_ms;
use super::{Experiments, losers};
use crate::fleet::CONTROL;

const MAX_STEPS: usize = 20;
/// The replicas share the latest so many.
const MAX_SHARED: usize = 1024;

pub enum RolloutChange {
    /// Gives the arm each share in turn, and the control the rest. A share of 1 promotes it.
    Ramp { arm: String, steps: Vec<f64>, every: Option<Duration> },
    /// Gives the control all the traffic.
    RollBack,
    /// Leaves it to the config again.
    Reset,
}

/// What the config in force was made from.
#[derive(Default)]
pub(super) struct Applied {
    /// As the file has them.
    configured: Vec<Arc<Experiment>>,
    overlay: Overlay,
}

#[derive(Default, PartialEq)]
struct Overlay {
    /// By experiment, an arm and its share.
    shares: BTreeMap<String, (String, f64)>,
    /// By experiment that has ended.
    left_out: BTreeMap<String, LeftOut>,
}

impl Applied {
    pub fn configured(&self, name: &str) -> Option<&Arc<Experiment>> {
        self.configured.iter().find(|spec| *spec.name == *name)
    }

    /// A table or shares that come back start a new trial, which an old promotion must not decide.
    /// Until then the ramp is kept, since other replicas may still have the config that it is for.
    fn forget_old_ramps(&self, coming: &Config, logs: &mut BTreeMap<String, Log>) {
        for spec in &coming.experiments {
            let Some(log) = logs.get_mut(&*spec.name) else { continue };
            let shares = spec.shares();
            let is_edited = self.configured(&spec.name).is_none_or(|old| old.shares() != shares);
            let is_old = |ramp: &Ramp| ramp.configured_shares == shares && was_set_aside(ramp, log);
            if is_edited && log.ramp().is_some_and(is_old) {
                tracing::warn!(experiment = &*spec.name, "an earlier rollout no longer applies");
                // It is dated just after the ramp, so that another replica's later decision holds.
                log.decide(0, |rollout| rollout.ramp = None);
            }
        }
    }

    fn wanted(&self, logs: &BTreeMap<String, Log>) -> Overlay {
        let mut overlay = Overlay::default();
        for (name, rollout) in
            logs.iter().filter_map(|(name, it)| Some((name, it.rollout.as_ref()?)))
        {
            match (self.configured(name), rollout) {
                (Some(spec), Rollout { ramp: Some(ramp), .. })
                    if ramp.configured_shares == spec.shares() =>
                {
                    overlay.shares.insert(name.clone(), (ramp.arm.clone(), ramp.share()));
                }
                (None, Rollout { left_out: Some(left_out), .. }) => {
                    overlay.left_out.insert(name.clone(), left_out.clone());
                }
                _ => {}
            }
        }
        overlay
    }
}

impl Experiments {
    /// The config that is to be put in force.
    pub(crate) fn with_rollouts(&self, mut config: Config) -> Config {
        let State { logs, applied, .. } = &mut *self.state.lock();
        applied.forget_old_ramps(&config, logs);
        applied.configured.clone_from(&config.experiments);
        for (_, log) in logs.iter_mut().filter(|(name, _)| applied.configured(name).is_none()) {
            losers::note_end(log);
            losers::forget_replaced(log, &config);
        }
        applied.overlay = applied.wanted(logs);
        for spec in &mut config.experiments {
            if let Some((arm, share)) = applied.overlay.shares.get(&*spec.name) {
                tracing::info!(experiment = &*spec.name, arm, share, "a rollout sets the shares");
                *spec = spec.with_share(arm, *share).into();
            }
        }
        for (experiment, LeftOut { model, backends, .. }) in &applied.overlay.left_out {
            tracing::warn!(
                experiment,
                model,
                ?backends,
                "these lost the experiment, and stay out of the model's pool; remove them from the \
                 config, or let them back with tailwise admin reset-arms"
            );
            config.left_out.extend(backends.iter().map(|entry| (model.clone(), entry.clone())));
        }
        config
    }

    /// Takes the schedules' steps that are due. Returns whether the config must be applied again.
    pub(crate) fn advance_rollouts(&self) -> bool {
        let State { logs, running, applied, .. } = &mut *self.state.lock();
        for (name, (arm, share)) in &applied.overlay.shares {
            let Some((running, log)) = running.get(&**name).zip(logs.get_mut(name)) else {
                continue;
            };
            let is_due = |ramp: &Ramp| {
                (&ramp.arm, ramp.share()) == (arm, *share)
                    && ramp.next().is_some_and(|(_, at_ms)| at_ms <= now_ms())
            };
            if log.ramp().is_some_and(is_due)
                && running.may_grow(log, arm)
                && let Some(ramp) = log.rollout.as_mut().and_then(|it| it.ramp.as_mut())
            {
                (ramp.step, ramp.step_began_at_ms) = (ramp.step + 1, now_ms());
            }
        }
        applied.wanted(logs) != applied.overlay
    }

    /// It takes effect when the config is next applied. Blocks on the disk. The inner error says
    /// that it could not be saved.
    pub(crate) fn decide(
        &self,
        experiment: &str,
        change: RolloutChange,
    ) -> Result<Result<(), ApiError>, ApiError> {
        // Another gateway on this folder may have stopped the arm.
        let _ = self.save();
        {
            let State { logs, applied, .. } = &mut *self.state.lock();
            let unknown =
                || ErrorCode::NotFound.because("no experiment has this name; see /api/experiments");
            let log = logs.get_mut(experiment).ok_or_else(unknown)?;
            let spec = applied.configured(experiment).ok_or_else(unknown);
            let ramp = match change {
                RolloutChange::Ramp { arm, steps, every } => {
                    Some(ramp(spec?, log, arm, steps, every)?)
                }
                RolloutChange::RollBack => {
                    let spec = spec?;
                    Some(ramp(spec, log, spec.arms[CONTROL].name.to_string(), vec![1.0], None)?)
                }
                RolloutChange::Reset => None,
            };
            let (arm, steps) = ramp.as_ref().map(|it| (it.arm.clone(), it.steps.clone())).unzip();
            tracing::info!(experiment, arm, ?steps, "rollout changed through the admin API");
            log.decide(now_ms(), |rollout| (rollout.ramp, rollout.left_out) = (ramp, None));
        }
        Ok(self.save_change())
    }

    /// Takes over those of the other replicas' rollouts that are later, and returns the latest of all.
    pub(super) fn merge_rollouts(
        &self,
        shared: &BTreeMap<String, Rollout>,
    ) -> BTreeMap<String, Rollout> {
        let State { logs, .. } = &mut *self.state.lock();
        for (name, rollout) in shared {
            let own = &mut logs.entry(name.clone()).or_default().rollout;
            if rollout.is_later_than(own.as_ref()) {
                *own = Some(rollout.clone());
                self.save_now.notify_one();
            }
        }
        let latest = |(name, log): (&String, &Log)| {
            let own = log.rollout.as_ref()?;
            let other = shared.get(name).filter(|other| !own.is_later_than(Some(other)));
            Some((name.clone(), other.unwrap_or(own).clone()))
        };
        let mut all: Vec<_> = logs.iter().filter_map(latest).collect();
        all.sort_by_key(|(_, rollout)| rollout.decided_at_ms);
        all.into_iter().rev().take(MAX_SHARED).collect()
    }
}

fn ramp(
    spec: &Experiment,
    log: &Log,
    arm: String,
    steps: Vec<f64>,
    every: Option<Duration>,
) -> Result<Ramp, ApiError> {
    let at = spec.arms.iter().position(|other| *other.name == *arm);
    let unknown = "the experiment has no such arm; see /api/experiments";
    let is_control = at.ok_or_else(|| ErrorCode::NotFound.because(unknown))? == CONTROL;
    let is_share = |share: &f64| *share > 0.0 && *share <= 1.0;
    let objection = if !(1..=MAX_STEPS).contains(&steps.len()) || !steps.iter().all(is_share) {
        format!("give 1 to {MAX_STEPS} shares, each above 0 and at most 1")
    } else if !steps.is_sorted_by(|earlier, later| earlier < later) {
        "each share must be larger than the one before".into()
    } else if every.is_some() != (steps.len() > 1) {
        "a schedule needs both several shares and the time between them (every)".into()
    } else if is_control && steps != [1.0] {
        "the control has what the other arm leaves; ramp that one, or roll back".into()
    } else if let Some(stop) = log.stopped.get(&arm).filter(|_| !is_control) {
        format!("the arm is stopped ({}); resume it first", stop.reason)
    } else {
        return Ok(Ramp {
            arm,
            is_control,
            steps,
            step: 0,
            step_began_at_ms: now_ms(),
            every_ms: every.unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX),
            configured_shares: spec.shares(),
        });
    };
    Err(ErrorCode::InvalidRequest.because(objection))
}

/// Whether this gateway has gone on without the ramp since it was decided, because the experiment
/// was out of the config or had other shares there.
fn was_set_aside(ramp: &Ramp, log: &Log) -> bool {
    let Some(last) = log.epochs.last() else { return false };
    let began_at = ramp.step_began_at_ms / 1000;
    let has_other_share =
        last.arms.iter().any(|it| it.name == ramp.arm && it.share != ramp.share());
    (last.number == log.ended_in && last.started_at >= began_at)
        || (has_other_share && last.started_at > began_at)
}
