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
    /// The file's keys, each with its id.
    by_key: HashMap<KeyHash, (Arc<Tenant>, Arc<str>)>,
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
            // The id is not made from the hash, since a key in a file may be short enough to guess.
            for (key, nth) in spec.keys.iter().zip(1..) {
                tenants
                    .by_key
                    .insert(*key, (tenant.clone(), format!("{}:{nth}", spec.name).into()));
            }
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

    pub fn has_keys(&self) -> bool {
        !self.by_key.is_empty()
    }

    /// The tenant that the file gives this key to, and the key's id.
    pub fn with_key(&self, hash: &KeyHash) -> Option<(Arc<Tenant>, Arc<str>)> {
        self.by_key.get(hash).cloned()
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
