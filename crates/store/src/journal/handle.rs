use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tailwise_core::Record;

use super::pending::Pending;
use super::writer::Writer;
use super::{Cause, FleetCosts};
use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Records that arrived longer ago are deleted.
    pub max_age: Duration,
    /// The oldest records are deleted to keep the files, write-ahead log included, to this size.
    pub max_bytes: u64,
    /// How many records may wait in memory for the writer.
    pub max_pending: usize,
}

impl Options {
    /// The least `max_bytes`. Below it SQLite's own overhead leaves little room for records.
    pub const MIN_BYTES: u64 = 1 << 20;
}

impl Default for Options {
    fn default() -> Self {
        Self { max_age: Duration::from_hours(30 * 24), max_bytes: 1 << 30, max_pending: 65_536 }
    }
}

/// Counts since [`Journal::open`]. Every appended record ends up in exactly one of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub written: u64,
    pub dropped: u64,
}

/// The writing end of a data folder's journal.
#[derive(Debug)]
pub struct Journal {
    pending: Arc<Pending>,
    /// Dropping the sender tells the thread to finish.
    writer: Mutex<Option<(Sender<Options>, JoinHandle<()>)>>,
}

impl Journal {
    /// Creates the folder and the journal if need be. A full disk, a held lock or damage is not an
    /// error: the writer keeps trying, or starts a new journal.
    pub fn open(data_dir: &Path, options: Options) -> Result<Self, Error> {
        if options.max_bytes < Options::MIN_BYTES {
            return Err(Error::TooSmall { max_bytes: options.max_bytes });
        }
        let io_error = |cause| Error::io(data_dir, cause);
        // SQLite would take a relative path that starts with "file:" for a URI.
        let absolute_dir = std::path::absolute(data_dir).map_err(io_error)?;
        let (pending, incoming) = Pending::new(options.max_pending);
        let writer = Writer::new(absolute_dir, options, pending.clone(), incoming)?;
        let (control, controlled) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("journal".into())
            .spawn(move || writer.run(&controlled))
            .map_err(io_error)?;
        Ok(Self { pending, writer: Mutex::new(Some((control, thread))) })
    }

    /// Takes no lock and wakes no thread. Past `max_pending`, or after [`Self::close`], the record
    /// is dropped and counted.
    pub fn append(&self, record: Record) {
        self.pending.push(record);
    }

    /// They apply from the writer's next round.
    pub fn set_options(&self, options: Options) {
        self.pending.limit.store(options.max_pending, Ordering::Relaxed);
        if let Some((writer, _)) = &*self.writer.lock() {
            let _ = writer
                .send(Options { max_bytes: options.max_bytes.max(Options::MIN_BYTES), ..options });
        }
    }

    /// What the backends cost from now on, whether or not they serve anything.
    pub fn set_costs(&self, costs: FleetCosts) {
        *self.pending.costs.lock() = Some(costs);
    }

    pub fn stats(&self) -> Stats {
        self.pending.stats()
    }

    /// The records that retention has deleted since [`Self::open`].
    pub fn deleted(&self) -> [(Cause, u64); 2] {
        [
            (Cause::MaxAge, self.pending.deleted_by_age.load(Ordering::Relaxed)),
            (Cause::MaxSize, self.pending.deleted_by_size.load(Ordering::Relaxed)),
        ]
    }

    /// Whether its thread has ended without [`Self::close`].
    pub fn has_lost_its_writer(&self) -> bool {
        // The lock is held for long only while closing.
        let writer = self.writer.try_lock();
        writer.is_some_and(|it| it.as_ref().is_some_and(|(_, thread)| thread.is_finished()))
    }

    /// Writes what is pending and waits for the writer to end.
    pub fn close(&self) {
        // Held across the join, so that a second caller also returns only after the flush.
        let mut writer = self.writer.lock();
        if let Some((stop, thread)) = writer.take() {
            drop(stop);
            if thread.join().is_err() {
                tracing::error!("the journal's writer panicked; its pending records are lost");
            }
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.close();
    }
}
