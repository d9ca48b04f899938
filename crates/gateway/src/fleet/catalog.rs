//! The public model names and their aliases.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{RwLock, RwLockWriteGuard};
use tailwise_config::Alias;
use tailwise_engines::ModelFacts;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_router::{FleetUpdate, Router};
use tailwise_scheduler::Capacity;

use super::served_models::{self, NamedModel};
use super::{Arms, Route, Tokenizers};
use crate::snapshot::{Backend, Snapshot};
use crate::tenants::Caller;

/// Each backend may add this many names even when others have used up `limits.max_models`.
const RESERVED_MODELS: usize = 32;
const MAX_NAMES_IN_ERROR: usize = 10;
const MAX_QUOTED_CHARS: usize = 100;

/// A route is never removed, so `limits.max_models` also bounds the metrics' labels.
#[derive(Default)]
pub(crate) struct Catalog(RwLock<Routes>);

#[derive(Default)]
pub(super) struct Routes {
    by_name: BTreeMap<String, Arc<Route>>,
    /// Each with its model's name, in order of precedence.
    aliases: Vec<(Alias, String)>,
    /// How many names each backend has been the first to list, by its id.
    introduced: BTreeMap<usize, usize>,
}

/// One backend's models, each with its route.
pub(super) type Published = Vec<(Arc<Route>, NamedModel)>;

impl Catalog {
    /// Take it before the router's lock.
    pub(super) fn edit(&self) -> RwLockWriteGuard<'_, Routes> {
        self.0.write()
    }

    pub fn find(&self, name: &str) -> Option<Arc<Route>> {
        let Routes { by_name, aliases, .. } = &*self.0.read();
        let route = by_name.get(name).or_else(|| by_name.get(ModelFacts::plain(name)));
        let route = route.or_else(|| by_name.get(&format!("{name}:latest")));
        let by_alias = || by_name.get(&aliases.iter().find(|(alias, _)| alias.matches(name))?.1);
        route.filter(|route| route.is_listed()).or_else(by_alias).cloned()
    }

    /// `running` tells which of an experiment's arms get traffic. No reload can come between that
    /// and the change.
    pub fn close_stopped_arms(&self, router: &Router, running: impl Fn(&Arms) -> Vec<bool>) {
        for route in self.0.read().by_name.values() {
            route.close_stopped_arms(router, &running);
        }
    }

    pub fn listed(&self) -> Vec<Arc<Route>> {
        self.0.read().by_name.values().filter(|route| route.is_listed()).cloned().collect()
    }

    pub fn listed_for(&self, caller: &Caller) -> Vec<Arc<Route>> {
        let mut listed = self.listed();
        listed.retain(|route| caller.may_use(&route.name));
        listed
    }

    /// `code` is `Forbidden` or `ModelNotFound`. It names only models that the caller may use.
    pub fn refuse(&self, code: ErrorCode, name: &str, caller: &Caller) -> ApiError {
        let listed = self.listed_for(caller);
        let names: Vec<_> =
            listed.iter().take(MAX_NAMES_IN_ERROR).map(|route| &*route.name).collect();
        let name: String = name.chars().take(MAX_QUOTED_CHARS).collect();
        let more = if listed.len() > names.len() { ", and more at /v1/models" } else { "" };
        let hint = format!("use one of: {}{more}", names.join(", "));
        match code {
            ErrorCode::Forbidden => code.because(format!("this key may not use {name:?}; {hint}")),
            _ => code.because(format!("the model {name:?} is not served; {hint}")),
        }
    }
}

impl Routes {
    /// Remakes every route for a new config. Each backend must then be published again.
    pub fn configure(
        &mut self,
        snapshot: &Snapshot,
        update: &mut FleetUpdate<'_>,
        tokenizers: &Tokenizers,
    ) {
        let configured = snapshot.config.models.iter().map(|model| &model.name);
        let names: BTreeSet<_> = self.by_name.keys().chain(configured).cloned().collect();
        for name in names {
            let before = self.by_name.get(&name).map(Arc::as_ref);
            let route = Route::new(&name, snapshot, before, update, tokenizers);
            self.by_name.insert(name, route);
        }
        self.aliases.clear();
        for model in &snapshot.config.models {
            self.aliases
                .extend(model.aliases.iter().map(|alias| (alias.clone(), model.name.clone())));
        }
        self.aliases.sort_by_key(|(alias, _)| alias.precedence());
    }

    /// Replaces the models that a backend serves, by its facts.
    pub fn publish(
        &mut self,
        snapshot: &Snapshot,
        backend: &Backend,
        update: &mut FleetUpdate<'_>,
        tokenizers: &Tokenizers,
    ) -> Published {
        for route in self.by_name.values() {
            route.remove_member(backend);
        }
        let (config, spec) = (&snapshot.config, &backend.spec);
        let facts = backend.server.facts.read().clone().filter(|_| !backend.retired);
        let (mut published, mut left_out) = (Vec::new(), 0);
        let most = config.limits.max_models as usize;
        let introduced = self.introduced.entry(backend.id.0).or_default();
        for served in facts.iter().flat_map(|facts| served_models::of(config, spec, facts)) {
            let name = &served.public_name;
            let is_full = self.by_name.len() >= most && *introduced >= RESERVED_MODELS.min(most);
            let is_new = !self.by_name.contains_key(name);
            if is_new && is_full {
                left_out += 1;
                continue;
            }
            *introduced += usize::from(is_new);
            let new = || Route::new(name, snapshot, None, update, tokenizers);
            let route = self.by_name.entry(name.clone()).or_insert_with(new);
            route.add_member(backend, served.deployment.context);
            published.push((route.clone(), served));
        }
        let capacity =
            facts.map_or(Capacity::default(), |facts| served_models::capacity(spec, &facts));
        let models = published
            .iter()
            .map(|(route, served)| (route.pool_of(backend), served.deployment.clone()));
        update.describe(backend.id, capacity, models.collect());
        if left_out > 0 {
            let backend = &*backend.name;
            tracing::warn!(
                backend,
                left_out,
                "some of its models are not served; raise limits.max_models"
            );
        }
        published
    }
}
