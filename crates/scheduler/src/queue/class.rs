//! Start-time fair queueing among the tenants of one priority: the least served goes first.

use std::collections::BTreeSet;

use super::Line;
use crate::TenantId;

/// Service is counted in this many parts of a token, so that it is exact and can be ordered.
const PARTS: f64 = (1 << 20) as f64;
/// A tenant that uses less than its share saves up at most this many mean requests.
const MOST_SAVED: i128 = 16;
/// To meet a deadline, a tenant may run this many mean requests ahead of its share.
const MOST_BORROWED: i128 = 32;

#[derive(Debug, Default)]
pub(super) struct Class {
    /// The service of the tenants that take all that they can get.
    clock: i128,
    /// How far one mean request moves the clock.
    stride: i128,
    pub waiting: BTreeSet<(i128, TenantId)>,
}

pub(super) fn service(tokens: f64, line: &Line) -> i128 {
    (tokens * PARTS / line.share.weight) as i128
}

impl Class {
    pub fn least_service(&self) -> i128 {
        self.clock - MOST_SAVED * self.stride
    }

    pub fn is_behind(&self, line: &Line) -> bool {
        line.service < self.clock - MOST_SAVED / 4 * self.stride
    }

    /// A request of `line`, which is not in `waiting`, is about to be charged. The clock never
    /// passes a tenant that waits, so that its claim is not forgiven.
    pub fn advance(&mut self, line: &Line, mean_tokens: f64) {
        let held_at = self.waiting.range((self.clock, TenantId::NONE)..).next();
        let reached = held_at.map_or(line.service, |(service, _)| line.service.min(*service));
        if reached > self.clock {
            self.clock = reached;
            self.stride = service(mean_tokens, line);
        }
    }

    pub fn near_the_front(&self) -> impl Iterator<Item = TenantId> {
        let least = self.waiting.first().map_or(0, |(service, _)| *service);
        let most = least.max(self.clock) + MOST_BORROWED * self.stride;
        self.waiting.range(..=(most, TenantId(u64::MAX))).map(|(_, tenant)| *tenant)
    }
}
