//! HTTP to one backend, over a pool of connections.

mod body;
mod connect;
mod prober;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, HOST, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustix::io::Errno;
use tailwise_config::BackendUrl;
use tailwise_core::Endpoint;
use tokio_rustls::rustls::ClientConfig;

pub use body::{ReadError, read_whole};
use connect::{Connection, Pieces, connect};
pub use prober::Prober;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// vLLM and llama.cpp close an idle connection after 5 s.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
const MAX_IDLE_CONNECTIONS: usize = 256;
/// A connection that the server had already closed fails within one round trip. After longer than
/// the longest of those, the server has been working on the request.
const STALE_WITHIN: Duration = Duration::from_millis(500);

/// Oldest first.
type Idle = Arc<Mutex<VecDeque<(Connection, Instant)>>>;

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("cannot connect: {}", tailwise_config::explain_tls(.0))]
    Connect(std::io::Error),
    #[error("it closed the connection and takes no new one: {0}")]
    Died(std::io::Error),
    #[error("the gateway has no socket to spare: {0}")]
    Exhausted(std::io::Error),
    #[error("no connection within {0:?} (limits.connect_timeout)")]
    ConnectTimeout(Duration),
    #[error("no reply: {}", root_cause(.0))]
    Broken(hyper::Error),
}

fn root_cause(error: &hyper::Error) -> &dyn std::error::Error {
    let error: &dyn std::error::Error = error;
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error)
}

#[derive(Clone)]
pub struct Client {
    url: BackendUrl,
    tls: Option<Arc<ClientConfig>>,
    own_headers: HeaderMap,
    /// Of the endpoints, by their paths.
    targets: Arc<[(&'static str, Uri)]>,
    connect_timeout: Duration,
    idle: Idle,
}

/// A reply's body. Dropping it closes the connection.
pub struct Reply {
    pub body: Incoming,
    reusable: Option<(Connection, Idle)>,
}

impl Client {
    pub fn new(backend: &tailwise_config::Backend, connect_timeout: Duration) -> Self {
        let mut own_headers = HeaderMap::new();
        own_headers.extend(HeaderValue::from_str(&backend.url.authority).map(|host| (HOST, host)));
        // Replies must come uncompressed to be read. Without this header any coding would do.
        own_headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let key = backend.api_key.as_ref().map(|key| match &backend.api_key_header {
            Some(name) if name != AUTHORIZATION => (name.clone(), key.expose().to_owned()),
            _ => (AUTHORIZATION, format!("Bearer {}", key.expose())),
        });
        if let Some((name, Ok(mut value))) =
            key.map(|(name, key)| (name, HeaderValue::try_from(key)))
        {
            value.set_sensitive(true);
            own_headers.insert(name, value);
        }
        Self {
            url: backend.url.clone(),
            tls: backend.tls.clone(),
            own_headers,
            targets: Endpoint::ALL
                .iter()
                .map(|it| (it.path(), target(&backend.url, it.path())))
                .collect(),
            connect_timeout,
            idle: Idle::default(),
        }
    }

    /// Sends every request to this data-parallel rank, whichever one its own headers name.
    pub fn pin_to_rank(&mut self, index: u32) {
        self.own_headers.insert(crate::ranks::HEADER, index.into());
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        headers: &HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<Response<Reply>, SendError> {
        let request = || {
            let mut request = Request::new(Pieces(body.clone().into_iter()));
            *request.method_mut() = method.clone();
            *request.uri_mut() = match self.targets.iter().find(|(known, _)| *known == path) {
                Some((_, target)) => target.clone(),
                None => target(&self.url, path),
            };
            request.headers_mut().clone_from(headers);
            for (name, value) in &self.own_headers {
                request.headers_mut().insert(name, value.clone());
            }
            request
        };
        // A pooled connection may have been closed just now, which is no fault of the backend's.
        let pooled = self.take_idle();
        let was_sent = pooled.is_some();
        if let Some(connection) = pooled {
            let sent_at = Instant::now();
            match self.exchange(connection, request()).await {
                Err(error) if error.is_canceled() || method.is_idempotent() => {}
                Err(_) if sent_at.elapsed() < STALE_WITHIN => {}
                sent => return sent.map_err(SendError::Broken),
            }
        }
        let (connection, driver) = tokio::time::timeout(
            self.connect_timeout,
            Box::pin(connect(&self.url, self.tls.clone())),
        )
        .await
        .map_err(|_| SendError::ConnectTimeout(self.connect_timeout))?
        .map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                SendError::Exhausted(error)
            }
            _ if was_sent => SendError::Died(error),
            _ => SendError::Connect(error),
        })?;
        match self.exchange(connection, request()).await {
            // It broke before the request went out, as when TLS wants a client certificate.
            Err(error) if error.is_canceled() => {
                Err(SendError::Broken(driver.await.ok().and_then(Result::err).unwrap_or(error)))
            }
            sent => sent.map_err(SendError::Broken),
        }
    }

    /// Whether nothing listens at its address.
    pub async fn is_refused(&self) -> bool {
        let connected = Box::pin(connect(&self.url, None)).await;
        connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
    }

    pub fn close_stale(&self) {
        let mut idle = self.idle.lock();
        while idle.pop_front_if(|(_, since)| since.elapsed() >= IDLE_LIMIT).is_some() {}
    }

    async fn exchange(
        &self,
        mut connection: Connection,
        request: Request<Pieces>,
    ) -> hyper::Result<Response<Reply>> {
        let response = connection.send_request(request).await?;
        Ok(response.map(|body| Reply { body, reusable: Some((connection, self.idle.clone())) }))
    }

    /// The most recently used, so that the surplus ages out.
    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let usable = |(connection, since): &(Connection, Instant)| {
            connection.is_ready() && since.elapsed() < IDLE_LIMIT
        };
        let newest = idle.iter().rposition(usable)?;
        idle.remove(newest).map(|(connection, _)| connection)
    }
}

impl Reply {
    pub fn forbid_reuse(&mut self) {
        self.reusable = None;
    }

    pub async fn read_whole(self, limit: u64) -> Result<Bytes, ReadError> {
        self.read_within(limit, |_| true).await
    }

    /// `has_room` is asked before the body grows to each new length.
    pub async fn read_within(
        mut self,
        limit: u64,
        has_room: impl FnMut(usize) -> bool,
    ) -> Result<Bytes, ReadError> {
        let bytes = read_whole(&mut self.body, limit, has_room).await?;
        self.release();
        Ok(bytes)
    }

    /// Pools the connection. The body must have been read to its end.
    pub fn release(self) {
        if let Some((connection, idle)) =
            self.reusable.filter(|(connection, _)| !connection.is_closed())
        {
            let mut idle = idle.lock();
            if idle.len() == MAX_IDLE_CONNECTIONS {
                idle.pop_front();
            }
            idle.push_back((connection, Instant::now()));
        }
    }
}

fn target(url: &BackendUrl, path: &str) -> Uri {
    url.target(path).try_into().unwrap_or_default()
}

/// Only the form in seconds is read, as APIs do not send the one with a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    Duration::try_from_secs_f64(headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?).ok()
}
