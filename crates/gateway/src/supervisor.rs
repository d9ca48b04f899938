//! Restarts a background task that panics, and knows which ones keep doing so.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

/// The pause before a restart doubles from the first to the longest, so a task that panics at
/// once neither spins nor floods the log.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// After this many panics in a row, restarts evidently do not help.
const MAX_PANICS: u32 = 5;
/// A task that has run this long has recovered. It spans several rounds of the slowest one.
const RECOVERY_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub(crate) struct Supervisor {
    failures: Arc<Mutex<Vec<Weak<Failure>>>>,
}

/// The task of this name counts as failing for as long as this exists.
pub(crate) struct Failure(&'static str);

impl Supervisor {
    /// Runs what `start` returns in the background, and again whenever it panics.
    pub fn spawn<F>(&self, name: &'static str, start: impl FnMut() -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        tokio::spawn(self.clone().supervise(name, start));
    }

    /// Like [`Self::spawn`], for a caller that ends the task by dropping it.
    pub async fn supervise<F>(self, name: &'static str, mut start: impl FnMut() -> F)
    where
        F: Future<Output = ()>,
    {
        let (mut panics, mut failure) = (0_u32, None);
        loop {
            let mut task = pin!(AssertUnwindSafe(start()).catch_unwind());
            let ended = match timeout(RECOVERY_TIME, &mut task).await {
                Ok(ended) => ended,
                Err(_) => {
                    panics = 0;
                    if failure.take().is_some() {
                        tracing::info!(task = name, "the background task has recovered");
                    }
                    task.await
                }
            };
            if ended.is_ok() {
                return;
            }
            tracing::error!(task = name, "a background task failed; restarting it");
            sleep(FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(panics)).min(LONGEST_PAUSE))
                .await;
            panics += 1;
            if panics == MAX_PANICS {
                failure = Some(self.fail(name));
            }
        }
    }

    pub fn fail(&self, name: &'static str) -> Arc<Failure> {
        tracing::error!(task = name, "a background task cannot be restarted; /health fails");
        let (failure, mut failures) = (Arc::new(Failure(name)), self.failures.lock());
        failures.retain(|other| other.strong_count() > 0);
        failures.push(Arc::downgrade(&failure));
        failure
    }

    /// The names of the tasks that cannot be restarted.
    pub fn failing(&self) -> BTreeSet<&'static str> {
        self.failures.lock().iter().filter_map(|failure| Some(failure.upgrade()?.0)).collect()
    }
}
