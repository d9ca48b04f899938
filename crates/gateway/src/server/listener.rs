//! Accepts connections and speaks HTTP/1.1 or HTTP/2 on each, over TLS or not.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::select;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::GracefulShutdown;
use rustix::process::{Resource, getrlimit};
use tailwise_protocol::ErrorCode;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tower::{BoxError, Service};

use super::idle::{Activity, Tracked};
use crate::request::RequestId;

const BACKLOG: u32 = 4096;
const MAX_STREAMS_PER_CONNECTION: u32 = 1024;
/// File descriptors kept for the journal, probes and the other listener.
const SPARE_FILES: u64 = 128;
/// Connections past the limit that are being told so, and for how long. Any more are just closed.
const MAX_REFUSALS: usize = 64;
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// Out of file descriptors, accepting again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long connections get to send what they have buffered, at shutdown.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// How a listener takes connections, as the config in force has it.
pub struct ListenerSettings {
    pub tls: Option<Arc<ServerConfig>>,
    /// How long a client may keep its connection waiting.
    pub client_timeout: Duration,
    pub max_connections: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {reason}")]
pub struct ListenError {
    address: SocketAddr,
    reason: std::io::Error,
}

pub fn bind(address: SocketAddr) -> Result<TcpListener, ListenError> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit it.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|reason| ListenError { address, reason })
}

/// Serves until `shutdown` resolves, then closes every connection. The services must always be
/// ready: each is called as its request arrives, so that a client that leaves at once is recorded.
pub async fn serve<S, B>(
    listener: TcpListener,
    settings: impl Fn() -> ListenerSettings,
    service_for: impl Fn(IpAddr) -> S,
    shutdown: impl Future<Output = ()>,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let affordable = getrlimit(Resource::Nofile).current.map_or(u64::MAX, connections_within);
    let graceful = GracefulShutdown::new();
    let (mut connections, mut refusals) = (JoinSet::new(), JoinSet::new());
    let mut shutdown = pin!(shutdown);
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut shutdown => break,
            accepted = listener.accept() => accepted,
        };
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        while connections.try_join_next().or_else(|| refusals.try_join_next()).is_some() {}
        let ListenerSettings { tls, client_timeout, max_connections } = settings();
        let limit = affordable.min(max_connections.into());
        if connections.len() as u64 >= limit {
            if tls.is_none() && refusals.len() < MAX_REFUSALS {
                refusals.spawn(turn_away(socket, limit));
            }
            continue;
        }
        let activity = Arc::new(Activity::default());
        let service = counted(service_for(peer.ip()), activity.clone());
        let (socket, watcher) =
            (Tracked { socket, activity: activity.clone() }, graceful.watcher());
        let http = protocols(client_timeout);
        match tls {
            None => connections.spawn(async move {
                let served = watcher.watch(http.serve_connection(TokioIo::new(socket), service));
                select(pin!(served), pin!(activity.stalled(client_timeout))).await;
            }),
            Some(tls) => connections.spawn(async move {
                if let Ok(Ok(socket)) =
                    timeout(client_timeout, TlsAcceptor::from(tls).accept(socket)).await
                {
                    let served =
                        watcher.watch(http.serve_connection(TokioIo::new(socket), service));
                    select(pin!(served), pin!(activity.stalled(client_timeout))).await;
                }
            }),
        };
    }
    drop(listener);
    let _ = timeout(FLUSH_TIME, graceful.shutdown()).await;
    connections.shutdown().await;
}

/// How many clients a limit on open files leaves room for. Under a very low limit, the spare files
/// take no more than half.
fn connections_within(max_files: u64) -> u64 {
    /// The client's socket, and one to its backend.
    const FILES_PER_CONNECTION: u64 = 2;
    (max_files - SPARE_FILES.min(max_files / 2)) / FILES_PER_CONNECTION
}

/// Counts each request as open until its reply's body is dropped.
fn counted<S, B>(
    service: S,
    activity: Arc<Activity>,
) -> impl hyper::service::Service<
    Request<Incoming>,
    Response = Response<impl Body<Data = B::Data, Error = B::Error> + Send>,
    Error = Infallible,
    Future: Send,
>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send> + Clone,
    B: Body + Send,
{
    service_fn(move |request| {
        let open = activity.open();
        service.clone().call(request).map_ok(|response| {
            response.map(|body| {
                body.map_err(move |error| {
                    let _held = &open;
                    error
                })
            })
        })
    })
}

async fn turn_away(mut socket: TcpStream, limit: u64) {
    let message = format!(
        "the gateway has {limit} connections open (limits.max_connections, or half its open files)"
    );
    let body = ErrorCode::Overloaded.because(message).to_response().into_body();
    let head = format!(
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\
         retry-after: 1\r\nx-request-id: {}\r\nconnection: close\r\n\r\n",
        body.len(),
        RequestId::of(&HeaderMap::new()).text()
    );
    // Closing with the request unread would reset the connection, and lose the answer.
    let answer = async {
        socket.write_all(&[head.as_bytes(), &body].concat()).await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let _ = timeout(REFUSAL_TIME, answer).await;
}

fn protocols(client_timeout: Duration) -> auto::Builder<TokioExecutor> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().header_read_timeout(None);
    http.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    // Pings find the peers that have gone while their requests wait.
    http.http2().keep_alive_interval(client_timeout).keep_alive_timeout(client_timeout);
    http
}
