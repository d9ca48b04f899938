//! `tenants.db`: the [rows](super::tenant_rows) that replicas share.
//!
//! It is apart from `state.db`, which release 0.2.0 must still be able to open.

use std::path::Path;

use super::database::{Database, Durability};
use super::{EncodedRow, Row};
use crate::Error;
use crate::migrations::Schema;

/// A row gets a new `seq` whenever it changes, which is how gateways that share a folder find each
/// other's changes.
const SCHEMA: Schema = Schema {
    application_id: i32::from_be_bytes(*b"Tlwk"),
    steps: &["CREATE TABLE entries (
        seq   INTEGER PRIMARY KEY AUTOINCREMENT,
        name  TEXT NOT NULL UNIQUE,
        rank  TEXT NOT NULL,
        value TEXT NOT NULL
    );"],
};

/// Every method but `at` blocks on the disk.
pub struct TenantsDb {
    database: Database,
    /// The `seq` of the last row that was read.
    cursor: i64,
}

impl TenantsDb {
    pub fn at(data_dir: &Path) -> Self {
        Self { database: Database::at(data_dir, "tenants.db", &SCHEMA), cursor: 0 }
    }

    /// True once after the file was deleted. Every row must then be written again.
    pub fn was_deleted(&mut self) -> bool {
        let was_deleted = self.database.close_if_deleted();
        if was_deleted {
            self.cursor = 0;
        }
        was_deleted
    }

    /// The rows that have changed since the last call. One that cannot be read is an error, as it
    /// may be what revokes a key.
    pub fn read_changes(&mut self) -> Result<Vec<Row>, Error> {
        let changes: Vec<(i64, String)> = self.database.read(|connection| {
            let sql = "SELECT seq, value FROM entries WHERE seq > ?1 ORDER BY seq";
            connection.prepare(sql)?.query_map([self.cursor], |row| row.try_into())?.collect()
        })?;
        let rows: Result<_, _> = changes.iter().map(|(_, json)| Row::decode(json)).collect();
        let path = || self.database.path.clone();
        let rows = rows.map_err(|it| Error::Damaged { path: path(), detail: it.to_string() })?;
        self.cursor = changes.last().map_or(self.cursor, |(seq, _)| *seq);
        Ok(rows)
    }

    /// Stores each row that outranks the stored one.
    pub fn write(&mut self, rows: &[EncodedRow], durability: Durability) -> Result<(), Error> {
        self.database.write(durability, |transaction| {
            let mut replace = transaction.prepare(
                "REPLACE INTO entries (name, rank, value) SELECT ?1, ?2, ?3 \
                 WHERE NOT EXISTS (SELECT 1 FROM entries WHERE name = ?1 AND rank >= ?2)",
            )?;
            for [name, rank, value] in rows {
                if value.is_empty() {
                    transaction.execute("DELETE FROM entries WHERE name = ?1", [name])?;
                } else {
                    replace.execute([name, rank, value])?;
                }
            }
            Ok(())
        })
    }
}
