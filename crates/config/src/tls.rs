//! Certificates and keys, read from PEM files into rustls' configs.
#![expect(deprecated, reason = "the builders' replacements need aws-lc, and so CMake")]

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use serde::Deserialize;
use tailwise_core::without_bom;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};

use crate::files::Files;

/// The system's, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { cert = \"a.pem\", key = \"a.key\" }")]
pub(crate) struct Listener {
    cert: PathBuf,
    key: PathBuf,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { ca = \"ca.pem\" }")]
pub(crate) struct Backend {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Listener {
    pub fn load(&self, files: &Files) -> Result<Arc<ServerConfig>, String> {
        let (chain, key) = (certificates(&self.cert, files), private_key(&self.key, files));
        let builder = ServerConfig::builder().with_no_client_auth();
        let mut config = builder.with_single_cert(chain?, key?).map_err(unusable)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

impl Backend {
    pub fn load(&self, files: &Files) -> Result<Arc<ClientConfig>, String> {
        let roots = match &self.ca {
            None => SYSTEM_ROOTS.clone(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                for certificate in certificates(path, files)? {
                    roots
                        .add(certificate)
                        .map_err(|error| format!("{path:?} is no CA: {error}"))?;
                }
                Arc::new(roots)
            }
        };
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let mut config = match (&self.cert, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(key)) => {
                let (chain, key) = (certificates(cert, files), private_key(key, files));
                builder.with_client_auth_cert(chain?, key?).map_err(unusable)?
            }
            _ => return Err("a client certificate needs both cert and key".into()),
        };
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

fn certificates(path: &Path, files: &Files) -> Result<Vec<CertificateDer<'static>>, String> {
    let pem = files.read(path)?;
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(without_bom(&pem).as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    chain.ok_or_else(|| format!("{path:?} holds no whole certificate; give a PEM file"))
}

/// The parser's own error may quote the key.
fn private_key(path: &Path, files: &Files) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(without_bom(&files.read(path)?).as_bytes())
        .map_err(|_| format!("{path:?} holds no private key; give a PEM file with no passphrase"))
}

fn unusable(error: rustls::Error) -> String {
    match error {
        rustls::Error::InconsistentKeys(_) => {
            "the key is not the first certificate's; give a pair that belongs together".into()
        }
        error => format!("the certificate or its key cannot be used: {}", explain_tls(&error)),
    }
}

/// Rewords the two certificate errors that openssl's defaults commonly cause, for which rustls has
/// only debug text.
pub fn explain_tls(error: &impl std::fmt::Display) -> String {
    let text = error.to_string();
    if text.contains("UnsupportedCertVersion") {
        "it is a version 1 certificate; issue it again with a subjectAltName".into()
    } else if text.contains("CaUsedAsEndEntity") {
        "the certificate is marked as a CA; issue it again with basicConstraints=CA:FALSE".into()
    } else if text.contains("UnsupportedSignatureAlgorithmForPublicKey") {
        // A trusted root has the name of its issuer, and another kind of key.
        "no trusted authority has signed the certificate; name the one that has in tls.ca".into()
    } else {
        text
    }
}
