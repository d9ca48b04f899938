//! The tenants' rules, and what they have used.

use std::collections::BTreeMap;
use std::time::Duration;

use tailwise_core::Moment;

use super::Scheduler;
use crate::id::{BackendId, TenantId};
use crate::tenant::{Spent, TenantRules, TenantStatus};

impl Scheduler {
    /// Adds a tenant or changes its rules. What it holds and has used carries over.
    pub fn set_tenant(&mut self, now: Moment, id: TenantId, rules: TenantRules) {
        if self.tenants.rules(id).share != rules.share {
            self.queues.set_share(id, rules.share);
        }
        self.tenants.set_rules(now, id, rules);
        self.admit_waiting(now, id);
    }

    /// The requests that the tenant already has go on, under its last rules.
    pub fn remove_tenant(&mut self, id: TenantId) {
        self.tenants.remove(id);
        self.forget_tenant_if_gone(id);
    }

    pub fn tenant_status(&self, now: Moment, id: TenantId) -> TenantStatus {
        self.tenants.status(now, id)
    }
}

/// Restarts, and the two processes of a gateway that is being upgraded.
impl Scheduler {
    /// What a tenant has spent of its rate limits that has not yet refilled.
    pub fn spent(&self, now: Moment, id: TenantId) -> Spent {
        self.tenants.spent(now, id)
    }

    /// The same, for every tenant that has spent something.
    pub fn all_spent(&self, now: Moment) -> Vec<(TenantId, Spent)> {
        self.tenants.all_spent(now)
    }

    /// What has been charged to rate limits since the last call. A refund is negative.
    pub fn take_charges(&mut self) -> Vec<(TenantId, Spent)> {
        self.tenants.take_charges()
    }

    /// Counts what a tenant spent in another process, `ago`.
    pub fn charge(&mut self, now: Moment, id: TenantId, spent: Spent, ago: Duration) {
        self.tenants.charge(now, id, spent, ago);
    }

    /// How many of each tenant's slots its requests hold or, `with_waiting`, also wait for.
    pub fn tenant_slots(&self, with_waiting: bool) -> BTreeMap<TenantId, u32> {
        let mut slots = BTreeMap::new();
        for job in self.jobs.values() {
            if job.claim.has_slot() || (with_waiting && job.claim.is_waiting()) {
                *slots.entry(job.request.tenant).or_default() += 1;
            }
        }
        slots
    }

    /// Sets how many of each tenant's slots another process holds.
    pub fn set_tenant_slots_elsewhere(
        &mut self,
        now: Moment,
        held: impl Iterator<Item = (TenantId, u32)>,
    ) {
        for id in self.tenants.set_held_elsewhere(held) {
            self.admit_waiting(now, id);
        }
    }

    /// Sets how many of a backend's slots another process leaves to this one; `None` for all.
    pub fn set_slots_left(&mut self, now: Moment, id: BackendId, slots: Option<u32>) {
        if std::mem::replace(&mut self.fleet.backend_mut(id).allowance, slots) != slots {
            self.serve_backend(now, id);
        }
    }
}
