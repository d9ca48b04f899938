//! Accepts connections and speaks HTTP/1.1 or HTTP/2 on each, over TLS or not.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::{Body, Incoming};
use hyper::service::Service;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use crate::StartError;

const BACKLOG: u32 = 4096;
const MAX_STREAMS_PER_CONNECTION: u32 = 1024;
/// Out of file descriptors, accepting again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long connections get to send what they have buffered, at shutdown.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// How a listener takes connections, as the config in force has it.
pub struct Entrance {
    pub tls: Option<Arc<ServerConfig>>,
    /// For the TLS handshake, and again for each request's headers.
    pub header_timeout: Duration,
}

pub fn bind(address: SocketAddr) -> Result<TcpListener, StartError> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|reason| StartError::Listen { address, reason })
}

/// Serves until `shutdown` resolves, then closes every connection.
pub async fn serve<S, B>(
    listener: TcpListener,
    entrance: impl Fn() -> Entrance,
    service_for: impl Fn(IpAddr) -> S,
    shutdown: impl Future<Output = ()>,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
    S: Send + 'static,
    S::Future: Send + 'static,
    B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    let graceful = GracefulShutdown::new();
    let mut connections = JoinSet::new();
    let mut shutdown = pin!(shutdown);
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut shutdown => break,
            accepted = listener.accept() => accepted,
        };
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((socket, peer)) => {
                let _ = socket.set_nodelay(true);
                let Entrance { tls, header_timeout } = entrance();
                let (service, watcher) = (service_for(peer.ip()), graceful.watcher());
                let http = protocols(header_timeout);
                match tls {
                    None => connections.spawn(async move {
                        let _ = watcher
                            .watch(http.serve_connection(TokioIo::new(socket), service))
                            .await;
                    }),
                    Some(tls) => connections.spawn(async move {
                        let handshake = TlsAcceptor::from(tls).accept(socket);
                        if let Ok(Ok(socket)) = timeout(header_timeout, handshake).await {
                            let _ = watcher
                                .watch(http.serve_connection(TokioIo::new(socket), service))
                                .await;
                        }
                    }),
                };
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    let _ = timeout(FLUSH_TIME, graceful.shutdown()).await;
    connections.shutdown().await;
}

fn protocols(header_timeout: Duration) -> auto::Builder<TokioExecutor> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(header_timeout);
    http.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    // HTTP/2 has no header timeout, so pings find the peers that have gone silent.
    http.http2().keep_alive_interval(header_timeout).keep_alive_timeout(header_timeout);
    http
}
