//! One config in force, with the backends and tenants made from it. A request keeps the snapshot
//! that it arrived under, so a reload never changes its rules half way.

mod backend;
mod condition;
mod rank;
mod residency;
mod tenant;

use std::sync::Arc;

use arc_swap::ArcSwap;
use tailwise_config::Config;
use tailwise_scheduler::BackendId;

pub(crate) use backend::{Backend, Server};
pub(crate) use rank::Rank;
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

    /// The one of this name, or else the ranks of the server of this name.
    pub fn backends_called(&self, name: &str) -> Vec<Arc<Backend>> {
        match self.backend_named(name) {
            Some(backend) => vec![backend.clone()],
            None => self.backends().filter(|it| it.configured().name == name).cloned().collect(),
        }
    }

    /// One backend for each address.
    pub fn servers(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.backends().filter(|backend| backend.stands_for_server())
    }

    /// The backends at this one's address, in the order of their ranks. Only itself, if it is no
    /// rank or has been removed.
    pub fn ranks_of(&self, id: BackendId) -> Vec<Arc<Backend>> {
        let backend = self.backend(id);
        if backend.rank.is_none() || backend.retired {
            return vec![backend.clone()];
        }
        let is_beside = |other: &&Arc<Backend>| other.server_identity == backend.server_identity;
        let mut ranks: Vec<_> = self.backends().filter(is_beside).cloned().collect();
        ranks.sort_by_key(|rank| rank.rank_index());
        ranks
    }

    pub fn has_tenants(&self) -> bool {
        !self.config.tenants.is_empty()
    }
}
