//! A tenant's limits, and what it has used of them.

use std::collections::BTreeSet;
use std::time::Duration;

use tailwise_core::{Moment, Priority};

use crate::bucket::{Allowance, Bucket};
use crate::{Refusal, Ticket};

/// Any number that stays with a tenant for as long as it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TenantId(pub u64);

impl TenantId {
    /// For requests without a key. It always exists, and has no limits.
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TenantRules {
    pub max_concurrency: Option<u32>,
    /// How many may wait for `max_concurrency` or, without one, for each pool.
    pub max_queue: Option<u32>,
    pub requests_per_minute: Option<u32>,
    pub tokens_per_minute: Option<u32>,
    pub share: Share,
}

/// A tenant's claim on a fleet that is full.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// Above zero.
    pub weight: f64,
    pub priority: Priority,
}

impl Default for Share {
    fn default() -> Self {
        Self { weight: 1.0, priority: Priority::Interactive }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TenantStatus {
    /// Requests that hold one of its places, whether they run or wait for a backend.
    pub in_flight: u32,
    /// Requests that wait for one of its places.
    pub queued: usize,
    pub requests: Option<Allowance>,
    pub tokens: Option<Allowance>,
}

#[derive(Debug, Default)]
pub(crate) struct Account {
    pub rules: TenantRules,
    /// It is no longer configured, and goes with its last request.
    pub removed: bool,
    pub waiting: BTreeSet<Ticket>,
    /// Places whose clients have had the whole reply, and may already have sent the next request.
    pub closing: u32,
    /// Its tickets that are not yet finished, refused ones included.
    pub tickets: u32,
    /// How many places other gateways leave it. That counts only while requests wait for one.
    pub allowance: Option<u32>,
    admitted: u32,
    requests: Bucket,
    tokens: Bucket,
    /// A moving average of how long a place is held.
    hold_time: Duration,
    last_admission: Moment,
}

impl Account {
    /// For a request whose tenant was removed while it was being read.
    pub fn unknown() -> Self {
        Self { removed: true, ..Self::default() }
    }

    pub fn set_rules(&mut self, now: Moment, rules: TenantRules) {
        self.requests.set_limit(now, rules.requests_per_minute);
        self.tokens.set_limit(now, rules.tokens_per_minute);
        (self.rules, self.removed) = (rules, false);
    }

    /// Lets a request in, to run or to wait, and returns the tokens that it has reserved. `likely`
    /// is an estimate, so it counts only up to the limit; its prompt has at least `least`.
    pub fn reserve(&mut self, now: Moment, least: u32, likely: f64) -> Result<f64, Refusal> {
        let limit = self.rules.tokens_per_minute.unwrap_or(u32::MAX);
        if least > limit {
            return Err(Refusal::OverTokenLimit { prompt_tokens: least, limit });
        }
        let tokens = likely.min(limit.into()).ceil();
        let waits = (self.requests.wait_for(now, 1.0), self.tokens.wait_for(now, tokens));
        if let Some(limit) = self.rules.requests_per_minute.filter(|_| waits.0 > waits.1) {
            return Err(Refusal::RequestRate { limit, retry_after: waits.0 });
        } else if !waits.1.is_zero() {
            return Err(Refusal::TokenRate { limit, tokens: tokens as u32, retry_after: waits.1 });
        }
        if !self.has_place() && !self.has_queue_room() {
            return Err(self.at_cap(now, false));
        }
        self.spend(now, 1.0, tokens);
        Ok(tokens)
    }

    /// For a request that takes neither a place nor tokens.
    pub fn take_request(&mut self, now: Moment) -> Result<(), Refusal> {
        let retry_after = self.requests.wait_for(now, 1.0);
        if let Some(limit) = self.rules.requests_per_minute.filter(|_| !retry_after.is_zero()) {
            return Err(Refusal::RequestRate { limit, retry_after });
        }
        self.requests.spend(now, 1.0);
        Ok(())
    }

    /// A negative amount is a refund.
    pub fn spend(&mut self, now: Moment, requests: f64, tokens: f64) {
        self.requests.spend(now, requests);
        self.tokens.spend(now, tokens);
    }

    pub fn has_place(&self) -> bool {
        let allowance = self.allowance.filter(|_| !self.waiting.is_empty()).unwrap_or(u32::MAX);
        self.rules.max_concurrency.is_none_or(|cap| self.admitted < cap.min(allowance))
    }

    pub fn has_queue_room(&self) -> bool {
        self.waiting.len()
            < self.rules.max_queue.unwrap_or(u32::MAX) as usize + self.closing as usize
    }

    pub fn give_up_place(&mut self) {
        self.admitted -= 1;
    }

    pub fn take_place(&mut self, now: Moment) {
        self.admitted += 1;
        self.last_admission = now;
    }

    pub fn return_place(&mut self, held: Duration) {
        self.give_up_place();
        let first = self.hold_time.is_zero();
        self.hold_time = if first { held } else { (self.hold_time * 7 + held) / 8 };
    }

    /// It says to retry when those that wait should have been admitted. A place that is overdue
    /// is taken to need as long again.
    pub fn at_cap(&self, now: Moment, waited: bool) -> Refusal {
        let limit = self.rules.max_concurrency.unwrap_or(u32::MAX);
        let between_places = self.hold_time / limit.max(1);
        let next_place = between_places.max(now.since(self.last_admission));
        let retry_after = next_place + between_places.saturating_mul(self.waiting.len() as u32);
        Refusal::TenantCap { limit, waited, retry_after }
    }

    pub fn status(&self, now: Moment) -> TenantStatus {
        TenantStatus {
            in_flight: self.admitted,
            queued: self.waiting.len(),
            requests: self.requests.allowance(now),
            tokens: self.tokens.allowance(now),
        }
    }
}
