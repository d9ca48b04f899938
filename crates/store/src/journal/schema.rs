use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};

use super::row;
use crate::Error;

pub const DATABASE_FILE: &str = "journal.db";
pub const WAL_FILE: &str = "journal.db-wal";
pub const VERSION: i32 = 1;
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Tlws");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// A database in which nothing has been created yet.
    Blank,
    Journal,
}

/// Refuses anything that is not ours to use. Writes nothing.
pub fn identify(connection: &Connection, path: &Path) -> Result<Contents, Error> {
    // One statement, so that the three agree even while another gateway creates the schema.
    let marks = connection.query_row(
        "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_schema) \
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
    );
    match marks.map_err(|cause| Error::sqlite(path, cause))? {
        (0, 0, false) => Ok(Contents::Blank),
        (APPLICATION_ID, VERSION, _) => Ok(Contents::Journal),
        (APPLICATION_ID, version, _) if version > VERSION => {
            Err(Error::Newer { path: path.into(), version })
        }
        _ => Err(Error::Foreign { path: path.into() }),
    }
}

pub fn prepare_for_writing(connection: &mut Connection, path: &Path) -> Result<(), Error> {
    let failed = |cause| Error::sqlite(path, cause);
    if identify(connection, path)? == Contents::Blank {
        // Lets the file shrink when its limit is lowered. It can only be chosen now.
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL").map_err(failed)?;
    }
    connection.execute_batch("PRAGMA journal_mode = WAL").map_err(failed)?;
    let transaction =
        connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
    // Again, under the lock: another gateway may have been quicker.
    if identify(&transaction, path)? == Contents::Blank {
        let create = format!(
            "{} PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};",
            include_str!("schema.sql")
        );
        transaction.execute_batch(&create).map_err(failed)?;
    }
    // Shows a missing table or column now, and not at the first request.
    transaction.prepare_cached(&row::INSERT).map_err(failed)?;
    transaction.commit().map_err(failed)
}
