use std::io;
use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

use crate::journal::Options;

/// Each message is complete, so none has a `source` to print a second time.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no journal at {path}; point --data-dir at the folder that `tailwise serve` uses"
    )]
    Missing { path: PathBuf },
    #[error("{path} is not a Tailwise database; move it away or choose another data folder")]
    Foreign { path: PathBuf },
    #[error(
        "{path} has schema version {version} and this release knows version {known}; \
         upgrade Tailwise or choose another data folder"
    )]
    Newer { path: PathBuf, version: usize, known: usize },
    #[error("{path} is damaged ({detail}); sqlite3's .recover may salvage more of it")]
    Damaged { path: PathBuf, detail: String },
    #[error(
        "cannot use {path}: {detail}; restore it, or delete it to forget the operator's changes, \
         the epochs and the stopped arms that it holds"
    )]
    BadState { path: PathBuf, detail: String },
    #[error("{path} holds {limit} entries of the kind {kind:?}, which is its limit")]
    Full { path: PathBuf, kind: &'static str, limit: u32 },
    #[error("{path} is not the key that sealed it")]
    WrongKey { path: PathBuf },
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
            Some(ErrorCode::DatabaseBusy) => Self::Busy { path },
            // `Unknown` is SQLite's plain error: for our fixed statements, a missing table or column.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown)
            | None => Self::Damaged { path, detail: cause.to_string() },
            Some(_) => Self::Sqlite { path, cause },
        }
    }

    /// Whether retrying later may succeed: a full disk or a bad file, as opposed to a wrong folder.
    pub(crate) fn is_transient(&self) -> bool {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        match self {
            Self::Busy { .. } | Self::Damaged { .. } | Self::Sqlite { .. } => true,
            Self::Io { cause, .. } => {
                matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge)
            }
            _ => false,
        }
    }
}
