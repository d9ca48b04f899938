//! How much of a backend's time has been taken lately.

use tailwise_core::Moment;

/// Shares of the recent past, which may exceed one after a burst.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    at: Moment,
    pub prefill: f64,
    /// Prefill and decode, or the slots if those run out sooner.
    pub total: f64,
}

impl Usage {
    /// `memory` is how many seconds count as recent.
    pub fn at(self, now: Moment, memory: f64) -> Self {
        let kept = (self.at.seconds_after(now) / memory).exp();
        Self { at: now, prefill: self.prefill * kept, total: self.total * kept }
    }

    pub fn add(&mut self, now: Moment, memory: f64, prefill_seconds: f64, total_seconds: f64) {
        *self = self.at(now, memory);
        self.prefill += prefill_seconds / memory;
        self.total += total_seconds / memory;
    }
}
