//! Accepts connections and closes them when the real engine would.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::{SharedState, routes};

/// Further connections wait in the listen backlog.
const MAX_CONNECTIONS: usize = 32_768;
const BACKLOG: u32 = 4_096;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub(super) fn listen(address: SocketAddr) -> std::io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let bound = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, bound))
}

pub(super) async fn accept_all(listener: TcpListener, shared: Arc<SharedState>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((socket, _)) => drop(connections.spawn(serve(socket, Arc::clone(&shared)))),
                // Most likely out of file descriptors, until some connection ends.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

/// An error here means that the client left or idled, and there is nobody to tell.
async fn serve(socket: TcpStream, shared: Arc<SharedState>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let http_behaviour = shared.face.http_behaviour();
    let stream_began = Arc::new(Notify::new());
    let requests = AtomicU64::new(0);
    let service = service_fn(|request| async {
        let nth = requests.fetch_add(1, Ordering::Relaxed) + 1;
        let (mut head, body) = routes::answer(&shared, request, &stream_began).await.into_parts();
        shared.face.stamp(&mut head, nth);
        Ok::<_, Infallible>(Response::from_parts(head, body))
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(http_behaviour.idle_close)
            .serve_connection(TokioIo::new(socket), service)
    );
    tokio::select! {
        ended = connection.as_mut() => ended.ok(),
        // The headers are written by now, so nothing warns the client of the close.
        () = stream_began.notified(), if http_behaviour.closes_after_stream => {
            connection.as_mut().graceful_shutdown();
            connection.await.ok()
        }
    }
}
