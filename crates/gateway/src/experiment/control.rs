//! What operators do to experiments, and what is noted of them in the background.

use std::sync::Arc;
use std::time::Duration;

use tailwise_config::Experiment;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::{Log, Stop};
use tokio::task::spawn_blocking;

use super::CONTROL;
use super::running::now;
use crate::{Gateway, offers};

const SAVE_PERIOD: Duration = Duration::from_millis(500);
/// How many values of one fact an arm keeps.
const MAX_FACTS: usize = 16;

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
        self.note_arms_facts();
        let _ = self.experiments.save();
    }

    /// Adds what the backends now say of themselves to their arms' epochs.
    fn note_arms_facts(&self) {
        let live = self.live();
        let pairs =
            live.config.experiments.iter().flat_map(|it| live.backends().map(move |b| (it, b)));
        for (spec, backend) in pairs {
            let Some(arm) = spec.arm_with(&backend.spec) else { continue };
            let Some(facts) = backend.seen.facts.read().clone() else { continue };
            let offers = offers::offers(&live.config, &backend.spec, &facts);
            let Some(named) = offers.iter().find(|it| it.public_name == spec.model) else {
                continue;
            };
            let stated = facts.model(&named.offer.model).and_then(|it| it.quantization.as_ref());
            let quantization = backend.spec.labels.get("quantization").or(stated);
            self.experiments.with(&spec.name, |running, log| {
                let epoch = log.epochs.iter_mut().rfind(|it| it.number == running.epoch);
                let epoch = epoch.filter(|_| Arc::ptr_eq(&running.spec, spec))?;
                let known =
                    &mut epoch.arms.iter_mut().find(|it| *it.name == *spec.arms[arm].name)?.facts;
                known.engines.insert(facts.engine.to_string());
                if known.quantizations.len().max(known.contexts.len()) < MAX_FACTS {
                    known.quantizations.extend(quantization.map(|it| it.to_uppercase()));
                    known.contexts.extend(named.offer.context.known());
                }
                Some(())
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
