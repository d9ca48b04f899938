//! Sets a damaged journal aside, and copies what can be read of it into a new one.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::types::Value;
use rusqlite::{Connection, Row, TransactionBehavior, params_from_iter};

use super::budget::Budget;
use super::schema::{DATABASE_FILE, SHM_FILE, WAL_FILE};
use super::{Period, Query, Reader, feedback, losses, rollups, row};
use crate::{Error, files};

/// Moves the journal's files into a folder of their own, which reads as a data folder.
pub fn set_aside(data_dir: &Path) -> Result<PathBuf, Error> {
    let folder = data_dir.join(stamped("journal.damaged"));
    files::make_folder(&folder)?;
    for name in [DATABASE_FILE, WAL_FILE, SHM_FILE] {
        let path = data_dir.join(name);
        unless_missing(&path, fs::rename(&path, folder.join(name)))?;
    }
    Ok(folder)
}

/// A new journal must not share the log or its index with one that was moved away. SQLite would
/// delete a log that still has rows, so that is kept.
pub fn clear_side_files(data_dir: &Path) -> Result<(), Error> {
    let (wal, shm) = (data_dir.join(WAL_FILE), data_dir.join(SHM_FILE));
    if fs::metadata(&wal).is_ok_and(|file| file.len() > 0) {
        let kept_as = data_dir.join(stamped(WAL_FILE));
        fs::rename(&wal, &kept_as).map_err(|cause| Error::io(&wal, cause))?;
        tracing::warn!(
            ?kept_as,
            "found the log of a journal that is gone; put it beside that one as {WAL_FILE}, as it \
             may have the newest rows"
        );
    }
    [wal, shm].iter().try_for_each(|path| unless_missing(path, fs::remove_file(path)))
}

/// `path` is that of `into`. Returns how many rows were copied.
pub fn salvage(
    folder: &Path,
    into: &mut Connection,
    path: &Path,
    budget: Budget,
) -> Result<usize, Error> {
    let failed = |cause| Error::sqlite(path, cause);
    let reader = match Reader::open(folder) {
        Err(Error::Damaged { .. }) => return Ok(0),
        opened => opened?,
    };
    let losses = reader.losses(Period::default())?;
    for loss in &losses {
        losses::note(into, loss).map_err(failed)?;
    }
    // All or none: with some of them, it is unknown which records are yet to be added.
    let transaction =
        into.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
    let rolled_up = match rollups::copy(&reader.connection, &transaction) {
        Ok(seq) => transaction.commit().map(|()| seq),
        Err(_) => transaction.rollback().and_then(|()| rollups::lack(into, &losses)).map(|()| 0),
    };
    let rolled_up = rolled_up.map_err(failed)?;

    let (select, query) = (row::select(true), Query { shadows: true, ..Query::default() });
    let (first, last) = reader.stored(query)?;
    let mut copied = 0;
    let parts = [(first, last.min(rolled_up), true), (first.max(rolled_up + 1), last, false)];
    for (first, last, are_rolled_up) in parts {
        let mut remaining = Some(first);
        while let Some(first) = remaining {
            let mut rows = Vec::new();
            // As they are stored, since their hashes are keyed already.
            let mut take = |row: &Row| {
                row::decode(row)?;
                let cells = (1..row.as_ref().column_count()).map(|at| row.get::<_, Value>(at));
                cells.collect::<Result<Vec<_>, _>>().map(|cells| rows.push(cells))
            };
            remaining = reader.some_rows(&select, query, (first, last), &mut take)?;
            copied += rows.len();
            insert(into, rows, are_rolled_up, budget).map_err(failed)?;
        }
    }
    feedback::copy(&reader.connection, into).map_err(failed)?;
    Ok(copied)
}

fn insert(
    into: &mut Connection,
    rows: Vec<Vec<Value>>,
    are_rolled_up: bool,
    budget: Budget,
) -> rusqlite::Result<()> {
    let transaction = into.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another gateway's rows must not be marked along with these.
    rollups::advance(&transaction, budget, u32::MAX, i64::MAX)?;
    for cells in rows {
        transaction.prepare_cached(&row::INSERT)?.execute(params_from_iter(cells))?;
    }
    if are_rolled_up {
        rollups::mark_all_as_rolled_up(&transaction)?;
    }
    transaction.commit()
}

fn stamped(name: &str) -> String {
    format!("{name}-{}", row::unix_micros(SystemTime::now()))
}

fn unless_missing(path: &Path, result: std::io::Result<()>) -> Result<(), Error> {
    match result {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(path, cause)),
        _ => Ok(()),
    }
}
