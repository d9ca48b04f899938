//! Keeps the router's idea of what is loaded true, on servers that load models on demand.

use std::sync::Arc;
use std::time::Duration;

use tailwise_scheduler::{BackendId, Placement};
use tokio::time::{Instant, sleep};

use super::Fleet;
use crate::snapshot::Backend;

/// The least time between two readings, so that requests which fail at once cannot flood a server.
const MIN_INTERVAL: Duration = Duration::from_millis(50);

/// An attempt that has its backend load a model. However it ends, the facts are read again.
pub(crate) struct Loading<'a> {
    backend: &'a Backend,
    model: &'a Arc<str>,
    began: Instant,
}

impl<'a> Loading<'a> {
    pub fn of(backend: &'a Backend, placement: &'a Placement) -> Option<Self> {
        let model = &placement.model;
        placement.loads_model.then(|| Self { backend, model, began: Instant::now() })
    }

    /// `timeout` is the longest that an attempt waits.
    pub fn succeeded(self, timeout: Duration) {
        // A wake-up is counted where it is made.
        if !self.backend.has_sleep_mode() {
            self.backend.server.residency.count_load(self.model, self.began, timeout);
        }
    }
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.backend.server.residency.changed.notify_one();
    }
}

/// The router infers what a load has evicted, and learns how many models fit, from what it is told
/// after one. So the facts are published even if they are the same as before.
pub(super) async fn watch_models(fleet: Arc<Fleet>, id: BackendId) {
    let residency = fleet.snapshot().backend(id).server.residency.clone();
    loop {
        residency.changed.notified().await;
        let backend = fleet.snapshot().backend(id).clone();
        match fleet.read_facts(&backend, false).await {
            Ok(()) => fleet.publish_ranks(&backend),
            // What a failure means is for the health probe to say.
            Err(_) => backend.server.refresh_facts.notify_one(),
        }
        sleep(MIN_INTERVAL).await;
    }
}
