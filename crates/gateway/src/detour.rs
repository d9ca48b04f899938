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
    /// From the first refusal on: what the client would be told, and where is left to ask.
    plan: Option<(Refusal, VecDeque<Stop>)>,
}

struct Stop {
    pool: PoolId,
    is_fallback: bool,
    takes_ejected: bool,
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
        Self { own: call.route.clone(), fallback, is_open, plan: None }
    }

    /// Asks pool after pool, until one places it or refuses it for a reason that all would.
    pub async fn follow(
        &mut self,
        guard: &mut Guard,
        call: &mut Call,
        mut decision: Decision,
    ) -> Decision {
        while let Some(&refusal) = decision.as_ref().err().filter(|it| it.is_of_the_pool()) {
            let (telling, mut stops) = self.plan.take().unwrap_or_else(|| {
                guard.enrolment.iter_mut().for_each(|it| it.refused(&guard.gateway, refusal));
                (refusal, self.stops(guard))
            });
            let telling = telling.or_more_telling(refusal);
            let may_fall_back = self.fallback.is_some() && telling == Refusal::NoBackend;
            while stops.pop_front_if(|it| it.is_fallback && !may_fall_back).is_some() {}
            let next = stops.pop_front();
            self.plan = Some((telling, stops));
            let Some(Stop { pool, is_fallback, takes_ejected }) = next else { return Err(telling) };

            if is_fallback && !call.fell_back {
                guard.gateway.metrics.fell_back(&self.own.name);
            }
            call.fell_back = is_fallback;
            call.route =
                self.fallback.as_ref().filter(|_| is_fallback).unwrap_or(&self.own).clone();
            guard.record.model = Some(call.route.name.clone());
            let scope = Scope { has_fallback: !takes_ejected, ..Scope::default() };
            decision = guard.transfer(pool, scope).await;
        }
        decision
    }

    /// The model's sound backends, then the fallback's, and last the model's ejected ones.
    fn stops(&self, guard: &Guard) -> VecDeque<Stop> {
        // The config may be newer than the request.
        let own = guard.gateway.catalog.find(&self.own.name).unwrap_or_else(|| self.own.clone());
        let own = pools(guard, &own);
        let fallback = self.fallback.as_ref().map(|it| pools(guard, it)).unwrap_or_default();
        let rounds = [
            (&own, false, false),
            (&fallback, true, false),
            (&fallback, true, true),
            (&own, false, true),
        ];
        let stops = rounds.into_iter().flat_map(|(pools, is_fallback, takes_ejected)| {
            pools.iter().map(move |&pool| Stop { pool, is_fallback, takes_ejected })
        });
        stops.collect()
    }
}

/// Those that may serve it. Its conversation's arm is first, so that what falls back on a model
/// loads the arms by their shares.
fn pools(guard: &Guard, route: &Route) -> Vec<PoolId> {
    let Some(experiment) = route.experiment_for(&guard.record) else { return vec![route.pool()] };
    let (_, running) = guard.gateway.experiments.standing(&experiment.spec);
    let serves = |at: &usize| running[*at] && experiment.spec.arms[*at].max_copies.is_none();
    let mut arms: Vec<_> = (CONTROL..experiment.pools.len()).filter(serves).collect();
    let home = guard.record.conversation.map(|it| experiment.arm_of(it));
    arms.sort_by_key(|arm| Some(*arm) != home);
    arms.into_iter().map(|arm| experiment.pools[arm]).collect()
}
