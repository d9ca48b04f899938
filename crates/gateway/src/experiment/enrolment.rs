//! One request's part in an experiment: its arm, and how it counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tailwise_core::signs::Reading;
use tailwise_core::{Outcome, Record, Role, Trial};
use tailwise_router::Router;
use tailwise_scheduler::{Harm, PoolId, Refusal, Scope};

use super::Experiments;
use crate::fleet::{Arms, CONTROL};
use crate::observe::{Pair, Recording};
use crate::request::Call;

pub(crate) struct Enrolment {
    arms: Arc<Arms>,
    arm: usize,
    /// The arm that is to get a copy, until that is sent.
    shadow: Option<usize>,
    was_refused: bool,
    /// Its arm refused it although it had a backend in service.
    was_failed_by_arm: bool,
    /// Its client could not know its arm, as it is the first request of its conversation.
    is_blind: bool,
    /// Some engines refuse an output limit of zero, and others do not.
    asks_for_nothing: bool,
    /// Set for a copy.
    pub pair: Option<Arc<Pair>>,
}

/// One of a shadow's `max_concurrency` places.
pub(crate) struct ShadowPlace(Arc<AtomicU32>);

impl Enrolment {
    /// `None` unless its model has an experiment that includes it.
    pub fn assign(experiments: &Experiments, call: &Call, record: &mut Record) -> Option<Self> {
        experiments.feedback.expect(record);
        let arms =
            call.route.arms_for(record.tenant.as_deref()).filter(|_| !call.endpoint.is_opaque())?;
        let conversation = *record.conversation.get_or_insert_with(|| call.fingerprint());
        let (epoch, running) = experiments.epoch_and_running_arms(&arms.spec);
        let arm = Some(arms.arm_of(conversation)).filter(|arm| running[*arm]).unwrap_or(CONTROL);
        let may_copy = call.only.is_none() && !record.batch;
        let shadow = arms.shadow_of(conversation).filter(|arm| running[*arm] && may_copy);
        record.arm = Some(arms.spec.arms[arm].name.clone());
        record.trial = Some(Trial {
            experiment: arms.spec.name.clone(),
            epoch,
            role: Role::Member,
            // Not from its prompt, which a hash without the journal's key would let a reader guess.
            pair: call.session.and_then(|session| arms.shared_name(session)),
        });
        Some(Self {
            shadow,
            is_blind: experiments.is_new_conversation(&arms.spec.name, conversation),
            asks_for_nothing: call.max_output() == Some(0),
            ..Self::new(arms.clone(), arm)
        })
    }

    pub fn arm_name(&self) -> &Arc<str> {
        &self.arms.spec.arms[self.arm].name
    }

    pub fn is_copy(&self) -> bool {
        self.max_copies().is_some()
    }

    pub fn first_pool(&self) -> (PoolId, Scope) {
        self.arms.first_pool(self.arm)
    }

    /// Its own arm will not take it.
    pub fn refused(&mut self, router: &Router, refusal: Refusal) {
        self.was_refused = true;
        self.was_failed_by_arm = refusal == Refusal::NoBackend
            && router.status().is_in_service(self.arms.pools[self.arm]);
    }

    pub fn sent_to(&self, backend: &tailwise_config::Backend, record: &mut Record) {
        // The model that takes a spill may run on the arm's own backends.
        let is_own_arm =
            self.arms.spec.arm_with(backend) == Some(self.arm) && record.spilled_from.is_none();
        if let Some(trial) = record.trial.as_mut().filter(|_| !self.is_copy()) {
            trial.role = if is_own_arm { Role::Member } else { Role::Diverted };
        }
    }

    /// The enrolment of its copy, once, if it is due for one.
    pub fn take_copy(&mut self) -> Option<Self> {
        Some(Self::new(self.arms.clone(), self.shadow.take()?))
    }

    /// For a copy. `None` if its shadow runs as many as it may.
    pub fn take_place(&self, experiments: &Experiments) -> Option<ShadowPlace> {
        let place = ShadowPlace(experiments.running_copies(&self.arms.spec.name));
        (place.0.fetch_add(1, Ordering::Relaxed) < self.max_copies().unwrap_or(0)).then_some(place)
    }

    pub fn count_as_skipped(&self, experiments: &Experiments) {
        experiments.skipped_copy(&self.arms.spec.name, self.arm_name());
    }

    /// For a request that has ended.
    pub fn count(&self, experiments: &Experiments, recording: &mut Recording) {
        recording.judge();
        let record = &recording.record;
        // A shadow that had no room is like one at its cap, and the copy says nothing of its speed.
        if self.is_copy() && record.attempts == 0 && record.outcome == Outcome::Rejected {
            self.count_as_skipped(experiments);
            return recording.discard();
        }
        let is_clients_doing =
            record.outcome == Outcome::ClientError && (!self.is_blind || self.asks_for_nothing);
        // An arm that is down or drained is sent nothing and so hurts nobody, which lets its engine
        // restart without the guardrail stopping it.
        let harm = match (self.is_copy(), self.was_refused) {
            (true, _) => None,
            // It cannot be late, so thousands of them would hide the harm done to the rest.
            _ if record.batch => None,
            _ if record.spilled_from.is_some() => Some(Harm::Queued),
            (_, true) => self.was_failed_by_arm.then_some(Harm::Failed),
            _ if is_clients_doing => None,
            _ => Harm::of(record),
        };
        // Any sign can be prompted for, so a client that knows its arm could have that stopped.
        let reading = Reading::of(record).filter(|_| self.is_blind);
        experiments.observe(record, harm, reading);
        if let Some(pair) = &self.pair {
            pair.keep_copy(recording);
        }
    }

    fn new(arms: Arc<Arms>, arm: usize) -> Self {
        Self {
            arms,
            arm,
            shadow: None,
            was_refused: false,
            was_failed_by_arm: false,
            is_blind: false,
            asks_for_nothing: false,
            pair: None,
        }
    }

    fn max_copies(&self) -> Option<u32> {
        self.arms.spec.arms[self.arm].max_copies
    }
}

impl Drop for ShadowPlace {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
