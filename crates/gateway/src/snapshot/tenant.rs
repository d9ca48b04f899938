//! The tenants of one config.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use tailwise_config::{Auth, Config, KeyHash};
use tailwise_scheduler::{Share, TenantId, TenantRules};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Default)]
pub(crate) struct Tenants {
    by_name: BTreeMap<Arc<str>, Arc<Tenant>>,
    by_key: HashMap<KeyHash, Arc<Tenant>>,
    pub has_private_caches: bool,
    /// Some callers must not see what others have had cached.
    pub has_several_caches: bool,
}

pub(crate) struct Tenant {
    /// From its name, so that its counts carry over any reload, even one that drops it for a while.
    pub id: TenantId,
    pub spec: Arc<tailwise_config::Tenant>,
}

impl Tenants {
    pub fn new(config: &Config) -> Self {
        let mut tenants = Self::default();
        for spec in &config.tenants {
            let id = Tenant::id_of(&spec.name);
            let tenant = Arc::new(Tenant { id, spec: spec.clone() });
            tenants.has_private_caches |= spec.private_cache;
            tenants.by_key.extend(spec.keys.iter().map(|key| (*key, tenant.clone())));
            tenants.by_name.insert(spec.name.clone(), tenant);
        }
        let has_others = config.tenants.len() > 1 || config.auth == Auth::None;
        tenants.has_several_caches = tenants.has_private_caches && has_others;
        tenants
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Tenant>> {
        self.by_name.values()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.by_name.get(name)
    }

    /// Only hashes are compared, so the time that it takes says nothing about any key.
    pub fn with_key(&self, key: &[u8]) -> Option<&Arc<Tenant>> {
        (!self.by_key.is_empty()).then(|| self.by_key.get(&KeyHash::of(key)))?
    }
}

impl Tenant {
    pub fn id_of(name: &str) -> TenantId {
        TenantId(xxh3_64(name.as_bytes()).max(1))
    }

    pub fn rules(&self) -> TenantRules {
        let spec = &self.spec;
        TenantRules {
            max_concurrency: spec.max_concurrency,
            max_queue: spec.max_queue,
            requests_per_minute: spec.requests_per_minute,
            tokens_per_minute: spec.tokens_per_minute,
            share: Share { weight: spec.weight, priority: spec.priority },
        }
    }

    pub fn has_rate_limit(&self) -> bool {
        self.spec.requests_per_minute.or(self.spec.tokens_per_minute).is_some()
    }
}
