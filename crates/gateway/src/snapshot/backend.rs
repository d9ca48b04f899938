//! One backend: how to reach it, and what its server has said of itself.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use http::HeaderValue;
use parking_lot::{Mutex, RwLock};
use tailwise_config::{BackendUrl, Config};
use tailwise_core::{EngineKind, EngineState, Labels};
use tailwise_diagnosis::Finding;
use tailwise_engines::client::{Client, Prober};
use tailwise_engines::{Facts, Load, is_shared_pool_overflow};
use tailwise_protocol::EngineError;
use tailwise_scheduler::BackendId;
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;

use super::Rank;
use super::condition::Condition;
use super::residency::Residency;

/// As one config has it.
#[derive(Clone)]
pub(crate) struct Backend {
    pub id: BackendId,
    /// A hash of its [key](Self::key), which is the same in every config and on every replica.
    pub identity: u64,
    /// A hash of its URL alone, which the ranks of a server have in common.
    pub server_identity: u64,
    pub rank: Option<Rank>,
    pub name: Arc<str>,
    /// What clients are told. A discovered backend's own name is its address, which tenants could
    /// call to get past their limits.
    pub shown_name: Arc<str>,
    pub name_header: HeaderValue,
    pub labels: Option<Arc<Labels>>,
    pub spec: tailwise_config::Backend,
    pub client: Client,
    /// It has been removed, and only finishes what it has.
    pub retired: bool,
    pub server: Arc<Server>,
}

/// What is known of the server at a URL, or of one of its ranks. It outlives a config.
#[derive(Default)]
pub(crate) struct Server {
    /// `None` until it has first answered.
    pub facts: RwLock<Option<Facts>>,
    pub load: Mutex<Option<Load>>,
    /// Those that the engine has reported and no record has yet.
    pub preemptions: AtomicU32,
    /// What is wrong with it, as of the last diagnosis.
    pub findings: Mutex<Vec<Finding>>,
    /// Traffic has shown that its slots share one KV pool.
    pub has_overflowed: AtomicBool,
    /// Each model's context, as read just after the gateway had the model loaded.
    pub verified_contexts: Mutex<HashMap<String, Option<u32>>>,
    /// The first model of a server that answers to any name. Names were mapped to that one.
    pub first_model: OnceLock<String>,
    /// Asks for its facts to be read again, because traffic suggests that they are out of date.
    /// The ranks of a server share it.
    pub refresh_facts: Arc<Notify>,
    /// Held while its facts are read, so that old ones cannot overwrite newer ones.
    pub reading_facts: tokio::sync::Mutex<()>,
    /// It is down, and not by a single failed probe.
    pub stays_down: AtomicBool,
    /// When it was seen to have been drained or removed.
    draining_since: Mutex<Option<Instant>>,
    /// Notified after each probe. Start-up waits for the first.
    pub probed: Notify,
    pub condition: Condition,
    pub residency: Arc<Residency>,
}

impl Server {
    /// For another backend at the same address.
    pub fn beside(other: &Self) -> Self {
        let (refresh_facts, residency) = (other.refresh_facts.clone(), other.residency.clone());
        Self { refresh_facts, residency, ..Self::default() }
    }

    pub fn set_draining(&self, is_draining: bool) {
        let mut since = self.draining_since.lock();
        *since = is_draining.then(|| since.unwrap_or_else(Instant::now));
    }

    pub fn has_drained_for(&self, time: Duration) -> bool {
        self.draining_since.lock().is_some_and(|since| since.elapsed() >= time)
    }

    pub fn context_of(&self, model: &str) -> Option<u32> {
        self.facts.read().as_ref()?.model(model)?.context
    }

    pub fn is_context_verified(&self, model: &str) -> bool {
        let context = self.context_of(model);
        self.verified_contexts.lock().get(model) == Some(&context)
    }
}

impl Backend {
    pub fn new(
        id: BackendId,
        whole: &tailwise_config::Backend,
        rank: Option<Rank>,
        config: &Config,
        server: Arc<Server>,
    ) -> Self {
        let spec = rank.as_ref().map_or_else(|| whole.clone(), Rank::spec);
        let index = rank.as_ref().map(|rank| rank.index);
        let mut client = Client::new(&spec, config.limits.connect_timeout);
        index.into_iter().for_each(|index| client.pin_to_rank(index));
        let shown_name = match &whole.group {
            Some(group) if !config.tenants.is_empty() => format!("{group}/{}", id.0),
            _ => spec.name.clone(),
        };
        Self {
            id,
            identity: Self::identity_of(&spec.url, index),
            server_identity: Self::identity_of(&spec.url, None),
            rank,
            name: spec.name.as_str().into(),
            name_header: HeaderValue::from_str(&shown_name).unwrap_or(HeaderValue::from(id.0)),
            shown_name: shown_name.into(),
            labels: (!spec.labels.is_empty()).then(|| spec.labels.clone().into()),
            spec,
            client,
            retired: false,
            server,
        }
    }

    pub fn identity_of(url: &BackendUrl, rank: Option<u32>) -> u64 {
        xxh3_64(key_of(url, rank).as_bytes())
    }

    /// What it is known by under any name: its URL, with `#` and its rank if it is one.
    pub fn key(&self) -> String {
        key_of(&self.spec.url, self.rank_index())
    }

    /// The whole server, as the config has it.
    pub fn configured(&self) -> &tailwise_config::Backend {
        self.rank.as_ref().map_or(&self.spec, |rank| &rank.whole)
    }

    pub fn rank_index(&self) -> Option<u32> {
        self.rank.as_ref().map(|rank| rank.index)
    }

    /// How many backends its server is.
    pub fn ranks(&self) -> u32 {
        self.rank.as_ref().map_or(1, |rank| rank.count)
    }

    /// What is done once for a server, such as a probe, is done through its first rank.
    pub fn stands_for_server(&self) -> bool {
        self.rank_index().is_none_or(|index| index == 0)
    }

    /// With the slots and the KV memory of all ranks.
    pub fn server_facts(&self) -> Option<Facts> {
        let facts = self.server.facts.read().clone()?;
        Some(if self.rank.is_some() { facts.of_all_ranks() } else { facts })
    }

    /// Keeps its part of its server's facts, and returns whether that has changed.
    pub fn set_facts(&self, facts: Facts) -> bool {
        let own = if self.rank.is_some() { facts.of_one_rank() } else { facts };
        self.server.facts.write().replace(own.clone()) != Some(own)
    }

    pub fn is_hosted(&self) -> bool {
        self.spec.engine.unwrap_or(self.engine()) == EngineKind::Hosted
    }

    pub fn engine(&self) -> EngineKind {
        self.server.facts.read().as_ref().map_or(EngineKind::Generic, |facts| facts.engine)
    }

    /// What its server states of a model, by the server's name for it.
    pub fn state_of(&self, model: &str) -> EngineState {
        self.server.facts.read().as_ref().map(|facts| facts.state_of(model)).unwrap_or_default()
    }

    /// For one record, which takes the preemptions so far.
    pub fn take_state(&self, of_model: EngineState) -> EngineState {
        let (facts, load) = (self.server.facts.read(), *self.server.load.lock());
        let preemptions = load.and_then(|load| load.preemptions);
        EngineState {
            slots: self.spec.slots.or(facts.as_ref().and_then(|facts| facts.slots)),
            kv_tokens: self.spec.kv_tokens.or(facts.as_ref().and_then(|facts| facts.kv_tokens)),
            kv_usage: load.and_then(|load| load.kv_usage),
            preemptions: preemptions.map(|_| self.server.preemptions.swap(0, Ordering::Relaxed)),
            running: load.map(|load| load.running),
            ..of_model
        }
    }

    /// llama.cpp does not say whether its slots share a KV pool, but its error does when one fills.
    pub fn learn_from(&self, error: &EngineError) {
        if is_shared_pool_overflow(self.engine(), &error.message)
            && !self.server.has_overflowed.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                backend = &*self.name,
                "its shared KV pool overflowed; keeping requests within it"
            );
            self.server.refresh_facts.notify_one();
        }
    }

    pub fn prober(&self) -> Prober<'_> {
        Prober::new(&self.client)
    }
}

fn key_of(url: &BackendUrl, rank: Option<u32>) -> String {
    rank.map_or_else(|| url.to_string(), |index| format!("{url}#{index}"))
}
