use std::io;
use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

use crate::journal::Options;
use crate::journal::schema::VERSION;

/// Each message is complete, so none has a `source` to print a second time.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no journal at {path}; point --data-dir at the folder that `tailwise serve` uses"
    )]
    Missing { path: PathBuf },
    #[error("{path} is not a Tailwise journal; move it away or choose another data folder")]
    Foreign { path: PathBuf },
    #[error(
        "{path} has schema version {version} and this release knows version {VERSION}; \
         upgrade Tailwise or choose another data folder"
    )]
    Newer { path: PathBuf, version: i32 },
    #[error(
        "{path} is damaged ({detail}); move it away with its -wal and -shm files to start a new \
         journal, and salvage its rows with sqlite3's .recover"
    )]
    Damaged { path: PathBuf, detail: String },
    #[error(
        "cannot use {path}: {detail}; restore it, or delete it to start every experiment afresh \
         with no arm stopped"
    )]
    BadHistory { path: PathBuf, detail: String },
    #[error("{path} is not a journal key; restore it, or delete it to have a new one made")]
    BadKey { path: PathBuf },
    #[error(
        "the journal's max_size is {max_bytes} bytes; set it to at least {}MiB",
        Options::MIN_BYTES >> 20
    )]
    TooSmall { max_bytes: u64 },
    #[error("another program holds {path} in a transaction; end that transaction")]
    Busy { path: PathBuf },
    #[error("cannot use {path}: {cause}; check the data folder's path, permissions and free space")]
    Io { path: PathBuf, cause: io::Error },
    #[error("cannot use {path}: {cause}; check the data folder's permissions and free space")]
    Sqlite { path: PathBuf, cause: rusqlite::Error },
}

impl Error {
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io { path: path.into(), cause }
    }

    pub(crate) fn sqlite(path: &Path, cause: rusqlite::Error) -> Self {
        let path = path.into();
        match cause.sqlite_error_code() {
            Some(ErrorCode::NotADatabase) => Self::Foreign { path },
            Some(ErrorCode::DatabaseBusy) => Self::Busy { path },
            // `Unknown` is SQLite's plain error: for our fixed statements, a missing table or column.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::Unknown) | None => {
                Self::Damaged { path, detail: cause.to_string() }
            }
            Some(_) => Self::Sqlite { path, cause },
        }
    }

    /// A full disk or a held lock, as opposed to a mistake that waiting will not mend.
    pub(crate) fn may_pass(&self) -> bool {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        match self {
            Self::Busy { .. } => true,
            Self::Io { cause, .. } => {
                matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge)
            }
            Self::Sqlite { cause, .. } => matches!(
                cause.sqlite_error_code(),
                Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::CannotOpen)
            ),
            _ => false,
        }
    }
}
