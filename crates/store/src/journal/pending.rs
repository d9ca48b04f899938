use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};

use tailwise_core::Record;

use super::Stats;

/// The bounded, lock-free queue from requests to the writer, and the count of each record's fate.
///
/// A record keeps its place until it is written or dropped, so the limit covers the writer's batch
/// too. A bounded channel would not, and would allocate all its places up front.
#[derive(Debug)]
pub struct Pending {
    sender: Sender<Record>,
    pub limit: AtomicUsize,
    held: AtomicUsize,
    written: AtomicU64,
    dropped: AtomicU64,
}

const SEALED: usize = usize::MAX;

impl Pending {
    pub fn new(limit: usize) -> (Arc<Self>, Receiver<Record>) {
        let (sender, receiver) = mpsc::channel();
        let pending = Self {
            sender,
            limit: limit.into(),
            held: 0.into(),
            written: 0.into(),
            dropped: 0.into(),
        };
        (Arc::new(pending), receiver)
    }

    pub fn push(&self, record: Record) {
        let limit = self.limit.load(Relaxed);
        let place = self.held.try_update(Relaxed, Relaxed, |n| (n < limit).then(|| n + 1));
        if place.is_err() || self.sender.send(record).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Refuses further records. Returns how many hold a place, even if they are not yet sent.
    pub fn seal(&self) -> usize {
        self.held.swap(SEALED, Relaxed)
    }

    pub fn mark_written(&self, records: usize) {
        self.release(records, &self.written);
    }

    pub fn mark_dropped(&self, records: usize) {
        self.release(records, &self.dropped);
    }

    fn release(&self, records: usize, fate: &AtomicU64) {
        // Only the writer seals and releases, so the seal cannot come between these two steps.
        if self.held.load(Relaxed) != SEALED {
            self.held.fetch_sub(records, Relaxed);
        }
        fate.fetch_add(records as u64, Relaxed);
    }

    pub fn stats(&self) -> Stats {
        Stats { written: self.written.load(Relaxed), dropped: self.dropped.load(Relaxed) }
    }
}
