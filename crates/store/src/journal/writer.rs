use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tailwise_core::Record;

use super::costs::CostLog;
use super::database::Database;
use super::loss_log::LossLog;
use super::pending::Pending;
use super::secret::KEY_FILE;
use super::{Cause, Loss, Options, recovery};
use crate::{Error, lock_folder};

const BATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How long closing waits for another program to let go of the database.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A disk that damages every file must not be filled with journals that were set aside.
const SET_ASIDE_INTERVAL: Duration = Duration::from_hours(1);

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
    costs: CostLog,
    is_closing: bool,
    /// The folder has had a journal, so a new one means that the old one was taken away.
    had_journal: bool,
    set_aside_at: Option<Instant>,
    /// Where a damaged journal waits to have its rows copied.
    to_salvage: Option<PathBuf>,
    /// The records that were dropped and are not yet noted in the journal, and all so far.
    dropped: (Option<Loss>, u64),
}

impl Writer {
    pub fn new(
        data_dir: PathBuf,
        options: Options,
        pending: Arc<Pending>,
        incoming: Receiver<Record>,
    ) -> Result<Self, Error> {
        let mut writer = Self {
            data_dir,
            options,
            pending,
            incoming,
            batch: Vec::new(),
            database: None,
            log: LossLog::default(),
            costs: CostLog::starting_now(),
            is_closing: false,
            had_journal: false,
            set_aside_at: None,
            to_salvage: None,
            dropped: (None, 0),
        };
        match writer.open() {
            Ok(database) => writer.database = Some(database),
            Err(error) if error.is_transient() => {}
            Err(error) => return Err(error),
        }
        Ok(writer)
    }

    pub fn run(mut self, control: &Receiver<Options>) {
        let mut pause = BATCH_INTERVAL;
        loop {
            match control.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => break,
                Ok(options) if options != self.options => {
                    self.flush();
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
        self.is_closing = true;
        let unreceived = self.pending.seal() - self.batch.len();
        self.batch.extend(self.incoming.iter().take(unreceived));
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        self.flush();
        while !self.batch.is_empty() && Instant::now() < deadline {
            std::thread::sleep(BATCH_INTERVAL);
            self.flush();
        }
        self.pending.mark_dropped(&self.batch);
        self.log.close(self.pending.stats());
    }

    fn flush(&mut self) {
        let mut written = 0;
        // After a panic, as after any failure, the batch is dropped and the file opened afresh.
        let mut result = catch_unwind(AssertUnwindSafe(|| self.write(&mut written)))
            .unwrap_or_else(|_| Err(Error::io(&self.data_dir, io::Error::other("a panic"))));
        if let (Err(damage), true) = (&result, self.database.is_some())
            && self.may_set_aside(damage)
        {
            result = self.replace_damaged(damage).and_then(|()| self.write(&mut written));
        }
        self.batch.drain(..written);
        // Records are kept while the database is locked. Other failures can last for hours.
        if !matches!(result, Ok(()) | Err(Error::Busy { .. })) {
            self.pending.mark_dropped(&self.batch);
            self.batch.clear();
            self.database = None;
        }
        self.log.observe(result.err(), self.pending.stats(), Instant::now());
    }

    fn write(&mut self, written: &mut usize) -> Result<(), Error> {
        if let Some(moved) = self.database.as_ref().filter(|database| database.was_moved()) {
            moved.checkpoint_into_moved_file()?;
            self.database = None;
            tracing::warn!(
                "the journal was moved, deleted or replaced, and its rows with it; on another \
                 file system, a moved one may lack its last second"
            );
            let database = self.open()?;
            if !database.is_new {
                database.note(&Loss::until_now(Cause::Moved))?;
            }
            self.database = Some(database);
        }
        let database = match self.database.take() {
            Some(database) => database,
            None => self.open()?,
        };
        let database = self.database.insert(database);
        if let Some(folder) = self.to_salvage.take() {
            let records = database.salvage(&folder)?;
            tracing::info!(records, "copied what could be read of the damaged journal");
        }
        loop {
            let inserted = database.insert_some(&self.batch[*written..])?;
            self.pending.mark_written(inserted);
            *written += inserted;
            database.prune()?;
            if *written == self.batch.len() {
                break;
            }
        }
        let (unnoted, count) = &mut self.dropped;
        let losses = unnoted.take().into_iter().chain(self.pending.take_dropped(count));
        *unnoted = losses.reduce(Loss::with);
        unnoted.iter().try_for_each(|loss| database.note(loss))?;
        *unnoted = None;
        let costs = self.pending.costs.lock().clone();
        if let Some(costs) = costs {
            // With each record, so that no report has tokens without the time that they took.
            database.note_costs(&mut self.costs, costs, *written > 0 || self.is_closing)?;
        }
        database.catch_up()?;
        database.checkpoint_if_due()
    }

    fn open(&mut self) -> Result<Database, Error> {
        let _lock = lock_folder(&self.data_dir)?;
        self.had_journal |= self.data_dir.join(KEY_FILE).is_file();
        let open = |writer: &Self| {
            Database::open(&writer.data_dir, writer.options, writer.pending.clone())
        };
        let database = match open(self) {
            Err(damage) if self.may_set_aside(&damage) => {
                self.set_aside(&damage)?;
                open(self)
            }
            opened => opened,
        }?;
        if self.to_salvage.is_some() {
            database.note(&Loss::until_now(Cause::Damaged))?;
        } else if self.had_journal && database.is_new {
            database.note(&Loss::until_now(Cause::Moved))?;
        }
        self.had_journal = true;
        Ok(database)
    }

    fn may_set_aside(&self, error: &Error) -> bool {
        matches!(error, Error::Damaged { .. })
            && self.set_aside_at.is_none_or(|at| at.elapsed() >= SET_ASIDE_INTERVAL)
    }

    fn replace_damaged(&mut self, damage: &Error) -> Result<(), Error> {
        let _lock = lock_folder(&self.data_dir)?;
        // Another gateway may have met the same damage first.
        let is_in_place = self.database.take().is_some_and(|database| !database.was_moved());
        if is_in_place { self.set_aside(damage) } else { Ok(()) }
    }

    fn set_aside(&mut self, damage: &Error) -> Result<(), Error> {
        let kept_in = recovery::set_aside(&self.data_dir)?;
        tracing::error!(?kept_in, "the journal is set aside, and a new one started: {damage}");
        (self.to_salvage, self.set_aside_at) = (Some(kept_in), Some(Instant::now()));
        Ok(())
    }
}
