//! The tenants of one config, and what each has used since the gateway started.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use tailwise_config::{Auth, Config, KeyHash};
use tailwise_core::{Outcome, Record, Verdict};
use tailwise_protocol::{ApiError, ErrorCode, RequestView};
use tailwise_scheduler::{Share, TenantId, TenantRules};
use xxhash_rust::xxh3::xxh3_64;

/// No client may send a salt that starts so, which is what keeps the private ones private.
const SALT_PREFIX: &str = "tailwise-";

#[derive(Default)]
pub(crate) struct Tenants {
    by_name: BTreeMap<Arc<str>, Arc<Tenant>>,
    by_key: HashMap<KeyHash, Arc<Tenant>>,
    by_id: HashMap<TenantId, Arc<Tenant>>,
    has_private_caches: bool,
    /// Some callers must not see what others have had cached.
    pub has_several_caches: bool,
}

pub(crate) struct Tenant {
    /// From its name, so that its counts carry over any reload, even one that drops it for a while.
    pub id: TenantId,
    pub spec: Arc<tailwise_config::Tenant>,
    pub usage: Arc<Usage>,
}

/// Its requests that have ended.
#[derive(Default)]
pub(crate) struct Usage {
    pub outcomes: [Counter; Outcome::ALL.len()],
    pub met: Counter,
    pub missed: Counter,
    pub over_concurrency: Counter,
    pub over_rate: Counter,
    pub prompt_tokens: Counter,
    pub output_tokens: Counter,
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Tenants {
    pub fn new(config: &Config, before: &Self) -> Self {
        let mut tenants = Self::default();
        for spec in &config.tenants {
            let tenant = Arc::new(Tenant {
                id: TenantId(xxh3_64(spec.name.as_bytes()).max(1)),
                spec: spec.clone(),
                usage: before.named(&spec.name).map(|it| it.usage.clone()).unwrap_or_default(),
            });
            tenants.has_private_caches |= spec.private_cache;
            tenants.by_key.extend(spec.keys.iter().map(|key| (*key, tenant.clone())));
            tenants.by_id.insert(tenant.id, tenant.clone());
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

    pub fn with_id(&self, id: TenantId) -> Option<&Arc<Tenant>> {
        self.by_id.get(&id)
    }

    /// Only hashes are compared, so the time that it takes says nothing about any key.
    pub fn with_key(&self, key: &[u8]) -> Option<&Arc<Tenant>> {
        (!self.by_key.is_empty()).then(|| self.by_key.get(&KeyHash::of(key)))?
    }

    /// Gives a tenant with a private cache its salt, and keeps everyone else from copying one.
    pub fn salt(
        &self,
        tenant: Option<&Tenant>,
        request: &mut RequestView<'_>,
    ) -> Result<(), ApiError> {
        let given = request.cache_salt().unwrap_or_default();
        if let Some(tenant) = tenant.filter(|tenant| tenant.spec.private_cache) {
            let hash = KeyHash::of(format!("{}\n{given}", tenant.spec.name).as_bytes());
            request.set_cache_salt(format!("{SALT_PREFIX}{}", hash.to_hex()));
        } else if self.has_private_caches && given.trim_start_matches('"').starts_with(SALT_PREFIX)
        {
            let message =
                format!("a cache_salt may not start with {SALT_PREFIX:?}; choose another");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        Ok(())
    }
}

/// Without tenants, whoever calls could as well call the engine.
pub(crate) fn may_steer(tenant: Option<&Tenant>) -> bool {
    tenant.is_none_or(|tenant| tenant.spec.trusted)
}

/// An id that a client chose, made one that no other tenant can choose.
pub(crate) fn own_id(tenant: Option<&Tenant>, chosen: &str) -> String {
    format!("{:016x}-{chosen}", tenant.map_or(TenantId::NONE, |tenant| tenant.id).0)
}

impl Tenant {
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

impl Usage {
    pub fn count(&self, record: &Record) {
        let is = |code: ErrorCode| record.error_code.as_deref() == Some(code.as_str());
        self.outcomes[record.outcome as usize].add(1);
        self.met.add((record.verdict == Verdict::Met).into());
        self.missed.add((record.verdict == Verdict::Missed).into());
        self.over_concurrency.add(is(ErrorCode::ConcurrencyLimitExceeded).into());
        self.over_rate.add(is(ErrorCode::RateLimitExceeded).into());
        if record.used_tokens() {
            self.prompt_tokens.add(record.prompt_tokens.map_or(0, |count| count.tokens));
            self.output_tokens.add(record.output_tokens.map_or(0, |count| count.tokens));
        }
    }

    pub fn by_outcome(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Outcome::ALL
            .iter()
            .map(|outcome| (outcome.as_str(), self.outcomes[*outcome as usize].get()))
    }
}

impl Counter {
    fn add(&self, amount: u32) {
        if amount > 0 {
            self.0.fetch_add(amount.into(), Ordering::Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
