//! Opens an HTTP/1.1 connection to a backend, over TLS or not.

use std::io;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tailwise_config::BackendUrl;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub(crate) type Connection = http1::SendRequest<Full<Bytes>>;

/// Trusts the system's roots, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
static TLS: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[expect(deprecated, reason = "its replacement needs aws-lc or the deprecated ring provider")]
    let mut config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    TlsConnector::from(Arc::new(config))
});

pub(crate) async fn connect(url: &BackendUrl) -> io::Result<Connection> {
    let socket = TcpStream::connect((url.host.as_str(), url.port)).await?;
    socket.set_nodelay(true)?;
    if !url.tls {
        return drive(socket).await;
    }
    let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
    drive(TLS.connect(name, socket).await?).await
}

/// The task closes the socket as soon as a reply is dropped unread, which stops the engine.
async fn drive(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<Connection> {
    let (connection, task) =
        http1::handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
    tokio::spawn(task);
    Ok(connection)
}
