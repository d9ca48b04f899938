//! Opens an HTTP/1.1 connection to a backend, over TLS or not.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tailwise_config::BackendUrl;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

pub(crate) type Connection = http1::SendRequest<Full<Bytes>>;
/// It ends with the connection.
pub(crate) type Driver = JoinHandle<hyper::Result<()>>;

pub(crate) async fn connect(
    url: &BackendUrl,
    tls: Option<Arc<ClientConfig>>,
) -> io::Result<(Connection, Driver)> {
    let socket = TcpStream::connect((url.host.as_str(), url.port)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = tls else { return drive(socket).await };
    let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
    drive(TlsConnector::from(tls).connect(name, socket).await?).await
}

/// The task closes the socket as soon as a reply is dropped unread, which stops the engine.
async fn drive(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<(Connection, Driver)> {
    let (connection, task) =
        http1::handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
    Ok((connection, tokio::spawn(task)))
}
