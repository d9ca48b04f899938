//! Speaks HTTP/1.1 or HTTP/2 on one connection, over TLS or not, until it is time to close it.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tower::{BoxError, Service};

use super::activity::{Activity, MAX_HEAD_BYTES, Tracked};
use super::listener::{ListenerSettings, Phase};

const MAX_STREAMS_PER_CONNECTION: u32 = 1024;
/// At shutdown, a connection with nothing more to send is given this long to close by itself.
const CLOSING_TIME: Duration = Duration::from_secs(2);

pub(super) async fn serve<S, B>(
    socket: TcpStream,
    activity: Arc<Activity>,
    settings: ListenerSettings,
    service: S,
    mut phase: watch::Receiver<Phase>,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let ListenerSettings { tls, client_timeout, .. } = settings;
    let socket = Tracked::new(socket, activity.clone());
    let (service, own_phase) = (counted(service, activity.clone(), phase.clone()), phase.clone());
    let served = async {
        let Some(tls) = tls else {
            return Box::pin(speak(socket, service, &activity, client_timeout, own_phase)).await;
        };
        let handshake = Box::pin(timeout(client_timeout, TlsAcceptor::from(tls).accept(socket)));
        if let Ok(Ok(socket)) = handshake.await {
            Box::pin(speak(socket, service, &activity, client_timeout, own_phase)).await;
        }
    };
    let shut_down = async {
        Phase::Closing.reached(&mut phase).await;
        activity.idle_for(CLOSING_TIME).await;
    };
    tokio::select! {
        biased;
        () = served => {}
        () = activity.connection.evicted() => {}
        () = activity.stalled(client_timeout) => {}
        () = shut_down => {}
    }
}

async fn speak<S, B>(
    socket: impl AsyncRead + AsyncWrite + Unpin + 'static,
    service: S,
    activity: &Activity,
    client_timeout: Duration,
    mut phase: watch::Receiver<Phase>,
) where
    S: hyper::service::Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
    S::Future: Send + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let http = protocols(client_timeout);
    let mut served = pin!(http.serve_connection(TokioIo::new(socket), service));
    let must_close = async {
        Phase::HandedOver.reached(&mut phase).await;
        // HTTP/2 can announce a close without losing a request that is on its way. HTTP/1.1
        // cannot, so it stays open until its next reply says so. Only polling `served` sets the
        // flag, and this is polled right after, so it needs no waker.
        let is_http2 = poll_fn(|_| match activity.is_http2() {
            true => std::task::Poll::Ready(()),
            false => std::task::Poll::Pending,
        });
        tokio::select! {
            () = is_http2 => {}
            () = Phase::Closing.reached(&mut phase) => {}
        }
    };
    tokio::select! {
        biased;
        _ = &mut served => return,
        () = must_close => served.as_mut().graceful_shutdown(),
    }
    let _ = served.await;
}

/// Counts each request as open until its reply's body is dropped. After a hand-over, each reply
/// sends its client on to the new process.
fn counted<S, B>(
    service: S,
    activity: Arc<Activity>,
    phase: watch::Receiver<Phase>,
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
    service_fn(move |request: Request<Incoming>| {
        let is_http2 = request.version() == Version::HTTP_2;
        let (open, phase) = (activity.open(is_http2), phase.clone());
        service.clone().call(request).map_ok(move |mut response| {
            if !is_http2 && *phase.borrow() != Phase::Open {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response.map(|body| {
                body.map_err(move |error| {
                    let _held = &open;
                    error
                })
            })
        })
    })
}

fn protocols(client_timeout: Duration) -> auto::Builder<TokioExecutor> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES as usize);
    http.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    http.http2().max_header_list_size(MAX_HEAD_BYTES).max_send_buf_size(MAX_HEAD_BYTES as usize);
    // Pings find the peers that have gone while their requests wait.
    http.http2().keep_alive_interval(client_timeout).keep_alive_timeout(client_timeout);
    http
}
