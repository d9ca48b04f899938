use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use tailwise_core::{EngineKind, Labels, OnOverload, Policy, Slo};

use crate::{BackendUrl, JournalLimits, Limits, Secret};

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub admin: Admin,
    pub allowed: Allowed,
    pub data_dir: PathBuf,
    pub threads: Option<NonZeroUsize>,
    pub limits: Limits,
    pub journal: JournalLimits,
    pub backends: Vec<Backend>,
    pub models: Vec<Model>,
    pub discover_models: bool,
    /// For models that `models` does not name.
    pub routing: Routing,
}

#[derive(Clone, Debug)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

/// What a keyless listener accepts beyond its own names. Lower case; `"*"` is anything.
#[derive(Clone, Debug, Default)]
pub struct Allowed {
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
}

/// The facts left as `None` are discovered.
#[derive(Clone, Debug)]
pub struct Backend {
    pub name: String,
    pub url: BackendUrl,
    pub api_key: Option<Secret>,
    pub engine: Option<EngineKind>,
    pub slots: Option<u32>,
    pub context: Option<u32>,
    pub kv_tokens: Option<u32>,
    pub labels: Labels,
}

#[derive(Clone, Debug)]
pub struct Model {
    /// The name that clients use.
    pub name: String,
    /// Empty means every backend that lists `name`.
    pub members: Vec<Member>,
    pub routing: Routing,
}

#[derive(Clone, Debug)]
pub struct Member {
    /// An index into [`Config::backends`].
    pub backend: usize,
    /// What the backend calls the model.
    pub model: String,
    pub context: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Routing {
    pub slo: Slo,
    pub policy: Policy,
    pub on_overload: OnOverload,
    pub tokenizer: Option<TokenizerSource>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TokenizerSource {
    /// A `tokenizer.json`, or the folder that holds one.
    Path(PathBuf),
    Hub(String),
}

impl TokenizerSource {
    /// Something on disk wins over a Hub id of the same spelling.
    pub fn resolve(text: &str, folder: &Path) -> Result<Self, String> {
        let path = folder.join(text);
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if !text.is_empty() && path.exists() {
            Ok(Self::Path(path))
        } else if text.splitn(2, '/').all(is_name) && !text.ends_with(".json") {
            Ok(Self::Hub(text.to_owned()))
        } else {
            Err(format!(
                "there is no tokenizer at {path:?}; give a tokenizer.json, its folder, \
                 or a Hub id such as \"Qwen/Qwen3-8B\""
            ))
        }
    }
}

impl fmt::Display for TokenizerSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Hub(id) => id.fmt(f),
        }
    }
}
