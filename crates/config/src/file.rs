//! The file as it is written.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tailwise_core::{EngineKind, OnOverload, Policy};

use crate::discovery::Discover;
use crate::values::{count, spelt};
use crate::{
    Auth, BackendUrl, JournalLimits, Limits, Log, SloPatch, cluster, experiment, tenant, tls,
    tracing,
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct File {
    #[serde(deserialize_with = "spelt")]
    pub listen: Option<SocketAddr>,
    pub data_dir: Option<PathBuf>,
    #[serde(deserialize_with = "spelt")]
    pub auth: Option<Auth>,
    pub tls: Option<tls::Listener>,
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
    pub discover_models: Option<bool>,
    pub slo: SloPatch,
    pub limits: Limits,
    pub journal: JournalLimits,
    pub log: Log,
    pub admin: Admin,
    pub backends: BTreeMap<String, Backend>,
    pub models: BTreeMap<String, Model>,
    pub tenants: BTreeMap<String, tenant::Written>,
    pub experiments: BTreeMap<String, experiment::Written>,
    pub cluster: Option<cluster::Written>,
    pub tracing: Option<tracing::Written>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [admin] table")]
pub(crate) struct Admin {
    #[serde(deserialize_with = "spelt")]
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "secret")]
    pub token: Option<String>,
    #[serde(deserialize_with = "secret")]
    pub read_token: Option<String>,
    pub tls: Option<tls::Listener>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [backends.NAME] table with a url")]
pub(crate) struct Backend {
    #[serde(default, deserialize_with = "spelt")]
    pub url: Option<BackendUrl>,
    #[serde(default, deserialize_with = "spelt")]
    pub discover: Option<Discover>,
    #[serde(default, deserialize_with = "secret")]
    pub api_key: Option<String>,
    pub api_key_header: Option<String>,
    #[serde(default)]
    pub forward_headers: Vec<String>,
    pub tls: Option<tls::Backend>,
    #[serde(default, deserialize_with = "spelt")]
    pub engine: Option<EngineKind>,
    #[serde(default, deserialize_with = "spelt")]
    pub translate: Option<crate::Translate>,
    #[serde(default, deserialize_with = "count::<1, _, _>")]
    pub slots: Option<u32>,
    #[serde(default, deserialize_with = "count::<1, _, _>")]
    pub context: Option<u32>,
    #[serde(default, deserialize_with = "count::<1, _, _>")]
    pub kv_tokens: Option<u32>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "crate::cost::per_hour")]
    pub cost_per_hour: Option<f64>,
    #[serde(default, deserialize_with = "spelt")]
    pub sleep_after: Option<Duration>,
}

impl Backend {
    pub fn at(url: BackendUrl) -> Self {
        Self { url: Some(url), ..Self::default() }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [models.\"NAME\"] table")]
pub(crate) struct Model {
    pub backends: Option<BTreeMap<String, NameOrMember>>,
    pub tokenizer: Option<String>,
    pub fallback: Option<String>,
    pub spill: Option<String>,
    pub resume: Option<bool>,
    pub price: Option<crate::Price>,
    pub aliases: Vec<String>,
    pub defaults: toml::Table,
    pub caps: toml::Table,
    pub remove: Vec<String>,
    pub slo: SloPatch,
    #[serde(deserialize_with = "spelt")]
    pub policy: Option<Policy>,
    #[serde(deserialize_with = "spelt")]
    pub on_overload: Option<OnOverload>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Member {
    pub model: Option<String>,
    #[serde(deserialize_with = "count::<1, _, _>")]
    pub context: Option<u32>,
}

pub(crate) struct NameOrMember(pub Member);

// By hand, because an untagged enum would hide which key of the table is wrong.
impl<'de> Deserialize<'de> for NameOrMember {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Reader;

        impl<'de> Visitor<'de> for Reader {
            type Value = Member;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("the backend's name for the model, or { model = \"...\", context = N }")
            }

            fn visit_str<E: Error>(self, name: &str) -> Result<Member, E> {
                Ok(Member { model: Some(name.to_owned()), context: None })
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Member, A::Error> {
                Member::deserialize(MapAccessDeserializer::new(table))
            }
        }

        input.deserialize_any(Reader).map(Self)
    }
}

fn secret<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    spelt_secret(input).map(Some)
}

/// Serde's own error would quote the value.
pub(crate) fn spelt_secret<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input).map_err(|_| {
        D::Error::custom("write \"env:NAME\", \"file:PATH\" or the secret itself, in quotes")
    })
}
