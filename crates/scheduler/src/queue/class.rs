//! Start-time fair queueing among the tenants of one priority: the least served goes first.

use std::collections::BTreeSet;

use super::Line;
use crate::TenantId;

/// Service is counted in this many parts of a token, so that it is exact and can be ordered.
const PARTS: f64 = (1 << 20) as f64;
/// A tenant that uses less than its share saves up at most this many mean requests.
const MOST_SAVED: i128 = 8;
/// To meet a deadline, a tenant may run this many mean requests ahead of the least served.
const MOST_BORROWED: i128 = 16;

#[derive(Debug, Default)]
pub(super) struct Class {
    /// The service of the tenants that take all that they can get.
    clock: i128,
    /// How far one mean request moves the clock.
    stride: i128,
    mean_tokens: f64,
    pub waiting: BTreeSet<(i128, TenantId)>,
}

pub(super) fn service(tokens: f64, line: &Line) -> i128 {
    (tokens * PARTS / line.share.weight) as i128
}

impl Class {
    /// What a tenant has saved is few requests, both of its own and of those that it would pass.
    pub fn least_service(&self, line: &Line) -> i128 {
        self.clock - MOST_SAVED * self.stride.min(service(self.mean_tokens, line))
    }

    pub fn is_behind(&self, line: &Line) -> bool {
        line.service < self.clock.midpoint(self.least_service(line))
    }

    /// A request of `line`, which is not in `waiting`, is about to be charged. The clock never
    /// passes a tenant that waits, so that its claim is not forgiven.
    pub fn advance(&mut self, line: &Line, mean_tokens: f64) {
        let held_at = self.waiting.range((self.clock, TenantId::NONE)..).next();
        let reached = held_at.map_or(line.service, |(service, _)| line.service.min(*service));
        if reached > self.clock {
            self.clock = reached;
            (self.stride, self.mean_tokens) = (service(mean_tokens, line), mean_tokens);
        }
    }

    /// Those that may borrow from `front`, the least served, and `front` itself.
    pub fn near(&self, front: &Line) -> impl Iterator<Item = TenantId> {
        let most = front.service + MOST_BORROWED * service(self.mean_tokens, front);
        self.waiting.range(..=(most, TenantId(u64::MAX))).map(|(_, tenant)| *tenant)
    }
}
