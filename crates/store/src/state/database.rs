//! A SQLite file that is written often, and so is kept open.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};

use crate::migrations::Schema;
use crate::{Error, files};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// What a write has outlasted once it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Kill,
    PowerLoss,
}

pub(super) struct Database {
    pub path: PathBuf,
    schema: &'static Schema,
    connection: Option<Connection>,
}

impl Database {
    pub fn at(data_dir: &Path, name: &str, schema: &'static Schema) -> Self {
        // SQLite would take a relative path that starts with "file:" for a URI.
        let data_dir = std::path::absolute(data_dir).unwrap_or_else(|_| data_dir.into());
        Self { path: data_dir.join(name), schema, connection: None }
    }

    /// Closes a file that has been deleted, as what is written to it would be lost. Returns whether
    /// it did.
    pub fn close_if_deleted(&mut self) -> bool {
        self.connection.take_if(|_| !self.path.exists()).is_some()
    }

    /// Reading creates nothing.
    pub fn read<T: Default>(
        &mut self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        if !self.path.try_exists().map_err(|cause| Error::io(&self.path, cause))? {
            return Ok(T::default());
        }
        read(self.connection()?).map_err(|cause| Error::sqlite(&self.path, cause))
    }

    pub fn write(
        &mut self,
        durability: Durability,
        write: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<()>,
    ) -> Result<(), Error> {
        let commit = |connection: &mut Connection| {
            let level = if durability == Durability::PowerLoss { "FULL" } else { "NORMAL" };
            connection.pragma_update(None, "synchronous", level)?;
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            write(&transaction)?;
            transaction.commit()
        };
        commit(self.connection()?).map_err(|cause| Error::sqlite(&self.path, cause))
    }

    fn connection(&mut self) -> Result<&mut Connection, Error> {
        let connection = self.connection.take().map_or_else(|| self.open(), Ok)?;
        Ok(self.connection.insert(connection))
    }

    fn open(&self) -> Result<Connection, Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        // SQLite does not wait for a lock while it changes the journal mode.
        let _lock = files::lock_folder(&self.path.with_file_name("."))?;
        files::create_private(&self.path)?;
        let mut connection =
            Connection::open_with_flags(&self.path, OpenFlags::SQLITE_OPEN_READ_WRITE)
                .map_err(failed)?;
        connection.busy_timeout(LOCK_TIMEOUT).map_err(failed)?;
        self.schema.migrate(&mut connection, &self.path)?;
        connection.pragma_update(None, "journal_mode", "WAL").map_err(failed)?;
        Ok(connection)
    }
}
