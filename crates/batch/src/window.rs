//! How many requests may be open. It falls to what the gateway has taken when one is turned away,
//! and then grows again, so a tenant's cap or an outage is probed by one request and not by all.

use std::time::Duration;

use tokio::time::Instant;

/// A listener's backlog takes this many connections at once.
const FIRST_SIZE: usize = 64;
/// Each step is twice the last, so a thousand are open within three seconds of an outage.
const STEP_EVERY: Duration = Duration::from_millis(250);
/// The pause after a refusal that names none.
pub(crate) const PAUSE: Duration = Duration::from_secs(1);
/// Rate limits are by the minute, so no longer `Retry-After` is needed.
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

pub(crate) struct Window {
    most: usize,
    size: usize,
    step: usize,
    grows_at: Instant,
}

impl Window {
    pub fn new(most: usize, now: Instant) -> Self {
        Self { most, size: FIRST_SIZE.min(most), step: FIRST_SIZE, grows_at: now + STEP_EVERY }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// `None` at its full size.
    pub fn grows_at(&self) -> Option<Instant> {
        (self.size < self.most).then_some(self.grows_at)
    }

    pub fn grow(&mut self, now: Instant) {
        self.size = self.most.min(self.size + self.step);
        self.step = self.most.min(self.step * 2);
        self.grows_at = now + STEP_EVERY;
    }

    /// `open` does not count the request that was turned away.
    pub fn shrink(&mut self, open: usize, retry_after: Option<Duration>, now: Instant) {
        let pause = retry_after.unwrap_or(PAUSE).clamp(STEP_EVERY, LONGEST_PAUSE);
        (self.size, self.step) = (self.size.min(open), 1);
        self.grows_at = self.grows_at.max(now + pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_waits_as_it_is_told_and_then_grows_back_from_one_request() {
        let start = Instant::now();
        let mut window = Window::new(1024, start);
        window.shrink(8, Some(Duration::from_secs(7)), start);
        assert_eq!((window.size(), window.grows_at()), (8, Some(start + Duration::from_secs(7))));
        window.shrink(0, Some(Duration::MAX), start);
        assert_eq!(window.grows_at(), Some(start + LONGEST_PAUSE));
        let mut sizes = Vec::new();
        while let Some(now) = window.grows_at() {
            window.grow(now);
            sizes.push(window.size());
        }
        assert_eq!(sizes, [1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 1024]);
    }
}
