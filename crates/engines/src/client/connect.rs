//! Opens an HTTP/1.1 connection to a backend, over TLS or not.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tailwise_config::BackendUrl;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

pub(super) type Connection = http1::SendRequest<Pieces>;
/// Drives a connection, and ends with it.
pub(super) type Task = JoinHandle<hyper::Result<()>>;

pub(super) async fn connect(
    url: &BackendUrl,
    tls: Option<Arc<ClientConfig>>,
) -> io::Result<(Connection, Task)> {
    let socket = match url.address {
        Some(address) => TcpStream::connect((address, url.port)).await,
        None => TcpStream::connect((url.host.as_str(), url.port)).await,
    }?;
    socket.set_nodelay(true)?;
    let Some(tls) = tls else { return drive(socket).await };
    let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
    drive(TlsConnector::from(tls).connect(name, socket).await?).await
}

/// The task closes the socket as soon as a reply is dropped unread, which stops the engine.
async fn drive(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<(Connection, Task)> {
    let (connection, task) =
        http1::handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
    Ok((connection, tokio::spawn(task)))
}

/// A request's body. hyper writes the pieces with one system call.
pub(super) struct Pieces(pub std::vec::IntoIter<Bytes>);

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.len() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_slice().iter().map(|piece| piece.len() as u64).sum())
    }
}
