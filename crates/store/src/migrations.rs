//! Brings a SQLite database from any released version to this one.

use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};

use crate::Error;

pub(crate) struct Schema {
    pub application_id: i32,
    /// Step `n` leads from version `n` to `n + 1`. A new database takes them all, so it cannot
    /// differ from an upgraded one. A released step never changes.
    pub steps: &'static [&'static str],
}

impl Schema {
    /// Zero if nothing has been created yet. Refuses what is not ours to use, and writes nothing.
    pub fn version_of(&self, connection: &Connection, path: &Path) -> Result<usize, Error> {
        // One statement, so that the three agree even while another gateway migrates.
        let marks = connection.query_row(
            "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_schema) \
             FROM pragma_application_id, pragma_user_version",
            [],
            |row| <(i32, i32, bool)>::try_from(row),
        );
        let known = self.steps.len();
        match marks.map_err(|cause| Error::sqlite(path, cause))? {
            (0, 0, false) => Ok(0),
            (id, version @ 1.., _) if id == self.application_id => match version as usize {
                version if version <= known => Ok(version),
                version => Err(Error::Newer { path: path.into(), version, known }),
            },
            _ => Err(Error::Foreign { path: path.into() }),
        }
    }

    /// In one transaction, so a crash or a full disk leaves the old version whole.
    pub fn migrate(&self, connection: &mut Connection, path: &Path) -> Result<(), Error> {
        let (failed, to) = (|cause| Error::sqlite(path, cause), self.steps.len());
        if self.version_of(connection, path)? == to {
            return Ok(());
        }
        let transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
        // Again, under the lock: another gateway may have been quicker.
        let from = self.version_of(&transaction, path)?;
        let id = self.application_id;
        let marks = format!("PRAGMA application_id = {id}; PRAGMA user_version = {to};");
        transaction.execute_batch(&(self.steps[from..].concat() + &marks)).map_err(failed)?;
        transaction.commit().map_err(failed)?;
        if (1..to).contains(&from) {
            tracing::info!(?path, from, to, "upgraded its schema");
        }
        Ok(())
    }
}
