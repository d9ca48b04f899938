//! The data folder and its files, which only the gateway's user may read.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::Error;

const FOLDER_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const OTHERS: u32 = 0o007;
/// The prefixes of all the names that a gateway creates in its data folder.
const OWN_NAMES: [&str; 9] = [
    "admin.token",
    "audit.",
    "checkpoint.",
    "experiments.",
    "journal.",
    "learnt.",
    "state.",
    "tenants.",
    "tokenizers",
];

/// Creates the folder, or restricts one that an earlier release left readable by all users. Access
/// that was given to a group alone was deliberate, and stays.
pub fn prepare_folder(data_dir: &Path) -> Result<(), Error> {
    match make_folder(data_dir) {
        // A full disk does not stop a gateway. The journal's writer keeps trying.
        Err(error) if error.is_transient() => return Ok(()),
        made => made?,
    }
    let entries = fs::read_dir(data_dir).map_err(|cause| Error::io(data_dir, cause))?;
    let (own, foreign): (Vec<_>, Vec<_>) = entries.flatten().partition(|entry| {
        OWN_NAMES.iter().any(|name| entry.file_name().to_string_lossy().starts_with(name))
    });
    for entry in own.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file())) {
        close_to_others(&entry.path(), FILE_MODE);
    }
    // A folder with other content, such as a home folder, keeps its permissions.
    if foreign.is_empty() {
        close_to_others(data_dir, FOLDER_MODE);
    }
    Ok(())
}

fn close_to_others(path: &Path, mode: u32) {
    if fs::metadata(path).is_ok_and(|metadata| metadata.permissions().mode() & OTHERS != 0) {
        match fs::set_permissions(path, Permissions::from_mode(mode)) {
            Ok(()) => tracing::info!(?path, "it was open to all users; now only its owner has it"),
            Err(cause) => tracing::warn!(?path, %cause, "it is open to all users, and stays so"),
        }
    }
}

pub(crate) fn make_folder(path: &Path) -> Result<(), Error> {
    let made = DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path);
    made.map_err(|cause| match cause.kind() {
        ErrorKind::AlreadyExists => Error::io(path, ErrorKind::NotADirectory.into()),
        _ => Error::io(path, cause),
    })
}

/// Takes an exclusive lock among gateways that share the folder, until the file is dropped.
pub fn lock_folder(data_dir: &Path) -> Result<File, Error> {
    make_folder(data_dir)?;
    let lock = || File::open(data_dir).and_then(|folder| folder.lock().map(|()| folder));
    lock().map_err(|cause| Error::io(data_dir, cause))
}

/// Makes an empty file for SQLite, which gives its side files the same mode. Returns whether it
/// did. It never opens a file that exists: closing one would release SQLite's locks on it.
pub(crate) fn create_private(path: &Path) -> Result<bool, Error> {
    match File::options().write(true).create_new(true).mode(FILE_MODE).open(path) {
        Ok(_) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(cause) => Err(Error::io(path, cause)),
    }
}

/// An empty file that only its owner may read, to be renamed to `path` once it is complete. Its
/// name begins like that of `path`, so that one left by a crash still matches [`OWN_NAMES`].
pub(crate) fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(path.file_name().unwrap_or_default())
        .suffix(".part")
        .tempfile_in(path.with_file_name("."))
}

/// Writes a temporary file and renames it, so that a crash leaves the old file or the new one
/// whole. The change is on the disk when this returns.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = temporary_beside(path)?;
    file.as_file_mut().write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(path.with_file_name("."))?.sync_all()
}

/// A small file that holds a secret. It is empty if there is none.
pub(crate) fn read_secret(path: &Path) -> Result<Vec<u8>, Error> {
    const MAX_BYTES: u64 = 4096;
    let mut secret = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut secret)) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(path, cause)),
        _ => Ok(secret),
    }
}

/// `for_file` is named in the error.
pub(crate) fn random<const N: usize>(for_file: &Path) -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    let filled = getrandom::fill(&mut bytes);
    filled.map_err(|cause| Error::io(for_file, io::Error::other(cause.to_string())))?;
    Ok(bytes)
}

/// The key in the file, or a new one if the file is missing or damaged. The folder must be
/// locked, so that gateways that start together end up with one key.
pub(crate) fn load_or_create_key<const N: usize>(path: &Path) -> Result<[u8; N], Error> {
    let found = read_secret(path)?;
    if let Ok(key) = found[..].try_into() {
        return Ok(key);
    } else if !found.is_empty() {
        let kept_as = path.with_added_extension("damaged");
        fs::rename(path, &kept_as).map_err(|cause| Error::io(path, cause))?;
        tracing::warn!(?path, ?kept_as, "the key is damaged; making a new one");
    }
    let key = random(path)?;
    replace_file(path, &key).map_err(|cause| Error::io(path, cause))?;
    Ok(key)
}
