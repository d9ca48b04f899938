use std::path::Path;

use siphasher::sip::SipHasher13;

use crate::{Error, files};

pub const KEY_FILE: &str = "journal.key";

/// Keys the hashes of prompts, so that someone with only the database cannot confirm a guess.
pub struct Secret(SipHasher13);

impl Secret {
    /// The folder must be locked.
    pub fn load_or_create(data_dir: &Path) -> Result<Self, Error> {
        Ok(Self(SipHasher13::new_with_key(&files::load_or_create_key(&data_dir.join(KEY_FILE))?)))
    }

    /// `None` if the folder has none, and so no hash in its journal can be matched.
    pub fn load(data_dir: &Path) -> Result<Option<Self>, Error> {
        let key = files::read_secret(&data_dir.join(KEY_FILE))?.try_into().ok();
        Ok(key.map(|key| Self(SipHasher13::new_with_key(&key))))
    }

    pub fn key(&self, hash: u64) -> u64 {
        self.0.hash(&hash.to_le_bytes())
    }
}
