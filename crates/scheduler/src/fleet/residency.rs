//! How many models a server keeps loaded, and what it takes to load one.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::Moment;

use super::ledger::Run;
use super::{Deployment, Fleet};
use crate::id::{BackendId, PoolId};
use crate::model::{duration, moving_average};

/// How many models a server keeps loaded at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModelLimit {
    /// Loading one never unloads another.
    #[default]
    None,
    Known(u32),
    /// It unloads models when it is short of memory. The limit is learnt when that is first seen.
    Unknown,
}

#[derive(Debug, Default)]
pub(crate) struct Residency {
    pub(super) declared: ModelLimit,
    learnt: Option<u32>,
    /// A request has begun a load, and no probe has yet told what that evicted.
    has_begun_load: bool,
    /// When the last model to be loaded was ready, or is expected to be.
    pub turn_began: Moment,
    /// When a request for a swappable model last ended there.
    pub last_end: Moment,
    /// When a swappable model last answered an interactive request.
    pub last_interactive: Option<Moment>,
}

impl Residency {
    pub fn limit(&self) -> Option<u32> {
        match self.declared {
            ModelLimit::None => None,
            ModelLimit::Known(models) => Some(models),
            ModelLimit::Unknown => self.learnt,
        }
    }
}

impl Deployment {
    pub fn is_swappable(&self) -> bool {
        !self.withdrawn && self.model.is_swappable
    }

    /// In seconds.
    pub fn load_seconds(&self) -> f64 {
        /// What it takes to load a small model from a local disk.
        const PRESUMED: f64 = 5.0;
        if self.load_time.is_zero() { PRESUMED } else { self.load_time.as_secs_f64() }
    }

    /// The model is loaded, as a run has had its first token, or a whole reply of `unseen_tokens`.
    pub(super) fn answered(
        &mut self,
        now: Moment,
        run: &Run,
        unseen_tokens: u32,
        residency: &mut Residency,
    ) {
        /// In loads. It is short, since the first is from the disk and the others from its cache.
        const WINDOW: u32 = 3;

        // A probe may have seen the model loaded before it could answer.
        if std::mem::take(&mut self.model.unloaded) || run.times_load {
            residency.turn_began = now;
        }
        if self.model.is_swappable && !run.charge.is_batch {
            residency.last_interactive = Some(now);
        }
        // Until its speed is known, a whole reply's time cannot be told from the load's.
        if run.times_load && (unseen_tokens == 0 || self.speed().is_measured()) {
            let (speed, tokens) = (self.speed(), run.timing.prompt_tokens);
            let work = speed.idle_ttft(0, tokens) + speed.idle_decode(unseen_tokens.into(), tokens);
            let work = if speed.is_measured() { duration(work) } else { Duration::ZERO };
            let took = now.since(run.timing.started).saturating_sub(work);
            self.load_time =
                moving_average(self.load_time, took.max(Duration::from_millis(1)), WINDOW);
        }
    }
}

impl Fleet {
    /// The names of the models that are loaded on a backend, the least recently used first.
    pub(super) fn loaded_on(&self, id: BackendId) -> Vec<Arc<str>> {
        let mut loaded: Vec<_> = self.deployments_on(id).map(|(_, it)| it).collect();
        loaded.retain(|it| it.is_swappable() && !it.model.unloaded);
        loaded.sort_by_key(|it| std::cmp::Reverse(it.last_started));
        let mut names = Vec::new();
        for deployment in loaded {
            if !names.contains(&deployment.model.model) {
                names.insert(0, deployment.model.model.clone());
            }
        }
        names
    }

    /// A request is about to load its model, which evicts another if the backend is at its limit.
    pub(super) fn begin_load(&mut self, now: Moment, pool: PoolId, deployment: usize) {
        let own = &self.pool(pool).deployments[deployment];
        let (id, ready) = (own.backend, now + duration(own.load_seconds()));
        // Requests that join a load under way must not put off the end of its turn.
        if own.is_swappable() && !self.backend(id).ledger.has_run_of(pool) {
            let model = own.model.model.clone();
            let residency = &mut self.backend_mut(id).residency;
            (residency.turn_began, residency.has_begun_load) = (ready, true);
            self.make_room_for(id, &model);
        }
    }

    /// Takes the least recently used models to be unloaded, as far as the limit requires.
    fn make_room_for(&mut self, id: BackendId, model: &Arc<str>) {
        let Some(limit) = self.backend(id).residency.limit() else { return };
        let mut evicted = self.loaded_on(id);
        if evicted.contains(model) {
            return;
        }
        evicted.truncate((evicted.len() + 1).saturating_sub(limit as usize));
        self.change_deployments(id, |other| {
            if evicted.contains(&other.model.model) {
                other.unload();
            }
        });
    }

    /// A probe has told which models are loaded, and those `before` were thought to be. One that
    /// has gone while another was loaded was evicted, so the backend holds no more than it has now.
    pub(super) fn learn_model_limit(&mut self, now: Moment, id: BackendId, before: &[Arc<str>]) {
        /// A model that was idle for longer may have been unloaded for that.
        const IN_USE: Duration = Duration::from_secs(60);

        let loaded = self.loaded_on(id);
        let is_in_use = |it: &Deployment| it.last_started.is_some_and(|at| now.since(at) < IN_USE);
        let all = || self.deployments_on(id).map(|(_, it)| it).filter(|it| it.is_swappable());
        let in_use = || all().filter(|it| is_in_use(it));
        let has_one_gone = in_use().any(|gone| {
            let name = &gone.model.model;
            before.contains(name)
                && !loaded.contains(name)
                && in_use().any(|other| other.model.model != *name)
        });
        let is_loading = |(pool, it): &(PoolId, &Deployment)| {
            it.is_swappable() && it.model.unloaded && self.backend(id).ledger.has_run_of(*pool)
        };
        let loading = self.deployments_on(id).find(is_loading);
        let loading = loading.map(|(_, it)| it.model.model.clone());

        let (count, residency) = (loaded.len() as u32, &mut self.backend_mut(id).residency);
        // Without a load, it went in a restart, at the end of its keep-alive, or by hand.
        let has_loaded = residency.has_begun_load || loaded.iter().any(|it| !before.contains(it));
        residency.learnt = if has_one_gone && has_loaded {
            Some(count.max(1))
        } else {
            residency.learnt.map(|it| it.max(count))
        };
        residency.has_begun_load = loading.is_some();

        // The probe may be from before a load that is now under way.
        if let Some(model) = loading {
            self.make_room_for(id, &model);
        }
    }
}
