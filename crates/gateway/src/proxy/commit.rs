//! Late commit: a stream's headers wait for its first token, so that an error can still have its
//! status. They go out sooner only if the client has heard nothing for `limits.keep_alive`.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Shared by the driver and the handler that polls it.
#[derive(Default)]
pub(super) struct Commit(Mutex<State>);

#[derive(Default)]
struct State {
    due: Option<Instant>,
    backend: Option<HeaderValue>,
    is_early: bool,
}

impl Commit {
    /// Only the first call counts, so a retry does not put the headers off. It needs no backend.
    pub fn start_clock(&self, keep_alive: Duration) {
        self.0.lock().due.get_or_insert_with(|| Instant::now() + keep_alive);
    }

    pub fn name_backend(&self, name: &HeaderValue) {
        self.0.lock().backend = Some(name.clone());
    }

    /// Resolves when the headers must go out, with the backend that was tried last, if any.
    ///
    /// Poll it after the driver. The clock is only started while that is polled, so it has no waker.
    pub async fn until_due(&self) -> Option<HeaderValue> {
        sleep_until(poll_fn(|_| self.0.lock().due.map_or(Poll::Pending, Poll::Ready)).await).await;
        let mut state = self.0.lock();
        state.is_early = true;
        state.backend.take()
    }

    /// The headers went out before any answer, as a 200.
    pub fn is_early(&self) -> bool {
        self.0.lock().is_early
    }
}
