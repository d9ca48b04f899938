//! Counting a prompt's tokens, which takes no slot and so no ticket.

use std::sync::Arc;

use tailwise_core::{Endpoint, Moment};
use tailwise_prompt::Prompt;

use super::Scheduler;
use crate::{BackendId, Health, Lack, PoolId, Refusal, TenantId};

const COUNTING: Lack = Lack::Endpoint(Endpoint::CountTokens);

impl Scheduler {
    /// Takes one of the tenant's requests a minute.
    pub fn admit_count(&mut self, now: Moment, tenant: TenantId) -> Result<(), Refusal> {
        let account = self.tenants.get_mut(&tenant).filter(|account| !account.removed);
        account.ok_or(Refusal::UnknownTenant)?.take_request(now)
    }

    /// The backends that may count without loading the model, least loaded first, each with its
    /// name for the model.
    pub fn counters(&self, now: Moment, pool: PoolId) -> Vec<(BackendId, Arc<str>)> {
        let mut counters = Vec::new();
        for replica in &self.pools[pool.0].replicas {
            let (offer, backend) = (&replica.offer, &self.backends[replica.backend.0]);
            let lacks =
                offer.lacks.contains(&Endpoint::CountTokens) || replica.lacks.has(now, COUNTING);
            let is_up = backend.is_in_service() && backend.breaker.health() == Health::Up;
            if is_up && !(lacks || replica.withdrawn || offer.unloaded) {
                counters.push((replica.backend, offer.model.clone()));
            }
        }
        counters.sort_by_key(|(id, _)| self.backends[id.0].load(now));
        counters
    }

    pub fn cannot_count(&mut self, now: Moment, pool: PoolId, id: BackendId) {
        let replicas = self.pools[pool.0].replicas.iter_mut();
        replicas.filter(|it| it.backend == id).for_each(|it| it.lacks.note(now, COUNTING));
    }

    pub fn estimate_tokens(&self, pool: PoolId, prompt: &Prompt) -> u32 {
        self.pools[pool.0].calibration.count_for_tenant(prompt)
    }
}
