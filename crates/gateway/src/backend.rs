//! One server: how to reach it, and what it has said of itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::{Mutex, RwLock};
use tailwise_config::Config;
use tailwise_core::{EngineKind, Labels};
use tailwise_engines::{Facts, Fetch, Load, Page, ProbeError};
use tailwise_protocol::EngineError;
use tailwise_scheduler::BackendId;
use tokio::sync::Notify;

use crate::headers;
use crate::upstream::{SendError, Upstream};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PAGE_BYTES: u64 = 16 << 20;

pub(crate) struct Backend {
    pub id: BackendId,
    pub name: Arc<str>,
    pub name_header: HeaderValue,
    pub labels: Option<Arc<Labels>>,
    pub upstream: Upstream,
    /// `None` until it has first answered.
    pub facts: RwLock<Option<Facts>>,
    pub load: Mutex<Option<Load>>,
    /// Traffic has shown that its slots share one KV pool.
    pub overflowed: AtomicBool,
    /// Traffic suggests that the facts are out of date.
    pub resurvey: Notify,
    /// Keeps surveys in order, so that an old one cannot overwrite a newer.
    pub surveying: tokio::sync::Mutex<()>,
}

impl Backend {
    pub fn all(config: &Config) -> Vec<Self> {
        let new = |(index, backend): (usize, &tailwise_config::Backend)| Self {
            id: BackendId(index),
            name: backend.name.as_str().into(),
            name_header: HeaderValue::from_str(&backend.name).unwrap_or(HeaderValue::from(index)),
            labels: (!backend.labels.is_empty()).then(|| backend.labels.clone().into()),
            upstream: Upstream::new(backend, config.limits.connect_timeout),
            facts: RwLock::default(),
            load: Mutex::default(),
            overflowed: AtomicBool::new(false),
            resurvey: Notify::new(),
            surveying: tokio::sync::Mutex::default(),
        };
        config.backends.iter().enumerate().map(new).collect()
    }

    pub fn engine(&self) -> EngineKind {
        self.facts.read().as_ref().map_or(EngineKind::Generic, |facts| facts.engine)
    }

    pub fn heed(&self, error: &EngineError) {
        if tailwise_engines::is_shared_pool_overflow(self.engine(), &error.message)
            && !self.overflowed.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                backend = &*self.name,
                "its shared KV pool overflowed; keeping requests within it"
            );
            self.resurvey.notify_one();
        }
    }

    pub fn prober(&self) -> Prober<'_> {
        Prober { backend: self, timeout: PROBE_TIMEOUT }
    }
}

pub(crate) struct Prober<'a> {
    pub backend: &'a Backend,
    pub timeout: Duration,
}

impl Fetch for Prober<'_> {
    async fn fetch(&self, path: &'static str, json: Option<Bytes>) -> Result<Page, ProbeError> {
        let method = if json.is_some() { Method::POST } else { Method::GET };
        let headers: HeaderMap = json.iter().map(|_| (CONTENT_TYPE, headers::JSON)).collect();
        let fetch = async {
            let sent =
                self.backend.upstream.send(method, path, &headers, json.unwrap_or_default()).await;
            let response = sent.map_err(|error| match error {
                SendError::ConnectTimeout(_) => ProbeError::Timeout(path),
                error => ProbeError::Unreachable(error.to_string()),
            })?;
            let status = response.status().as_u16();
            let body = response.into_body().read_whole(MAX_PAGE_BYTES).await;
            Ok(Page { status, body: body.map_err(|_| ProbeError::Unexpected(path))? })
        };
        tokio::time::timeout(self.timeout, fetch).await.unwrap_or(Err(ProbeError::Timeout(path)))
    }
}
