//! Where a request goes when its pool refuses it: to other arms, or to its model's fallback.

use std::collections::VecDeque;
use std::sync::Arc;

use tailwise_core::Record;
use tailwise_scheduler::{PoolId, Refusal, Scope};

use super::Proxy;
use crate::fleet::{CONTROL, Fleet, Route};
use crate::request::Call;
use crate::tenants::Caller;

pub(super) struct Fallback {
    own_model: Arc<Route>,
    other_model: Option<Arc<Route>>,
    /// Its own model is the fallback of the one that it named, which had begun its reply.
    has_fallen_back: bool,
    /// It has somewhere to go besides its first pool.
    is_possible: bool,
    /// The pools that are left to ask. `None` until the first refusal.
    targets: Option<VecDeque<Target>>,
    /// What the client would be told. `None` until a pool with backends has refused.
    refusal: Option<Refusal>,
}

struct Target {
    pool: PoolId,
    scope: Scope,
    is_other_model: bool,
}

impl Fallback {
    pub fn of(fleet: &Fleet, caller: &Caller, call: &Call, is_copy: bool) -> Self {
        let other_model = (!is_copy).then(|| other_model(fleet, caller, call)).flatten();
        let tenant = caller.tenant.as_ref().map(|tenant| &*tenant.spec.name);
        let has_other_arms =
            !is_copy && call.only.is_none() && call.route.arms_for(tenant).is_some();
        Self {
            own_model: call.route.clone(),
            is_possible: has_other_arms || other_model.is_some(),
            other_model,
            has_fallen_back: false,
            targets: None,
            refusal: None,
        }
    }

    pub fn is_possible(&self) -> bool {
        self.is_possible
    }

    pub fn has_begun(&self) -> bool {
        self.targets.is_some()
    }

    /// The other model stands in only for one that is down.
    pub fn rule_out_other_model(&mut self) {
        self.other_model = None;
    }

    /// A reply that has begun is finished by the same model, in whichever arm.
    pub fn stay_with_model_of(&mut self, call: &Call) {
        (self.own_model, self.has_fallen_back) = (call.route.clone(), call.fell_back);
        (self.other_model, self.targets, self.refusal) = (None, None, None);
    }

    /// The pools that it could still be moved to.
    pub fn pools(
        &self,
        proxy: &Proxy,
        call: &Call,
        record: &Record,
        may_change_model: bool,
    ) -> Vec<PoolId> {
        let planned =
            (self.is_possible && !self.has_begun()).then(|| self.plan(proxy, call, record));
        let targets = planned.iter().chain(&self.targets).flatten();
        let is_open = |target: &&Target| match target.is_other_model {
            true => self.other_model.is_some() && (may_change_model || call.fell_back),
            false => may_change_model || call.fell_back == self.has_fallen_back,
        };
        targets.filter(is_open).map(|target| target.pool).collect()
    }

    /// The next pool to ask, with the call and its record moved to that pool's model. When none is
    /// left, the refusal that tells the client most.
    pub fn next_pool(
        &mut self,
        refusal: Refusal,
        proxy: &Proxy,
        call: &mut Call,
        record: &mut Record,
    ) -> Result<(PoolId, Scope), Refusal> {
        let mut targets = match self.targets.take() {
            Some(targets) => {
                self.refusal = Some(self.refusal.unwrap_or(refusal).or_more_informative(refusal));
                targets
            }
            // This refusal is not kept, as its pool is asked again with the others if it has any
            // backend.
            None => self.plan(proxy, call, record),
        };
        let refusal = self.refusal.unwrap_or(Refusal::NoBackend);
        let may_change_model = self.other_model.is_some() && refusal == Refusal::NoBackend;
        while targets.pop_front_if(|target| target.is_other_model && !may_change_model).is_some() {}
        let Target { pool, scope, is_other_model } =
            self.targets.insert(targets).pop_front().ok_or(refusal)?;
        // Once it goes to the other model, the client is told that its own is down, whatever the
        // other's reason to refuse it.
        self.refusal = self.refusal.or(is_other_model.then_some(refusal));
        if is_other_model && !call.fell_back {
            proxy.telemetry.metrics().fell_back(&self.own_model.name);
        }
        let route = self.other_model.as_ref().filter(|_| is_other_model).unwrap_or(&self.own_model);
        (call.route, call.fell_back) = (route.clone(), is_other_model || self.has_fallen_back);
        record.model = Some(route.name.clone());
        Ok((pool, scope))
    }

    /// The model's healthy backends, then the other model's, and last the model's ejected ones.
    fn plan(&self, proxy: &Proxy, call: &Call, record: &Record) -> VecDeque<Target> {
        let (healthy, any) = (Scope { has_fallback: true, ..Scope::default() }, Scope::default());
        // The config may be newer than the request.
        let current = |route: &Arc<Route>| proxy.fleet.catalog.find(&route.name);
        let pools_of = |route: &Route| match route.arms_for(record.tenant.as_deref()) {
            Some(_) => proxy.experiments.serving_pools(route),
            None => vec![route.pool()],
        };
        let own = current(&self.own_model).map(|route| pools_of(&route)).unwrap_or_default();
        let mut targets: VecDeque<_> = each(&own, &healthy, false).collect();
        if let Some(other) = self.other_model.as_ref().and_then(current) {
            let pools = pools_of(&other);
            targets.extend(assigned_arm(proxy, &other, call, record));
            targets.extend(each(&pools, &healthy, true).chain(each(&pools, &any, true)));
        }
        targets.extend(each(&own, &any, false));
        targets.retain(|target| proxy.fleet.router.status().has_backends(target.pool));
        targets
    }
}

/// The `fallback` of the call's model, if the caller may use it and the call may leave. For a tenant
/// that may not spill, and for batch work, that rules out the model's `spill`, and any hosted API.
pub(super) fn other_model(fleet: &Fleet, caller: &Caller, call: &Call) -> Option<Arc<Route>> {
    let other = usable(fleet, caller, call, call.route.fallback.as_ref()?)?;
    let is_off_premises = || {
        let spill = call.route.spill.as_ref().and_then(|name| fleet.catalog.find(name));
        spill.is_some_and(|spill| spill.name == other.name) || other.has_provider(&fleet.snapshot())
    };
    ((caller.may_spill() && !caller.is_batch()) || !is_off_premises()).then_some(other)
}

/// The same for its `spill`.
pub(super) fn spill_model(fleet: &Fleet, caller: &Caller, call: &Call) -> Option<Arc<Route>> {
    usable(fleet, caller, call, call.route.spill.as_ref().filter(|_| caller.may_spill())?)
}

fn usable(fleet: &Fleet, caller: &Caller, call: &Call, name: &str) -> Option<Arc<Route>> {
    fleet.catalog.find(name).filter(|route| call.only.is_none() && caller.may_use(&route.name))
}

fn each(pools: &[PoolId], scope: &Scope, is_other_model: bool) -> impl Iterator<Item = Target> {
    pools.iter().map(move |&pool| Target { pool, scope: scope.clone(), is_other_model })
}

/// Its arm in the other model's experiment, so that what falls back loads the arms by their shares.
fn assigned_arm(proxy: &Proxy, other: &Route, call: &Call, record: &Record) -> Option<Target> {
    let arms = other.arms_for(record.tenant.as_deref())?;
    let arm = arms.arm_of(record.conversation.unwrap_or_else(|| call.fingerprint()));
    let is_serving = proxy.experiments.serving_arms(other).contains(&arm);
    let (pool, scope) = arms.first_pool(if is_serving { arm } else { CONTROL });
    Some(Target { pool, scope, is_other_model: true })
}
