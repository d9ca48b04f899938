//! One config in force, with the backends and tenants made from it. A request keeps the snapshot
//! that it arrived under, so a reload never changes its rules half way.

mod backend;
mod condition;
mod residency;
mod tenant;

use std::sync::Arc;

use arc_swap::ArcSwap;
use tailwise_config::Config;
use tailwise_scheduler::BackendId;

pub(crate) use backend::Backend;
pub(crate) use tenant::{Tenant, Tenants};

/// The newest snapshot. It is replaced only inside [`tailwise_router::Router::apply`], so that it
/// has every backend that the router can choose.
pub(crate) type Current = Arc<ArcSwap<Snapshot>>;

pub(crate) struct Snapshot {
    pub config: Config,
    pub tenants: Tenants,
    /// By id. One that was removed stays, retired, until its id is taken over.
    pub all_backends: Vec<Arc<Backend>>,
    /// Their names, for what outlives this snapshot.
    pub backend_names: Arc<[Arc<str>]>,
}

impl Snapshot {
    pub fn new(config: Config, tenants: Tenants, all_backends: Vec<Arc<Backend>>) -> Self {
        let backend_names = all_backends.iter().map(|backend| backend.name.clone()).collect();
        Self { config, tenants, all_backends, backend_names }
    }

    /// Those that the config has.
    pub fn backends(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.all_backends.iter().filter(|backend| !backend.retired)
    }

    pub fn backend(&self, id: BackendId) -> &Arc<Backend> {
        &self.all_backends[id.0]
    }

    pub fn backend_named(&self, name: &str) -> Option<&Arc<Backend>> {
        self.backends().find(|backend| *backend.name == *name)
    }

    pub fn has_tenants(&self) -> bool {
        !self.config.tenants.is_empty()
    }
}
