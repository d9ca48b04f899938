//! What operators do to experiments, and what is noted of them in the background.

use std::sync::Arc;
use std::time::Duration;

use tailwise_config::Experiment;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::{Log, Stop};
use tokio::task::spawn_blocking;

use super::CONTROL;
use super::running::now;
use super::survey::Survey;
use crate::Gateway;

const SAVE_PERIOD: Duration = Duration::from_millis(500);

impl Gateway {
    /// Each experiment in force, with its epochs and stops.
    pub fn experiments(&self) -> Vec<(Arc<Experiment>, Log)> {
        let (live, register) = (self.live(), &self.experiments);
        let logged = |spec: &Arc<Experiment>| {
            register.with(&spec.name, |running, log| {
                Some((running.spec.clone(), running.own_part(log)))
            })
        };
        live.config.experiments.iter().filter_map(logged).collect()
    }

    /// Blocks on the disk.
    pub fn set_stopped(&self, experiment: &str, arm: &str, stopped: bool) -> Result<(), ApiError> {
        // Another gateway on this folder may have made the stop that this is to end.
        let _ = self.experiments.save();
        let changed = self.experiments.with(experiment, |running, log| {
            if running.spec.arms.iter().position(|it| *it.name == *arm)? == CONTROL {
                let why = "the control always runs; drain its backends, or name another control";
                return Some(Err(ErrorCode::InvalidRequest.because(why)));
            } else if stopped {
                let reason = "it was stopped through the admin API".into();
                log.stopped.entry(arm.into()).or_insert(Stop { at: now(), reason });
                tracing::info!(experiment, arm, "arm stopped");
            } else if log.stopped.remove(arm).is_some() {
                tracing::info!(experiment, arm, "arm resumed");
            }
            running.settle(log);
            Some(Ok(()))
        });
        let unknown = "no experiment has these names; see /api/experiments";
        changed.unwrap_or_else(|| Err(ErrorCode::NotFound.because(unknown)))?;
        self.experiments.save().map_err(|error| {
            ErrorCode::Overloaded.because(format!("it is in force, but not yet saved: {error}"))
        })
    }

    /// Takes over another replica's stop, or its resumption.
    pub(crate) fn follow_replica(&self, experiment: &str, arm: &str, stop: Option<Stop>) {
        self.experiments.with(experiment, |running, log| {
            if let Some(stop) = stop {
                tracing::warn!(experiment, arm, reason = stop.reason, "a replica stopped this arm");
                log.stopped.insert(arm.into(), stop);
            } else if log.stopped.remove(arm).is_some() {
                tracing::info!(experiment, arm, "a replica resumed this arm");
            }
            running.settle(log);
            Some(())
        });
        self.experiments.save_now.notify_one();
    }

    /// Blocks on the disk. A failure is logged, and the next call tries again.
    pub(crate) fn save_experiments(&self) {
        self.survey_arms();
        let _ = self.experiments.save();
    }

    /// Notes the arms' backends as they are now, and starts an epoch if one has changed. Besides
    /// its period, it is called when a backend is drained, resumed, found down or found up.
    pub(crate) fn survey_arms(&self) {
        let _in_order = self.experiments.surveying.lock();
        let live = self.live();
        for spec in &live.config.experiments {
            let survey = Survey::of(self, &live, spec);
            self.experiments.with(&spec.name, |running, log| {
                // A reload may have come between.
                Arc::ptr_eq(&running.spec, spec).then(|| {
                    running.survey = survey;
                    running.settle(log);
                })
            });
        }
    }
}

pub(crate) async fn keep_saving(gateway: Arc<Gateway>) {
    loop {
        let _ = tokio::time::timeout(SAVE_PERIOD, gateway.experiments.save_now.notified()).await;
        if gateway.experiments.is_loaded() {
            let gateway = gateway.clone();
            let _ = spawn_blocking(move || gateway.save_experiments()).await;
        }
    }
}
