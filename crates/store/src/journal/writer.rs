use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tailwise_core::Record;

use super::Options;
use super::database::Database;
use super::loss_log::LossLog;
use super::pending::Pending;
use crate::Error;

const BATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How long closing waits for another program to let go of the database.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// The thread that moves pending records into the database.
pub struct Writer {
    data_dir: PathBuf,
    options: Options,
    pending: Arc<Pending>,
    incoming: Receiver<Record>,
    batch: Vec<Record>,
    /// `None` after a failure; every round then tries to open it afresh.
    database: Option<Database>,
    log: LossLog,
}

impl Writer {
    pub fn new(
        data_dir: PathBuf,
        options: Options,
        pending: Arc<Pending>,
        incoming: Receiver<Record>,
    ) -> Result<Self, Error> {
        let database = match Database::open(&data_dir, options) {
            Ok(database) => Some(database),
            Err(error) if error.may_pass() => None,
            Err(error) => return Err(error),
        };
        let (batch, log) = (Vec::new(), LossLog::default());
        Ok(Self { data_dir, options, pending, incoming, batch, database, log })
    }

    pub fn run(mut self, control: &Receiver<Options>) {
        let mut pause = BATCH_INTERVAL;
        loop {
            match control.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => break,
                Ok(options) if options != self.options => {
                    (self.options, self.database) = (options, None)
                }
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
            }
            let started = Instant::now();
            self.batch.extend(self.incoming.try_iter());
            self.flush();
            pause = BATCH_INTERVAL.saturating_sub(started.elapsed());
        }
        self.finish();
    }

    fn finish(mut self) {
        let unreceived = self.pending.seal() - self.batch.len();
        self.batch.extend(self.incoming.iter().take(unreceived));
        let deadline = Instant::now() + CLOSE_PATIENCE;
        self.flush();
        while !self.batch.is_empty() && Instant::now() < deadline {
            std::thread::sleep(BATCH_INTERVAL);
            self.flush();
        }
        self.pending.mark_dropped(self.batch.len());
        self.log.close(self.pending.stats());
    }

    fn flush(&mut self) {
        let mut written = 0;
        let result = self.write(&mut written);
        self.batch.drain(..written);
        // Records can wait out a lock. Any other failure may well be there for hours.
        if !matches!(result, Ok(()) | Err(Error::Busy { .. })) {
            self.pending.mark_dropped(self.batch.len());
            self.batch.clear();
            self.database = None;
        }
        self.log.observe(result.err(), self.pending.stats(), Instant::now());
    }

    fn write(&mut self, written: &mut usize) -> Result<(), Error> {
        if !self.batch.is_empty() {
            self.database.take_if(|database| database.was_moved());
        }
        let database = match &mut self.database {
            Some(database) => database,
            closed => closed.insert(Database::open(&self.data_dir, self.options)?),
        };
        loop {
            let inserted = database.insert_some(&self.batch[*written..])?;
            self.pending.mark_written(inserted);
            *written += inserted;
            database.prune()?;
            if *written == self.batch.len() {
                return Ok(());
            }
        }
    }
}
