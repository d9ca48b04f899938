//! `[cluster]`

use std::time::Duration;

use redis::{Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, TlsCertificates};
use serde::Deserialize;

use crate::error::Problem;
use crate::files::Files;
use crate::values::timeout;
use crate::{Secret, file, tls};

const MAX_NAMESPACE_BYTES: usize = 128;

#[derive(Clone)]
pub struct Cluster {
    pub redis: Client,
    pub namespace: String,
    /// How long Redis may take to answer before it counts as down.
    pub timeout: Duration,
}

impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} at {}", self.namespace, self.redis.get_connection_info().addr())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [cluster] table")]
pub(crate) struct Written {
    #[serde(deserialize_with = "file::spelt_secret")]
    redis: String,
    namespace: Option<String>,
    #[serde(default = "default_timeout", deserialize_with = "timeout")]
    timeout: Duration,
    tls: Option<tls::Backend>,
}

fn default_timeout() -> Duration {
    Duration::from_millis(500)
}

pub(crate) fn validate(written: Written, files: &Files) -> Result<Cluster, Problem> {
    let at = |key: &str, fix: &str| Problem::new(&["cluster", key], fix);
    let url = Secret::resolve(&written.redis, files).map_err(|fix| at("redis", &fix))?;
    // The library's errors may quote the password.
    let malformed = |_| {
        let fix = "write a URL such as \"redis://:PASSWORD@host:6379\", or rediss:// for TLS; \
                   percent-encode any of @ : / # ? in the password";
        at("redis", fix)
    };
    let target = url.expose().into_connection_info().map_err(malformed)?;
    let has_tls = match target.addr() {
        ConnectionAddr::TcpTls { insecure: true, .. } => {
            return Err(at("redis", "the certificate is always checked; name its CA in tls.ca"));
        }
        address => matches!(address, ConnectionAddr::TcpTls { .. }),
    };
    // Only RESP3 lets one connection both subscribe and call.
    let settings = target.redis_settings().clone().set_protocol(redis::ProtocolVersion::RESP3);
    let tcp = target.tcp_settings().clone().set_nodelay(true);
    let target = target.set_redis_settings(settings).set_tcp_settings(tcp);
    let redis = match written.tls {
        None => Client::open(target).map_err(malformed)?,
        Some(_) if !has_tls => {
            return Err(at("tls", "the URL is not for TLS; write rediss://, or remove this"));
        }
        Some(tls) => {
            let certificates = certificates(&tls, files).map_err(|fix| at("tls", &fix))?;
            Client::build_with_tls(target, certificates).map_err(malformed)?
        }
    };
    let namespace = written.namespace.unwrap_or_else(|| "tailwise".into());
    if !(1..=MAX_NAMESPACE_BYTES).contains(&namespace.len())
        || !namespace.bytes().all(|byte| byte.is_ascii_graphic())
    {
        let fix = format!("use 1 to {MAX_NAMESPACE_BYTES} ASCII characters, and no spaces");
        return Err(at("namespace", &fix));
    }
    Ok(Cluster { redis, namespace, timeout: written.timeout })
}

fn certificates(tls: &tls::Backend, files: &Files) -> Result<TlsCertificates, String> {
    tls.load(files)?;
    let read = |path: &Option<std::path::PathBuf>| {
        let pem = path.as_deref().map(|path| files.read(path)).transpose();
        pem.map(|pem| pem.map(|pem| tailwise_core::without_bom(&pem).into_owned().into_bytes()))
    };
    let pair = read(&tls.cert)?.zip(read(&tls.key)?);
    Ok(TlsCertificates {
        client_tls: pair
            .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key }),
        root_cert: read(&tls.ca)?,
    })
}
