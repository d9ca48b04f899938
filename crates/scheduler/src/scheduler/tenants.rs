//! The tenants' rules, and what they have used.

use tailwise_core::Moment;

use super::Scheduler;
use crate::id::TenantId;
use crate::tenant::{TenantRules, TenantStatus};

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
