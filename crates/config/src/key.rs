//! Tenants' keys, which are kept only as hashes.

use std::fmt;
use std::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::Secret;
use crate::files::Files;

const PREFIX: &str = "sha256:";
/// Every key that Tailwise makes starts so.
pub const KEY_PREFIX: &str = "tw-";
/// Enough that a key cannot be guessed, even from its hash.
const KEY_BYTES: usize = 24;

pub fn new_key() -> Result<String, String> {
    let mut random = [0; KEY_BYTES];
    getrandom::fill(&mut random).map_err(|error| format!("no random bytes: {error}"))?;
    Ok(format!("{KEY_PREFIX}{}", hex::encode(random)))
}

/// Two are compared in constant time.
#[derive(Clone, Copy, Debug, Eq)]
pub struct KeyHash([u8; 32]);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }

    /// Reads `sha256:HEX` or a secret, which may itself hold `sha256:HEX`.
    pub(crate) fn resolve(spelling: &str, files: &Files) -> Result<Self, String> {
        let secret = Secret::resolve(spelling, files)?;
        let text = secret.expose();
        let Some(digits) = text.to_ascii_lowercase().strip_prefix(PREFIX).map(str::to_owned) else {
            return Ok(Self::of(text.as_bytes()));
        };
        let mut hash = [0; 32];
        hex::decode_to_slice(digits.trim(), &mut hash)
            .map_err(|_| "write 64 hex digits after sha256:, as `tailwise key new` prints them")?;
        if Self(hash) == Self::of(b"") {
            return Err("this is the hash of an empty key; hash the key itself".into());
        }
        Ok(Self(hash))
    }

    pub fn to_hex(self) -> String {
        hex::encode(self.0)
    }
}

impl From<[u8; 32]> for KeyHash {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl From<KeyHash> for [u8; 32] {
    fn from(hash: KeyHash) -> Self {
        hash.0
    }
}

impl PartialEq for KeyHash {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for KeyHash {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Display for KeyHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", self.to_hex())
    }
}
