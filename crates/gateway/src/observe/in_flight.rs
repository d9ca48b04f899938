//! The requests that have arrived and are not yet recorded, and the drain that waits for them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

const DRAIN_POLL_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct InFlight {
    arrived: AtomicU64,
    ended: AtomicU64,
    is_draining: AtomicBool,
    is_cutting_off: AtomicBool,
    cut_off: Notify,
    is_dropping_replies: AtomicBool,
}

impl InFlight {
    pub(super) fn enter(&self) {
        self.arrived.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn leave(&self) {
        self.ended.fetch_add(1, Ordering::Release);
    }

    /// Since the gateway started.
    pub fn arrived(&self) -> u64 {
        self.arrived.load(Ordering::Relaxed)
    }

    pub fn count(&self) -> u64 {
        // Read first, so that it includes no request that the other count lacks.
        let ended = self.ended.load(Ordering::Acquire);
        self.arrived().saturating_sub(ended)
    }

    pub fn start_draining(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// The drain is over, so a request that ends now was ended by the gateway and not its client.
    pub fn start_cutting_off(&self) {
        self.is_cutting_off.store(true, Ordering::SeqCst);
        self.cut_off.notify_waiters();
    }

    pub async fn until_cut_off(&self) {
        let notified = self.cut_off.notified();
        if !self.is_cutting_off() {
            notified.await;
        }
    }

    pub fn is_cutting_off(&self) -> bool {
        self.is_cutting_off.load(Ordering::SeqCst)
    }

    /// The connections are about to be cut, so a reply that ends now has not been sent whole.
    pub fn start_dropping_replies(&self) {
        self.is_dropping_replies.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_dropping_replies(&self) -> bool {
        self.is_dropping_replies.load(Ordering::Relaxed)
    }

    pub async fn until_empty(&self, longest: Duration) {
        let deadline = Instant::now() + longest;
        while self.count() > 0 && Instant::now() < deadline {
            sleep(DRAIN_POLL_PERIOD).await;
        }
    }
}
