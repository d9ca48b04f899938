use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::SystemTime;

use parking_lot::Mutex;
use tailwise_core::Record;

use super::row::unix_micros;
use super::{Cause, FleetCosts, Loss, Stats};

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
    /// The earliest and the latest arrival of those dropped since [`Self::take_dropped`].
    dropped_between: [AtomicI64; 2],
    pub deleted_by_age: AtomicU64,
    pub deleted_by_size: AtomicU64,
    /// Kept here, as a failing disk has the database opened again with every batch.
    pub has_warned_of_clock: AtomicBool,
    /// `None` until the gateway has said.
    pub costs: Mutex<Option<FleetCosts>>,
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
            dropped_between: [i64::MAX.into(), 0.into()],
            deleted_by_age: 0.into(),
            deleted_by_size: 0.into(),
            has_warned_of_clock: false.into(),
            costs: Mutex::default(),
        };
        (Arc::new(pending), receiver)
    }

    pub fn push(&self, record: Record) {
        let limit = self.limit.load(Relaxed);
        let place = self.held.try_update(Relaxed, Relaxed, |n| (n < limit).then(|| n + 1));
        let arrived_at = record.arrived_at;
        if place.is_err() || self.sender.send(record).is_err() {
            self.note_dropped(arrived_at);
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

    pub fn mark_dropped(&self, records: &[Record]) {
        records.iter().for_each(|record| self.note_dropped(record.arrived_at));
        self.release(records.len(), &self.dropped);
    }

    /// Those that were dropped since the last call. `taken` counts them over all calls.
    pub fn take_dropped(&self, taken: &mut u64) -> Option<Loss> {
        let dropped = self.dropped.load(Relaxed);
        let requests =
            Some(dropped - std::mem::replace(taken, dropped)).filter(|count| *count > 0)?;
        let [first, last] = &self.dropped_between;
        let (first, last) = (first.swap(i64::MAX, Relaxed), last.swap(0, Relaxed));
        // The times may be missing: a record dropped during the last call was timed in that call.
        let now = unix_micros(SystemTime::now());
        let (first, last) = if first <= last { (first, last) } else { (now, now) };
        Some(Loss::new(Cause::Dropped, first, last, Some(requests)))
    }

    fn note_dropped(&self, arrived_at: SystemTime) {
        let [first, last] = &self.dropped_between;
        first.fetch_min(unix_micros(arrived_at), Relaxed);
        last.fetch_max(unix_micros(arrived_at), Relaxed);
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
