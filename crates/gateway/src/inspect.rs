//! The backends, the tenants and the config, as the admin API shows them.

use std::time::SystemTime;

use serde_json::{Map, Value, json};
use tailwise_config::Auth;
use tailwise_scheduler::{Allowance, BackendStatus, Health, Learnt};

use crate::Gateway;
use crate::backend::Backend;
use crate::catalog::Route;
use crate::offers::{self, NamedOffer};
use crate::tenants::Tenant;

impl Gateway {
    /// Those that were removed are listed until their last request ends.
    pub fn backends(&self) -> Vec<Value> {
        let (live, mut listed) = (self.live(), Vec::new());
        let mut seats: Vec<_> = live.seats.iter().collect();
        seats.sort_by_key(|backend| (&backend.name, backend.retired));
        for backend in seats {
            let status = self.status_of(backend);
            if !backend.retired || status.in_flight > 0 {
                listed.push(self.describe_backend(backend, &status));
            }
        }
        listed
    }

    pub fn backend_named(&self, name: &str) -> Option<Value> {
        let live = self.live();
        live.backend_named(name).map(|it| self.describe_backend(it, &self.status_of(it)))
    }

    /// By name; or only so many of those with the most requests, the busiest first.
    pub fn tenants(&self, busiest: Option<usize>) -> Vec<Value> {
        let live = self.live();
        let mut tenants: Vec<_> = live.tenants.all().collect();
        if let Some(most) = busiest {
            let requests = |it: &Tenant| it.usage.by_outcome().map(|(_, count)| count).sum::<u64>();
            tenants.sort_by_cached_key(|tenant| std::cmp::Reverse(requests(tenant)));
            tenants.truncate(most);
        }
        tenants.into_iter().map(|tenant| self.describe_tenant(tenant)).collect()
    }

    /// The requests that wait for a backend.
    pub fn queued(&self) -> usize {
        self.catalog.listed().iter().map(|route| self.queued_for(route)).sum()
    }

    pub(crate) fn queued_for(&self, route: &Route) -> usize {
        self.dispatcher
            .with(|scheduler, _| route.pools.iter().map(|it| scheduler.queued(*it)).sum())
    }

    pub fn tenant_named(&self, name: &str) -> Option<Value> {
        self.live().tenants.named(name).map(|tenant| self.describe_tenant(tenant))
    }

    pub fn config_status(&self) -> Value {
        let status = self.reloader.status.lock().clone();
        let since_1970 = status.applied_at.duration_since(SystemTime::UNIX_EPOCH);
        json!({
            "file": status.path.map(|path| path.display().to_string()),
            "generation": status.generation,
            "applied_at": since_1970.unwrap_or_default().as_secs(),
            "error": status.error,
            "auth": if self.live().config.auth == Auth::Keys { "keys" } else { "none" },
            "removed_backends": status.edits.removed().collect::<Vec<_>>(),
        })
    }

    pub(crate) fn status_of(&self, backend: &Backend) -> BackendStatus {
        self.dispatcher.with(|scheduler, now| scheduler.status(now, backend.id))
    }

    fn describe_backend(&self, backend: &Backend, status: &BackendStatus) -> Value {
        let (facts, load) = (backend.seen.facts.read().clone(), *backend.seen.load.lock());
        let live = self.live();
        let offers =
            facts.iter().flat_map(|facts| offers::offers(&live.config, &backend.spec, facts));
        let learnt = self.learnt_about(backend);
        let model = |NamedOffer { public_name, offer, .. }| {
            let pool = self.catalog.find(&public_name).map(|route| route.pool_of(backend));
            json!({
                "name": public_name,
                "backend_model": &*offer.model,
                "context": offer.context.known(),
                "loaded": !offer.unloaded,
                "speed": learnt.iter().find(|it| Some(it.pool) == pool).map(describe_speed),
            })
        };
        let is_added = self.reloader.status.lock().edits.has_added(&backend.name);
        json!({
            "name": &*backend.name,
            "url": backend.spec.url.to_string(),
            "source": if is_added { "api" } else { "config" },
            "state": state(backend, status),
            "labels": backend.spec.labels,
            "engine": facts.as_ref().map(|facts| facts.engine.as_str()),
            "version": facts.as_ref().and_then(|facts| facts.version.as_deref()),
            "slots": status.slots,
            "kv_tokens": backend.spec.kv_tokens.or(facts.as_ref().and_then(|facts| facts.kv_tokens)),
            "in_flight": status.in_flight,
            "outside_requests": status.outside,
            "kv_usage": load.and_then(|load| load.kv_usage),
            "warm_up_allowance": status.warm_up_allowance,
            "models": offers.map(model).collect::<Vec<_>>(),
        })
    }

    fn describe_tenant(&self, tenant: &Tenant) -> Value {
        let status = self.dispatcher.with(|scheduler, now| scheduler.tenant_status(now, tenant.id));
        let (spec, usage) = (&tenant.spec, &tenant.usage);
        let (met, missed) = (usage.met.get() as f64, usage.missed.get() as f64);
        let requests: Map<_, _> =
            usage.by_outcome().map(|(key, n)| (key.into(), n.into())).collect();
        json!({
            "name": &*spec.name,
            "keys": spec.keys.len(),
            "models": spec.models,
            "weight": spec.weight,
            "priority": spec.priority.as_str(),
            "private_cache": spec.private_cache,
            "max_concurrency": spec.max_concurrency,
            "max_queue": spec.max_queue,
            "in_flight": status.in_flight,
            "queued": status.queued,
            "requests_per_minute": status.requests.map(describe_allowance),
            "tokens_per_minute": status.tokens.map(describe_allowance),
            "requests": requests,
            "concurrency_limited": usage.over_concurrency.get(),
            "rate_limited": usage.over_rate.get(),
            "prompt_tokens": usage.prompt_tokens.get(),
            "output_tokens": usage.output_tokens.get(),
            "slo_attainment": (met + missed > 0.0).then(|| met / (met + missed)),
        })
    }
}

fn state(backend: &Backend, status: &BackendStatus) -> &'static str {
    match status.health {
        _ if backend.retired => "leaving",
        _ if status.draining && status.in_flight > 0 => "draining",
        _ if status.draining => "drained",
        Health::Down => "down",
        Health::Ejected => "ejected",
        Health::Up if status.warm_up_allowance.is_some() => "warming_up",
        Health::Up => "up",
    }
}

fn describe_speed(learnt: &Learnt) -> Value {
    json!({
        "prefill_tokens_per_s": learnt.prefill_tokens_per_s,
        "decode_tokens_per_s": learnt.decode_tokens_per_s,
        "cache_tokens": learnt.cache_tokens,
        "slowdown": learnt.slowdown,
        "slowed": learnt.slowed,
        "samples": learnt.knowledge.samples,
    })
}

fn describe_allowance(Allowance { limit, remaining, reset }: Allowance) -> Value {
    json!({"limit": limit, "remaining": remaining, "reset_ms": reset.as_millis() as u64})
}
