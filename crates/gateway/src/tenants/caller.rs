//! A recognised client, and what it may ask for.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tailwise_config::{Auth, KEY_PREFIX, KeyHash};
use tailwise_core::{Endpoint, Priority, Slo};
use tailwise_protocol::{ApiError, ErrorCode, RequestView};
use tailwise_scheduler::TenantId;

use super::{Registry, keys_in};
use crate::snapshot::{Snapshot, Tenant};

/// No client may send a salt that starts so, which is what keeps the private ones private.
const SALT_PREFIX: &str = "tailwise-";

#[derive(Clone)]
pub(crate) struct Caller {
    /// The config that its request arrived under.
    pub snapshot: Arc<Snapshot>,
    /// `None` for a client without a key, where the config lets those in.
    pub tenant: Option<Arc<Tenant>>,
    /// The id of its key.
    pub key: Option<Arc<str>>,
    key_hash: Option<KeyHash>,
    /// What its request asks for, which can only lower its tenant's.
    pub priority: Priority,
}

impl Caller {
    pub fn without_tenant(snapshot: Arc<Snapshot>) -> Self {
        Self { snapshot, tenant: None, key: None, key_hash: None, priority: Priority::Interactive }
    }

    /// Fails if it needs a key and has no valid one, with the reason if its key once was valid. Such
    /// a key is refused even by an open API, which would otherwise serve it without any limit.
    ///
    /// Only hashes are compared, so the time that it takes says nothing about any key.
    pub fn recognise(
        snapshot: Arc<Snapshot>,
        registry: &Registry,
        headers: &HeaderMap,
    ) -> Result<Self, Option<&'static str>> {
        let (tenants, mut fault) = (&snapshot.tenants, None);
        let has_keys = tenants.has_keys() || registry.directory.has_keys();
        for hash in keys_in(headers).filter(|_| has_keys).map(KeyHash::of) {
            match Self::with_key(&snapshot, registry, hash) {
                Some(Ok(caller)) => return Ok(caller),
                Some(Err(why)) => fault = Some(why),
                None => {}
            }
        }
        // SDKs need some key, so an open API takes any. But one of Tailwise's own was meant to name
        // a tenant: it is mistyped, was taken out of the file, or has yet to reach this replica.
        let is_for_tenant = snapshot.has_tenants()
            && keys_in(headers).any(|key| key.starts_with(KEY_PREFIX.as_bytes()));
        let is_admitted = fault.is_none() && !is_for_tenant && snapshot.config.auth == Auth::None;
        is_admitted.then(|| Self::without_tenant(snapshot)).ok_or(fault)
    }

    /// The same client under the config that is now in force, for a request that has waited. `None`
    /// if its key is no longer valid.
    pub fn as_of(&self, snapshot: &Arc<Snapshot>, registry: &Registry) -> Option<Self> {
        let Some(hash) = self.key_hash else { return Some(self.clone()) };
        Some(Self { priority: self.priority, ..Self::with_key(snapshot, registry, hash)?.ok()? })
    }

    fn with_key(
        snapshot: &Arc<Snapshot>,
        registry: &Registry,
        hash: KeyHash,
    ) -> Option<Result<Self, &'static str>> {
        let found = match registry.use_key(&hash) {
            None => Ok(snapshot.tenants.with_key(&hash)?),
            Some(used) => used.and_then(|[key, name]| {
                let tenant = snapshot.tenants.named(&name).filter(|tenant| tenant.spec.is_added);
                Ok((tenant.ok_or("the API key's tenant is not in force")?.clone(), key))
            }),
        };
        Some(found.map(|(tenant, key)| Self {
            tenant: Some(tenant),
            key: Some(key),
            key_hash: Some(hash),
            ..Self::without_tenant(snapshot.clone())
        }))
    }

    pub fn id(&self) -> TenantId {
        self.tenant.as_ref().map_or(TenantId::NONE, |tenant| tenant.id)
    }

    pub fn may_use(&self, model: &str) -> bool {
        self.tenant.as_ref().is_none_or(|tenant| tenant.spec.may_use(model))
    }

    /// A caller without a tenant has no limits to get past.
    pub fn may_steer_engine(&self) -> bool {
        self.tenant.as_ref().is_none_or(|tenant| tenant.spec.trusted)
    }

    /// Whether its request is batch work, which has no latency targets.
    pub fn is_batch(&self) -> bool {
        self.priority == Priority::Batch
            || self.tenant.as_ref().is_some_and(|tenant| tenant.spec.is_untimed)
    }

    pub fn may_spill(&self) -> bool {
        self.tenant.as_ref().is_none_or(|tenant| tenant.spec.spill)
    }

    /// Whether a request that names `model` may go to a hosted API. If its tenant may not spill, it
    /// may only if the config gives that model no other backend.
    pub fn may_go_to_provider(&self, model: &str) -> bool {
        let is_only_hosted = || {
            let configured = self.snapshot.config.models.iter().find(|it| it.name == model);
            configured.is_some_and(|model| {
                let mut members =
                    self.snapshot.backends().filter(|it| model.member(&it.spec).is_some());
                model.members.is_some() && members.all(|it| it.is_hosted())
            })
        };
        self.may_spill() || is_only_hosted()
    }

    /// How long its request may wait, if that is not what holds for all.
    pub fn own_queue_timeout(&self) -> Option<Duration> {
        let of_tenant = self.tenant.as_ref().and_then(|tenant| tenant.spec.queue_timeout);
        of_tenant.or(self.is_batch().then(|| self.snapshot.config.limits.batch_queue_timeout()))
    }

    /// How long its request may wait, and the key that changes that.
    pub fn queue_timeout(&self) -> (Duration, &'static str) {
        let is_tenants = self.tenant.as_ref().is_some_and(|it| it.spec.queue_timeout.is_some());
        let key = if is_tenants { "the tenant's queue_timeout" } else { "limits.queue_timeout" };
        (self.own_queue_timeout().unwrap_or(self.snapshot.config.limits.queue_timeout()), key)
    }

    /// The targets are for tokens, so they say nothing of the time that audio or an image may take.
    pub fn slo(&self, of_model: Slo, endpoint: Endpoint) -> Slo {
        let slo = self.tenant.as_ref().map_or(of_model, |tenant| tenant.spec.slo.over(of_model));
        if endpoint.is_opaque() || self.is_batch() {
            Slo { ttft: None, tpot: None, e2e: None, ..slo }
        } else {
            slo
        }
    }

    /// Makes an id that a client chose into one that no other tenant can choose.
    pub fn own_id(&self, chosen: &str) -> String {
        format!("{:016x}-{chosen}", self.id().0)
    }

    /// Refuses or changes whatever in a request would reach past the caller's limits, or into
    /// another tenant's cache or stored responses.
    pub fn confine(&self, request: &mut RequestView<'_>) -> Result<(), ApiError> {
        if !self.may_steer_engine() {
            if let Some(field) = request.unseen_input() {
                return Err(ErrorCode::Forbidden.because(format!(
                    "this key may not send {field}, as the gateway cannot count what it does; \
                     leave it out, or have the tenant marked trusted"
                )));
            }
            request.drop_placement_hints();
        }
        let is_limited = self.tenant.as_ref().is_some_and(|tenant| tenant.spec.models.is_some());
        if let Some(field) = request.adapter_field.filter(|_| is_limited) {
            return Err(ErrorCode::Forbidden.because(format!(
                "this key is limited to some models; name an adapter in model, not {field}"
            )));
        }
        self.salt(request)?;
        // vLLM keeps a response under this id, in place of any that had it before.
        if let Some(chosen) = request.text("request_id").filter(|_| self.snapshot.has_tenants()) {
            request.rewrite.set_text("request_id", &self.own_id(&chosen));
        }
        Ok(())
    }

    /// Gives a tenant with a private cache its salt, and keeps everyone else from copying one.
    fn salt(&self, request: &mut RequestView<'_>) -> Result<(), ApiError> {
        let given = request.cache_salt().unwrap_or_default();
        if let Some(tenant) = self.tenant.as_ref().filter(|tenant| tenant.spec.private_cache) {
            let hash = KeyHash::of(format!("{}\n{given}", tenant.spec.name).as_bytes());
            request.set_cache_salt(format!("{SALT_PREFIX}{}", hash.to_hex()));
        } else if self.snapshot.tenants.has_private_caches
            && given.trim_start_matches('"').starts_with(SALT_PREFIX)
        {
            let message =
                format!("a cache_salt may not start with {SALT_PREFIX:?}; choose another");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        Ok(())
    }
}
