use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, TransactionBehavior};
use tailwise_core::Record;

use super::budget::{Budget, PAGE_BYTES};
use super::clock::Clock;
use super::costs::CostLog;
use super::pending::Pending;
use super::retention::Retention;
use super::row::{self, Encoder};
use super::schema::{self, DATABASE_FILE, WAL_FILE};
use super::secret::Secret;
use super::{FleetCosts, Loss, Options, losses, recovery, rollups};
use crate::{Error, files};

const BUSY_TIMEOUT: Duration = Duration::from_secs(1);
/// Pruning a large backlog pauses after this long, so that new records are not kept waiting.
const PRUNE_SLICE: Duration = Duration::from_millis(50);
/// The records of an older journal, or from an older release, that one transaction rolls up. That
/// takes about 20 ms.
const BACKLOG_STEP: u32 = 4096;
/// Rolling them up pauses after this long, which leaves the lock free for half of each round.
const BACKLOG_SLICE: Duration = Duration::from_millis(100);
/// Bounds how many recent records a power loss, or a copy without the write-ahead log, can lack.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

/// The writer's open database.
pub struct Database {
    connection: Connection,
    path: PathBuf,
    wal_path: PathBuf,
    file_id: Option<(u64, u64)>,
    budget: Budget,
    encoder: Encoder,
    retention: Retention,
    /// Since when the log has rows that the database lacks.
    only_in_wal: Option<Instant>,
    /// The rollups were left behind the records in the last round.
    has_backlog: bool,
    /// Opening created it.
    pub is_new: bool,
}

impl Database {
    /// The folder must be locked.
    pub fn open(data_dir: &Path, options: Options, counts: Arc<Pending>) -> Result<Self, Error> {
        // First, because its errors tell a forbidden folder from a full one and SQLite's do not.
        let secret = Secret::load_or_create(data_dir)?;
        let path = data_dir.join(DATABASE_FILE);
        if path.is_dir() {
            return Err(Error::Foreign { path });
        }
        let is_new = files::create_private(&path)? || file_bytes(&path) == 0;
        if is_new {
            recovery::clear_side_files(data_dir)?;
        }
        let budget = Budget::new(options.max_bytes);
        let connection = connect(&path, budget)?;
        let clock = Clock::load(&connection).map_err(|cause| Error::sqlite(&path, cause))?;
        Ok(Self {
            connection,
            wal_path: data_dir.join(WAL_FILE),
            file_id: file_id(&path),
            path,
            budget,
            encoder: Encoder::new(secret),
            retention: Retention::new(options.max_age, budget, clock, counts),
            only_in_wal: None,
            has_backlog: false,
            is_new,
        })
    }

    /// Whether the file was deleted or replaced, so that nobody would see further rows.
    pub fn was_moved(&self) -> bool {
        file_id(&self.path) != self.file_id
    }

    /// After the database file was moved, its newest rows are still in the write-ahead log at the
    /// old path. This copies them into it, through the handle that is still open.
    pub fn checkpoint_into_moved_file(&self) -> Result<(), Error> {
        self.empty_wal()?;
        // Otherwise closing could delete the log of a new journal at the old path.
        let kept = self.connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        kept.map(drop).map_err(|cause| Error::sqlite(&self.path, cause))
    }

    pub fn note(&self, loss: &Loss) -> Result<(), Error> {
        losses::note(&self.connection, loss).map_err(|cause| Error::sqlite(&self.path, cause))
    }

    /// Copies in what can be read of the journal in `folder`, and counts the rows.
    pub fn salvage(&mut self, folder: &Path) -> Result<usize, Error> {
        self.retention.note_growth();
        recovery::salvage(folder, &mut self.connection, &self.path, self.budget)
    }

    pub fn checkpoint_if_due(&mut self) -> Result<(), Error> {
        if self.only_in_wal.take_if(|since| since.elapsed() >= CHECKPOINT_INTERVAL).is_none() {
            return Ok(());
        }
        let done = self.connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
        done.map_err(|cause| Error::sqlite(&self.path, cause))
    }

    /// Commits as many of the first records as suit one transaction, and returns how many.
    pub fn insert_some(&mut self, records: &[Record]) -> Result<usize, Error> {
        if records.is_empty() {
            return Ok(0);
        }
        self.make_room_in_wal()?;
        self.retention.note_growth();
        self.only_in_wal.get_or_insert_with(Instant::now);
        self.insert(records).map_err(|cause| Error::sqlite(&self.path, cause))
    }

    fn insert(&mut self, records: &[Record]) -> rusqlite::Result<usize> {
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut statement = transaction.prepare_cached(&row::INSERT)?;
        let (mut inserted, mut bytes) = (0, 0);
        for record in records {
            bytes += self.encoder.insert(&mut statement, record)?;
            inserted += 1;
            if bytes >= self.budget.insert {
                break;
            }
        }
        drop(statement);
        rollups::advance(&transaction, self.budget, inserted as u32 + BACKLOG_STEP, i64::MAX)?;
        transaction.commit()?;
        Ok(inserted)
    }

    /// Rolls up some of the records that were stored without their rollups.
    pub fn catch_up(&mut self) -> Result<(), Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        let started = Instant::now();
        while rollups::is_behind(&self.connection).map_err(failed)? {
            if started.elapsed() >= BACKLOG_SLICE {
                if !std::mem::replace(&mut self.has_backlog, true) {
                    tracing::info!("adding earlier records to the journal's rollups");
                }
                return Ok(());
            }
            self.make_room_in_wal()?;
            self.retention.note_growth();
            let transaction = self
                .connection
                .transaction_with_behavior(TransactionBehavior::Immediate)
                .map_err(failed)?;
            rollups::advance(&transaction, self.budget, BACKLOG_STEP, i64::MAX).map_err(failed)?;
            transaction.commit().map_err(failed)?;
        }
        if std::mem::take(&mut self.has_backlog) {
            tracing::info!("the rollups are up to date");
        }
        Ok(())
    }

    pub fn note_costs(
        &self,
        log: &mut CostLog,
        costs: FleetCosts,
        at_once: bool,
    ) -> Result<(), Error> {
        self.make_room_in_wal()?;
        log.note(&self.connection, costs, at_once).map_err(|cause| Error::sqlite(&self.path, cause))
    }

    pub fn prune(&mut self) -> Result<(), Error> {
        if !self.retention.has_work() {
            return Ok(());
        }
        let failed = |cause| Error::sqlite(&self.path, cause);
        let started = Instant::now();
        loop {
            self.make_room_in_wal()?;
            self.retention.step(&mut self.connection).map_err(failed)?;
            if !self.retention.has_work() {
                break;
            }
            if started.elapsed() >= PRUNE_SLICE {
                return Ok(());
            }
        }
        // Only a checkpoint cuts the file, and an idle gateway would never reach one.
        if file_bytes(&self.path) > self.budget.file {
            self.connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)").map_err(failed)?;
        }
        Ok(())
    }

    /// SQLite cannot reuse the log while a reader is in it, and would let it fill the disk.
    fn make_room_in_wal(&self) -> Result<(), Error> {
        if file_bytes(&self.wal_path) < self.budget.pinned_wal {
            return Ok(());
        }
        self.empty_wal()
    }

    fn empty_wal(&self) -> Result<(), Error> {
        match self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0)) {
            Ok(false) => Ok(()),
            Ok(true) => Err(Error::Busy { path: self.path.clone() }),
            Err(cause) => Err(Error::sqlite(&self.path, cause)),
        }
    }
}

fn connect(path: &Path, budget: Budget) -> Result<Connection, Error> {
    let failed = |cause| Error::sqlite(path, cause);
    let mut connection = Connection::open(path).map_err(failed)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(failed)?;
    // Even a checkpoint must not touch a file that turns out not to be ours.
    connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(failed)?;
    schema::prepare_for_writing(&mut connection, path)?;
    connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map_err(failed)?;
    // With NORMAL a commit outlives the process at once, and only checkpoints wait for the disk.
    let settings = format!(
        "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = {}; \
         PRAGMA journal_size_limit = {};",
        budget.wal / PAGE_BYTES,
        2 * budget.wal,
    );
    connection.execute_batch(&settings).map_err(failed)?;
    Ok(connection)
}

fn file_id(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

fn file_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |file| file.len())
}
