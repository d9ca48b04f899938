//! The config file, validated once into types that the rest can trust.

mod error;
mod file;
mod flags;
mod limits;
mod secret;
mod slo;
mod types;
mod url;
mod validate;
mod values;

use std::path::Path;

pub use error::Error;
pub use flags::Flags;
pub use limits::{JournalLimits, Limits};
pub use secret::Secret;
pub use slo::SloPatch;
pub use types::{Admin, Allowed, Backend, Config, Member, Model, Routing, TokenizerSource};
pub use url::BackendUrl;
pub use values::{Auth, parse_address};

impl Config {
    /// Reads a file. Paths in it are relative to its folder, and `flags` beat it.
    pub fn load(path: &Path, flags: &Flags) -> Result<Self, Error> {
        let unreadable = |reason: String| Error::Unreadable { path: path.into(), reason };
        let bytes = std::fs::read(path).map_err(|error| unreadable(error.to_string()))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| unreadable("it is not UTF-8 text; save it as UTF-8".into()))?;
        let text = text.trim_start_matches('\u{feff}');
        let file = toml::from_str(text).map_err(|error| Error::from_toml(path, text, &error))?;
        validate::validate(file, path.parent().unwrap_or(Path::new("")), flags)
            .map_err(|problem| problem.locate(path, text))
    }

    /// The config of `tailwise serve --backend URL ...`. Each backend is named `host:port`.
    pub fn from_urls(urls: &[BackendUrl], flags: &Flags) -> Result<Self, Error> {
        let backends = urls.iter().map(|url| (url.short_name(), file::Backend::at(url.clone())));
        let file = file::File { backends: backends.collect(), ..file::File::default() };
        if file.backends.len() < urls.len() {
            return Err(Error::Flags("the same --backend is given twice; remove one".into()));
        }
        validate::validate(file, Path::new(""), flags).map_err(|problem| Error::Flags(problem.fix))
    }
}
