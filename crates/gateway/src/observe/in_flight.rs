//! The requests that have arrived and are not yet recorded, and the drain that waits for them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

const DRAIN_POLL_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct InFlight {
    arrived: AtomicU64,
    ended: AtomicU64,
    drain_began: tokio::sync::SetOnce<Instant>,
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
        let _ = self.drain_began.set(Instant::now());
    }

    pub fn is_draining(&self) -> bool {
        self.drain_began.initialized()
    }

    /// Resolves when batch work that still waits should be told to come back later.
    pub async fn until_batch_is_cut_off(&self) {
        /// A short backlog is still served, and one of hours does not hold the drain up.
        const GRACE: Duration = Duration::from_secs(5);
        let grace = async { sleep_until(*self.drain_began.wait().await + GRACE).await };
        tokio::select! {
            () = grace => {}
            () = self.until_cut_off() => {}
        }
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
