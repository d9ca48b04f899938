use std::fmt;
use std::path::Path;

use crate::files::Files;

/// A key or token. It is fit for an HTTP header, and never printed.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// Reads `env:NAME`, `file:PATH` or the value itself.
    pub(crate) fn resolve(spelling: &str, files: &Files) -> Result<Self, String> {
        let value = if let Some(name) = spelling.strip_prefix("env:") {
            // What does not look like a variable's name may well be the secret itself.
            let is_name = name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
            std::env::var(name).map_err(|_| {
                if is_name {
                    format!("the environment variable {name:?} is not set; set it")
                } else {
                    "that environment variable is not set; give its name, not its value".into()
                }
            })?
        } else if let Some(path) = spelling.strip_prefix("file:") {
            String::from_utf8_lossy(&files.read(Path::new(path))?).into_owned()
        } else {
            spelling.to_owned()
        };
        let value = tailwise_core::without_bom(&value);
        let value = value.trim();
        if value.is_empty() {
            Err("the secret is empty; fill it in, or remove the key".into())
        } else if value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
            Ok(Self(value.to_owned()))
        } else {
            Err("the secret must be one line of printable ASCII".into())
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
