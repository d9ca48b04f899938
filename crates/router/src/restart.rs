//! What the router passes to the gateway's next process, through the disk or while both run.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tailwise_scheduler::{Spent, TenantId};

use crate::router::State;
use crate::{Router, StoredResponse};

/// The slots that a process has taken.
#[derive(Clone, Debug, Default)]
pub struct Held {
    /// By `TenantId`.
    pub tenants: BTreeMap<u64, u32>,
    /// By the backend's identity.
    pub backends: BTreeMap<u64, u32>,
}

impl Held {
    pub fn plus(mut self, other: &Self) -> Self {
        let pairs = [(&mut self.tenants, &other.tenants), (&mut self.backends, &other.backends)];
        for (sums, more) in pairs {
            more.iter().for_each(|(key, slots)| *sums.entry(*key).or_default() += slots);
        }
        self
    }
}

/// Rate limits.
impl Router {
    /// What each tenant has spent that has not yet refilled. It includes all charges so far, so
    /// [`Self::take_charges`] goes on from here.
    pub fn take_all_spent(&self) -> Vec<(TenantId, Spent)> {
        self.with(|State { scheduler, .. }, now| {
            scheduler.take_charges();
            scheduler.all_spent(now)
        })
    }

    /// The same, for only the tenants that have been charged since the last call.
    pub fn take_changed_spent(&self) -> Vec<(TenantId, Spent)> {
        self.with(|State { scheduler, .. }, now| {
            let charged = scheduler.take_charges().into_iter();
            charged.map(|(id, _)| (id, scheduler.spent(now, id))).collect()
        })
    }

    /// What has been charged since the last call. A refund is negative.
    pub fn take_charges(&self) -> Vec<(TenantId, Spent)> {
        self.with(|state, _| state.scheduler.take_charges())
    }

    /// Counts what a tenant spent in another process, `ago`.
    pub fn charge(&self, tenant: TenantId, spent: Spent, ago: Duration) {
        self.with(|state, now| state.scheduler.charge(now, tenant, spent, ago));
    }
}

/// Stored responses, by a hash of their ids.
impl Router {
    /// Those made or used since `cursor`, which starts at 0 and is moved past them.
    pub fn responses_since(&self, cursor: &mut u64) -> Vec<(u128, StoredResponse)> {
        self.responses.since(cursor)
    }

    pub fn restore_response(&self, id: u128, response: StoredResponse) {
        self.responses.remember(id, response);
    }
}

/// Slots, while two processes run.
impl Router {
    /// `with_waiting` adds the slots that its requests wait for, so that the other process leaves
    /// those free. A request counts on each backend that could take it.
    pub fn held(&self, with_waiting: bool) -> Held {
        self.with(|State { scheduler, directory, .. }, now| {
            let backends = directory.servers.iter().map(|(id, server)| {
                let pools = server.pools.iter().filter(|_| with_waiting);
                let waiting: usize = pools.map(|pool| scheduler.queued(*pool)).sum();
                (server.identity, scheduler.status(now, *id).in_flight + waiting as u32)
            });
            let backends = backends.filter(|(_, taken)| *taken > 0).collect();
            let tenants = scheduler.tenant_slots(with_waiting).into_iter();
            Held { tenants: tenants.map(|(id, slots)| (id.0, slots)).collect(), backends }
        })
    }

    /// `None` once no other process runs. Replicas count their slots in Redis instead.
    pub fn set_held_elsewhere(&self, held: Option<Held>) {
        self.overlaps.store(held.is_some(), Ordering::Relaxed);
        if self.replicas.is_some() {
            return;
        }
        let Held { tenants, backends } = held.unwrap_or_default();
        self.with(|State { scheduler, directory, .. }, now| {
            for (id, server) in &directory.servers {
                let taken = backends.get(&server.identity).filter(|taken| **taken > 0);
                let left = server.slots.zip(taken).map(|(all, taken)| all.saturating_sub(*taken));
                scheduler.set_slots_left(now, *id, left);
            }
            let tenants = tenants.into_iter().map(|(id, slots)| (TenantId(id), slots));
            scheduler.set_tenant_slots_elsewhere(now, tenants);
        });
    }
}
