//! The tokenizers in use. Models that name the same one share it, and its cache of counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use tailwise_config::{Config, TokenizerSource};
use tailwise_prompt::{Hub, LoadError, Tokenizer};

use super::served_models::NamedModel;

#[derive(Clone)]
pub(crate) struct Tokenizers(Arc<Shared>);

struct Shared {
    hub: Hub,
    loaded: Mutex<HashMap<TokenizerSource, Arc<Tokenizer>>>,
    any_loaded: AtomicBool,
    /// What dropped tokenizers had tokenized, so that the total never falls.
    bytes_of_dropped: AtomicU64,
}

impl Tokenizers {
    pub fn new(config: &Config) -> Self {
        Self(Arc::new(Shared {
            hub: Hub::from_env(config.data_dir.join("tokenizers")),
            loaded: Mutex::default(),
            any_loaded: AtomicBool::new(false),
            bytes_of_dropped: AtomicU64::new(0),
        }))
    }

    pub async fn load_configured(&self, config: &Config) -> Result<(), LoadError> {
        let routings = config.models.iter().map(|model| &model.routing).chain([&config.routing]);
        for source in routings.filter_map(|routing| routing.tokenizer.as_ref()) {
            self.load(source).await?;
        }
        Ok(())
    }

    /// Drops those that no model has, except the default for models that are yet to be discovered.
    pub fn drop_unused(&self, default: Option<&TokenizerSource>) {
        self.0.loaded.lock().retain(|source, tokenizer| {
            let is_used = Arc::strong_count(tokenizer) > 1 || Some(source) == default;
            if !is_used {
                self.0.bytes_of_dropped.fetch_add(tokenizer.tokenized_bytes(), Ordering::Relaxed);
            }
            is_used
        });
    }

    pub fn get(&self, source: &TokenizerSource) -> Option<Arc<Tokenizer>> {
        self.0.loaded.lock().get(source).cloned()
    }

    pub fn any_loaded(&self) -> bool {
        self.0.any_loaded.load(Ordering::Relaxed)
    }

    pub fn tokenized_bytes(&self) -> u64 {
        let loaded = self.0.loaded.lock();
        let bytes: u64 = loaded.values().map(|tokenizer| tokenizer.tokenized_bytes()).sum();
        bytes + self.0.bytes_of_dropped.load(Ordering::Relaxed)
    }

    /// The tokenizer of the backend's own model, if it is on this machine. Nothing is downloaded.
    pub fn find_local(&self, served: &NamedModel) -> Option<TokenizerSource> {
        let mut names = served.origin.as_deref().into_iter().chain([&*served.deployment.model]);
        names.find_map(|name| self.0.hub.find(name)).map(TokenizerSource::Path)
    }

    pub async fn load(&self, source: &TokenizerSource) -> Result<Arc<Tokenizer>, LoadError> {
        if let Some(tokenizer) = self.get(source) {
            return Ok(tokenizer);
        }
        let (shared, owned) = (self.0.clone(), source.clone());
        let loading = tokio::task::spawn_blocking(move || match &owned {
            TokenizerSource::Path(path) => Tokenizer::load(path),
            TokenizerSource::Hub(id) => shared.hub.load(id),
        });
        let crashed = |error: tokio::task::JoinError| LoadError::Invalid {
            path: source.to_string().into(),
            reason: error.to_string(),
        };
        let tokenizer = Arc::new(loading.await.map_err(crashed)??);
        self.0.any_loaded.store(true, Ordering::Relaxed);
        Ok(self.0.loaded.lock().entry(source.clone()).or_insert(tokenizer).clone())
    }
}
