//! The arms of one experiment under one config: their pools, and which conversations belong to each.

use std::sync::Arc;

use tailwise_config::Experiment;
use tailwise_scheduler::{BackendId, PoolId, Scope};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::snapshot::Snapshot;

/// The index of the control among the arms. A model with no experiment is its own control.
pub(crate) const CONTROL: usize = 0;

pub(crate) struct Arms {
    pub spec: Arc<Experiment>,
    /// By arm. The control's is the model's own, which also has the backends that are in no arm.
    pub pools: Vec<PoolId>,
    /// Those backends, if there are any.
    unassigned: Option<Arc<[BackendId]>>,
    seeds: Vec<u64>,
    /// A hash of its design, which its replicas share.
    design_seed: u64,
}

impl Arms {
    pub(super) fn new(spec: &Arc<Experiment>, pools: &[PoolId], snapshot: &Snapshot) -> Self {
        let unassigned =
            snapshot.backends().filter(|backend| spec.arm_with(&backend.spec).is_none());
        let unassigned: Arc<[_]> = unassigned.map(|backend| backend.id).collect();
        let seed = |name: &str| xxh3_64(format!("{}\n{name}", spec.salt).as_bytes());
        Self {
            pools: pools.iter().copied().take(spec.arms.len()).collect(),
            unassigned: (!unassigned.is_empty()).then_some(unassigned),
            seeds: spec.arms.iter().map(|arm| seed(&arm.name)).collect(),
            design_seed: xxh3_64(spec.design(&snapshot.config).as_bytes()),
            spec: spec.clone(),
        }
    }

    /// Weighted rendezvous hashing, so that a change of shares moves few conversations. Releases
    /// must agree on it, as they run side by side in an upgrade.
    pub fn arm_of(&self, conversation: u64) -> usize {
        let arms = self.spec.arms.iter().enumerate().filter(|(_, arm)| arm.max_copies.is_none());
        let times = arms.map(|(at, arm)| (at, -self.draw(at, conversation).ln() / arm.share));
        times.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(CONTROL, |(at, _)| at)
    }

    /// Where a member of `arm` is sent first.
    pub fn first_pool(&self, arm: usize) -> (PoolId, Scope) {
        let excluded = self.unassigned.clone().filter(|_| arm == CONTROL);
        let is_copy = self.spec.arms[arm].max_copies.is_some();
        (self.pools[arm], Scope { excluded, has_fallback: !is_copy, is_copy, ..Scope::default() })
    }

    /// Whole conversations are copied, so that the shadow's cache is as warm as the control's.
    pub fn shadow_of(&self, conversation: u64) -> Option<usize> {
        let at = self.spec.arms.iter().position(|arm| arm.max_copies.is_some())?;
        (self.draw(at, conversation) < self.spec.arms[at].share).then_some(at)
    }

    /// A name for the conversation that is the same on every replica, unlike the journal's own.
    /// With a shadow there is none, as its place in the record is taken by the pair's number.
    pub fn shared_name(&self, session: u64) -> Option<u64> {
        let has_shadow = self.spec.arms.iter().any(|arm| arm.max_copies.is_some());
        (!has_shadow).then(|| xxh3_64_with_seed(&session.to_le_bytes(), self.design_seed))
    }

    /// Between 0 and 1, and never either.
    fn draw(&self, arm: usize, conversation: u64) -> f64 {
        let hash = xxh3_64_with_seed(&conversation.to_le_bytes(), self.seeds[arm]);
        ((hash >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }
}
