//! Where a request goes when its pool refuses it: to other arms, or to its model's fallback.

use std::collections::VecDeque;
use std::sync::Arc;

use tailwise_scheduler::{Decision, PoolId, Refusal, Scope};

use crate::catalog::Route;
use crate::experiment::CONTROL;
use crate::guard::Guard;
use crate::intake::Call;

pub(crate) struct Detour {
    own: Arc<Route>,
    pub fallback: Option<Arc<Route>>,
    /// It has somewhere to go besides its first pool.
    pub is_open: bool,
    /// Where is left to ask, from the first refusal on.
    stops: Option<VecDeque<Stop>>,
    /// What the client would be told. `None` until a pool with backends has refused.
    telling: Option<Refusal>,
}

struct Stop {
    pool: PoolId,
    scope: Scope,
    is_fallback: bool,
}

impl Detour {
    pub fn of(guard: &Guard, call: &Call) -> Self {
        let is_free =
            call.only.is_none() && guard.enrolment.as_ref().is_none_or(|it| !it.is_copy());
        let is_allowed = |name: &&String| {
            is_free && guard.tenant.as_ref().is_none_or(|it| it.spec.may_use(name))
        };
        let name = call.route.fallback.as_ref().filter(is_allowed);
        let fallback = name.and_then(|it| guard.gateway.catalog.find(it));
        let has_arms = is_free && call.route.experiment_for(&guard.record).is_some();
        let is_open = has_arms || fallback.is_some();
        Self { own: call.route.clone(), fallback, is_open, stops: None, telling: None }
    }

    /// Asks pool after pool, until one places it or refuses it for a reason that all would.
    pub async fn follow(
        &mut self,
        guard: &mut Guard,
        call: &mut Call,
        mut decision: Decision,
    ) -> Decision {
        while let Some(&refusal) = decision.as_ref().err().filter(|it| it.is_of_the_pool()) {
            let mut stops = match self.stops.take() {
                Some(stops) => {
                    self.telling = Some(self.telling.unwrap_or(refusal).or_more_telling(refusal));
                    stops
                }
                // The first pool is asked again with the others, if it has any backend.
                None => {
                    guard.enrolment.iter_mut().for_each(|it| it.refused(&guard.gateway, refusal));
                    self.plan(guard, call)
                }
            };
            let telling = self.telling.unwrap_or(Refusal::NoBackend);
            let may_fall_back = self.fallback.is_some() && telling == Refusal::NoBackend;
            while stops.pop_front_if(|it| it.is_fallback && !may_fall_back).is_some() {}
            let Some(Stop { pool, scope, is_fallback }) = self.stops.insert(stops).pop_front()
            else {
                return Err(telling);
            };
            self.telling = self.telling.or(is_fallback.then_some(telling));
            if is_fallback && !call.fell_back {
                guard.gateway.metrics.fell_back(&self.own.name);
            }
            call.fell_back = is_fallback;
            call.route =
                self.fallback.as_ref().filter(|_| is_fallback).unwrap_or(&self.own).clone();
            guard.record.model = Some(call.route.name.clone());
            decision = guard.transfer(pool, scope).await;
        }
        decision
    }

    /// The model's sound backends, then the fallback's, and last the model's ejected ones.
    fn plan(&self, guard: &Guard, call: &Call) -> VecDeque<Stop> {
        let (sound, any) = (Scope { has_fallback: true, ..Scope::default() }, Scope::default());
        // The config may be newer than the request.
        let catalog = &guard.gateway.catalog;
        let own = catalog.find(&self.own.name).map(|it| pools(guard, &it)).unwrap_or_default();
        let fallback = self.fallback.as_ref().and_then(|it| catalog.find(&it.name));
        let mut stops: VecDeque<_> = round(&own, &sound, false).collect();
        if let Some(fallback) = fallback {
            let pools = pools(guard, &fallback);
            stops.extend(home_in(guard, call, &fallback));
            stops.extend(round(&pools, &sound, true).chain(round(&pools, &any, true)));
        }
        stops.extend(round(&own, &any, false));
        guard
            .gateway
            .dispatcher
            .with(|scheduler, _| stops.retain(|it| scheduler.is_served(it.pool)));
        stops
    }
}

fn round(pools: &[PoolId], scope: &Scope, is_fallback: bool) -> impl Iterator<Item = Stop> {
    pools.iter().map(move |&pool| Stop { pool, scope: scope.clone(), is_fallback })
}

/// Those that may serve it.
fn pools(guard: &Guard, route: &Route) -> Vec<PoolId> {
    if route.experiment_for(&guard.record).is_none() {
        return vec![route.pool()];
    }
    route.serving_pools(&guard.gateway.experiments)
}

/// Its arm in the fallback's experiment, so that what falls back loads the arms by their shares.
fn home_in(guard: &Guard, call: &Call, fallback: &Route) -> Option<Stop> {
    let experiment = fallback.experiment_for(&guard.record)?;
    let arm = experiment.arm_of(guard.record.conversation.unwrap_or_else(|| call.fingerprint()));
    let is_serving = fallback.serving_arms(&guard.gateway.experiments).contains(&arm);
    let (pool, scope) = experiment.home(if is_serving { arm } else { CONTROL });
    Some(Stop { pool, scope, is_fallback: true })
}
