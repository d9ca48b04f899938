//! The files that a config is made of, and whether they have changed since.

use std::cell::RefCell;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Reads files relative to the config's folder, and notes each that was asked for.
pub(crate) struct Files {
    pub folder: PathBuf,
    stamps: RefCell<Stamps>,
}

/// The metadata of some files at one time. Links are followed, so repointing one is a change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stamps(Vec<(PathBuf, Option<[i64; 7]>)>);

impl Files {
    pub fn in_folder(folder: &Path) -> Self {
        Self { folder: folder.into(), stamps: RefCell::default() }
    }

    pub fn read(&self, relative: &Path) -> Result<Vec<u8>, String> {
        let path = self.folder.join(relative);
        self.read_at(&path).map_err(|error| format!("cannot read {path:?}: {error}"))
    }

    /// The stamp comes first, so that a change during the read is seen later.
    pub fn read_at(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.stamps.borrow_mut().0.push((path.into(), stamp(path)));
        std::fs::read(path)
    }

    pub fn into_stamps(self) -> Stamps {
        self.stamps.into_inner()
    }
}

impl Stamps {
    /// The same files as they stand now.
    pub fn renewed(&self) -> Self {
        Self(self.0.iter().map(|(path, _)| (path.clone(), stamp(path))).collect())
    }
}

fn stamp(path: &Path) -> Option<[i64; 7]> {
    // A pipe, such as /dev/stdin, cannot be read again, so its changes are ignored.
    let file = std::fs::metadata(path).ok().filter(|metadata| metadata.is_file())?;
    let [device, inode, size] = [file.dev(), file.ino(), file.size()].map(u64::cast_signed);
    Some([device, inode, size, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()])
}
