//! What the gateway has had a server do with its models: load them, wake, or sleep.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tailwise_engines::{Facts, ProbeError};
use tokio::sync::Notify;
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct Residency {
    /// Other models may be loaded than the router believes.
    pub changed: Notify,
    /// The loads and wake-ups that requests have waited for.
    pub loads: AtomicU64,
    /// When each model's last load was counted.
    counted: Mutex<HashMap<Arc<str>, Instant>>,
    /// Held while it is woken or put to sleep. It has the last wake-up's end, and its outcome.
    pub transition: Arc<tokio::sync::Mutex<Option<Wake>>>,
    /// The gateway has put it to sleep, or is about to, and its facts may not say so yet.
    pub was_put_to_sleep: AtomicBool,
    failed_wake: Mutex<Option<(Instant, ProbeError)>>,
}

pub(crate) type Wake = (Instant, Result<(), ProbeError>);

impl Residency {
    /// An attempt that `began` before its model was loaded has been answered. All those that
    /// waited together count as one load. None waits for longer than `timeout`.
    pub fn count_load(&self, model: &Arc<str>, began: Instant, timeout: Duration) {
        let mut counted = self.counted.lock();
        counted.retain(|_, at| at.elapsed() < timeout);
        if counted.get(model).is_none_or(|at| *at < began) {
            counted.insert(model.clone(), Instant::now());
            self.loads.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn wake_failed(&self, error: ProbeError) {
        *self.failed_wake.lock() = Some((Instant::now(), error));
    }

    /// Fails for a server that still sleeps after a wake-up has failed.
    pub fn check_wakeable(&self, facts: &Facts) -> Result<(), ProbeError> {
        /// It may have failed for GPU memory that is free again, so a request may then try anew.
        const RETRY_AFTER: Duration = Duration::from_secs(60);

        let mut failed = self.failed_wake.lock();
        failed.take_if(|(at, _)| !facts.is_asleep() || at.elapsed() >= RETRY_AFTER);
        failed.as_ref().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}
