//! How much of a backend's time has been taken lately.

use tailwise_core::Moment;

/// Shares of the recent past, which decay exponentially. They may exceed one after a burst.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Utilization {
    as_of: Moment,
    pub prefill: f64,
    /// Prefill and decode together.
    pub total: f64,
}

impl Utilization {
    /// `window` is the decay's time constant, in seconds.
    pub fn at(self, now: Moment, window: f64) -> Self {
        let kept = (self.as_of.seconds_after(now) / window).exp();
        Self { as_of: now, prefill: self.prefill * kept, total: self.total * kept }
    }

    pub fn add(&mut self, now: Moment, window: f64, prefill_seconds: f64, total_seconds: f64) {
        *self = self.at(now, window);
        self.prefill += prefill_seconds / window;
        self.total += total_seconds / window;
    }
}
