//! The operator's changes over the config file: backends that were added, removed or drained.
//! Each is in the state before it is acknowledged, and is read back at the next start.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};
use tailwise_config::{Auth, Config, Edits};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::Error;
use tailwise_store::state::{AddedBackend, Drain, Entry, KeysRequired, RemovedBackend, State};

use super::ConfigFile;
use crate::snapshot::Snapshot;

const API: &str = "api";

/// Every method but the getters blocks on the disk.
#[derive(Clone)]
pub(super) struct SavedEdits {
    state: State,
    /// Tells this gateway's config from those of others that share the folder.
    config: String,
    pub edits: Edits,
    /// By what a backend is known by: its URL, or for one rank of a server, its key.
    pub drains: BTreeSet<String>,
    keys_were_required: bool,
}

impl SavedEdits {
    pub fn load(state: State, base: &Config, file: Option<&ConfigFile>) -> Result<Self, Error> {
        let config = match file {
            Some(file) => std::path::absolute(&file.path).unwrap_or_default().display().to_string(),
            None => {
                base.backends.iter().map(|spec| spec.url.to_string()).collect::<Vec<_>>().join(" ")
            }
        };
        let (added, removed) = (state.all::<AddedBackend>()?, state.all::<RemovedBackend>()?);
        let mut saved = Self {
            drains: state.all::<Drain>()?.into_keys().collect(),
            keys_were_required: state.get::<KeysRequired>(API)?.is_some(),
            edits: Edits::default(),
            config,
            state,
        };
        removed.keys().for_each(|name| saved.edits.remove(name));
        for (name, backend) in &added {
            if let Err(cause) = saved.restore(name, backend) {
                tracing::error!(backend = name, cause, "cannot restore it; add it again");
            }
        }
        saved.rebase(base);
        for backend in added.keys().filter(|name| saved.edits.has_added(name)) {
            tracing::info!(backend, "still added through the admin API");
        }
        for backend in saved.edits.removed().filter(|name| !saved.edits.has_added(name)) {
            tracing::info!(backend, "still removed through the admin API");
        }
        Ok(saved)
    }

    /// An API that has asked for keys does not open just because its last tenant is gone.
    pub fn guard_api(&mut self, config: &mut Config, has_added_tenants: bool) {
        if self.keys_were_required && config.require_keys_unless_stated() && !has_added_tenants {
            tracing::error!(
                "this data folder has had tenants and the config has none, so the API refuses \
                 everyone; add a tenant or, to open it, set auth = \"none\" or pass --auth none"
            );
        } else if config.auth == Auth::Keys {
            self.keys_were_required = true;
            if let Err(error) = self.state.set(API, Some(KeysRequired {})) {
                tracing::error!(%error, "a restart without tenants would open the API");
            }
        }
    }

    pub fn add(&mut self, base: &Config, name: &str, json: &[u8]) -> Result<(), ApiError> {
        let invalid = |cause: String| ErrorCode::InvalidRequest.because(cause);
        let mut settings: Map<String, Value> = serde_json::from_slice(json).map_err(|_| {
            invalid("send a JSON object, such as {\"url\": \"http://gpu1:8000\"}".into())
        })?;
        self.edits.add(base, name, settings.clone()).map_err(invalid)?;
        // A URL's query may hold a key too.
        let has_query =
            settings.get("url").and_then(Value::as_str).is_some_and(|url| url.contains('?'));
        let mut secrets = BTreeMap::new();
        for key in ["api_key"].into_iter().chain(has_query.then_some("url")) {
            if let Some(Value::String(secret)) = settings.remove(key) {
                secrets.insert(key.into(), self.state.seal(&secret).map_err(unsaved)?);
            }
        }
        let added = AddedBackend { config: self.config.clone(), settings, secrets };
        self.state.set(name, Some(added)).map_err(unsaved)
    }

    pub fn remove(&mut self, name: &str) -> Result<(), ApiError> {
        let saved = if self.edits.has_added(name) {
            self.state.set::<AddedBackend>(name, None)
        } else {
            self.state.set(name, Some(RemovedBackend { config: self.config.clone() }))
        };
        self.edits.remove(name);
        saved.map_err(unsaved)
    }

    /// Replaces the drains of the server at `url` and of its ranks. It takes effect even if it
    /// cannot be saved: an engine must be drainable on a full disk.
    pub fn set_drains(&mut self, url: &str, keys: &[String]) -> Result<(), Error> {
        let mut before = self.take_drains(url);
        // Another gateway on this folder may have saved it.
        before.insert(url.to_owned());
        self.drains.extend(keys.iter().cloned());
        for key in keys {
            self.state.set(key, Some(Drain { config: self.config.clone() }))?;
        }
        let mut ended = before.iter().filter(|key| !keys.contains(key));
        ended.try_for_each(|key| self.state.set::<Drain>(key, None))
    }

    /// Ends the edits that a new file has caught up with.
    pub fn rebase(&mut self, base: &Config) {
        let ended = self.edits.rebase(base);
        for name in &ended.added {
            self.end(name, |added: &AddedBackend| &added.config);
        }
        for name in &ended.removed {
            self.end(name, |removed: &RemovedBackend| &removed.config);
        }
    }

    /// A drain ends when its backend leaves, as another server may get the same address.
    pub fn end_drains(&mut self, old: &Snapshot, new: &Config) {
        for backend in old.servers() {
            if !self.drains.is_empty()
                && new.backends.iter().all(|spec| spec.url != backend.spec.url)
            {
                for key in self.take_drains(&backend.spec.url.to_string()) {
                    self.end(&key, |drain: &Drain| &drain.config);
                }
            }
        }
    }

    fn take_drains(&mut self, url: &str) -> BTreeSet<String> {
        self.drains.extract_if(.., |key| key.split('#').next() == Some(url)).collect()
    }

    fn restore(&mut self, name: &str, added: &AddedBackend) -> Result<(), String> {
        let mut settings = added.settings.clone();
        for (key, sealed) in &added.secrets {
            let secret = self.state.unseal(sealed).map_err(|error| format!("{key}: {error}"))?;
            settings.insert(key.clone(), secret.into());
        }
        self.edits.restore(name, settings)
    }

    /// Deletes a stored edit, unless it was made to another gateway's config, which may still need it.
    fn end<T: Entry>(&self, backend: &str, config_of: impl Fn(&T) -> &String) {
        match self.state.update(backend, |edit| edit.filter(|edit| *config_of(edit) != self.config))
        {
            Ok(Some(_)) => {}
            Ok(None) => tracing::info!(backend, edit = T::KIND, "this edit no longer applies"),
            Err(error) => tracing::error!(backend, %error, "a restart may bring back an edit"),
        }
    }
}

fn unsaved(error: Error) -> ApiError {
    ErrorCode::Overloaded.because(format!("nothing was changed, as it cannot be saved: {error}"))
}
