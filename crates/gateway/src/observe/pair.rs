//! A request and its shadow copy, until both have ended.

use std::sync::{Arc, OnceLock};

use tailwise_core::{Record, Role};
use tailwise_protocol::Opening;

use super::{Recording, Telemetry};

/// Both hold it. Dropping it publishes the copy's record, with how far the two replies agreed.
pub(crate) struct Pair {
    telemetry: Arc<Telemetry>,
    /// The original's, then the copy's.
    openings: [OnceLock<Opening>; 2],
    copy: OnceLock<Record>,
}

impl Pair {
    pub fn new(telemetry: Arc<Telemetry>) -> Arc<Self> {
        Arc::new(Self { telemetry, openings: Default::default(), copy: OnceLock::new() })
    }

    /// For either's reply, once that is complete.
    pub fn note(&self, record: &Record, opening: Opening) {
        let _ = self.openings[usize::from(record.has_role(Role::Shadow))].set(opening);
    }

    /// Takes over the record of a copy that has ended, as its original may still be running.
    pub fn keep_copy(&self, recording: &mut Recording) {
        let _ = self.copy.set(recording.record.clone());
        recording.discard();
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if let Some(mut record) = self.copy.take() {
            let [original, copy] = self.openings.each_ref().map(OnceLock::get);
            record.quality.agreement = original.zip(copy).map(|(own, copy)| own.agreement(copy));
            self.telemetry.recorder.add(record);
        }
    }
}
