//! One server: how to reach it, and what it has said of itself.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::{Mutex, RwLock};
use tailwise_config::Config;
use tailwise_core::{EngineKind, EngineState, Labels};
use tailwise_engines::{Facts, Fetch, Load, Page, ProbeError, check_health};
use tailwise_protocol::EngineError;
use tailwise_scheduler::BackendId;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::headers;
use crate::private_cache::SharedCache;
use crate::upstream::{SendError, Upstream};

pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PAGE_BYTES: u64 = 16 << 20;

/// As one config has it.
#[derive(Clone)]
pub(crate) struct Backend {
    pub id: BackendId,
    /// A hash of its URL, which is the same in every config and on every replica.
    pub identity: u64,
    pub name: Arc<str>,
    /// What clients are told. A discovered backend's own name is its address, which tenants could
    /// call past their limits.
    pub shown_name: Arc<str>,
    pub name_header: HeaderValue,
    pub labels: Option<Arc<Labels>>,
    pub spec: tailwise_config::Backend,
    pub upstream: Upstream,
    /// It has been removed, and only finishes what it has.
    pub retired: bool,
    pub seen: Arc<Seen>,
}

/// What belongs to the server at a URL, and so outlives a config.
#[derive(Default)]
pub(crate) struct Seen {
    /// `None` until it has first answered.
    pub facts: RwLock<Option<Facts>>,
    pub load: Mutex<Option<Load>>,
    /// Those that the engine has reported and no record has yet.
    pub preemptions: AtomicU32,
    /// Traffic has shown that its slots share one KV pool.
    pub overflowed: AtomicBool,
    /// Each model's context, as read just after the gateway had it loaded.
    pub verified_contexts: Mutex<HashMap<String, Option<u32>>>,
    /// The first model of a server that answers to any name. Names were mapped to that one.
    pub first_model: OnceLock<String>,
    pub shared_cache: Arc<SharedCache>,
    /// Traffic suggests that the facts are out of date.
    pub resurvey: Notify,
    /// For the start, which waits for each backend's first probe.
    pub probed: Notify,
    /// Keeps surveys in order, so that an old one cannot overwrite a newer.
    pub surveying: tokio::sync::Mutex<()>,
    /// The tasks that probe it.
    pub watchers: Mutex<JoinSet<()>>,
}

impl Seen {
    pub fn context_of(&self, model: &str) -> Option<u32> {
        self.facts.read().as_ref()?.model(model)?.context
    }

    pub fn is_verified(&self, model: &str) -> bool {
        let context = self.context_of(model);
        self.verified_contexts.lock().get(model) == Some(&context)
    }
}

impl Backend {
    pub fn new(
        id: BackendId,
        spec: &tailwise_config::Backend,
        config: &Config,
        seen: Arc<Seen>,
    ) -> Self {
        let shown_name = match &spec.group {
            Some(group) if !config.tenants.is_empty() => format!("{group}/{}", id.0),
            _ => spec.name.clone(),
        };
        Self {
            id,
            identity: xxh3_64(spec.url.to_string().as_bytes()),
            name: spec.name.as_str().into(),
            name_header: HeaderValue::from_str(&shown_name).unwrap_or(HeaderValue::from(id.0)),
            shown_name: shown_name.into(),
            labels: (!spec.labels.is_empty()).then(|| spec.labels.clone().into()),
            spec: spec.clone(),
            upstream: Upstream::new(spec, config.limits.connect_timeout),
            retired: false,
            seen,
        }
    }

    pub fn engine(&self) -> EngineKind {
        self.seen.facts.read().as_ref().map_or(EngineKind::Generic, |facts| facts.engine)
    }

    /// A provider gets only the clients' headers that its API needs, or that the config names.
    pub fn headers_from<'a>(&self, client: &'a HeaderMap) -> Cow<'a, HeaderMap> {
        match self.engine() {
            EngineKind::Hosted => {
                Cow::Owned(headers::for_provider(client, &self.spec.forward_headers))
            }
            _ => Cow::Borrowed(client),
        }
    }

    /// The text of its own failures may name the operator's account and machines, or quote another
    /// tenant's prompt.
    pub fn keeps_errors_private(&self, has_tenants: bool) -> bool {
        has_tenants || self.engine() == EngineKind::Hosted
    }

    /// Configured or discovered.
    pub fn slots(&self) -> Option<u32> {
        self.spec.slots.or_else(|| self.seen.facts.read().as_ref()?.slots)
    }

    /// For one record, which takes the preemptions so far.
    pub fn take_state(&self, context: Option<u32>) -> EngineState {
        let slots = self.slots();
        let (facts, load) = (self.seen.facts.read(), *self.seen.load.lock());
        let preemptions = load.and_then(|load| load.preemptions);
        EngineState {
            slots,
            kv_tokens: self.spec.kv_tokens.or(facts.as_ref().and_then(|facts| facts.kv_tokens)),
            context,
            kv_usage: load.and_then(|load| load.kv_usage),
            preemptions: preemptions.map(|_| self.seen.preemptions.swap(0, Ordering::Relaxed)),
        }
    }

    pub fn heed(&self, error: &EngineError) {
        if tailwise_engines::is_shared_pool_overflow(self.engine(), &error.message)
            && !self.seen.overflowed.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                backend = &*self.name,
                "its shared KV pool overflowed; keeping requests within it"
            );
            self.seen.resurvey.notify_one();
        }
    }

    pub fn prober(&self) -> Prober<'_> {
        Prober::of(&self.upstream)
    }
}

pub struct Prober<'a> {
    pub upstream: &'a Upstream,
    pub timeout: Duration,
}

impl<'a> Prober<'a> {
    pub fn of(upstream: &'a Upstream) -> Self {
        Self { upstream, timeout: PROBE_TIMEOUT }
    }

    /// Its facts, if it is ready.
    pub async fn meet(&self, configured: Option<EngineKind>) -> Result<Facts, ProbeError> {
        let facts = tailwise_engines::survey(self, configured).await?;
        check_health(self, facts.engine).await.map(|()| facts)
    }
}

impl Fetch for Prober<'_> {
    async fn fetch(&self, path: &str, json: Option<Bytes>) -> Result<Page, ProbeError> {
        let method = if json.is_some() { Method::POST } else { Method::GET };
        let headers: HeaderMap = json.iter().map(|_| (CONTENT_TYPE, headers::JSON)).collect();
        let fetch = async {
            let sent = self.upstream.send(method, path, &headers, json.into_iter().collect()).await;
            let response = sent.map_err(|error| match error {
                SendError::ConnectTimeout(_) => ProbeError::Timeout(path.into()),
                error @ SendError::Exhausted(_) => ProbeError::NotAsked(error.to_string()),
                error => ProbeError::Unreachable(error.to_string()),
            })?;
            let status = response.status().as_u16();
            let body = response.into_body().read_whole(MAX_PAGE_BYTES).await;
            Ok(Page { status, body: body.map_err(|_| ProbeError::Unexpected(path.into()))? })
        };
        tokio::time::timeout(self.timeout, fetch)
            .await
            .unwrap_or_else(|_| Err(ProbeError::Timeout(path.into())))
    }
}
