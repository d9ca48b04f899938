//! Passes records on to the metrics and the journal.
//!
//! They go in batches, because that code is out of the CPU's caches when one request ends.

use std::time::Duration;

use parking_lot::Mutex;
use tailwise_core::{Record, Role};
use tailwise_diagnosis::Recent;
use tailwise_store::journal::Journal;

use super::Metrics;
use super::peers::Peers;

const BATCH_RECORDS: usize = 64;
const FLUSH_PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct Recorder {
    pub journal: Journal,
    pub peers: Peers,
    pub(super) metrics: Metrics,
    pub recent: Mutex<Recent>,
    batch: Mutex<Vec<Record>>,
}

impl Recorder {
    pub(super) fn new(journal: Journal) -> Self {
        Self {
            journal,
            peers: Peers::default(),
            metrics: Metrics::new(),
            recent: Mutex::default(),
            batch: Mutex::default(),
        }
    }

    pub(super) fn add(&self, record: Record) {
        let mut batch = self.batch.lock();
        batch.push(record);
        if batch.len() >= BATCH_RECORDS {
            self.pass_on(&mut batch);
        }
    }

    /// Whoever reads the metrics or closes the journal calls this first.
    pub fn flush(&self) {
        self.pass_on(&mut self.batch.lock());
    }

    pub async fn keep_flushing(&self) {
        loop {
            tokio::time::sleep(FLUSH_PERIOD).await;
            self.flush();
        }
    }

    fn pass_on(&self, batch: &mut Vec<Record>) {
        let mut recent = self.recent.lock();
        for record in batch.drain(..) {
            if !record.has_role(Role::Shadow) {
                self.metrics.observe(&record);
                self.peers.observe(&record);
            }
            recent.add(&record);
            self.journal.append(record);
        }
    }
}
