//! Records on their way to the metrics and the journal.
//!
//! They go in batches, since that code is cold in the caches when one request ends.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tailwise_core::{Record, Role};

use crate::Gateway;

const BATCH: usize = 64;
const PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Outbox(Mutex<Vec<Record>>);

impl Gateway {
    pub(crate) fn file(&self, record: Record) {
        let mut records = self.outbox.0.lock();
        records.push(record);
        if records.len() >= BATCH {
            self.pass_on(&mut records);
        }
    }

    /// Whoever reads the metrics or closes the journal calls this first.
    pub(crate) fn empty_outbox(&self) {
        self.pass_on(&mut self.outbox.0.lock());
    }

    fn pass_on(&self, records: &mut Vec<Record>) {
        for record in records.drain(..) {
            if !record.has_role(Role::Shadow) {
                self.metrics.observe(&record);
            }
            self.journal.append(record);
        }
    }
}

pub(crate) async fn keep_emptying(gateway: Arc<Gateway>) {
    loop {
        tokio::time::sleep(PERIOD).await;
        gateway.empty_outbox();
    }
}
