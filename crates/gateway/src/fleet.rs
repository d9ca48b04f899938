//! The backends as they are now: their facts, their health, and the models that they serve.

mod arms;
mod catalog;
pub(crate) mod diagnosis;
mod learnt;
mod probe;
mod ranks;
mod route;
pub(crate) mod served_models;
mod sleep;
mod swapping;
mod tokenizers;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arc_swap::ArcSwap;
use tailwise_config::Config;
use tailwise_core::EngineKind;
use tailwise_engines::client::Prober;
use tailwise_engines::{Facts, ProbeError, load_model, probe_again};
use tailwise_router::{FleetUpdate, Router};
use tokio::sync::Notify;

use crate::snapshot::{Backend, Current, Snapshot, Tenants};
pub(crate) use arms::{Arms, CONTROL};
use catalog::{Catalog, Published};
use learnt::LearntFile;
pub(crate) use probe::Probes;
pub(crate) use route::Route;
pub(crate) use sleep::CANNOT_SLEEP;
pub(crate) use swapping::Loading;
pub(crate) use tokenizers::Tokenizers;

pub(crate) struct Fleet {
    pub current: Current,
    pub router: Arc<Router>,
    pub catalog: Catalog,
    pub tokenizers: Tokenizers,
    /// A server has reported another number of data-parallel ranks, or the config is new.
    pub ranks_changed: Notify,
    learnt: LearntFile,
}

impl Fleet {
    /// It has no backends until [`Self::replace_snapshot`].
    pub fn new(config: &Config, tokenizers: Tokenizers) -> Arc<Self> {
        let empty = Snapshot::new(config.clone(), Tenants::default(), Vec::new());
        Arc::new(Self {
            current: ArcSwap::from_pointee(empty).into(),
            router: Router::new(config),
            catalog: Catalog::default(),
            tokenizers,
            ranks_changed: Notify::new(),
            learnt: LearntFile::open(&config.data_dir),
        })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    /// Puts the snapshot that `build` makes in force, in one step for the router, the catalog and
    /// new requests alike. Its tokenizers must have been loaded.
    pub fn replace_snapshot(
        self: &Arc<Self>,
        build: impl FnOnce(&mut FleetUpdate<'_>) -> Snapshot,
    ) -> Arc<Snapshot> {
        // What a removed backend has taught is kept for its return.
        self.learnt.note(&self.snapshot(), &self.router);
        let mut routes = self.catalog.edit();
        let (snapshot, published) = self.router.apply(|update| {
            let snapshot = Arc::new(build(update));
            routes.configure(&snapshot, update, &self.tokenizers);
            let publish = |backend: &Arc<Backend>| {
                routes.publish(&snapshot, backend, update, &self.tokenizers)
            };
            let published: Vec<_> = snapshot.all_backends.iter().map(publish).collect();
            self.current.store(snapshot.clone());
            (snapshot, published)
        });
        drop(routes);
        for (backend, published) in snapshot.all_backends.iter().zip(published) {
            self.restore_models(backend, published);
        }
        self.tokenizers.drop_unused(snapshot.config.routing.tokenizer.as_ref());
        snapshot
    }

    /// Blocks on the disk.
    pub fn save_learnt(&self) {
        self.learnt.note(&self.snapshot(), &self.router);
        self.learnt.save();
    }

    /// Has Ollama load the model as a request would, and reads its context then.
    pub async fn verify_context(
        self: &Arc<Self>,
        backend: &Backend,
        prober: &Prober<'_>,
        model: &str,
        is_for_embeddings: bool,
    ) -> Result<(), ProbeError> {
        load_model(prober, model, is_for_embeddings).await?;
        backend.server.verified_contexts.lock().remove(model);
        self.read_facts(backend, false).await?;
        let context = backend.server.context_of(model);
        backend.server.verified_contexts.lock().insert(model.to_owned(), context);
        Ok(())
    }

    /// `has_restarted` means that nothing it said before can be relied on.
    async fn read_facts(
        self: &Arc<Self>,
        backend: &Backend,
        has_restarted: bool,
    ) -> Result<(), ProbeError> {
        let server = &backend.server;
        let _in_order = server.reading_facts.lock().await;
        let hosted = Some(backend.engine()).filter(|engine| *engine == EngineKind::Hosted);
        let configured = backend.spec.engine.or(hosted);
        let older = backend.server_facts().filter(|_| !has_restarted);
        let mut facts = probe_again(&backend.prober(), configured, older.as_ref()).await?;
        server.residency.check_wakeable(&facts)?;
        if has_restarted {
            server.has_overflowed.store(false, Ordering::Relaxed);
            server.verified_contexts.lock().clear();
        }
        forget_unverified_contexts(backend, &mut facts);
        facts.kv_overflow_is_fatal |= server.has_overflowed.load(Ordering::Relaxed);
        let replaced_model = replaced_model(backend, &facts);
        facts.answers_any_name &= replaced_model.is_none();
        if self.keep_facts(backend, &facts) {
            if let Some(was) = replaced_model {
                let backend = &*backend.name;
                tracing::warn!(
                    backend,
                    was,
                    "it has another model now, which is served only under its own name"
                );
            }
            self.publish_ranks(backend);
        }
        Ok(())
    }

    /// Passes a backend's facts on to the catalog and the router.
    fn publish(self: &Arc<Self>, backend: &Backend) {
        let mut routes = self.catalog.edit();
        // The config may have changed while the facts were read.
        let snapshot = self.snapshot();
        let backend = snapshot.backend(backend.id);
        let published = self
            .router
            .apply(|update| routes.publish(&snapshot, backend, update, &self.tokenizers));
        drop(routes);
        self.restore_models(backend, published);
    }

    /// Looks for what is known from elsewhere about a backend's models: speeds and tokenizers.
    fn restore_models(self: &Arc<Self>, backend: &Backend, mut published: Published) {
        for (route, served) in &published {
            self.learnt.restore(
                &self.router,
                backend,
                route.pool_of(backend),
                &served.deployment.model,
            );
        }
        published.retain(|(route, _)| route.tokenizer.get().is_none());
        tokio::spawn(self.clone().find_tokenizers(published));
    }

    /// Until one is loaded, the model's counts are estimates.
    async fn find_tokenizers(self: Arc<Self>, published: Published) {
        for (route, served) in published {
            let Some(source) = self.tokenizers.find_local(&served) else { continue };
            let model = &*route.name;
            match self.tokenizers.load(&source).await.map(|loaded| route.tokenizer.set(loaded)) {
                Ok(Ok(())) => tracing::info!(model, %source, "found a tokenizer"),
                Ok(Err(_)) => {}
                Err(error) => tracing::warn!(model, %error, "token counts stay estimates"),
            }
        }
    }
}

/// A context that differs from the verified one was set by another client of Ollama's, or is new.
/// Either way it counts as unknown until it has been verified again.
fn forget_unverified_contexts(backend: &Backend, facts: &mut Facts) {
    let mut verified = backend.server.verified_contexts.lock();
    verified.retain(|name, _| facts.model(name).is_some());
    for (name, context) in verified.iter().filter(|(_, context)| context.is_some()) {
        let changed = facts.model(name).filter(|model| model.context != *context);
        let Some(id) = changed.map(|model| model.id.clone()) else { continue };
        for model in facts.models.iter_mut().filter(|model| model.id == id) {
            model.context = None;
        }
    }
}

/// The model that a server which answers to any name had at first, if it has another now.
fn replaced_model<'a>(backend: &'a Backend, facts: &Facts) -> Option<&'a String> {
    let now = &facts.models.first().filter(|_| facts.answers_any_name)?.id;
    Some(backend.server.first_model.get_or_init(|| now.clone())).filter(|first| *first != now)
}
