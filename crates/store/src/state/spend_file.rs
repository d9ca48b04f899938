//! `tenants.spend.*`: one process's spend, written before the client sees the reply.
//!
//! A commit to SQLite may wait for a lock or for the disk, which a request must not. This is one
//! small write in place, which the kernel keeps if the process is killed. The rows reach
//! `tenants.db` a moment later, and the file is read only once its process is gone.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{Amount, SpendRow};
use crate::Error;

const PREFIX: &str = "tenants.spend.";
/// A row is ten little-endian words. It is padded to a power of two so that none spans two pages,
/// which a power loss could part.
const SLOT_BYTES: usize = 128;

/// Dropping it deletes the file.
pub struct SpendFile {
    data_dir: PathBuf,
    /// It is made at the first write, and is locked for as long as its process runs.
    file: Option<NamedTempFile>,
    /// Each tenant's offset.
    slots: HashMap<u64, u64>,
}

/// The files of processes that were killed.
#[derive(Default)]
pub struct Orphans {
    pub rows: Vec<SpendRow>,
    paths: Vec<PathBuf>,
}

impl SpendFile {
    pub fn at(data_dir: &Path) -> Self {
        Self { data_dir: data_dir.into(), file: None, slots: HashMap::new() }
    }

    pub fn write(&mut self, row: &SpendRow) -> Result<(), Error> {
        self.write_slot(row).map_err(|cause| Error::io(&self.data_dir.join(PREFIX), cause))
    }

    /// For when all of its rows are in `tenants.db`.
    pub fn delete(&mut self) {
        self.file = None;
    }

    fn write_slot(&mut self, row: &SpendRow) -> io::Result<()> {
        let create = || {
            let file = NamedTempFile::with_prefix_in(PREFIX, &self.data_dir)?;
            file.as_file().lock().map(|()| file)
        };
        let file = self.file.take().map_or_else(create, Ok)?;
        let end = (self.slots.len() * SLOT_BYTES) as u64;
        let offset = *self.slots.entry(row.tenant).or_insert(end);
        self.file.insert(file).as_file().write_all_at(&encode(row), offset)
    }
}

impl Orphans {
    pub fn find(data_dir: &Path) -> Result<Self, Error> {
        let mut orphans = Self::default();
        // On a full disk there may be no folder yet.
        for entry in fs::read_dir(data_dir).into_iter().flatten().flatten() {
            let path = entry.path();
            if entry.file_name().to_string_lossy().starts_with(PREFIX) {
                match orphans.adopt(&path) {
                    Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                        return Err(Error::io(&path, cause));
                    }
                    _ => {}
                }
            }
        }
        Ok(orphans)
    }

    /// For when their rows are in `tenants.db`. One that stays is read again, which does no harm.
    pub fn delete(self) {
        self.paths.iter().for_each(|path| drop(fs::remove_file(path)));
    }

    fn adopt(&mut self, path: &Path) -> io::Result<()> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        // An empty file may be one that its process is about to lock.
        if file.try_lock_shared().is_ok() && file.read_to_end(&mut bytes)? > 0 {
            let rows = bytes.as_chunks().0.iter().map(decode);
            self.rows.extend(rows.filter(|row| row.version > 0));
            self.paths.push(path.into());
        }
        Ok(())
    }
}

fn encode(row: &SpendRow) -> [u8; SLOT_BYTES] {
    let totals = row.totals.iter().flat_map(|total| [total.tokens, total.nano_cost]);
    let words = [row.tenant, row.writer, row.version, row.day].into_iter().chain(totals);
    let mut slot = [0; SLOT_BYTES];
    for (place, word) in slot.as_chunks_mut().0.iter_mut().zip(words) {
        *place = word.to_le_bytes();
    }
    slot
}

fn decode(slot: &[u8; SLOT_BYTES]) -> SpendRow {
    let mut words = slot.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let mut next = || words.next().unwrap_or(0);
    SpendRow {
        tenant: next(),
        writer: next(),
        version: next(),
        day: next(),
        totals: std::array::from_fn(|_| Amount { tokens: next(), nano_cost: next() }),
    }
}
