//! The secrets beside `state.db`, each in a file of its own, so that a copy of it holds none.

use std::path::PathBuf;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use super::State;
use crate::Error;
use crate::files::{load_or_create_key, lock_folder, random, read_secret, replace_file};

const TOKEN_FILE: &str = "admin.token";
const TOKEN_BYTES: usize = 24;
const KEY_FILE: &str = "state.key";
const KEY_BYTES: usize = 32;

/// A backend's key, encrypted with `state.key`: in hex, a nonce and then the ciphertext.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Sealed(String);

impl State {
    pub fn admin_token_path(&self) -> PathBuf {
        self.data_dir.join(TOKEN_FILE)
    }

    pub fn admin_token(&self) -> Result<Option<String>, Error> {
        let text = read_secret(&self.admin_token_path())?;
        let token = String::from_utf8_lossy(text.trim_ascii());
        Ok((!token.is_empty()).then(|| token.into()))
    }

    pub fn admin_token_or_new(&self) -> Result<String, Error> {
        // Gateways that start together must end up with one token.
        let _lock = lock_folder(&self.data_dir)?;
        if let Some(token) = self.admin_token()? {
            return Ok(token);
        }
        let path = self.admin_token_path();
        let token = format!("twa-{}", hex::encode(random::<TOKEN_BYTES>(&path)?));
        let written = replace_file(&path, format!("{token}\n").as_bytes());
        written.map_err(|cause| Error::io(&path, cause))?;
        Ok(token)
    }

    pub fn seal(&self, secret: &str) -> Result<Sealed, Error> {
        let (path, _lock) = (self.data_dir.join(KEY_FILE), lock_folder(&self.data_dir)?);
        let (key, nonce) = (load_or_create_key::<KEY_BYTES>(&path)?, random::<NONCE_LEN>(&path)?);
        let seal = || {
            let (once, mut text) = (Nonce::assume_unique_for_key(nonce), Vec::from(secret));
            cipher(&key)?.seal_in_place_append_tag(once, Aad::empty(), &mut text).ok()?;
            Some(Sealed(hex::encode([&nonce[..], &text].concat())))
        };
        seal().ok_or(Error::WrongKey { path })
    }

    pub fn unseal(&self, sealed: &Sealed) -> Result<String, Error> {
        let path = self.data_dir.join(KEY_FILE);
        let key = read_secret(&path)?;
        let open = || {
            let mut bytes = hex::decode(&sealed.0).ok()?;
            let (nonce, text) = bytes.split_first_chunk_mut()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let secret = cipher(&key)?.open_in_place(nonce, Aad::empty(), text).ok()?;
            String::from_utf8(secret.into()).ok()
        };
        open().ok_or(Error::WrongKey { path })
    }
}

fn cipher(key: &[u8]) -> Option<LessSafeKey> {
    UnboundKey::new(&CHACHA20_POLY1305, key).ok().map(LessSafeKey::new)
}
