//! The registry's copy in the data folder. Gateways that share a folder, as an old and a new one do
//! in an upgrade, learn of each other's rows through it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::Error;
use tailwise_store::state::{Durability, Orphans, Row, SpendFile, SpendRow, TenantsDb};

use super::{DAY_SECONDS, Directory, Registry, RowId, Source, now};

/// How often old spend is deleted, and that of a killed neighbour is looked for.
const TIDY_PERIOD: Duration = Duration::from_secs(10);
/// In one transaction, which keeps a change from waiting long.
const BATCH_ROWS: usize = 4096;

pub(super) struct Disk {
    data_dir: PathBuf,
    database: TenantsDb,
    tidied_at: Option<Instant>,
    is_failing: bool,
}

/// Spend on its way to the database.
pub(super) struct Spill {
    file: SpendFile,
    is_failing: bool,
}

impl Disk {
    pub fn at(data_dir: &Path) -> Self {
        let database = TenantsDb::at(data_dir);
        Self { data_dir: data_dir.into(), database, tidied_at: None, is_failing: false }
    }
}

impl Spill {
    pub fn at(data_dir: &Path) -> Self {
        Self { file: SpendFile::at(data_dir), is_failing: false }
    }

    pub fn write(&mut self, row: &SpendRow) {
        warn_once(&mut self.is_failing, self.file.write(row), "a kill would forget recent spend");
    }
}

/// Each of these blocks on the disk.
impl Registry {
    /// Reads what others have written, and writes what has changed here.
    pub fn save(&self) {
        let mut disk = self.disk.lock();
        let saved = self.read(&mut disk).and_then(|()| self.tidy(&mut disk));
        let saved = saved.and_then(|()| self.write_batch(&mut disk).map(drop));
        warn_once(&mut disk.is_failing, saved, "a restart would forget recent spend and keys");
    }

    /// For a process that has ended its last request.
    pub fn close(&self) {
        let mut disk = self.disk.lock();
        // One that ends soon after its start has yet to delete the files that it adopted.
        let _ = self.tidy(&mut disk);
        if self.write_all(&mut disk).is_ok() {
            self.spill.lock().file.delete();
        }
    }

    /// It writes nothing, so it works on a full disk.
    pub(super) fn load(&self) -> Result<(), Error> {
        let mut disk = self.disk.lock();
        // In this order, as a neighbour may be moving the orphans' rows to the database.
        self.adopt_orphans(&disk)?;
        self.read(&mut disk)
    }

    pub(super) fn commit(
        &self,
        make: impl FnOnce(&Directory) -> Result<Row, ApiError>,
    ) -> Result<Row, ApiError> {
        let mut disk = self.disk.lock();
        let read = self.read(&mut disk);
        let row = make(&self.directory)?;
        let saved = read.and_then(|()| self.write_batch(&mut disk));
        match saved.and_then(|_| disk.database.write(&[row.encode()], Durability::PowerLoss)) {
            Ok(()) => {
                self.merge(row.clone(), Source::Disk);
                Ok(row)
            }
            // A key that has leaked must be revocable on a full disk.
            Err(error) if row.is_removal() => {
                self.merge(row, Source::Memory);
                Err(ErrorCode::Overloaded
                    .because(format!("it is in force, but not saved: {error}")))
            }
            Err(error) => Err(ErrorCode::Overloaded
                .because(format!("nothing was changed, as it cannot be saved: {error}"))),
        }
    }

    fn read(&self, disk: &mut Disk) -> Result<(), Error> {
        if disk.database.was_deleted() {
            tracing::warn!("tenants.db is gone; writing it again");
            self.unsaved.set_backlog(self.all_ids());
        }
        disk.database.read_changes()?.into_iter().for_each(|row| self.merge(row, Source::Disk));
        Ok(())
    }

    /// Returns whether there was anything to write.
    fn write_batch(&self, disk: &mut Disk) -> Result<bool, Error> {
        let ids = self.unsaved.take(BATCH_ROWS);
        if ids.is_empty() {
            return Ok(false);
        }
        let written = disk.database.write(&self.encode(&ids), Durability::Kill);
        written.map(|()| true).inspect_err(|_| self.unsaved.put_back(ids))
    }

    fn write_all(&self, disk: &mut Disk) -> Result<(), Error> {
        while self.write_batch(disk)? {}
        Ok(())
    }

    fn adopt_orphans(&self, disk: &Disk) -> Result<Orphans, Error> {
        let orphans = Orphans::find(&disk.data_dir)?;
        orphans.rows.iter().for_each(|row| self.merge(Row::Spend(*row), Source::Memory));
        Ok(orphans)
    }

    fn tidy(&self, disk: &mut Disk) -> Result<(), Error> {
        if disk.tidied_at.is_some_and(|at| at.elapsed() < TIDY_PERIOD) {
            return Ok(());
        }
        let orphans = self.adopt_orphans(disk)?;
        for row in self.accounts.take_old(now() / DAY_SECONDS) {
            self.queue(RowId::of_spend(&row), Source::Memory);
        }
        self.write_all(disk)?;
        orphans.delete();
        disk.tidied_at = Some(Instant::now());
        Ok(())
    }
}

fn warn_once(is_failing: &mut bool, result: Result<(), Error>, consequence: &str) {
    if let (false, Err(error)) = (std::mem::replace(is_failing, result.is_err()), result) {
        tracing::error!(%error, "{consequence}");
    }
}
