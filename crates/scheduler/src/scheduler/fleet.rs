//! What the scheduler is told about the fleet, and what it tells.

use tailwise_core::Moment;

use super::Scheduler;
use crate::pool::Pool;
use crate::replica::Replica;
use crate::{BackendId, BackendStatus, Capacity, Health, Offer, PoolId, Rules};

impl Scheduler {
    pub fn add_pool(&mut self, rules: Rules) -> PoolId {
        self.pools.push(Pool::new(rules));
        PoolId(self.pools.len() - 1)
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
        self.backends[id.0].take_flowed();
        self.backends[id.0].breaker.probe_passed();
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
            in_flight: backend.in_flight(),
            outside: backend.outside(now),
            slots: backend.parallelism.slots(),
            prefix_blocks: replicas
                .filter(|it| it.backend == id)
                .map(|it| it.belief.blocks())
                .sum(),
        }
    }

    pub fn queued(&self, pool: PoolId) -> usize {
        self.pools[pool.0].queue.len()
    }

    /// Some model has a backend that would be tried.
    pub fn can_serve(&self) -> bool {
        let mut replicas = self.pools.iter().flat_map(|pool| &pool.replicas);
        replicas.any(|replica| !replica.withdrawn && self.health(replica.backend) != Health::Down)
    }

    pub(super) fn mark_down(&mut self, id: BackendId) {
        if self.health(id) != Health::Down {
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
