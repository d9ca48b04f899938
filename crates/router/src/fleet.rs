//! Changes to the backends, pools and tenants.

use std::sync::Arc;

use foldhash::HashMap;
use tailwise_config::Limits;
use tailwise_core::{Moment, Slo};
use tailwise_scheduler::{
    BackendId, Capacity, Knowledge, PoolId, Rules, Scheduler, ServedModel, Slots, TenantId,
    TenantRules,
};

use crate::router::settings;

/// The fleet under the names that replicas have in common, since each numbers its backends and
/// pools in its own way.
#[derive(Default)]
pub(crate) struct Directory {
    pub tenants: HashMap<TenantId, TenantRules>,
    pub servers: HashMap<BackendId, Server>,
    /// Each pool's public model name and targets.
    pub pools: HashMap<PoolId, (Arc<str>, Slo)>,
}

#[derive(Default)]
pub(crate) struct Server {
    /// A hash of its URL.
    pub identity: u64,
    /// Only a configured or discovered count, which is a hard cap.
    pub slots: Option<u32>,
    pub pools: Vec<PoolId>,
}

impl Directory {
    pub fn server(&self, identity: u64) -> Option<(BackendId, &Server)> {
        let found = self.servers.iter().find(|(_, server)| server.identity == identity);
        found.map(|(id, server)| (*id, server))
    }
}

/// The changes of one [`Router::apply`](crate::Router::apply).
pub struct FleetUpdate<'a> {
    pub(crate) scheduler: &'a mut Scheduler,
    pub(crate) directory: &'a mut Directory,
    pub(crate) now: Moment,
    pub(crate) has_replicas: bool,
}

impl FleetUpdate<'_> {
    pub fn set_limits(&mut self, limits: &Limits) {
        self.scheduler.set_settings(settings(limits));
    }

    /// Adds a tenant or changes its rules. What it holds and has used carries over.
    pub fn set_tenant(&mut self, id: TenantId, rules: TenantRules) {
        self.directory.tenants.insert(id, rules);
        self.scheduler.set_tenant(self.now, id, rules);
    }

    /// The requests that it has go on, under its last rules.
    pub fn remove_tenant(&mut self, id: TenantId) {
        self.directory.tenants.remove(&id);
        self.scheduler.remove_tenant(id);
    }

    /// It needs [`Self::set_pool`] before any backend serves it.
    pub fn add_pool(&mut self, rules: Rules) -> PoolId {
        self.scheduler.add_pool(rules)
    }

    pub fn set_pool(&mut self, pool: PoolId, model: Arc<str>, rules: Rules, is_shadow: bool) {
        self.directory.pools.insert(pool, (model, rules.slo));
        self.scheduler.set_rules(pool, rules);
        self.scheduler.set_shadow(pool, is_shadow);
    }

    /// It starts down, with no models. It may take over the id of one of the `retired`.
    pub fn add_backend(&mut self, identity: u64, retired: &[BackendId]) -> BackendId {
        let id = self.scheduler.add_backend(retired.iter().copied());
        self.directory.servers.insert(id, Server { identity, ..Server::default() });
        if self.has_replicas {
            self.scheduler.set_identity(id, identity);
        }
        id
    }

    /// A backend that was retired returns. What it runs and its speeds still count.
    pub fn put_back(&mut self, id: BackendId) {
        self.scheduler.put_back(self.now, id);
    }

    /// For a backend that passed its health check before it was added.
    pub fn mark_up(&mut self, id: BackendId) {
        self.scheduler.probe_passed(self.now, id);
    }

    pub fn set_draining(&mut self, id: BackendId, is_draining: bool) {
        self.scheduler.set_draining(self.now, id, is_draining);
    }

    /// Replaces a backend's capacity and models. What it runs and its speeds stay.
    pub fn describe(
        &mut self,
        id: BackendId,
        capacity: Capacity,
        models: Vec<(PoolId, ServedModel)>,
    ) {
        if let Some(server) = self.directory.servers.get_mut(&id) {
            server.slots =
                if let Slots::Known(slots) = capacity.slots { Some(slots) } else { None };
            server.pools = models.iter().map(|(pool, _)| *pool).collect();
        }
        self.scheduler.describe(self.now, id, capacity, models);
    }

    /// Starts a model from what an earlier process learnt of it. False if it has been measured
    /// here already, or if `known` makes no sense.
    pub fn restore(&mut self, id: BackendId, pool: PoolId, known: &Knowledge) -> bool {
        self.scheduler.restore(id, pool, known)
    }
}
