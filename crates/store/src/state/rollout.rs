//! Where an experiment's traffic goes in spite of the config, while it runs and after it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Log;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Rollout {
    /// In milliseconds since 1970. Among replicas, the latest decision holds.
    pub decided_at_ms: u64,
    /// It applies while the config has the experiment.
    pub ramp: Option<Ramp>,
    /// It applies once the config no longer has it.
    pub left_out: Option<LeftOut>,
}

/// A promotion is a ramp to a share of 1, and a rollback is the control's promotion.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Ramp {
    pub arm: String,
    pub is_control: bool,
    /// Its shares, in turn.
    pub steps: Vec<f64>,
    /// Its place among them.
    pub step: usize,
    /// In milliseconds since 1970.
    pub step_began_at_ms: u64,
    /// The least that a step lasts.
    pub every_ms: u64,
    /// The config's, at the time. An edit of those is a later decision than this one.
    pub configured_shares: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct LeftOut {
    pub model: String,
    /// The entries of the arms that had lost their traffic at the end.
    pub backends: BTreeSet<String>,
    /// Those of the arms that had it.
    pub in_favour_of: BTreeSet<String>,
}

impl Rollout {
    /// A schedule's step is no decision, so it never undoes another replica's rollback.
    pub fn is_later_than(&self, other: Option<&Self>) -> bool {
        let order = |it: &Self| (it.decided_at_ms, it.ramp.as_ref().map(|ramp| ramp.step));
        Some(order(self)) > other.map(order)
    }
}

impl Ramp {
    pub fn share(&self) -> f64 {
        self.steps.get(self.step).copied().unwrap_or(1.0)
    }

    /// The next share, and the earliest time for it in milliseconds since 1970.
    pub fn next(&self) -> Option<(f64, u64)> {
        let share = self.steps.get(self.step + 1)?;
        Some((*share, self.step_began_at_ms.saturating_add(self.every_ms)))
    }
}

impl Log {
    pub fn ramp(&self) -> Option<&Ramp> {
        self.rollout.as_ref()?.ramp.as_ref()
    }

    /// Forgets a ramp that was decided under other shares than the config has now.
    pub fn ignore_ramp_unless_for(&mut self, shares: &BTreeMap<String, f64>) {
        if let Some(rollout) = &mut self.rollout {
            rollout.ramp.take_if(|ramp| ramp.configured_shares != *shares);
        }
    }

    /// Changes the rollout, as a decision later than any before it.
    pub fn decide(&mut self, now_ms: u64, change: impl FnOnce(&mut Rollout)) {
        let rollout = self.rollout.get_or_insert_default();
        rollout.decided_at_ms = now_ms.max(rollout.decided_at_ms.saturating_add(1));
        change(rollout);
    }
}
