use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;
use tailwise_core::{EngineKind, Labels, OnOverload, Parameters, Policy, Slo};
use tokio_rustls::rustls::{ClientConfig, ServerConfig};

use crate::values::spelt;
use crate::{
    Alias, Auth, BackendUrl, Cluster, Experiment, Group, JournalLimits, Limits, LogFormat, Secret,
    Tenant, Tracing,
};

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub tls: Option<Arc<ServerConfig>>,
    pub auth: Auth,
    pub(crate) auth_is_stated: bool,
    pub tenants: Vec<Arc<Tenant>>,
    /// `--slo`, for the tenants that are made at run time.
    pub(crate) slo_flag: crate::SloPatch,
    pub experiments: Vec<Arc<Experiment>>,
    /// Models, each with a backend entry that lost an experiment and no longer serves it.
    pub left_out: Vec<(String, String)>,
    pub log: Log,
    pub admin: Admin,
    pub allowed: Allowed,
    pub data_dir: PathBuf,
    pub threads: Option<NonZeroUsize>,
    pub limits: Limits,
    pub journal: JournalLimits,
    pub cluster: Option<Cluster>,
    pub tracing: Option<Tracing>,
    pub backends: Vec<Backend>,
    pub groups: Vec<Group>,
    pub models: Vec<Model>,
    pub discover_models: bool,
    /// For models that `models` does not name.
    pub routing: Routing,
}

#[derive(Clone, Debug)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
    pub read_token: Option<Secret>,
    pub tls: Option<Arc<ServerConfig>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [log] table")]
pub struct Log {
    #[serde(deserialize_with = "spelt")]
    pub format: LogFormat,
    /// A line for each request that ends.
    pub requests: bool,
}

/// The web origins that may call the API, and the extra `Host` names that a listener without keys
/// accepts. In lower case; `"*"` matches anything.
#[derive(Clone, Debug, Default)]
pub struct Allowed {
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
}

/// The facts left as `None` are discovered.
#[derive(Clone, Debug)]
pub struct Backend {
    pub name: String,
    /// The entry that discovered it.
    pub group: Option<String>,
    pub url: BackendUrl,
    pub api_key: Option<Secret>,
    /// The header that carries the bare key. `None` means `Authorization: Bearer`.
    pub api_key_header: Option<HeaderName>,
    /// For a hosted backend, the clients' headers that are passed on.
    pub forward_headers: Vec<HeaderName>,
    /// For an `https` URL.
    pub tls: Option<Arc<ClientConfig>>,
    pub engine: Option<EngineKind>,
    pub translate: crate::Translate,
    pub slots: Option<u32>,
    pub context: Option<u32>,
    pub kv_tokens: Option<u32>,
    pub labels: Labels,
    /// What one server costs for an hour, busy or idle, in the currency of the models' prices.
    pub cost_per_hour: Option<f64>,
    /// A vLLM is put to sleep once it has been idle for this long.
    pub sleep_after: Option<Duration>,
}

impl Backend {
    /// The name that models and experiments know it by.
    pub fn entry(&self) -> &str {
        self.group.as_ref().unwrap_or(&self.name)
    }
}

#[derive(Clone, Debug)]
pub struct Model {
    /// The name that clients use.
    pub name: String,
    /// `None` means every backend that lists `name`.
    pub members: Option<Vec<Member>>,
    /// The model that answers while this one has no backend.
    pub fallback: Option<String>,
    /// The model that takes the requests which would miss the SLO on this one.
    pub spill: Option<String>,
    /// Whether a stream that breaks is finished on another backend.
    pub resume: bool,
    pub price: Option<crate::Price>,
    pub aliases: Vec<Alias>,
    pub parameters: Parameters,
    pub routing: Routing,
}

impl Model {
    /// The models that may serve its requests, each with the key that names it.
    pub fn other_models(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let named = [("fallback", &self.fallback), ("spill", &self.spill)];
        named.into_iter().filter_map(|(key, name)| Some((key, name.as_deref()?)))
    }

    pub fn member(&self, backend: &Backend) -> Option<&Member> {
        self.member_named(backend.entry())
    }

    pub(crate) fn member_named(&self, entry: &str) -> Option<&Member> {
        self.members.iter().flatten().find(|member| member.backend == entry)
    }
}

#[derive(Clone, Debug)]
pub struct Member {
    pub backend: String,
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

impl Routing {
    pub(crate) fn can_reject(policy: Policy, slo: &Slo) -> bool {
        policy == Policy::Slo && slo.ttft.or(slo.e2e).is_some()
    }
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
