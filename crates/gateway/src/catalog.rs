//! The public model names, and the pool behind each.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock};
use tailwise_config::{Config, Routing};
use tailwise_core::Slo;
use tailwise_engines::ModelFacts;
use tailwise_prompt::Tokenizer;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::{BackendId, Capacity, Context, PoolId, Rules};

use crate::Gateway;
use crate::dispatcher::Dispatcher;
use crate::offers::NamedOffer;
use crate::tokenizers::Tokenizers;

const MAX_NAMES_IN_ERROR: usize = 10;
const MAX_QUOTED_CHARS: usize = 100;

pub(crate) struct Route {
    pub name: Arc<str>,
    pub pool: PoolId,
    pub slo: Slo,
    pub tokenizer: OnceLock<Arc<Tokenizer>>,
    /// In seconds since 1970.
    pub created: u64,
    configured: bool,
    /// The context on each backend that offers it, by index.
    contexts: Mutex<BTreeMap<usize, Context>>,
}

impl Route {
    fn new(
        name: &str,
        routing: &Routing,
        configured: bool,
        dispatcher: &Dispatcher,
        tokenizers: &Tokenizers,
    ) -> Arc<Self> {
        let tokenizer = routing.tokenizer.as_ref().and_then(|source| tokenizers.get(source));
        let rules =
            Rules { policy: routing.policy, slo: routing.slo, on_overload: routing.on_overload };
        Arc::new(Self {
            name: name.into(),
            pool: dispatcher.with(|scheduler, _| scheduler.add_pool(rules)),
            slo: routing.slo,
            tokenizer: tokenizer.map_or_else(OnceLock::new, OnceLock::from),
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
            configured,
            contexts: Mutex::default(),
        })
    }

    /// The longest that any backend is known to have.
    pub fn context(&self) -> Option<u32> {
        self.contexts.lock().values().filter_map(|context| context.known()).max()
    }

    fn is_listed(&self) -> bool {
        self.configured || !self.contexts.lock().is_empty()
    }
}

/// A route is never removed, so `limits.max_models` also bounds the metrics' labels.
pub(crate) struct Catalog(RwLock<BTreeMap<String, Arc<Route>>>);

impl Catalog {
    pub fn new(config: &Config, dispatcher: &Dispatcher, tokenizers: &Tokenizers) -> Self {
        let routes = config.models.iter().map(|model| {
            (
                model.name.clone(),
                Route::new(&model.name, &model.routing, true, dispatcher, tokenizers),
            )
        });
        Self(RwLock::new(routes.collect()))
    }

    pub fn find(&self, name: &str) -> Option<Arc<Route>> {
        let routes = self.0.read();
        let route = routes.get(name).or_else(|| routes.get(ModelFacts::plain(name)));
        let route = route.or_else(|| routes.get(&format!("{name}:latest")))?;
        route.is_listed().then(|| route.clone())
    }

    pub fn listed(&self) -> Vec<Arc<Route>> {
        self.0.read().values().filter(|route| route.is_listed()).cloned().collect()
    }

    pub fn not_found(&self, name: &str) -> ApiError {
        let listed = self.listed();
        let names: Vec<_> =
            listed.iter().take(MAX_NAMES_IN_ERROR).map(|route| &*route.name).collect();
        let name: String = name.chars().take(MAX_QUOTED_CHARS).collect();
        let more = if listed.len() > names.len() { ", and more at /v1/models" } else { "" };
        ErrorCode::ModelNotFound.because(format!(
            "the model {name:?} is not served; use one of: {}{more}",
            names.join(", ")
        ))
    }

    /// Replaces what a backend offers. Returns each offer with its route.
    pub fn publish(
        gateway: &Gateway,
        backend: BackendId,
        capacity: Capacity,
        offers: Vec<NamedOffer>,
    ) -> Vec<(Arc<Route>, NamedOffer)> {
        let Gateway { config, dispatcher, tokenizers, catalog, .. } = gateway;
        let mut routes = catalog.0.write();
        for route in routes.values() {
            route.contexts.lock().remove(&backend.0);
        }
        let (mut published, mut left_out) = (Vec::new(), 0);
        for named in offers {
            if !routes.contains_key(&named.public_name)
                && routes.len() >= config.limits.max_models as usize
            {
                left_out += 1;
                continue;
            }
            let new =
                || Route::new(&named.public_name, &config.routing, false, dispatcher, tokenizers);
            let route = routes.entry(named.public_name.clone()).or_insert_with(new);
            route.contexts.lock().insert(backend.0, named.offer.context);
            published.push((route.clone(), named));
        }
        let offers =
            published.iter().map(|(route, named)| (route.pool, named.offer.clone())).collect();
        dispatcher.with(|scheduler, now| scheduler.describe(now, backend, capacity, offers));
        if left_out > 0 {
            let backend = &*gateway.backend(backend).name;
            tracing::warn!(
                backend,
                left_out,
                "some of its models are not served; raise limits.max_models"
            );
        }
        published
    }
}
