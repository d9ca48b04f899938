//! The admin API's changes to tenants and their keys.

use std::sync::Arc;

use serde_json::{Map, Value};
use tailwise_config::{Config, KeyHash, new_key};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::Row;

use super::{Reloader, Sources, failed, uninterrupted};
use crate::tenants::{Key, NewKey, Registry, now};

impl Reloader {
    /// `settings` has the keys of a `[tenants.NAME]` table, without `keys`.
    pub async fn put_tenant(
        self: &Arc<Self>,
        name: String,
        settings: Map<String, Value>,
    ) -> Result<(), ApiError> {
        let this = self.clone();
        uninterrupted(async move {
            let mut sources = this.begin_change().await?;
            this.check_not_in_file(&name)?;
            sources.base.check_added_tenant(&name, &settings).map_err(invalid)?;
            this.registry().change(move |directory| directory.put_tenant(&name, settings)).await?;
            this.apply_tenants(&mut sources).await
        })
        .await
    }

    /// Its keys end at once, even while a slow reload keeps the new snapshot waiting.
    pub async fn remove_tenant(self: &Arc<Self>, name: String) -> Result<(), ApiError> {
        // Where the file and another replica have both made it, this is what ends the clash.
        if self.registry().directory.settings(&name).is_none() {
            self.check_not_in_file(&name)?;
        }
        self.registry().change(move |directory| directory.remove_tenant(&name)).await?;
        self.catch_up_with_tenants().await
    }

    /// Returns the key itself too, which is kept nowhere. `json` may be empty.
    pub async fn add_key(&self, tenant: String, json: &[u8]) -> Result<(Key, String), ApiError> {
        self.check_not_in_file(&tenant)?;
        let asked = match json.trim_ascii() {
            [] => NewKey::default(),
            json => serde_json::from_slice(json).map_err(|error| invalid(error.to_string()))?,
        };
        let secret = new_key().map_err(failed)?;
        let (hash, registry) = (KeyHash::of(secret.as_bytes()), self.registry());
        match registry
            .change(move |directory| directory.add_key(&tenant, hash, asked, now()))
            .await?
        {
            Row::Key(row) => Ok((Key::of(&row, now()), secret)),
            _ => Err(ErrorCode::Internal.because("no key was made")),
        }
    }

    pub async fn revoke_key(&self, tenant: String, id: String) -> Result<(), ApiError> {
        self.check_not_in_file(&tenant)?;
        self.registry().change(move |directory| directory.revoke_key(&tenant, &id, now())).await?;
        // An older process that still has connections open closes them.
        self.overlap.announce_change();
        Ok(())
    }

    /// A page of a tenant's keys, by id. `None` if there is no such tenant.
    pub fn keys(&self, tenant: &str, after: Option<&str>, limit: usize) -> Option<Vec<Key>> {
        self.snapshot().tenants.named(tenant)?;
        Some(self.registry().directory.keys(tenant, after, limit, now()))
    }

    /// False while a change would not reach the other replicas.
    pub fn is_replicated(&self) -> bool {
        self.registry().is_replicated()
    }

    /// Fails if a gateway would refuse this file for the tenants in its data folder. Blocks on the
    /// disk. A folder that cannot be read passes, as it may belong to the gateway's own user.
    pub fn check_against_stored_tenants(file: &Config) -> Result<(), String> {
        Registry::open(&file.data_dir, None).map_or(Ok(()), |stored| check_clashes(&stored, file))
    }

    /// Puts in force the tenants that other replicas, or gateways on the same folder, have changed.
    pub(in crate::control) async fn watch_tenants(self: Arc<Self>) {
        let mut version = self.registry().tenants_version.subscribe();
        while self.catch_up_with_tenants().await.is_ok() && version.changed().await.is_ok() {}
    }

    /// For a gateway that has heard from its replicas, and is about to serve.
    pub(in crate::control) async fn start_with_tenants(self: &Arc<Self>) -> Result<(), String> {
        check_clashes(self.registry(), &self.sources.lock().await.base)?;
        self.catch_up_with_tenants().await.map_err(|error| error.message)
    }

    async fn catch_up_with_tenants(self: &Arc<Self>) -> Result<(), ApiError> {
        let this = self.clone();
        uninterrupted(async move { this.apply_tenants(&mut *this.begin_change().await?).await })
            .await
    }

    async fn apply_tenants(self: &Arc<Self>, sources: &mut Sources) -> Result<(), ApiError> {
        if sources.tenants_version == *self.registry().tenants_version.borrow() {
            return Ok(());
        }
        self.put_in_force(sources).await.map_err(failed)
    }

    fn check_not_in_file(&self, name: &str) -> Result<(), ApiError> {
        if self.snapshot().tenants.named(name).is_some_and(|tenant| !tenant.spec.is_added) {
            return Err(invalid(format!(
                "the config file defines the tenant {name:?}; change it and its keys there"
            )));
        }
        Ok(())
    }

    pub(super) fn registry(&self) -> &Arc<Registry> {
        &self.applier.proxy.registry
    }
}

/// Refuses a file that defines a tenant which was made at run time.
pub(super) fn check_clashes(registry: &Registry, file: &Config) -> Result<(), String> {
    match file.tenants.iter().find(|tenant| registry.directory.settings(&tenant.name).is_some()) {
        None => Ok(()),
        Some(tenant) => Err(format!(
            "the tenant {:?} was made through the admin API, and the config file defines it too; \
             take it out of the file, at least until `tailwise tenant remove` has removed the other",
            tenant.name
        )),
    }
}

fn invalid(message: String) -> ApiError {
    ErrorCode::InvalidRequest.because(message)
}
