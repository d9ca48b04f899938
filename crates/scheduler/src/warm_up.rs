//! Slow start for a backend that returns: one request at first, and one more for each that it serves.

use std::time::Duration;

use tailwise_core::Moment;

/// Little traffic must not leave it limited when a burst comes.
const LONGEST: Duration = Duration::from_secs(60);
const MOST_REQUESTS: u32 = 256;

#[derive(Debug, Default)]
pub(crate) struct WarmUp {
    until: Moment,
    served: u32,
}

impl WarmUp {
    pub fn begin(&mut self, now: Moment) {
        *self = Self { until: now + LONGEST, served: 0 };
    }

    pub fn served(&mut self) {
        self.served = self.served.saturating_add(1);
    }

    /// How many requests it should have at once; `None` when it is warm.
    pub fn allowance(&self, now: Moment, slots: Option<u32>) -> Option<u32> {
        let allowance = self.served.saturating_add(1);
        (now < self.until && allowance < slots.unwrap_or(MOST_REQUESTS)).then_some(allowance)
    }
}
