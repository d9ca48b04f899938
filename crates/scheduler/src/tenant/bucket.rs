//! Rate limits.

use std::time::Duration;

use tailwise_core::Moment;

const SECONDS_PER_MINUTE: f64 = 60.0;

/// A token bucket that holds a minute's worth and refills evenly. Without a limit it is never empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bucket {
    per_minute: Option<u32>,
    /// It exceeds the limit when requests use more than they reserved.
    spent: f64,
    as_of: Moment,
}

/// What is left of a limit for each minute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub limit: u32,
    pub remaining: u32,
    /// The time until the bucket is full again.
    pub reset: Duration,
}

impl Bucket {
    /// What has been spent still counts, but only up to a lowered limit, so that it leaves no debt.
    pub fn set_limit(&mut self, now: Moment, per_minute: Option<u32>) {
        let most =
            per_minute.filter(|_| per_minute < self.per_minute).map_or(f64::INFINITY, f64::from);
        *self = Self { per_minute, spent: self.spent(now).min(most), as_of: now };
    }

    /// A negative `amount` is a refund.
    pub fn spend(&mut self, now: Moment, amount: f64) {
        if self.per_minute.is_some() {
            (self.spent, self.as_of) = ((self.spent(now) + amount).max(0.0), now);
        }
    }

    /// How long until `amount` could be spent; zero if it can be now.
    pub fn wait_for(&self, now: Moment, amount: f64) -> Duration {
        let Some(limit) = self.per_minute.map(f64::from) else { return Duration::ZERO };
        let shortfall = self.spent(now) + amount - limit;
        Duration::try_from_secs_f64(shortfall / limit * SECONDS_PER_MINUTE).unwrap_or_default()
    }

    pub fn allowance(&self, now: Moment) -> Option<Allowance> {
        let limit = self.per_minute?;
        let remaining = (f64::from(limit) - self.spent(now)) as u32;
        Some(Allowance { limit, remaining, reset: self.wait_for(now, limit.into()) })
    }

    pub fn spent(&self, now: Moment) -> f64 {
        let refill = |limit| now.seconds_after(self.as_of) / SECONDS_PER_MINUTE * f64::from(limit);
        self.per_minute.map_or(0.0, |limit| (self.spent - refill(limit)).max(0.0))
    }
}
