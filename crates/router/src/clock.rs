use tailwise_core::Moment;
use tokio::time::Instant;

/// Turns tokio's time into the scheduler's, which counts from the router's start.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { origin: Instant::now() }
    }

    pub fn now(self) -> Moment {
        Moment::ORIGIN + self.origin.elapsed()
    }

    pub(crate) fn instant_of(self, moment: Moment) -> Instant {
        self.origin + moment.since(Moment::ORIGIN)
    }
}
