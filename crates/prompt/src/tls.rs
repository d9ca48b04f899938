use std::sync::Arc;

use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// TLS settings for a `ureq` client that trusts the system's certificates, or those in
/// `SSL_CERT_FILE` and `SSL_CERT_DIR`.
pub fn system_tls() -> TlsConfig {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
    #[expect(deprecated, reason = "ring builds with a C compiler alone")]
    let crypto = tokio_rustls::rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(crypto))
        .root_certs(RootCerts::from(roots))
        .build()
}
