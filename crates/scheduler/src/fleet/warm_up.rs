//! Slow start for a backend that returns, since with a cold cache it looks idle but is slow. It gets
//! one request at first, and one more at a time for each that it serves.

use std::time::Duration;

use tailwise_core::Moment;

/// Warm-up ends after this long, or light traffic would leave it limited when a burst comes.
const MAX_DURATION: Duration = Duration::from_secs(60);
/// Without a slot count, warm-up ends at this many requests at once: a large engine's full batch.
const MAX_REQUESTS: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct WarmUp {
    until: Moment,
    served: u32,
}

impl WarmUp {
    pub fn begin(&mut self, now: Moment) {
        *self = Self { until: now + MAX_DURATION, served: 0 };
    }

    pub fn served(&mut self) {
        self.served = self.served.saturating_add(1);
    }

    /// How many requests it should have at once; `None` when it is warm.
    pub fn allowance(&self, now: Moment, slots: Option<u32>) -> Option<u32> {
        let allowance = self.served.saturating_add(1);
        (now < self.until && allowance < slots.unwrap_or(MAX_REQUESTS)).then_some(allowance)
    }
}
