//! One request's part in an experiment: its arm, and how it counts.

use std::sync::Arc;

use tailwise_core::{Record, Role, Trial};
use tailwise_scheduler::{Harm, PoolId, Refusal, Scope};

use super::{CONTROL, Experiment};
use crate::Gateway;
use crate::intake::Call;

pub(crate) struct Enrolment {
    pub experiment: Arc<Experiment>,
    pub arm: usize,
    /// The arm that is to get a copy, until that is sent.
    pub shadow: Option<usize>,
    was_refused: bool,
    /// Its arm had a backend in service, and could not be trusted with it.
    was_let_down: bool,
}

impl Enrolment {
    /// Assigns the request, if its model has an experiment that includes it.
    pub fn of(
        gateway: &Gateway,
        call: &Call,
        session: Option<u64>,
        record: &mut Record,
    ) -> Option<Self> {
        let experiment =
            call.route.experiment_for(record).filter(|_| !call.endpoint.is_opaque())?;
        let conversation = *record.conversation.get_or_insert_with(|| call.fingerprint());
        let (epoch, running) = gateway.experiments.standing(&experiment.spec);
        let arm =
            Some(experiment.arm_of(conversation)).filter(|it| running[*it]).unwrap_or(CONTROL);
        let shadow =
            experiment.shadow_of(conversation).filter(|it| running[*it] && call.only.is_none());
        record.arm = Some(experiment.spec.arms[arm].name.clone());
        record.trial = Some(Trial {
            experiment: experiment.spec.name.clone(),
            epoch,
            role: Role::Member,
            // Not from its prompt, which a hash without the journal's key would let a reader guess.
            pair: session.and_then(|session| experiment.shared_name(session)),
        });
        Some(Self { shadow, ..Self::new(experiment.clone(), arm) })
    }

    pub fn new(experiment: Arc<Experiment>, arm: usize) -> Self {
        Self { experiment, arm, shadow: None, was_refused: false, was_let_down: false }
    }

    pub fn is_copy(&self) -> bool {
        self.experiment.spec.arms[self.arm].max_copies.is_some()
    }

    pub fn home(&self) -> (PoolId, Scope) {
        self.experiment.home(self.arm)
    }

    /// Its own arm will not take it.
    pub fn refused(&mut self, gateway: &Gateway, refusal: Refusal) {
        let home = self.experiment.pools[self.arm];
        self.was_refused = true;
        self.was_let_down = refusal == Refusal::NoBackend
            && gateway.dispatcher.with(|scheduler, _| scheduler.is_in_service(home));
    }

    pub fn sent_to(&self, backend: &tailwise_config::Backend, record: &mut Record) {
        let is_home = self.experiment.spec.arm_with(backend) == Some(self.arm);
        if let Some(trial) = record.trial.as_mut().filter(|_| !self.is_copy()) {
            trial.role = if is_home { Role::Member } else { Role::Diverted };
        }
    }

    /// `None` if it says nothing about harm. An arm that is down or drained is sent nothing and
    /// so hurts nobody, which lets its engine restart without a stop.
    pub fn harm(&self, record: &Record) -> Option<Harm> {
        match (self.is_copy(), self.was_refused) {
            (true, _) => None,
            (_, true) => self.was_let_down.then_some(Harm::Failed),
            _ => Harm::of(record),
        }
    }
}
