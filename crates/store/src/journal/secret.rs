use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use siphasher::sip::SipHasher13;

use crate::Error;

const KEY_FILE: &str = "journal.key";
const KEY_BYTES: usize = 16;

/// Keys the hashes of prompts, so that someone with only the database cannot confirm a guess.
pub struct Secret(SipHasher13);

impl Secret {
    pub fn load_or_create(data_dir: &Path) -> Result<Self, Error> {
        let path = data_dir.join(KEY_FILE);
        match read_or_write_key(&path) {
            Ok(Some(key)) => Ok(Self(SipHasher13::new_with_key(&key))),
            Ok(None) => Err(Error::BadKey { path }),
            Err(cause) => Err(Error::Io { path, cause }),
        }
    }

    pub fn key(&self, hash: u64) -> u64 {
        self.0.hash(&hash.to_le_bytes())
    }
}

/// `None` if the file holds something else.
fn read_or_write_key(path: &Path) -> io::Result<Option<[u8; KEY_BYTES]>> {
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)?;
    // Two gateways that start together must end up with one key.
    file.lock()?;
    let mut key = [0; KEY_BYTES];
    match file.metadata()?.len() {
        0 => {
            getrandom::fill(&mut key).map_err(|cause| io::Error::other(cause.to_string()))?;
            file.write_all_at(&key, 0)?;
            file.sync_all()?;
        }
        length if length == KEY_BYTES as u64 => file.read_exact_at(&mut key, 0)?,
        _ => return Ok(None),
    }
    Ok(Some(key))
}
