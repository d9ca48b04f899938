use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags, Params, Row};
use tailwise_core::Record;

use super::schema::{self, Contents, DATABASE_FILE, WAL_FILE};
use super::{Figures, row};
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
}

/// How far a journal has been read. The default is its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position(i64);

/// The reading end of a data folder's journal. It never changes or creates one.
#[derive(Debug)]
pub struct Reader {
    connection: Connection,
    data_dir: PathBuf,
    path: PathBuf,
    contents: Contents,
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
        let connection = access.connect(path).map_err(|cause| Error::sqlite(path, cause))?;
        let contents = schema::identify(&connection, path)?;
        Ok(Self { connection, data_dir: data_dir.into(), path: path.into(), contents })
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
        let Position(seen) = std::mem::replace(position, Position(last));
        Ok((last >= seen).then(|| self.records_among((first.max(seen + 1), last), query)))
    }

    pub fn figures(&self, query: Query) -> Result<Figures, Error> {
        Ok(Figures::start(&self.data_dir, self.stored(query)?, query))
    }

    /// Whether `newest` cuts the query's period short.
    pub fn leaves_out(&self, query: Query) -> Result<bool, Error> {
        let (first, _) = self.stored(query)?;
        let just_before = (first.saturating_sub(ROWS_PER_READ as i64), first - 1);
        Ok(self.records_among(just_before, query).next().transpose()?.is_some())
    }

    fn records_among(&self, rows: (i64, i64), query: Query) -> Records<'_> {
        let select = row::select(query.prefix_hashes);
        let sql = format!("{select} {} ORDER BY seq LIMIT {ROWS_PER_READ}", row::FILTER);
        Records { reader: self, sql, query, unread: Some(rows), buffer: VecDeque::new() }
    }

    /// The first and the last `seq`; the wrong way round if there are none.
    fn stored(&self, query: Query) -> Result<(i64, i64), Error> {
        if self.contents == Contents::Blank {
            return Ok((1, 0));
        }
        let sql = "SELECT coalesce((SELECT min(seq) FROM requests), 1), \
                   coalesce((SELECT max(seq) FROM requests), 0)";
        let ends = self.connection.query_row(sql, [], |row| <(i64, i64)>::try_from(row));
        let (first, last) = ends.map_err(|cause| Error::sqlite(&self.path, cause))?;
        let newest = query.newest.map(|count| last.saturating_sub(i64::from(count) - 1));
        Ok((newest.map_or(first, |newest| newest.max(first)), last))
    }

    /// Column 0 must be `seq`.
    pub(crate) fn each_row(
        &self,
        sql: &str,
        parameters: impl Params,
        mut take: impl FnMut(&Row) -> rusqlite::Result<()>,
    ) -> Result<(), Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        let mut statement = self.connection.prepare_cached(sql).map_err(failed)?;
        let mut rows = statement.query(parameters).map_err(failed)?;
        while let Some(row) = rows.next().map_err(failed)? {
            take(row).map_err(|cause| Error::Damaged {
                path: self.path.clone(),
                detail: format!("the row with seq {}: {cause}", row.get(0).unwrap_or(0i64)),
            })?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Shared,
    Alone,
    /// SQLite ignores the log of an immutable file, but will index it in memory if it believes
    /// that it has the file to itself.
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
    sql: String,
    query: Query,
    /// The first and the last `seq` that remain.
    unread: Option<(i64, i64)>,
    buffer: VecDeque<Record>,
}

impl Records<'_> {
    fn read(&mut self, mut first: i64, last: i64) -> Result<(), Error> {
        self.reader.each_row(&self.sql, row::parameters(self.query, first, last), |row| {
            first = row.get::<_, i64>(0)?.saturating_add(1);
            row::decode(row).map(|record| self.buffer.push_back(record))
        })?;
        self.unread = (self.buffer.len() == ROWS_PER_READ).then_some((first, last));
        Ok(())
    }
}

impl Iterator for Records<'_> {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.buffer.is_empty()
            && let Some((first, last)) = self.unread.take()
            && let Err(error) = self.read(first, last)
        {
            self.buffer.clear();
            return Some(Err(error));
        }
        self.buffer.pop_front().map(Ok)
    }
}
