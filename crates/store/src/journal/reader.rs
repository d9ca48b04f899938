use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags, Row};
use tailwise_core::Record;

use super::schema::{self, DATABASE_FILE, SCHEMA, WAL_FILE};
use super::{Cause, Figures, Loss, losses, row, seqs};
use crate::Error;

/// Rows read in one transaction. Between transactions the writer can reuse its log, however slow
/// the consumer is.
const ROWS_PER_READ: usize = 512;

/// Requests that arrived at `since` or later, and before `until`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
}

/// Which records to read, and how much of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query {
    pub period: Period,
    /// Whether to load [`Record::prefix_hashes`], often the bulk of a row, or leave them empty.
    pub prefix_hashes: bool,
    /// Whether to include the copies that shadow experiments send.
    pub shadows: bool,
    /// Only among this many of the rows that were written last.
    pub newest: Option<u32>,
    /// Only among the rows from one `seq` to another.
    pub seqs: Option<(i64, i64)>,
    /// Only requests that ended then or later.
    pub ended_since: Option<SystemTime>,
}

/// How far a journal has been read. The default is its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    inode: Option<u64>,
    seq: i64,
}

/// The reading end of a data folder's journal. It never changes or creates one, and it skips
/// what is damaged: [`Self::losses`] tells of that.
#[derive(Debug)]
pub struct Reader {
    pub(super) connection: Connection,
    pub(super) data_dir: PathBuf,
    path: PathBuf,
    pub(super) version: usize,
    pub(super) met_damage: Arc<AtomicBool>,
}

impl Reader {
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        let given = data_dir.join(DATABASE_FILE);
        let path = given.canonicalize().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                Error::Missing { path: given.clone() }
            }
            _ => Error::io(&given, cause),
        })?;
        match Self::connect(data_dir, &path, Access::Shared) {
            // Sharing needs a -shm file. If there is none and none can be made, as in a read-only
            // or full folder, then no writer is running either.
            Err(Error::Sqlite { .. }) if path.with_file_name(WAL_FILE).exists() => {
                Self::connect(data_dir, &path, Access::AloneWithWal)
            }
            Err(Error::Sqlite { .. }) => Self::connect(data_dir, &path, Access::Alone),
            shared => shared,
        }
    }

    fn connect(data_dir: &Path, path: &Path, access: Access) -> Result<Self, Error> {
        let failed = |cause| Error::sqlite(path, cause);
        let connection = access.connect(path).map_err(failed)?;
        let version = SCHEMA.version_of(&connection, path)?;
        schema::present_as_current(&connection, version).map_err(failed)?;
        let (data_dir, path, met_damage) = (data_dir.into(), path.into(), Arc::default());
        Ok(Self { connection, data_dir, path, version, met_damage })
    }

    /// The database's canonical path: equal for two readers of the same journal.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The records that are stored now, in the order in which they were written. Their
    /// `conversation` and `prefix_hashes` are the keyed ones.
    pub fn records(&self, query: Query) -> Result<Records<'_>, Error> {
        Ok(self.records_among(self.stored(query)?, query))
    }

    /// Like [`Self::records`], for those that were written since the last call with `position`.
    /// `None` if the journal has been replaced since.
    pub fn records_after(
        &self,
        position: &mut Position,
        query: Query,
    ) -> Result<Option<Records<'_>>, Error> {
        let (first, last) = self.stored(query)?;
        let inode = self.path.metadata().ok().map(|file| file.ino());
        let seen = std::mem::replace(position, Position { inode, seq: last });
        let is_same = last >= seen.seq && (seen.inode.is_none() || seen.inode == inode);
        Ok(is_same.then(|| self.records_among((first.max(seen.seq + 1), last), query)))
    }

    pub fn figures(&self, query: Query) -> Result<Figures, Error> {
        Ok(Figures::start(self, self.stored(query)?, query))
    }

    /// What is missing of the period, by cause. Ask after reading it: damage shows only then, and
    /// retention may have overtaken the reader.
    pub fn losses(&self, period: Period) -> Result<Vec<Loss>, Error> {
        let mut found = match self.version {
            0 => Vec::new(),
            _ => self.despite_damage(losses::during(&self.connection, period))?.unwrap_or_default(),
        };
        if self.met_damage.load(Ordering::Relaxed) {
            found.retain(|loss| loss.cause != Cause::Damaged);
            found.push(Loss::until_now(Cause::Damaged));
        }
        Ok(found)
    }

    /// Whether one of the two was copied from the other, and both still have some of the same rows.
    pub fn overlaps(&self, other: &Self) -> Result<bool, Error> {
        let seq = self.stored(Query::default())?.1.min(other.stored(Query::default())?.1);
        let sql = "SELECT id, arrived_at_us FROM requests WHERE seq = ?1";
        let [own, others] = [self, other].map(|reader| {
            reader.connection.query_row(sql, [seq], |row| <(String, i64)>::try_from(row)).ok()
        });
        Ok(own.is_some() && own == others)
    }

    /// The highest of its epochs that has a record; zero if none has. It reads every row.
    pub fn last_epoch_of(&self, experiment: &str) -> Result<u32, Error> {
        let sql = "SELECT coalesce(max(epoch), 0) FROM requests WHERE experiment = ?1";
        let last = self.connection.query_row(sql, [experiment], |row| row.get(0));
        Ok(self.despite_damage(last)?.unwrap_or(0))
    }

    /// Whether `newest` cuts the query's period short.
    pub fn leaves_out(&self, query: Query) -> Result<bool, Error> {
        let (first, _) = self.stored(query)?;
        let just_before = (first.saturating_sub(ROWS_PER_READ as i64), first - 1);
        Ok(self.records_among(just_before, query).next().transpose()?.is_some())
    }

    fn records_among(&self, rows: (i64, i64), query: Query) -> Records<'_> {
        let select = row::select(query.prefix_hashes);
        Records { reader: self, select, query, remaining: Some(rows), buffer: VecDeque::new() }
    }

    /// The first and the last `seq`. With no rows, the first is greater than the last.
    pub(super) fn stored(&self, query: Query) -> Result<(i64, i64), Error> {
        if self.version == 0 {
            return Ok((1, 0));
        }
        let (first, last) = match self.despite_damage(seqs::ends(&self.connection))? {
            Some(ends) => ends,
            None => seqs::readable_ends(&self.connection),
        };
        let (first, last) =
            query.seqs.map_or((first, last), |(low, high)| (first.max(low), last.min(high)));
        let newest = query.newest.map(|count| last.saturating_sub(i64::from(count) - 1));
        Ok((newest.map_or(first, |newest| newest.max(first)), last))
    }

    /// Passes on the next rows of a range, in one short transaction, and returns the `seq` to go
    /// on from. Column 0 of `select` must be `seq`. A row that `take` fails on counts as damaged.
    pub(super) fn some_rows(
        &self,
        select: &str,
        query: Query,
        (first, last): (i64, i64),
        take: &mut impl FnMut(&Row) -> rusqlite::Result<()>,
    ) -> Result<Option<i64>, Error> {
        if first > last {
            return Ok(None);
        }
        let sql = |seqs| {
            format!("{select} WHERE {seqs} AND {} ORDER BY seq LIMIT {ROWS_PER_READ}", row::FILTER)
        };
        let mut scan = |sql: &str, next: &mut i64| {
            let mut statement = self.connection.prepare_cached(sql)?;
            let mut rows = statement.query(row::parameters(query, *next, last))?;
            let mut count = 0;
            while let Some(row) = rows.next()? {
                *next = row.get::<_, i64>(0)?.max(*next).saturating_add(1);
                count += 1;
                if take(row).is_err() {
                    self.met_damage.store(true, Ordering::Relaxed);
                }
            }
            Ok(count)
        };
        let mut next = first;
        if let Some(count) = self.despite_damage(scan(&sql("seq BETWEEN ?1 AND ?2"), &mut next))? {
            return Ok((count == ROWS_PER_READ && next <= last).then_some(next));
        }
        // A scan cannot pass a bad page, but a lookup reaches each row that is on a good one.
        let (lookup, end) = (sql("seq = ?1"), last.min(next.saturating_add(ROWS_PER_READ as i64)));
        for mut seq in next..=end {
            self.despite_damage(scan(&lookup, &mut seq))?;
        }
        Ok((end < last).then(|| end + 1))
    }

    pub(super) fn despite_damage<T>(
        &self,
        result: rusqlite::Result<T>,
    ) -> Result<Option<T>, Error> {
        match result.map_err(|cause| Error::sqlite(&self.path, cause)) {
            Err(Error::Damaged { .. }) => {
                self.met_damage.store(true, Ordering::Relaxed);
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Shared,
    Alone,
    /// SQLite ignores the write-ahead log of an immutable file, but in exclusive mode it indexes
    /// the log in memory, and so needs no -shm file.
    AloneWithWal,
}

impl Access {
    fn connect(self, path: &Path) -> rusqlite::Result<Connection> {
        let escaped: String =
            path.as_os_str().as_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
        let parameters = match self {
            Self::Shared => "",
            Self::Alone => "?immutable=1",
            Self::AloneWithWal => "?vfs=unix-none",
        };
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY
            | OpenFlags::SQLITE_OPEN_URI
            | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(format!("file:{escaped}{parameters}"), flags)?;
        connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // Without this SQLite refuses all of a file that is cut short. It stays read-only.
        connection.execute_batch("PRAGMA writable_schema = ON; PRAGMA temp_store = MEMORY")?;
        if self == Self::AloneWithWal {
            connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        }
        Ok(connection)
    }
}

/// A stream of records. It ends after its first error.
#[derive(Debug)]
pub struct Records<'a> {
    reader: &'a Reader,
    select: String,
    query: Query,
    /// The first and the last `seq` that remain.
    remaining: Option<(i64, i64)>,
    buffer: VecDeque<Record>,
}

impl Iterator for Records<'_> {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.buffer.is_empty() {
            let (first, last) = self.remaining.take()?;
            let mut take = |row: &Row| row::decode(row).map(|record| self.buffer.push_back(record));
            match self.reader.some_rows(&self.select, self.query, (first, last), &mut take) {
                Ok(next) => self.remaining = next.map(|next| (next, last)),
                Err(error) => {
                    self.buffer.clear();
                    return Some(Err(error));
                }
            }
        }
        self.buffer.pop_front().map(Ok)
    }
}
