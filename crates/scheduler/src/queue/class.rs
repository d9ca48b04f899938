//! Start-time fair queueing among the tenants of one priority: the least served goes first.

use std::collections::BTreeSet;

use super::tenant_queue::TenantQueue;
use crate::id::TenantId;

/// A tenant that uses less than its share saves up at most this many mean requests: enough for a
/// short burst, and too few to hold the others up for long.
const MAX_SAVED: i128 = 8;
/// To meet a deadline, a tenant may run this many mean requests ahead of the least served. It pays
/// that back by waiting later.
const MAX_BORROWED: i128 = 16;

/// Times here are virtual, in the units of [`TenantQueue::service_for`].
#[derive(Debug, Default)]
pub(super) struct Class {
    /// The service of the tenants that take all that they can get.
    clock: i128,
    /// How far one mean request of the last such tenant moves the clock.
    stride: i128,
    mean_tokens: f64,
    /// The tenants that have waiting requests, by their service.
    pub waiting: BTreeSet<(i128, TenantId)>,
}

impl Class {
    /// The least service that a tenant returns with after being idle. Its savings are bounded both
    /// in its own requests and in those of the tenants that it would pass.
    pub fn least_service(&self, tenant: &TenantQueue) -> i128 {
        self.clock - MAX_SAVED * self.stride.min(tenant.service_for(self.mean_tokens))
    }

    /// Whether the tenant has over half of the most that it could have saved.
    pub fn is_behind(&self, tenant: &TenantQueue) -> bool {
        tenant.service < self.clock.midpoint(self.least_service(tenant))
    }

    /// Moves the clock as a request of `tenant` starts, which must not be in `waiting` meanwhile.
    /// The clock never passes a tenant that waits, or that one would lose what it is owed.
    pub fn advance(&mut self, tenant: &TenantQueue, mean_tokens: f64) {
        let next_waiting = self.waiting.range((self.clock, TenantId::NONE)..).next();
        let reached =
            next_waiting.map_or(tenant.service, |(service, _)| tenant.service.min(*service));
        if reached > self.clock {
            self.clock = reached;
            (self.stride, self.mean_tokens) = (tenant.service_for(mean_tokens), mean_tokens);
        }
    }

    /// `front`, the least served tenant, and those that may still borrow from it.
    pub fn near(&self, front: &TenantQueue) -> impl Iterator<Item = TenantId> {
        let most = front.service + MAX_BORROWED * front.service_for(self.mean_tokens);
        self.waiting.range(..=(most, TenantId(u64::MAX))).map(|(_, tenant)| *tenant)
    }
}
