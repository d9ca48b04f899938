//! The backends, the tenants and the config, as the admin API shows them. The comments on these
//! types are also the descriptions in its OpenAPI document.

mod ranks;

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use tailwise_config::Auth;
use tailwise_core::{Labels, Outcome};
use tailwise_diagnosis::Finding;
use tailwise_scheduler::{BackendStatus, Health, Learnt};
use utoipa::ToSchema;

use super::admin_auth;
use super::reload::Reloader;
use super::upgrade::Overlap;
use crate::fleet::served_models::{self, NamedModel};
use crate::observe::{Event, LastRefusal, Output, SloNow, unix_seconds};
use crate::proxy::Proxy;
use crate::snapshot;
use crate::tenants::{BudgetStatus, Spending, now};

#[derive(Clone, Copy)]
pub struct Status<'a> {
    pub(super) proxy: &'a Proxy,
    pub(super) reloader: &'a Reloader,
    pub(super) overlap: &'a Overlap,
}

/// Which config is in force.
#[derive(Serialize, ToSchema)]
pub struct Config {
    /// Null when started without --config.
    file: Option<String>,
    /// Counts the configs that have been in force.
    generation: u64,
    /// In seconds since 1970.
    applied_at: u64,
    /// Why the file is not the config in force.
    error: Option<String>,
    auth: AuthKind,
    /// The file's backends that the admin API has removed.
    removed_backends: Vec<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum AuthKind {
    Keys,
    None,
}

#[derive(Serialize, ToSchema)]
pub struct Backend {
    pub name: Arc<str>,
    url: String,
    source: Source,
    state: State,
    /// When it entered that state, in seconds since 1970.
    since: f64,
    /// Why it is down or ejected.
    cause: Option<String>,
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    labels: Labels,
    cost_per_hour: Option<f64>,
    /// Null until it has answered.
    engine: Option<&'static str>,
    version: Option<String>,
    /// Configured, discovered or learnt.
    pub slots: Option<u32>,
    kv_tokens: Option<u32>,
    in_flight: u32,
    /// Requests that did not come through this gateway.
    outside_requests: u32,
    /// From 0 to 1, as the engine reports it.
    kv_usage: Option<f64>,
    /// While it warms up, how many requests it gets at once.
    warm_up_allowance: Option<u32>,
    /// How many models it keeps loaded, if it swaps them and that is known.
    max_models: Option<u32>,
    models: Vec<Model>,
    /// What is wrong with its engine, each with what to change.
    findings: Vec<Finding>,
}

/// Where it was added.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Source {
    Config,
    Api,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Up,
    WarmingUp,
    Ejected,
    Down,
    Draining,
    Drained,
    Leaving,
}

/// A model as one backend serves it.
#[derive(Serialize, ToSchema)]
struct Model {
    /// The public name.
    name: String,
    backend_model: Arc<str>,
    context: Option<u32>,
    loaded: bool,
    /// How long it takes to load or wake. Null until that and its speed have been measured.
    load_time_ms: Option<u64>,
    /// Null until it has been measured.
    speed: Option<Speed>,
}

#[derive(Serialize, ToSchema)]
struct Speed {
    /// Null until a prompt has been long enough to show it.
    prefill_tokens_per_s: Option<f64>,
    /// For one stream alone.
    decode_tokens_per_s: f64,
    cache_tokens: Option<u64>,
    /// Recent times over the usual ones.
    slowdown: f64,
    slowed: bool,
    samples: u32,
}

/// A tenant's settings, and its use since the gateway started.
#[derive(Serialize, ToSchema)]
pub struct Tenant {
    pub name: Arc<str>,
    source: Source,
    /// The body of the PUT that made it. Null for a tenant of the file.
    #[schema(value_type = Option<Object>)]
    settings: Option<serde_json::Map<String, serde_json::Value>>,
    /// How many valid ones it has.
    keys: usize,
    usage: Spending,
    budget: Option<BudgetStatus>,
    /// Null for all.
    models: Option<Vec<String>>,
    weight: f64,
    priority: &'static str,
    private_cache: bool,
    max_concurrency: Option<u32>,
    max_queue: Option<u32>,
    /// Requests that count against max_concurrency.
    in_flight: u32,
    /// Requests that wait for max_concurrency.
    queued: usize,
    /// Null without a limit.
    requests_per_minute: Option<Allowance>,
    /// Null without a limit.
    tokens_per_minute: Option<Allowance>,
    requests: Outcomes,
    concurrency_limited: u64,
    rate_limited: u64,
    budget_limited: u64,
    /// Its last 429 for its cap or a rate limit, as its client got it.
    last_refusal: Option<LastRefusal>,
    prompt_tokens: u64,
    output_tokens: u64,
    slo_attainment: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct Allowance {
    limit: u32,
    remaining: u32,
    /// Until all of it is back.
    reset_ms: u64,
}

#[derive(Serialize, ToSchema)]
struct Outcomes {
    ok: u64,
    client_error: u64,
    error: u64,
    rejected: u64,
    cancelled: u64,
}

impl Status<'_> {
    pub fn config(self) -> Config {
        let has_keys = self.proxy.fleet.snapshot().config.auth == Auth::Keys;
        let status = self.reloader.status();
        Config {
            file: status.path.as_ref().map(|path| path.display().to_string()),
            generation: status.generation,
            applied_at: status
                .applied_at
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs(),
            error: status.error.clone(),
            auth: if has_keys { AuthKind::Keys } else { AuthKind::None },
            removed_backends: status.edits.removed().map(Into::into).collect(),
        }
    }

    /// By name. Those that were removed are listed until their last request ends.
    pub fn backends(self) -> Vec<Backend> {
        let snapshot = self.proxy.fleet.snapshot();
        let mut backends: Vec<_> = snapshot.all_backends.iter().collect();
        backends.sort_by_key(|backend| (&backend.name, backend.retired));
        let describe = |backend: &Arc<snapshot::Backend>| {
            let status = self.status_of(backend);
            (!backend.retired || status.in_flight > 0)
                .then(|| self.describe_backend(backend, status))
        };
        backends.into_iter().filter_map(describe).collect()
    }

    pub fn backend(self, name: &str) -> Option<Backend> {
        let snapshot = self.proxy.fleet.snapshot();
        let backend = snapshot.backends_called(name).pop()?;
        Some(match *backend.name == *name {
            true => self.describe_backend(&backend, self.status_of(&backend)),
            false => self.describe_server(&snapshot, &backend),
        })
    }

    /// Up to `limit` of those whose names come after `after`, by name, and whether there are more.
    pub fn tenants(self, after: Option<&str>, limit: usize) -> (Vec<Tenant>, bool) {
        let snapshot = self.proxy.fleet.snapshot();
        let mut later =
            snapshot.tenants.all().skip_while(|tenant| Some(&*tenant.spec.name) <= after);
        let page = later.by_ref().take(limit).map(|tenant| self.describe_tenant(tenant)).collect();
        (page, later.next().is_some())
    }

    /// Those with the most requests, the busiest first.
    pub fn busiest_tenants(self, limit: usize) -> Vec<Tenant> {
        let snapshot = self.proxy.fleet.snapshot();
        let mut tenants: Vec<_> = snapshot.tenants.all().collect();
        tenants.sort_by_cached_key(|tenant| {
            Reverse(self.proxy.telemetry.usage.of(tenant.id).requests())
        });
        tenants.into_iter().take(limit).map(|tenant| self.describe_tenant(tenant)).collect()
    }

    pub fn tenant(self, name: &str) -> Option<Tenant> {
        self.proxy.fleet.snapshot().tenants.named(name).map(|tenant| self.describe_tenant(tenant))
    }

    /// The requests that wait for a backend.
    pub fn queued(self) -> usize {
        let fleet = &self.proxy.fleet;
        fleet.catalog.listed().iter().map(|route| fleet.router.status().queued(&route.pools)).sum()
    }

    pub fn slo(self) -> SloNow {
        self.proxy.telemetry.slo.now()
    }

    /// By backend, over the last minute.
    pub fn output_tokens_per_s(self) -> Output {
        self.proxy.telemetry.slo.output_tokens_per_s(self.proxy.fleet.router.clock().now())
    }

    /// The newest first; with `backend`, only those about it.
    pub fn events(self, backend: Option<&str>) -> Vec<Event> {
        self.proxy.telemetry.events.latest(backend)
    }

    /// Whether a request to the admin API shows the read-only token.
    pub fn is_read_only(self, headers: &http::HeaderMap) -> bool {
        admin_auth::is_read_only(&self.proxy.fleet.snapshot().config, headers)
    }

    /// A backend that is to be stopped is not done until the older processes are done with it too.
    pub(super) fn status_of(self, backend: &snapshot::Backend) -> BackendStatus {
        let mut status = self.proxy.fleet.router.status().backend(backend.id);
        if status.draining || backend.retired {
            status.in_flight += self.overlap.older_requests_on(backend.identity);
        }
        status
    }

    fn describe_backend(self, backend: &snapshot::Backend, status: BackendStatus) -> Backend {
        let (fleet, spec) = (&self.proxy.fleet, &backend.spec);
        let (facts, load) = (backend.server.facts.read().clone(), *backend.server.load.lock());
        let (snapshot, learnt) = (fleet.snapshot(), fleet.router.status().learnt(backend.id));
        let model = |NamedModel { public_name, deployment, .. }| {
            let pool = fleet.catalog.find(&public_name).map(|route| route.pool_of(backend));
            let learnt = learnt.iter().find(|learnt| Some(learnt.pool) == pool);
            Model {
                name: public_name,
                context: deployment.context.known(),
                loaded: !deployment.unloaded,
                backend_model: deployment.model,
                load_time_ms: learnt.and_then(|it| Some(it.load_time?.as_millis() as u64)),
                speed: learnt.map(Speed::from),
            }
        };
        let served =
            facts.iter().flat_map(|facts| served_models::of(&snapshot.config, spec, facts));
        let state = State::of(backend, status);
        let is_added = self.reloader.status().edits.has_added(&backend.configured().name);
        Backend {
            name: backend.name.clone(),
            url: spec.url.to_string(),
            source: if is_added { Source::Api } else { Source::Config },
            state,
            since: unix_seconds(backend.server.condition.since(state as u8)),
            cause: state.cause(backend),
            labels: spec.labels.clone(),
            cost_per_hour: spec.cost_per_hour,
            engine: facts.as_ref().map(|facts| facts.engine.as_str()),
            version: facts.as_ref().and_then(|facts| facts.version.clone()),
            slots: status.slots,
            kv_tokens: spec.kv_tokens.or(facts.as_ref().and_then(|facts| facts.kv_tokens)),
            in_flight: status.in_flight,
            outside_requests: status.outside,
            kv_usage: load.and_then(|load| load.kv_usage),
            warm_up_allowance: status.warm_up_allowance,
            max_models: status.max_models,
            models: served.map(model).collect(),
            findings: backend.server.findings.lock().clone(),
        }
    }

    fn describe_tenant(self, tenant: &snapshot::Tenant) -> Tenant {
        let (spec, status) = (&tenant.spec, self.proxy.fleet.router.status().tenant(tenant.id));
        let usage = self.proxy.telemetry.usage.of(tenant.id);
        let judged = usage.met + usage.missed;
        let registry = &self.proxy.registry;
        Tenant {
            name: spec.name.clone(),
            source: if spec.is_added { Source::Api } else { Source::Config },
            settings: registry.directory.settings(&spec.name).filter(|_| spec.is_added),
            keys: spec.keys.len() + registry.directory.active_keys(&spec.name, now()),
            usage: registry.spending(tenant, &self.proxy.fleet.snapshot().config),
            budget: registry.budget(tenant),
            models: spec.models.clone(),
            weight: spec.weight,
            priority: spec.priority.as_str(),
            private_cache: spec.private_cache,
            max_concurrency: spec.max_concurrency,
            max_queue: spec.max_queue,
            in_flight: status.in_flight,
            queued: status.queued,
            requests_per_minute: status.requests.map(Allowance::from),
            tokens_per_minute: status.tokens.map(Allowance::from),
            requests: Outcomes {
                ok: usage.ended_in(Outcome::Ok),
                client_error: usage.ended_in(Outcome::ClientError),
                error: usage.ended_in(Outcome::Error),
                rejected: usage.ended_in(Outcome::Rejected),
                cancelled: usage.ended_in(Outcome::Cancelled),
            },
            concurrency_limited: usage.over_concurrency,
            rate_limited: usage.over_rate,
            budget_limited: usage.over_budget,
            last_refusal: self.proxy.telemetry.refusals.last_of(tenant.id),
            prompt_tokens: usage.prompt_tokens,
            output_tokens: usage.output_tokens,
            slo_attainment: (judged > 0).then(|| usage.met as f64 / judged as f64),
        }
    }
}

impl Backend {
    /// Whether it gets new requests.
    pub fn is_serving(&self) -> bool {
        matches!(self.state, State::Up | State::WarmingUp)
    }

    pub fn is_slowed(&self) -> bool {
        self.models.iter().any(|model| model.speed.as_ref().is_some_and(|speed| speed.slowed))
    }
}

impl State {
    pub(super) fn of(backend: &snapshot::Backend, status: BackendStatus) -> Self {
        match status.health {
            _ if backend.retired => Self::Leaving,
            _ if status.draining && status.in_flight > 0 => Self::Draining,
            _ if status.draining => Self::Drained,
            Health::Down => Self::Down,
            Health::Ejected => Self::Ejected,
            Health::Up if status.warm_up_allowance.is_some() => Self::WarmingUp,
            Health::Up => Self::Up,
        }
    }

    pub(super) fn cause(self, backend: &snapshot::Backend) -> Option<String> {
        match self {
            Self::Down => backend.server.condition.why_down(),
            Self::Ejected => backend.server.condition.why_ejected(),
            _ => None,
        }
    }
}

impl From<&Learnt> for Speed {
    fn from(learnt: &Learnt) -> Self {
        Self {
            prefill_tokens_per_s: learnt.prefill_tokens_per_s,
            decode_tokens_per_s: learnt.decode_tokens_per_s,
            cache_tokens: learnt.cache_tokens,
            slowdown: learnt.slowdown,
            slowed: learnt.slowed,
            samples: learnt.knowledge.samples,
        }
    }
}

impl From<tailwise_scheduler::Allowance> for Allowance {
    fn from(
        tailwise_scheduler::Allowance { limit, remaining, reset }: tailwise_scheduler::Allowance,
    ) -> Self {
        Self { limit, remaining, reset_ms: reset.as_millis() as u64 }
    }
}
