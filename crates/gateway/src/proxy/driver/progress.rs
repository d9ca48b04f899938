//! What the driver tells of its request before it has ended.

use tailwise_scheduler::Placement;

use super::Driver;
use crate::proxy::answer::Source;

impl Driver {
    pub(super) fn show_wait(&mut self) {
        self.recording.waits(self.lease.ticket(), self.retries.failover(), self.call.max_output());
    }

    /// The observer of a resumed stream knows only its last part, so that is not shown.
    pub(super) fn show_tokens(&mut self) {
        if let (Some(Source::Events(relay)), None) = (&self.source, &self.delivered)
            && let Some(first_token) = relay.observer.first_token
        {
            self.recording.streams(first_token, relay.observer.least_tokens());
        }
    }

    /// A request that has had a model loaded to learn its context is placed again, before its first
    /// attempt, and then finds the model loaded.
    pub(super) fn note_model_load(&mut self, placement: &Placement) {
        let record = &mut self.recording.record;
        if self.call.seam.is_none() {
            record.model_load =
                placement.loads_model || (record.model_load && record.attempts == 0);
        }
    }
}
