//! One public model name, and the pools behind it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use parking_lot::Mutex;
use tailwise_config::Routing;
use tailwise_core::Parameters;
use tailwise_prompt::Tokenizer;
use tailwise_router::{FleetUpdate, Router};
use tailwise_scheduler::{Context, PoolId, Rules};

use super::{Arms, CONTROL, Tokenizers};
use crate::snapshot::{Backend, Snapshot};

pub(crate) struct Route {
    pub name: Arc<str>,
    /// The model's own, then one for each further arm that it has had at once.
    pub pools: Vec<PoolId>,
    /// Set while it has an experiment.
    pub arms: Option<Arc<Arms>>,
    pub routing: Routing,
    pub fallback: Option<String>,
    pub spill: Option<String>,
    pub resumes: bool,
    pub price: Option<tailwise_config::Price>,
    pub parameters: Parameters,
    pub tokenizer: OnceLock<Arc<Tokenizer>>,
    /// In seconds since 1970.
    pub created: u64,
    is_configured: bool,
    /// The arm and the context of each backend that serves it, by id.
    members: Mutex<BTreeMap<usize, (usize, Context)>>,
    /// By arm, as the router was last told.
    running_arms: Mutex<Vec<bool>>,
}

impl Route {
    /// It takes over the pools of the route that had the name `before`.
    pub(super) fn new(
        name: &str,
        snapshot: &Snapshot,
        before: Option<&Self>,
        update: &mut FleetUpdate<'_>,
        tokenizers: &Tokenizers,
    ) -> Arc<Self> {
        let config = &snapshot.config;
        let model = config.models.iter().find(|model| model.name == name);
        let routing = model.map_or(&config.routing, |model| &model.routing).clone();
        let rules = Rules { policy: routing.policy, slo: routing.slo };
        let experiment = config.experiments.iter().find(|spec| spec.model == name);
        let mut pools = before.map_or_else(Vec::new, |route| route.pools.clone());
        let needed = experiment.map_or(1, |spec| spec.arms.len()).max(pools.len());
        pools.resize_with(needed, || update.add_pool(rules));
        for (arm, pool) in pools.iter().enumerate() {
            let is_shadow = experiment.and_then(|spec| spec.arms.get(arm)?.max_copies).is_some();
            update.set_pool(*pool, name.into(), rules, is_shadow);
        }
        let tokenizer = match before.filter(|route| route.routing.tokenizer == routing.tokenizer) {
            Some(before) => before.tokenizer.get().cloned(),
            None => routing.tokenizer.as_ref().and_then(|source| tokenizers.get(source)),
        };
        let now = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
        Arc::new(Self {
            name: name.into(),
            arms: experiment.map(|spec| Arms::new(spec, &pools, snapshot).into()),
            pools,
            routing,
            fallback: model.and_then(|model| model.fallback.clone()),
            spill: model.and_then(|model| model.spill.clone()),
            resumes: model.is_none_or(|model| model.resume),
            price: model.and_then(|model| model.price),
            parameters: model.map(|model| model.parameters.clone()).unwrap_or_default(),
            tokenizer: tokenizer.map_or_else(OnceLock::new, OnceLock::from),
            created: before.map_or_else(now, |route| route.created),
            is_configured: model.is_some(),
            members: Mutex::default(),
            running_arms: Mutex::default(),
        })
    }

    pub fn pool(&self) -> PoolId {
        self.pools[CONTROL]
    }

    pub fn pool_of(&self, backend: &Backend) -> PoolId {
        self.pools[self.arm_of(backend)]
    }

    /// Its experiment's arms, unless that leaves this tenant out.
    pub fn arms_for(&self, tenant: Option<&str>) -> Option<&Arc<Arms>> {
        self.arms.as_ref().filter(|arms| arms.spec.includes(tenant))
    }

    /// The longest that any backend of these arms is known to have.
    pub fn context(&self, arms: &[usize]) -> Option<u32> {
        let members = self.members.lock();
        let serving = members.values().filter(|(arm, _)| arms.contains(arm));
        serving.filter_map(|(_, context)| context.known()).max()
    }

    pub fn is_served_by(&self, backend: &Backend) -> bool {
        self.members.lock().contains_key(&backend.id.0)
    }

    /// Whether a hosted API is among its backends, in any arm.
    pub fn has_provider(&self, snapshot: &Snapshot) -> bool {
        snapshot.backends().any(|backend| backend.is_hosted() && self.is_served_by(backend))
    }

    /// Makes the arms that are not `running` take no request, as a shadow takes none. Those that
    /// wait for such an arm are refused by it, and so move to another.
    pub(super) fn close_stopped_arms(
        &self,
        router: &Router,
        running: impl FnOnce(&Arms) -> Vec<bool>,
    ) {
        let Some(arms) = &self.arms else { return };
        let (mut before, running) = (self.running_arms.lock(), running(arms));
        if *before == running {
            return;
        }
        let rules = Rules { policy: self.routing.policy, slo: self.routing.slo };
        router.apply(|update| {
            for ((pool, arm), runs) in arms.pools.iter().zip(&arms.spec.arms).zip(&running) {
                update.set_pool(*pool, self.name.clone(), rules, arm.max_copies.is_some() || !runs);
            }
        });
        *before = running;
    }

    pub(super) fn is_listed(&self) -> bool {
        self.is_configured || !self.members.lock().is_empty()
    }

    pub(super) fn add_member(&self, backend: &Backend, context: Context) {
        self.members.lock().insert(backend.id.0, (self.arm_of(backend), context));
    }

    pub(super) fn remove_member(&self, backend: &Backend) {
        self.members.lock().remove(&backend.id.0);
    }

    fn arm_of(&self, backend: &Backend) -> usize {
        self.arms.as_ref().and_then(|arms| arms.spec.arm_with(&backend.spec)).unwrap_or(CONTROL)
    }
}
