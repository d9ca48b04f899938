use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags, Params, Row};
use tailwise_core::Record;

use crate::schema::{self, Contents, DATABASE_FILE, WAL_FILE};
use crate::{Error, Figures, row};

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
}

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
        let select = row::select(query.prefix_hashes);
        Ok(Records {
            reader: self,
            sql: format!(
                "{select} WHERE seq > ?1 AND seq <= ?2 AND arrived_at_us >= ?3 AND arrived_at_us < ?4 \
                 ORDER BY seq LIMIT {ROWS_PER_READ}"
            ),
            period: query.period,
            unread: self.stored()?.map(|(_, last)| (i64::MIN, last)),
            buffer: VecDeque::new(),
        })
    }

    pub fn figures(&self, period: Period) -> Result<Figures, Error> {
        Ok(Figures::start(&self.data_dir, self.stored()?.unwrap_or((1, 0)), period))
    }

    /// The first and the last `seq`.
    fn stored(&self) -> Result<Option<(i64, i64)>, Error> {
        if self.contents == Contents::Blank {
            return Ok(None);
        }
        let sql = "SELECT (SELECT min(seq) FROM requests), (SELECT max(seq) FROM requests)";
        let ends =
            self.connection.query_row(sql, [], |row| <(Option<i64>, Option<i64>)>::try_from(row));
        ends.map(|(first, last)| first.zip(last)).map_err(|cause| Error::sqlite(&self.path, cause))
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
    period: Period,
    /// The `seq` after which, and the `seq` up to which, rows remain.
    unread: Option<(i64, i64)>,
    buffer: VecDeque<Record>,
}

impl Records<'_> {
    fn read(&mut self, mut after: i64, last: i64) -> Result<(), Error> {
        let (since, until) = row::bounds(self.period);
        self.reader.each_row(&self.sql, (after, last, since, until), |row| {
            after = row.get(0)?;
            row::decode(row).map(|record| self.buffer.push_back(record))
        })?;
        self.unread = (self.buffer.len() == ROWS_PER_READ).then_some((after, last));
        Ok(())
    }
}

impl Iterator for Records<'_> {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.buffer.is_empty()
            && let Some((after, last)) = self.unread.take()
            && let Err(error) = self.read(after, last)
        {
            self.buffer.clear();
            return Some(Err(error));
        }
        self.buffer.pop_front().map(Ok)
    }
}
