//! Accepts connections, and ends them as the gateway's life comes to its end.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::{Body, Incoming};
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::rustls::ServerConfig;
use tower::{BoxError, Service};

use super::activity::Activity;
use super::connections::{Connection, Connections};
use crate::request::Charge;

const BACKLOG: u32 = 4096;
/// File descriptors kept for the journal, probes and the other listener.
const SPARE_FILES: u64 = 128;
/// Out of file descriptors, accepting again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How a listener takes connections, as the config in force has it.
pub(crate) struct ListenerSettings {
    pub tls: Option<Arc<ServerConfig>>,
    /// How long a client may keep its connection waiting.
    pub client_timeout: Duration,
    pub max_connections: u32,
    pub max_buffered: u64,
}

/// A listener passes through these in order, though it may skip some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// Another process accepts. Connections close only in ways that can fail no request.
    HandedOver,
    /// Each connection closes as soon as it has sent its replies.
    Closing,
    /// All are cut.
    Closed,
}

impl Phase {
    pub async fn reached(self, phase: &mut watch::Receiver<Self>) {
        let _ = phase.wait_for(|now| *now >= self).await;
    }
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

/// Serves until it has left [`Phase::Open`] and has no more connections. `charge` is of the memory
/// budget that its connections count towards. The services must always be ready: each is called as
/// its request arrives, so that a client that leaves at once is recorded.
pub(crate) async fn serve<S, B>(
    listener: TcpListener,
    settings: impl Fn() -> ListenerSettings,
    charge: Option<Charge>,
    service_for: impl Fn(Arc<Connection>) -> S,
    mut phase: watch::Receiver<Phase>,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let affordable = getrlimit(Resource::Nofile).current.map_or(u64::MAX, connections_within);
    let (connections, mut tasks) = (Connections::new(charge), JoinSet::new());
    loop {
        let accepted = tokio::select! {
            biased;
            () = Phase::HandedOver.reached(&mut phase) => break,
            Some(_) = tasks.join_next() => continue,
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
        let settings = settings();
        let limit = affordable.min(settings.max_connections.into());
        let connection = connections.enter(peer.ip(), limit, settings.max_buffered);
        let (service, activity) = (service_for(connection.clone()), Activity::of(connection));
        tasks.spawn(super::http::serve(socket, activity, settings, service, phase.clone()));
        // At the limit, each gets the time to show its key before a burst of others displaces it.
        if tasks.len() as u64 > limit {
            tokio::task::yield_now().await;
        }
    }
    drop(listener);
    tokio::select! {
        () = async { while tasks.join_next().await.is_some() {} } => {}
        () = Phase::Closed.reached(&mut phase) => tasks.shutdown().await,
    }
}

/// How many clients a limit on open files leaves room for. Under a very low limit, the spare files
/// take no more than half.
fn connections_within(max_files: u64) -> u64 {
    /// The client's socket, and one to its backend.
    const FILES_PER_CONNECTION: u64 = 2;
    (max_files - SPARE_FILES.min(max_files / 2)) / FILES_PER_CONNECTION
}
