//! One config in force, with the backends and tenants made from it. A request keeps the one that
//! it arrived under.

use std::sync::Arc;

use tailwise_config::{Auth, Config};
use tailwise_scheduler::BackendId;

use crate::access::Access;
use crate::backend::Backend;
use crate::tenants::Tenants;

pub(crate) struct Live {
    pub config: Config,
    pub access: Access,
    pub tenants: Tenants,
    /// By id. One that was removed stays, retired, until its id is taken over.
    pub seats: Vec<Arc<Backend>>,
    /// Their names, for what outlives this config.
    pub names: Arc<[Arc<str>]>,
}

impl Live {
    pub fn new(config: Config, tenants: Tenants, seats: Vec<Arc<Backend>>) -> Self {
        let has_keys = config.auth == Auth::Keys;
        Self {
            access: Access::new(config.listen, config.allowed.clone(), has_keys),
            names: seats.iter().map(|backend| backend.name.clone()).collect(),
            config,
            tenants,
            seats,
        }
    }

    pub fn backends(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.seats.iter().filter(|backend| !backend.retired)
    }

    pub fn backend(&self, id: BackendId) -> &Arc<Backend> {
        &self.seats[id.0]
    }

    pub fn backend_named(&self, name: &str) -> Option<&Arc<Backend>> {
        self.backends().find(|backend| *backend.name == *name)
    }
}
