//! What the scheduler is told about the fleet, and what it tells.

use tailwise_core::{Moment, Policy};

use super::Scheduler;
use crate::backend::Backend;
use crate::pool::Pool;
use crate::replica::Replica;
use crate::{BackendId, BackendStatus, Capacity, Health, Offer, PoolId, Rules, Settings};

impl Scheduler {
    pub fn add_pool(&mut self, rules: Rules) -> PoolId {
        self.pools.push(Pool::new(rules));
        PoolId(self.pools.len() - 1)
    }

    /// Makes several changes as one: no request is placed or refused on a part of them.
    pub fn reconfigure<T>(&mut self, now: Moment, change: impl FnOnce(&mut Self) -> T) -> T {
        self.reconfiguring = true;
        let result = change(self);
        self.reconfiguring = false;
        for id in (0..self.pools.len()).map(PoolId) {
            while self.pools[id.0].rules.policy != Policy::Slo
                && let Some((_, ticket)) = self.pools[id.0].queue.most_urgent()
            {
                self.enqueue(now, ticket, None);
            }
            self.pump(now, id);
        }
        result
    }

    /// Requests that wait keep their time limits.
    pub fn set_settings(&mut self, settings: Settings) {
        self.settings = settings;
    }

    /// Only inside [`Self::reconfigure`].
    pub fn set_rules(&mut self, pool: PoolId, rules: Rules) {
        self.pools[pool.0].rules = rules;
    }

    /// Only inside [`Self::reconfigure`]. What already waits there is refused.
    pub fn set_shadow(&mut self, pool: PoolId, is_shadow: bool) {
        self.pools[pool.0].is_shadow = is_shadow;
    }

    /// It starts down, with no models. It takes over the id of one of the `retired` that has
    /// nothing running, so that backends that come and go take no more memory.
    pub fn add_backend(&mut self, mut retired: impl Iterator<Item = BackendId>) -> BackendId {
        let Some(id) = retired.find(|id| self.backends[id.0].in_flight() == 0) else {
            self.backends.push(Backend::default());
            return BackendId(self.backends.len() - 1);
        };
        self.each_replica(id, |replica| {
            *replica = Replica::new(id, replica.offer.clone());
            replica.withdrawn = true;
        });
        let pools = std::mem::take(&mut self.backends[id.0]).pools;
        self.backends[id.0].pools = pools;
        id
    }

    /// A backend that was retired returns. What it runs and its speeds still count.
    pub fn put_back(&mut self, now: Moment, id: BackendId) {
        self.backends[id.0].draining = false;
        self.backends[id.0].warm_up.begin(now);
    }

    /// A backend that drains finishes what it has, and gets no more.
    pub fn set_draining(&mut self, now: Moment, id: BackendId, draining: bool) {
        let backend = &mut self.backends[id.0];
        if std::mem::replace(&mut backend.draining, draining) && !draining {
            backend.warm_up.begin(now);
        }
        self.pump_backend(now, id);
    }

    /// Replaces a backend's facts. The ledger and what was learnt stay.
    pub fn describe(
        &mut self,
        now: Moment,
        id: BackendId,
        capacity: Capacity,
        offers: Vec<(PoolId, Offer)>,
    ) {
        self.each_replica(id, |replica| replica.withdrawn = true);
        let backend = &mut self.backends[id.0];
        backend.parallelism.declared = capacity.slots;
        backend.kv_limit = capacity.kv_limit;
        for (pool, offer) in offers {
            let replicas = &mut self.pools[pool.0].replicas;
            match replicas.iter_mut().find(|replica| replica.backend == id) {
                Some(replica) => replica.update(offer),
                None => {
                    replicas.push(Replica::new(id, offer));
                    backend.pools.push(pool);
                }
            }
        }
        self.pump_backend(now, id);
    }

    pub fn probe_passed(&mut self, now: Moment, id: BackendId) {
        let backend = &mut self.backends[id.0];
        backend.take_flowed();
        // Before the first request, every backend is as cold as the others.
        if backend.breaker.health() == Health::Down && self.next_ticket > 0 {
            backend.warm_up.begin(now);
        }
        backend.breaker.probe_passed();
        backend.has_answered = true;
        self.pump_backend(now, id);
    }

    pub fn probe_timed_out(&mut self, now: Moment, id: BackendId) {
        let flowed = self.backends[id.0].take_flowed();
        self.backends[id.0].breaker.probe_timed_out(flowed);
        self.pump_backend(now, id);
    }

    /// It refused the connection, or said that it is not ready.
    pub fn probe_failed(&mut self, now: Moment, id: BackendId) {
        self.mark_down(id);
        self.pump_backend(now, id);
    }

    /// The engine's own count of its running and waiting requests.
    pub fn load_reported(&mut self, now: Moment, id: BackendId, requests: u32) {
        self.backends[id.0].load_reported(now, requests);
    }

    pub fn health(&self, id: BackendId) -> Health {
        self.backends[id.0].breaker.health()
    }

    pub fn status(&self, now: Moment, id: BackendId) -> BackendStatus {
        let backend = &self.backends[id.0];
        let replicas = backend.pools.iter().flat_map(|pool| &self.pools[pool.0].replicas);
        BackendStatus {
            health: backend.breaker.health(),
            in_flight: backend.in_flight() - backend.adopted,
            outside: backend.outside(now).saturating_add(backend.adopted),
            slots: backend.parallelism.slots(),
            prefix_blocks: replicas
                .filter(|it| it.backend == id)
                .map(|it| it.belief.blocks())
                .sum(),
            draining: backend.draining,
            warm_up_allowance: backend.warm_up_allowance(now),
        }
    }

    pub fn queued(&self, pool: PoolId) -> usize {
        self.pools[pool.0].queue.len()
    }

    /// Some backend lists its model, whether or not that is up.
    pub fn is_offered(&self, pool: PoolId) -> bool {
        self.pools[pool.0].replicas.iter().any(|replica| !replica.withdrawn)
    }

    /// One of its backends would be tried.
    pub fn is_in_service(&self, pool: PoolId) -> bool {
        self.pools[pool.0]
            .replicas
            .iter()
            .any(|replica| !replica.withdrawn && self.backends[replica.backend.0].is_in_service())
    }

    pub(super) fn mark_down(&mut self, id: BackendId) {
        if std::mem::take(&mut self.backends[id.0].has_answered) {
            self.backends[id.0].breaker.went_down();
            self.backends[id.0].parallelism.forget();
            self.each_replica(id, Replica::restarted);
        }
    }

    fn each_replica(&mut self, id: BackendId, change: impl Fn(&mut Replica)) {
        for pool in &self.backends[id.0].pools {
            self.pools[pool.0].replicas.iter_mut().filter(|it| it.backend == id).for_each(&change);
        }
    }
}
