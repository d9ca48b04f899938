//! The public model names, and the pool behind each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use tailwise_config::{Alias, Routing};
use tailwise_core::{Moment, Parameters, Record};
use tailwise_engines::ModelFacts;
use tailwise_prompt::Tokenizer;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::{Capacity, Context, PoolId, Rules, Scheduler};

use crate::backend::Backend;
use crate::experiment::{CONTROL, Experiment, Register};
use crate::live::Live;
use crate::offers::{self, NamedOffer};
use crate::tenants::Tenant;
use crate::tokenizers::Tokenizers;

const MAX_NAMES_IN_ERROR: usize = 10;
/// Each backend may add this many names even when others have used up `limits.max_models`.
const RESERVED_MODELS: usize = 32;
const MAX_QUOTED_CHARS: usize = 100;

pub(crate) struct Route {
    pub name: Arc<str>,
    /// The model's own, then one for each further arm that it has had at once.
    pub pools: Vec<PoolId>,
    pub experiment: Option<Arc<Experiment>>,
    pub routing: Routing,
    pub fallback: Option<String>,
    pub parameters: Parameters,
    pub tokenizer: OnceLock<Arc<Tokenizer>>,
    /// In seconds since 1970.
    pub created: u64,
    configured: bool,
    /// The arm and the context of each backend that offers it, by id.
    contexts: Mutex<BTreeMap<usize, (usize, Context)>>,
}

impl Route {
    /// It takes over the pools of the route that had the name `before`.
    fn new(
        name: &str,
        live: &Live,
        before: Option<&Self>,
        scheduler: &mut Scheduler,
        tokenizers: &Tokenizers,
    ) -> Arc<Self> {
        let config = &live.config;
        let model = config.models.iter().find(|model| model.name == name);
        let routing = model.map_or(&config.routing, |model| &model.routing).clone();
        let rules = Rules { policy: routing.policy, slo: routing.slo };
        let experiment = config.experiments.iter().find(|it| it.model == name);
        let mut pools = before.map_or_else(Vec::new, |route| route.pools.clone());
        let needed = experiment.map_or(1, |it| it.arms.len()).max(pools.len());
        pools.resize_with(needed, || scheduler.add_pool(rules));
        for (at, pool) in pools.iter().enumerate() {
            scheduler.set_rules(*pool, rules);
            scheduler
                .set_shadow(*pool, experiment.and_then(|it| it.arms.get(at)?.max_copies).is_some());
        }
        let tokenizer = match before.filter(|it| it.routing.tokenizer == routing.tokenizer) {
            Some(before) => before.tokenizer.get().cloned(),
            None => routing.tokenizer.as_ref().and_then(|source| tokenizers.get(source)),
        };
        let now = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
        Arc::new(Self {
            name: name.into(),
            experiment: experiment.map(|spec| Experiment::new(spec, &pools, live).into()),
            pools,
            routing,
            fallback: model.and_then(|model| model.fallback.clone()),
            parameters: model.map(|model| model.parameters.clone()).unwrap_or_default(),
            tokenizer: tokenizer.map_or_else(OnceLock::new, OnceLock::from),
            created: before.map_or_else(now, |route| route.created),
            configured: model.is_some(),
            contexts: Mutex::default(),
        })
    }

    pub fn pool(&self) -> PoolId {
        self.pools[CONTROL]
    }

    pub fn pool_of(&self, backend: &Backend) -> PoolId {
        self.pools[self.arm_with(backend)]
    }

    /// Those that answer clients, which a shadow or a stopped arm does not. With no experiment,
    /// the model is its own control.
    pub fn serving_arms(&self, register: &Register) -> Vec<usize> {
        let Some(Experiment { spec, .. }) = self.experiment.as_deref() else {
            return vec![CONTROL];
        };
        let (_, running) = register.standing(spec);
        (0..running.len())
            .filter(|at| running[*at] && spec.arms[*at].max_copies.is_none())
            .collect()
    }

    pub fn serving_pools(&self, register: &Register) -> Vec<PoolId> {
        self.serving_arms(register).iter().map(|arm| self.pools[*arm]).collect()
    }

    /// Its experiment, unless that leaves the request's tenant out.
    pub fn experiment_for(&self, record: &Record) -> Option<&Arc<Experiment>> {
        self.experiment.as_ref().filter(|it| it.spec.includes(record.tenant.as_deref()))
    }

    fn arm_with(&self, backend: &Backend) -> usize {
        self.experiment.as_ref().and_then(|it| it.spec.arm_with(&backend.spec)).unwrap_or(CONTROL)
    }

    /// The longest that any backend that answers clients is known to have.
    pub fn context(&self, register: &Register) -> Option<u32> {
        let (arms, contexts) = (self.serving_arms(register), self.contexts.lock());
        let serving = contexts.values().filter(|(arm, _)| arms.contains(arm));
        serving.filter_map(|(_, context)| context.known()).max()
    }

    pub fn is_offered_by(&self, backend: &Backend) -> bool {
        self.contexts.lock().contains_key(&backend.id.0)
    }

    fn is_listed(&self) -> bool {
        self.configured || !self.contexts.lock().is_empty()
    }
}

/// A route is never removed, so `limits.max_models` also bounds the metrics' labels.
#[derive(Default)]
pub(crate) struct Catalog(RwLock<Routes>);

#[derive(Default)]
pub(crate) struct Routes {
    by_name: BTreeMap<String, Arc<Route>>,
    /// Each with its model's name, in order of precedence.
    aliases: Vec<(Alias, String)>,
    /// How many names each backend has been the first to list, by its id.
    introduced: BTreeMap<usize, usize>,
}

pub(crate) type Published = Vec<(Arc<Route>, NamedOffer)>;

impl Catalog {
    /// Take it before the scheduler's lock.
    pub fn edit(&self) -> RwLockWriteGuard<'_, Routes> {
        self.0.write()
    }

    pub fn find(&self, name: &str) -> Option<Arc<Route>> {
        let Routes { by_name, aliases, .. } = &*self.0.read();
        let route = by_name.get(name).or_else(|| by_name.get(ModelFacts::plain(name)));
        let route = route.or_else(|| by_name.get(&format!("{name}:latest")));
        let by_alias = || by_name.get(&aliases.iter().find(|(alias, _)| alias.matches(name))?.1);
        route.filter(|route| route.is_listed()).or_else(by_alias).cloned()
    }

    pub fn listed(&self) -> Vec<Arc<Route>> {
        self.0.read().by_name.values().filter(|route| route.is_listed()).cloned().collect()
    }

    pub fn listed_for(&self, tenant: Option<&Tenant>) -> Vec<Arc<Route>> {
        let mut listed = self.listed();
        listed.retain(|route| tenant.is_none_or(|tenant| tenant.spec.may_use(&route.name)));
        listed
    }

    /// `code` is `Forbidden` or `ModelNotFound`. It names only models that the tenant may use.
    pub fn refuse(&self, code: ErrorCode, name: &str, tenant: Option<&Tenant>) -> ApiError {
        let listed = self.listed_for(tenant);
        let names: Vec<_> =
            listed.iter().take(MAX_NAMES_IN_ERROR).map(|route| &*route.name).collect();
        let name: String = name.chars().take(MAX_QUOTED_CHARS).collect();
        let more = if listed.len() > names.len() { ", and more at /v1/models" } else { "" };
        let hint = format!("use one of: {}{more}", names.join(", "));
        match code {
            ErrorCode::Forbidden => code.because(format!("this key may not use {name:?}; {hint}")),
            _ => code.because(format!("the model {name:?} is not served; {hint}")),
        }
    }
}

impl Routes {
    /// Remakes every route for a new config. Each backend must then be published again.
    pub fn configure(&mut self, live: &Live, scheduler: &mut Scheduler, tokenizers: &Tokenizers) {
        let named = live.config.models.iter().map(|model| &model.name);
        let names: BTreeSet<_> = self.by_name.keys().chain(named).cloned().collect();
        for name in names {
            let before = self.by_name.get(&name).map(Arc::as_ref);
            let route = Route::new(&name, live, before, scheduler, tokenizers);
            self.by_name.insert(name, route);
        }
        self.aliases.clear();
        for model in &live.config.models {
            self.aliases.extend(model.aliases.iter().map(|it| (it.clone(), model.name.clone())));
        }
        self.aliases.sort_by_key(|(alias, _)| alias.precedence());
    }

    /// Replaces what a backend offers, by its facts. Returns each offer with its route.
    pub fn publish(
        &mut self,
        live: &Live,
        backend: &Backend,
        scheduler: &mut Scheduler,
        now: Moment,
        tokenizers: &Tokenizers,
    ) -> Published {
        let config = &live.config;
        for route in self.by_name.values() {
            route.contexts.lock().remove(&backend.id.0);
        }
        let facts = backend.seen.facts.read().clone().filter(|_| !backend.retired);
        let offers = facts.iter().flat_map(|facts| offers::offers(config, &backend.spec, facts));
        let (mut published, mut left_out) = (Vec::new(), 0);
        let most = config.limits.max_models as usize;
        let introduced = self.introduced.entry(backend.id.0).or_default();
        for named in offers {
            let name = &named.public_name;
            let is_full = self.by_name.len() >= most && *introduced >= RESERVED_MODELS.min(most);
            let is_new = !self.by_name.contains_key(name);
            if is_new && is_full {
                left_out += 1;
                continue;
            }
            *introduced += usize::from(is_new);
            let new = || Route::new(name, live, None, scheduler, tokenizers);
            let route = self.by_name.entry(name.clone()).or_insert_with(new);
            route
                .contexts
                .lock()
                .insert(backend.id.0, (route.arm_with(backend), named.offer.context));
            published.push((route.clone(), named));
        }
        let capacity = facts.map_or(Capacity::default(), |it| offers::capacity(&backend.spec, &it));
        let offers =
            published.iter().map(|(route, named)| (route.pool_of(backend), named.offer.clone()));
        scheduler.describe(now, backend.id, capacity, offers.collect());
        if left_out > 0 {
            let backend = &*backend.name;
            tracing::warn!(
                backend,
                left_out,
                "some of its models are not served; raise limits.max_models"
            );
        }
        published
    }
}
