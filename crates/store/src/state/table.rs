//! `state.db`: JSON entries by kind and name. A change touches one entry, so gateways that share
//! a folder keep each other's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::migrations::Schema;
use crate::{Error, files};

const FILE: &str = "state.db";
const SCHEMA: Schema = Schema {
    application_id: i32::from_be_bytes(*b"Tlwt"),
    steps: &["CREATE TABLE entries (
        kind  TEXT NOT NULL,
        name  TEXT NOT NULL,
        value TEXT NOT NULL,
        PRIMARY KEY (kind, name)
    );"],
};
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// Of one kind: twice the most backends that a config may have.
const MAX_ENTRIES: u32 = 8192;

/// Something that the state holds, under a name.
pub trait Entry: Serialize + DeserializeOwned + Clone + PartialEq {
    /// It is stored, so it never changes.
    const KIND: &'static str;
}

/// A data folder's state. Every call opens the file afresh, and blocks on the disk.
#[derive(Clone, Debug)]
pub struct State {
    pub(super) data_dir: PathBuf,
    path: PathBuf,
    has_existed: Arc<AtomicBool>,
}

impl State {
    pub fn at(data_dir: &Path) -> Self {
        // SQLite would take a relative path that starts with "file:" for a URI.
        let data_dir = std::path::absolute(data_dir).unwrap_or_else(|_| data_dir.into());
        Self { path: data_dir.join(FILE), data_dir, has_existed: Arc::default() }
    }

    /// Reading creates nothing.
    pub fn all<T: Entry>(&self) -> Result<BTreeMap<String, T>, Error> {
        self.read(None).map_err(damage_is_fatal)
    }

    pub fn get<T: Entry>(&self, name: &str) -> Result<Option<T>, Error> {
        Ok(self.read(Some(name)).map_err(damage_is_fatal)?.remove(name))
    }

    /// `None` deletes it.
    pub fn set<T: Entry>(&self, name: &str, value: Option<T>) -> Result<(), Error> {
        self.update(name, |_| value.clone()).map(drop)
    }

    /// Replaces an entry with what `change` makes of it, and returns that. No other gateway can
    /// come between. A change that changes nothing writes nothing, so it works on a full disk.
    pub fn update<T: Entry>(
        &self,
        name: &str,
        change: impl Fn(Option<T>) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let found = self.get(name)?;
        if change(found.clone()) == found {
            return Ok(found);
        }
        self.write(name, change).map_err(damage_is_fatal)
    }

    fn read<T: Entry>(&self, name: Option<&str>) -> Result<BTreeMap<String, T>, Error> {
        if !self.path.try_exists().map_err(|cause| Error::io(&self.path, cause))? {
            if self.has_existed.swap(false, Ordering::Relaxed) {
                let path = &self.path;
                tracing::error!(
                    ?path,
                    "the state is gone; put it back, or a restart undoes earlier changes"
                );
            }
            return Ok(BTreeMap::new());
        }
        self.has_existed.store(true, Ordering::Relaxed);
        let connection = self.connect(&self.path)?;
        match SCHEMA.version_of(&connection, &self.path)? {
            0 => Err(Error::BadState { path: self.path.clone(), detail: "it is empty".into() }),
            _ => self.select(&connection, name),
        }
    }

    fn write<T: Entry>(
        &self,
        name: &str,
        change: impl FnOnce(Option<T>) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        if !self.path.exists() {
            self.create()?;
        }
        self.has_existed.store(true, Ordering::Relaxed);
        let mut connection = self.connect(&self.path)?;
        // With EXTRA a commit also waits for the folder, so it outlasts a power loss.
        connection.execute_batch("PRAGMA synchronous = EXTRA").map_err(failed)?;
        SCHEMA.migrate(&mut connection, &self.path)?;
        let transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
        let value = change(self.select(&transaction, Some(name))?.remove(name));
        let delete = "DELETE FROM entries WHERE kind = ?1 AND name = ?2";
        transaction.execute(delete, (T::KIND, name)).map_err(failed)?;
        if let Some(value) = &value {
            let json = serde_json::to_string(value).map_err(|cause| self.bad(cause))?;
            let insert = "INSERT INTO entries SELECT ?1, ?2, ?3 \
                          WHERE (SELECT count(*) FROM entries WHERE kind = ?1) < ?4";
            let row = (T::KIND, name, json, MAX_ENTRIES);
            if transaction.execute(insert, row).map_err(failed)? == 0 {
                let path = self.path.clone();
                return Err(Error::Full { path, kind: T::KIND, limit: MAX_ENTRIES });
            }
        }
        transaction.commit().map_err(failed)?;
        Ok(value)
    }

    /// Built under a temporary name, so that an empty `state.db` always means damage.
    fn create(&self) -> Result<(), Error> {
        files::make_folder(&self.data_dir)?;
        let failed = |cause| Error::io(&self.path, cause);
        let unfinished = files::temporary_beside(&self.path).map_err(failed)?.into_temp_path();
        SCHEMA.migrate(&mut self.connect(&unfinished)?, &self.path)?;
        // Another gateway may have just made the file, and that one must stay.
        match unfinished.persist_noclobber(&self.path) {
            Err(refused) if !self.path.exists() => Err(failed(refused.error)),
            _ => Ok(()),
        }
    }

    /// For writing where the file allows it, as even a reader may have a crash to roll back.
    fn connect(&self, path: &Path) -> Result<Connection, Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        let connection =
            Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(failed)?;
        connection.busy_timeout(LOCK_TIMEOUT).map_err(failed)?;
        Ok(connection)
    }

    fn select<T: Entry>(
        &self,
        connection: &Connection,
        name: Option<&str>,
    ) -> Result<BTreeMap<String, T>, Error> {
        let failed = |cause| Error::sqlite(&self.path, cause);
        let sql = "SELECT name, value FROM entries WHERE kind = ?1 AND name = coalesce(?2, name)";
        let mut statement = connection.prepare(sql).map_err(failed)?;
        let rows = statement.query_map((T::KIND, name), |row| <(String, String)>::try_from(row));
        let decode = |row: rusqlite::Result<(String, String)>| {
            let (name, json) = row.map_err(failed)?;
            Ok((name, serde_json::from_str(&json).map_err(|cause| self.bad(cause))?))
        };
        rows.map_err(failed)?.map(decode).collect()
    }

    fn bad(&self, cause: serde_json::Error) -> Error {
        Error::BadState { path: self.path.clone(), detail: cause.to_string() }
    }
}

/// Damaged state is an error, and is not set aside as a journal is: it may record that a backend
/// must get no more prompts.
fn damage_is_fatal(error: Error) -> Error {
    match error {
        Error::Damaged { path, detail } => Error::BadState { path, detail },
        error => error,
    }
}
