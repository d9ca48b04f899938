use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags};
use tailwise_core::Record;

use crate::schema::{self, Contents, DATABASE_FILE, WAL_FILE};
use crate::{Error, row};

/// Rows read in one transaction. Between transactions the writer can reuse its log, however slow
/// the consumer is.
const ROWS_PER_READ: usize = 512;

/// Which records to read, and how much of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query {
    /// Only requests that arrived at this time or later.
    pub since: Option<SystemTime>,
    /// Whether to load [`Record::prefix_hashes`], often the bulk of a row, or leave them empty.
    pub prefix_hashes: bool,
}

/// The reading end of a data folder's journal. It never changes or creates one.
#[derive(Debug)]
pub struct Reader {
    connection: Connection,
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
        match Self::connect(&path, Access::Shared) {
            // Sharing needs a -shm file. If there is none and none can be made, as in a read-only
            // or full folder, then no writer is running either.
            Err(Error::Sqlite { .. }) if path.with_file_name(WAL_FILE).exists() => {
                Self::connect(&path, Access::AloneWithWal)
            }
            Err(Error::Sqlite { .. }) => Self::connect(&path, Access::Alone),
            shared => shared,
        }
    }

    fn connect(path: &Path, access: Access) -> Result<Self, Error> {
        let connection = access.connect(path).map_err(|cause| Error::sqlite(path, cause))?;
        let contents = schema::identify(&connection, path)?;
        Ok(Self { connection, path: path.into(), contents })
    }

    /// The database's canonical path: equal for two readers of the same journal.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The records that are stored now, in the order in which they were written. Their
    /// `conversation` and `prefix_hashes` are the keyed ones.
    pub fn records(&self, query: Query) -> Result<Records<'_>, Error> {
        let last = match self.contents {
            Contents::Blank => None,
            Contents::Journal => self
                .connection
                .query_row("SELECT max(seq) FROM requests", [], |row| row.get(0))
                .map_err(|cause| Error::sqlite(&self.path, cause))?,
        };
        let select = row::select(query.prefix_hashes);
        Ok(Records {
            reader: self,
            sql: format!(
                "{select} WHERE seq > ?1 AND seq <= ?2 AND arrived_at_us >= ?3 \
                 ORDER BY seq LIMIT {ROWS_PER_READ}"
            ),
            since: query.since.map_or(i64::MIN, row::unix_micros),
            unread: last.map(|last| (i64::MIN, last)),
            buffer: VecDeque::new(),
        })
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
    since: i64,
    /// The `seq` after which, and the `seq` up to which, rows remain.
    unread: Option<(i64, i64)>,
    buffer: VecDeque<Record>,
}

impl Records<'_> {
    fn read(&mut self, mut after: i64, last: i64) -> Result<(), Error> {
        let Reader { connection, path, .. } = self.reader;
        let failed = |cause| Error::sqlite(path, cause);
        let mut statement = connection.prepare_cached(&self.sql).map_err(failed)?;
        let mut rows = statement.query((after, last, self.since)).map_err(failed)?;
        while let Some(row) = rows.next().map_err(failed)? {
            after = row.get(0).map_err(failed)?;
            self.buffer.push_back(row::decode(row).map_err(|cause| Error::Damaged {
                path: path.clone(),
                detail: format!("the row with seq {after}: {cause}"),
            })?);
        }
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
