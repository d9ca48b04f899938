//! One tenant's limits, and what it has used of them.

use std::collections::BTreeSet;
use std::time::Duration;

use tailwise_core::{Moment, Priority};

use super::bucket::{Allowance, Bucket};
use crate::decision::Refusal;
use crate::id::Ticket;
use crate::model::moving_average;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TenantRules {
    pub max_concurrency: Option<u32>,
    /// How many requests may wait for `max_concurrency` or, without that, for each pool.
    pub max_queue: Option<u32>,
    pub requests_per_minute: Option<u32>,
    pub tokens_per_minute: Option<u32>,
    pub share: Share,
}

impl TenantRules {
    /// How many of the tenant's requests may wait for one pool.
    pub(crate) fn max_pool_queue(&self) -> Option<u32> {
        self.max_queue.filter(|_| self.max_concurrency.is_none())
    }
}

/// How much of a full fleet a tenant gets.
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
    /// Requests that hold one of its slots, whether they run or wait for a backend.
    pub in_flight: u32,
    /// Requests that wait for one of its slots.
    pub queued: usize,
    pub requests: Option<Allowance>,
    pub tokens: Option<Allowance>,
}

/// An amount of each of a tenant's rate limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spent {
    pub requests: f64,
    pub tokens: f64,
}

#[derive(Debug, Default)]
pub(super) struct Account {
    pub rules: TenantRules,
    /// The tenant is no longer configured.
    pub is_removed: bool,
    /// Its requests that are not yet finished, refused ones included.
    pub claims: u32,
    /// The requests that wait for a slot.
    pub waiting: BTreeSet<Ticket>,
    /// Its turns that are held for KV memory. They take room in its queue.
    pub held: u32,
    /// Slots whose clients have had the whole reply, and may already have sent their next request.
    pub closing: u32,
    /// How many slots other gateways leave to this one. It applies only while requests wait.
    pub allowance: Option<u32>,
    /// Its slots that another process of this gateway holds, during an upgrade.
    pub held_elsewhere: u32,
    slots_taken: u32,
    requests: Bucket,
    tokens: Bucket,
    /// A moving average of how long a slot is held.
    hold_time: Duration,
    last_admission: Moment,
}

impl Account {
    /// For a request whose tenant was removed while its body was being read.
    pub fn removed() -> Self {
        Self { is_removed: true, ..Self::default() }
    }

    pub fn set_rules(&mut self, now: Moment, rules: TenantRules) {
        self.requests.set_limit(now, rules.requests_per_minute);
        self.tokens.set_limit(now, rules.tokens_per_minute);
        (self.rules, self.is_removed) = (rules, false);
    }

    /// Lets a request in, to run or to wait, and returns the tokens that it has reserved. Its prompt
    /// certainly has `least` tokens. `expected` is an estimate, so it counts only up to the limit.
    pub fn reserve(&mut self, now: Moment, least: u32, expected: f64) -> Result<f64, Refusal> {
        let token_limit = self.rules.tokens_per_minute.unwrap_or(u32::MAX);
        if least > token_limit {
            return Err(Refusal::OverTokenLimit { prompt_tokens: least, limit: token_limit });
        }
        let tokens = expected.min(token_limit.into()).ceil();
        let request_wait = self.requests.wait_for(now, 1.0);
        let token_wait = self.tokens.wait_for(now, tokens);
        // Of two limits that are both reached, the client is told of the one that lasts longer.
        if let Some(limit) = self.rules.requests_per_minute.filter(|_| request_wait > token_wait) {
            return Err(Refusal::RequestRate { limit, retry_after: request_wait });
        }
        if !token_wait.is_zero() {
            let tokens = tokens as u32;
            return Err(Refusal::TokenRate { limit: token_limit, tokens, retry_after: token_wait });
        }
        if !self.has_free_slot() && !self.has_queue_room() {
            return Err(self.at_cap(now, false));
        }
        self.spend(now, 1.0, tokens);
        Ok(tokens)
    }

    /// For a request that takes neither a slot nor tokens.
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

    pub fn spent(&self, now: Moment) -> Spent {
        Spent { requests: self.requests.spent(now), tokens: self.tokens.spent(now) }
    }

    pub fn has_free_slot(&self) -> bool {
        let allowance = self.allowance.filter(|_| !self.waiting.is_empty()).unwrap_or(u32::MAX);
        let left = |cap: u32| cap.saturating_sub(self.held_elsewhere).min(allowance);
        self.rules.max_concurrency.is_none_or(|cap| self.slots_taken < left(cap))
    }

    /// A slot that is closing adds a place in the queue, for its client's next request. So does
    /// one held elsewhere, as the news of its end comes late.
    pub fn has_queue_room(&self) -> bool {
        self.waiting.len() + (self.held as usize)
            < self.rules.max_queue.unwrap_or(u32::MAX) as usize
                + self.closing as usize
                + self.held_elsewhere as usize
    }

    pub fn take_slot(&mut self, now: Moment) {
        self.slots_taken += 1;
        self.last_admission = now;
    }

    pub fn return_unused_slot(&mut self) {
        self.slots_taken -= 1;
    }

    pub fn return_slot(&mut self, held: Duration) {
        /// In requests. It is short, so that `Retry-After` follows the present load.
        const HOLD_TIME_WINDOW: u32 = 8;
        self.slots_taken -= 1;
        self.hold_time = moving_average(self.hold_time, held, HOLD_TIME_WINDOW);
    }

    /// The refusal for want of a slot. It says to retry when those that now wait should have been
    /// admitted. If the next slot is overdue, it is expected to take as long again.
    pub fn at_cap(&self, now: Moment, waited: bool) -> Refusal {
        let limit = self.rules.max_concurrency.unwrap_or(u32::MAX);
        let between_slots = self.hold_time / limit.max(1);
        let next_slot = between_slots.max(now.since(self.last_admission));
        let retry_after = next_slot + between_slots.saturating_mul(self.waiting.len() as u32);
        Refusal::TenantCap { limit, waited, retry_after }
    }

    pub fn status(&self, now: Moment) -> TenantStatus {
        TenantStatus {
            in_flight: self.slots_taken,
            queued: self.waiting.len(),
            requests: self.requests.allowance(now),
            tokens: self.tokens.allowance(now),
        }
    }
}
