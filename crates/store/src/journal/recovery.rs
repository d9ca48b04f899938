//! Sets a damaged journal aside, and copies what can be read of it into a new one.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::types::Value;
use rusqlite::{Connection, Row, TransactionBehavior, params_from_iter};

use super::schema::{DATABASE_FILE, SHM_FILE, WAL_FILE};
use super::{Period, Query, Reader, losses, row};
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
pub fn salvage(folder: &Path, into: &mut Connection, path: &Path) -> Result<usize, Error> {
    let failed = |cause| Error::sqlite(path, cause);
    let reader = match Reader::open(folder) {
        Err(Error::Damaged { .. }) => return Ok(0),
        opened => opened?,
    };
    for loss in reader.losses(Period::default())? {
        losses::note(into, &loss).map_err(failed)?;
    }
    let (select, query) = (row::select(true), Query { shadows: true, ..Query::default() });
    let (first, last) = reader.stored(query)?;
    let (mut remaining, mut copied) = (Some(first), 0);
    while let Some(first) = remaining {
        let mut rows = Vec::new();
        // As they are stored, since their hashes are keyed already.
        let mut take = |row: &Row| {
            row::decode(row)?;
            let cells = (1..row.as_ref().column_count()).map(|at| row.get::<_, Value>(at));
            cells.collect::<Result<Vec<_>, _>>().map(|cells| rows.push(cells))
        };
        remaining = reader.some_rows(&select, query, (first, last), &mut take)?;
        let transaction =
            into.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
        for cells in rows {
            let mut insert = transaction.prepare_cached(&row::INSERT).map_err(failed)?;
            copied += insert.execute(params_from_iter(cells)).map_err(failed)?;
        }
        transaction.commit().map_err(failed)?;
    }
    Ok(copied)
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
