//! The scores that clients give their requests. Each is deleted with its request's record.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OpenFlags, TransactionBehavior};
use serde::{Deserialize, Serialize};
use tailwise_core::Record;

use super::Reader;
use super::row::unix_micros;
use super::schema::DATABASE_FILE;
use crate::Error;

/// The first version of the journal that has them.
const FIRST_VERSION: usize = 5;
/// It also bounds the scores whose records were dropped, and so are never deleted with them.
const MAX_SCORES: i64 = 1 << 20;
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// How far another replica's clock may be behind.
const CLOCK_SLACK: Duration = Duration::from_secs(5);
/// Outside experiments a request is looked for among so many of the newest, which takes a few ms.
const SCANNED_ROWS: u32 = 10_000;
const FIND_REQUEST: &str = "
    SELECT max(arrived_at_us) FROM (
        SELECT arrived_at_us, tenant, role FROM requests WHERE id = ?1 AND experiment IS NOT NULL
        UNION ALL
        SELECT arrived_at_us, tenant, role FROM requests NOT INDEXED
        WHERE seq > (SELECT max(seq) FROM requests) - ?4 AND id = ?1
    ) WHERE tenant IS ?2 AND role IS NOT 'shadow' AND arrived_at_us <= ?3";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Score {
    pub tenant: Option<String>,
    pub request_id: String,
    /// From 0 to 1.
    pub score: f64,
    pub given_at: SystemTime,
}

/// A connection that writes scores to a journal. Its calls block on the disk.
pub struct Scores {
    connection: Connection,
    path: PathBuf,
}

/// Names a request among the scores. A client may use one id for several.
pub fn request_key(record: &Record) -> u64 {
    key(&record.id, unix_micros(record.arrived_at))
}

fn key(id: &str, arrived_at_us: i64) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((id, arrived_at_us))
}

impl Scores {
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        // SQLite would take a relative path that starts with "file:" for a URI.
        let folder = std::path::absolute(data_dir).map_err(|cause| Error::io(data_dir, cause))?;
        let path = folder.join(DATABASE_FILE);
        let connect = || {
            let connection = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            connection.busy_timeout(BUSY_TIMEOUT)?;
            connection.execute_batch("PRAGMA synchronous = NORMAL").map(|()| connection)
        };
        Ok(Self { connection: connect().map_err(|cause| Error::sqlite(&path, cause))?, path })
    }

    /// Gives it to its tenant's latest request with that id, in place of an earlier score. False if
    /// there is none. `arrived_at` is that request's, if the caller knows of one that may not be
    /// written yet.
    pub fn store(&self, score: &Score, arrived_at: Option<SystemTime>) -> Result<bool, Error> {
        self.try_store(score, arrived_at).map_err(|cause| Error::sqlite(&self.path, cause))
    }

    fn try_store(&self, score: &Score, arrived_at: Option<SystemTime>) -> rusqlite::Result<bool> {
        let Score { tenant, request_id, score, given_at } = score;
        let latest = unix_micros(*given_at).saturating_add(CLOCK_SLACK.as_micros() as i64);
        let arrived_at_us = match arrived_at.map(unix_micros).filter(|at| *at <= latest) {
            Some(known) => Some(known),
            None => {
                let mut find = self.connection.prepare_cached(FIND_REQUEST)?;
                find.query_row((request_id, tenant, latest, SCANNED_ROWS), |row| row.get(0))?
            }
        };
        let Some(arrived_at_us) = arrived_at_us else { return Ok(false) };
        // A new row and not an update, so that a reader that is past the old one sees it.
        let mut replace = self.connection.prepare_cached(
            "INSERT OR REPLACE INTO feedback (arrived_at_us, id, score, scored_at_us) \
             SELECT ?1, ?2, ?3, ?4 WHERE NOT EXISTS \
             (SELECT 1 FROM feedback WHERE arrived_at_us = ?1 AND id = ?2 AND scored_at_us >= ?4)",
        )?;
        replace.execute((arrived_at_us, request_id, score, unix_micros(*given_at)))?;
        let oldest = self.connection.last_insert_rowid() - MAX_SCORES;
        self.connection
            .prepare_cached("DELETE FROM feedback WHERE seq <= ?1")?
            .execute([oldest])?;
        Ok(true)
    }
}

/// Adds another journal's scores, up to the first that cannot be read.
pub(super) fn copy(from: &Connection, into: &mut Connection) -> rusqlite::Result<()> {
    const COLUMNS: &str = "arrived_at_us, id, score, scored_at_us";
    let Ok(mut select) = from.prepare(&format!("SELECT {COLUMNS} FROM feedback ORDER BY seq"))
    else {
        return Ok(());
    };
    let transaction = into.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let insert = format!("INSERT OR IGNORE INTO feedback ({COLUMNS}) VALUES (?1, ?2, ?3, ?4)");
    let scores = select.query_map([], |row| <(i64, String, f64, i64)>::try_from(row))?;
    for score in scores.map_while(Result::ok) {
        transaction.prepare_cached(&insert)?.execute(score)?;
    }
    transaction.commit()
}

impl Reader {
    /// Passes on the scores that were stored since the last call with `position`, which starts at
    /// zero. Each comes with its [`request_key`].
    pub fn scores_after(
        &self,
        position: &mut i64,
        mut take: impl FnMut(u64, f64),
    ) -> Result<(), Error> {
        let mut read = || {
            let mut statement = self.connection.prepare(
                "SELECT seq, id, arrived_at_us, score FROM feedback WHERE seq > ?1 ORDER BY seq",
            )?;
            let mut rows = statement.query([*position])?;
            while let Some(row) = rows.next()? {
                let (seq, id, arrived_at_us, score) = <(_, String, _, _)>::try_from(row)?;
                *position = seq;
                take(key(&id, arrived_at_us), score);
            }
            Ok(())
        };
        if self.version >= FIRST_VERSION {
            self.despite_damage(read())?;
        }
        Ok(())
    }
}
