//! The config file, validated once into types that the rest can trust.

mod alias;
mod budget;
mod cluster;
mod cost;
mod discovery;
mod edits;
mod error;
mod experiment;
mod file;
mod files;
mod flags;
mod key;
mod limits;
mod model;
mod parameters;
mod provider;
mod secret;
mod slo;
mod tenant;
mod tls;
mod tracing;
mod types;
mod url;
mod validate;
mod values;

use std::path::Path;

use files::Files;

pub use alias::Alias;
pub use budget::{Budget, Period, Price};
pub use cluster::Cluster;
pub use discovery::{Addresses, Group};
pub use edits::{Edits, Ended};
pub use error::{Error, without_passwords};
pub use experiment::{Arm, Experiment};
pub use files::Stamps;
pub use flags::Flags;
pub use key::{KEY_PREFIX, KeyHash, new_key};
pub use limits::{JournalLimits, Limits};
pub use secret::Secret;
pub use slo::SloPatch;
pub use tenant::{MAX_TENANTS, Tenant};
pub use tls::explain_tls;
pub use tracing::Tracing;
pub use types::{Admin, Allowed, Backend, Config, Log, Member, Model, Routing, TokenizerSource};
pub use url::BackendUrl;
pub use validate::is_name;
pub use values::{Auth, LogFormat, Translate, parse_address};

impl Config {
    /// Reads a file. Paths in it are relative to its folder, and `flags` override it.
    pub fn load(path: &Path, flags: &Flags) -> Result<Self, Error> {
        Self::load_stamped(path, flags).0
    }

    /// Also tells which files it needed, whether or not it was valid.
    pub fn load_stamped(path: &Path, flags: &Flags) -> (Result<Self, Error>, Stamps) {
        let files = Files::in_folder(path.parent().unwrap_or(Path::new("")));
        (Self::read(path, &files, flags), files.into_stamps())
    }

    /// Why this config cannot replace the running one without a restart, if it cannot.
    pub fn obstacle_to_replacing(&self, running: &Self) -> Option<String> {
        let namespace =
            |config: &Self| config.cluster.as_ref().map(|cluster| cluster.namespace.clone());
        let fixed = [
            ("listen", self.listen == running.listen),
            ("admin.listen", self.admin.listen == running.admin.listen),
            ("data_dir", self.data_dir == running.data_dir),
            ("[cluster], or its namespace,", namespace(self) == namespace(running)),
        ];
        let (key, _) = fixed.iter().find(|(_, is_same)| !is_same)?;
        Some(format!("{key} changes only with a restart; put it back to reload the rest"))
    }

    /// Requires keys if the API is open only because there are no tenants, and not because `auth`
    /// says so. Returns whether that changed anything.
    pub fn require_keys_unless_stated(&mut self) -> bool {
        let is_open = self.is_open_by_default();
        if is_open {
            self.auth = Auth::Keys;
        }
        is_open
    }

    /// Whether a change through the admin API needs the token in the data folder.
    pub fn needs_generated_token(&self) -> bool {
        self.admin.token.is_none() && (self.auth == Auth::Keys || !self.tenants.is_empty())
    }

    fn is_open_by_default(&self) -> bool {
        self.auth == Auth::None && !self.auth_is_stated
    }

    /// A config from text. Paths in it are relative to the working directory.
    pub fn from_text(text: &str, flags: &Flags) -> Result<Self, Error> {
        Self::parse(Path::new("the config"), text, &Files::in_folder(Path::new("")), flags)
    }

    fn read(path: &Path, files: &Files, flags: &Flags) -> Result<Self, Error> {
        let unreadable = |reason: String| Error::Unreadable { path: path.into(), reason };
        let bytes = files.read_at(path).map_err(|error| unreadable(error.to_string()))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| unreadable("it is not UTF-8 text; save it as UTF-8".into()))?;
        Self::parse(path, &tailwise_core::without_bom(&text), files, flags)
    }

    fn parse(path: &Path, text: &str, files: &Files, flags: &Flags) -> Result<Self, Error> {
        let file = toml::from_str(text).map_err(|error| Error::from_toml(path, text, &error))?;
        validate::validate(file, files, flags).map_err(|problem| problem.locate(path, text))
    }

    /// The config of `tailwise serve --backend URL ...`. Each backend is named `host:port`.
    pub fn from_urls(urls: &[BackendUrl], flags: &Flags) -> Result<Self, Error> {
        let backends = urls.iter().map(|url| (url.short_name(), file::Backend::at(url.clone())));
        let file = file::File { backends: backends.collect(), ..file::File::default() };
        if file.backends.len() < urls.len() {
            return Err(Error::Flags("the same --backend is given twice; remove one".into()));
        }
        validate::validate(file, &Files::in_folder(Path::new("")), flags)
            .map_err(|problem| Error::Flags(without_passwords(&problem.fix)))
    }
}

impl Backend {
    /// A server to call without a gateway, with the key in that environment variable.
    pub fn for_client(url: BackendUrl, api_key_env: Option<&str>) -> Result<Self, String> {
        let name = url.short_name();
        let written = file::Backend {
            api_key: api_key_env.map(|variable| format!("env:{variable}")),
            ..file::Backend::at(url)
        };
        validate::backend(name, written, &Files::in_folder(Path::new("")))
            .map_err(|problem| problem.fix)
    }
}
