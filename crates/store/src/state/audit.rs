//! `audit.db`: the latest changes that operators made.

use std::path::Path;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::database::{Database, Durability};
use crate::Error;
use crate::migrations::Schema;

const SCHEMA: Schema = Schema {
    application_id: i32::from_be_bytes(*b"Tlwa"),
    steps: &["CREATE TABLE changes (
        seq        INTEGER PRIMARY KEY,
        at         INTEGER NOT NULL,
        by         TEXT NOT NULL,
        action     TEXT NOT NULL,
        status     INTEGER,
        request_id TEXT,
        detail     TEXT
    );"],
};
/// About 20 MB.
const MAX_ENTRIES: i64 = 100_000;
/// The most that is kept of an action or a detail, in characters.
const MAX_TEXT: i64 = 2048;

/// Every method but `at` blocks on the disk.
pub struct AuditLog(Mutex<Database>);

/// A change that an operator made. It holds no secret.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Change {
    /// The caller's address, or what else set it off.
    pub by: String,
    /// The method and the path, or else "reload" or "upgrade".
    pub action: String,
    /// A change that got a 5xx may be in force all the same.
    pub status: Option<u16>,
    pub request_id: Option<String>,
    /// A tenant's new settings, or a new key's id, name and expiry. Null if it was too long to keep.
    #[schema(value_type = Option<Object>)]
    pub detail: Option<Value>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct AuditEntry {
    /// Counts from 1, so the oldest entry's tells how many were dropped.
    pub seq: i64,
    /// In seconds since 1970.
    pub at: i64,
    #[serde(flatten)]
    pub change: Change,
}

impl AuditLog {
    pub fn at(data_dir: &Path) -> Self {
        Self(Database::at(data_dir, "audit.db", &SCHEMA).into())
    }

    /// The change has been made by now, so one that cannot be stored goes to the log instead.
    pub fn append(&self, change: &Change) {
        let Change { by, action, status, request_id, detail } = change;
        let mut database = self.0.lock();
        database.close_if_deleted();
        let written = database.write(Durability::PowerLoss, |transaction| {
            let insert = "INSERT INTO changes VALUES (NULL, unixepoch(), ?1, substr(?2, 1, ?6), \
                          ?3, ?4, iif(length(?5) <= ?6, ?5, NULL))";
            let detail = detail.as_ref().map(Value::to_string);
            transaction.execute(insert, (by, action, status, request_id, detail, MAX_TEXT))?;
            let oldest = transaction.last_insert_rowid() - MAX_ENTRIES;
            transaction.execute("DELETE FROM changes WHERE seq <= ?1", [oldest]).map(drop)
        });
        if let Err(error) = written {
            tracing::error!(by, action, status, %error, "this change is not in the audit log");
        }
    }

    /// Newest first.
    pub fn read(&self, before: Option<i64>, limit: u32) -> Result<Vec<AuditEntry>, Error> {
        let entry = |row: &rusqlite::Row<'_>| {
            let (seq, at, by, action, status, request_id, detail) = row.try_into()?;
            let detail = Option::and_then(detail, |json: String| json.parse().ok());
            Ok(AuditEntry { seq, at, change: Change { by, action, status, request_id, detail } })
        };
        self.0.lock().read(|connection| {
            let sql = "SELECT * FROM changes WHERE seq < ?1 ORDER BY seq DESC LIMIT ?2";
            connection
                .prepare(sql)?
                .query_map((before.unwrap_or(i64::MAX), limit), entry)?
                .collect()
        })
    }
}
