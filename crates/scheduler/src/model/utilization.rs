//! How much of a backend's time has been taken lately.

use tailwise_core::Moment;

use super::speed::{Speed, Work};

/// The work that it was sent for each second of the recent past, which decays exponentially. That
/// becomes time only when it is read, so it is right even if the speed was unknown at dispatch.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecentWork {
    as_of: Moment,
    prefill: Work,
    decode: Work,
}

/// Shares of the recent past. They may exceed one after a burst.
pub(crate) struct Utilization {
    pub prefill: f64,
    /// Prefill and decode together.
    pub total: f64,
}

impl RecentWork {
    /// `window` is the decay's time constant, in seconds.
    pub fn utilization(&self, now: Moment, window: f64, speed: &Speed) -> Utilization {
        let kept = self.kept(now, window);
        let prefill = speed.seconds(self.prefill) * kept;
        Utilization { prefill, total: prefill + speed.seconds(self.decode) * kept }
    }

    pub fn add(&mut self, now: Moment, window: f64, prefill: Work, decode: Work) {
        let kept = self.kept(now, window);
        let sum = |old: Work, new: Work| old.scaled(kept) + new.scaled(1.0 / window);
        *self = Self {
            as_of: now,
            prefill: sum(self.prefill, prefill),
            decode: sum(self.decode, decode),
        };
    }

    fn kept(&self, now: Moment, window: f64) -> f64 {
        (self.as_of.seconds_after(now) / window).exp()
    }
}
