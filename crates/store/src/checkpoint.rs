//! `checkpoint.db`: spent rate limits, and which backend keeps each stored response.
//!
//! It is written every second, and losing it does little harm, so it is apart from `state.db` and
//! never waits for the disk to sync. It outlasts a killed process, but maybe not a power loss.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rusqlite::{Connection, OpenFlags, Row, TransactionBehavior};

use crate::migrations::Schema;
use crate::{Error, files};

const FILE: &str = "checkpoint.db";
/// SQLite's integers are signed, so each hash is stored as the `i64` with the same bits.
const SCHEMA: Schema = Schema {
    application_id: i32::from_be_bytes(*b"Tlwc"),
    steps: &["CREATE TABLE rates (
        tenant      INTEGER PRIMARY KEY,
        requests    REAL NOT NULL,
        tokens      REAL NOT NULL,
        saved_at_ms INTEGER NOT NULL
    );
    CREATE INDEX rates_by_age ON rates (saved_at_ms);
    CREATE TABLE responses (
        seq          INTEGER PRIMARY KEY,
        id           BLOB NOT NULL UNIQUE,
        tenant       INTEGER NOT NULL,
        server       INTEGER NOT NULL,
        conversation INTEGER
    );"],
};
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// A rate limit refills in a minute, unless replies far outran what they reserved.
const MAX_RATE_AGE: Duration = Duration::from_hours(24);
/// Twice what a gateway remembers, as a response that is used again leaves a gap in `seq`.
const MAX_RESPONSES: i64 = 524_288;

/// What a tenant had spent of its limits a minute.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub tenant: u64,
    pub requests: f64,
    pub tokens: f64,
    pub at: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Response {
    /// A hash of its id.
    pub id: u128,
    pub tenant: u64,
    pub server: u64,
    pub conversation: Option<u64>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Entries {
    pub rates: Vec<Rate>,
    /// Oldest first.
    pub responses: Vec<Response>,
}

/// Every call opens the file afresh, and blocks on the disk.
pub struct Checkpoint {
    path: PathBuf,
}

impl Checkpoint {
    pub fn at(data_dir: &Path) -> Self {
        // SQLite would take a relative path that starts with "file:" for a URI.
        let data_dir = std::path::absolute(data_dir).unwrap_or_else(|_| data_dir.into());
        Self { path: data_dir.join(FILE) }
    }

    /// Reading creates nothing.
    pub fn load(&self) -> Result<Entries, Error> {
        if !self.path.exists() {
            return Ok(Entries::default());
        }
        self.with(|connection| {
            let rates = "SELECT tenant, requests, tokens, saved_at_ms FROM rates";
            let responses = "SELECT id, tenant, server, conversation FROM responses ORDER BY seq";
            let (mut rates, mut responses) =
                (connection.prepare(rates)?, connection.prepare(responses)?);
            Ok(Entries {
                rates: rates.query_map([], read_rate)?.collect::<Result<_, _>>()?,
                responses: responses.query_map([], read_response)?.collect::<Result<_, _>>()?,
            })
        })
    }

    /// Adds or replaces these entries, so gateways that share a folder keep each other's.
    pub fn save(&self, entries: &Entries) -> Result<(), Error> {
        files::create_private(&self.path)?;
        self.with(|connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            write(&transaction, entries)?;
            transaction.commit()
        })
    }

    /// A damaged file is set aside, so that the next call starts a new one.
    fn with<T>(
        &self,
        act: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        let result = self.connect().and_then(|mut connection| act(&mut connection).map_err(failed));
        if let Err(Error::Damaged { path, .. }) = &result {
            let kept_as = path.with_added_extension("damaged");
            std::fs::rename(path, &kept_as).map_err(|cause| Error::io(path, cause))?;
            tracing::warn!(?path, ?kept_as, "the checkpoint is damaged; starting a new one");
        }
        result
    }

    fn connect(&self) -> Result<Connection, Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        let mut connection =
            Connection::open_with_flags(&self.path, OpenFlags::SQLITE_OPEN_READ_WRITE)
                .map_err(failed)?;
        connection.busy_timeout(LOCK_TIMEOUT).map_err(failed)?;
        connection.execute_batch("PRAGMA synchronous = OFF").map_err(failed)?;
        SCHEMA.migrate(&mut connection, &self.path)?;
        Ok(connection)
    }
}

fn write(connection: &Connection, entries: &Entries) -> rusqlite::Result<()> {
    let mut insert = connection.prepare("REPLACE INTO rates VALUES (?1, ?2, ?3, ?4)")?;
    for Rate { tenant, requests, tokens, at } in &entries.rates {
        insert.execute((tenant.cast_signed(), requests, tokens, milliseconds(*at)))?;
    }
    let mut insert = connection.prepare("REPLACE INTO responses VALUES (NULL, ?1, ?2, ?3, ?4)")?;
    for Response { id, tenant, server, conversation } in &entries.responses {
        let conversation = conversation.map(u64::cast_signed);
        insert.execute((
            id.to_be_bytes(),
            tenant.cast_signed(),
            server.cast_signed(),
            conversation,
        ))?;
    }
    let oldest = milliseconds(SystemTime::now() - MAX_RATE_AGE);
    connection.execute("DELETE FROM rates WHERE saved_at_ms < ?1", [oldest])?;
    let trim = "DELETE FROM responses WHERE seq <= (SELECT max(seq) FROM responses) - ?1";
    connection.execute(trim, [MAX_RESPONSES]).map(drop)
}

fn read_rate(row: &Row<'_>) -> rusqlite::Result<Rate> {
    let (tenant, requests, tokens, at): (i64, _, _, i64) = row.try_into()?;
    let at = UNIX_EPOCH + Duration::from_millis(at.max(0).cast_unsigned());
    Ok(Rate { tenant: tenant.cast_unsigned(), requests, tokens, at })
}

fn read_response(row: &Row<'_>) -> rusqlite::Result<Response> {
    let (id, tenant, server, conversation): (_, i64, i64, Option<i64>) = row.try_into()?;
    Ok(Response {
        id: u128::from_be_bytes(id),
        tenant: tenant.cast_unsigned(),
        server: server.cast_unsigned(),
        conversation: conversation.map(i64::cast_unsigned),
    })
}

fn milliseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}
