//! Where new configs come from: the file, when it changes or on request; DNS; and the admin API's
//! edits.

mod tenants;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use tailwise_config::{Addresses, Config, Edits, Flags, Stamps};
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::state::{AuditLog, Change};
use tokio::task::spawn_blocking;

use super::admin_auth::AdminAuth;
use super::apply::Applier;
use super::edits::SavedEdits;
use super::upgrade::Overlap;
use super::{discovery, ranks};
use crate::snapshot::Snapshot;

/// A change is loaded once it has stood for a whole period, so that no half-written file is.
const WATCH_PERIOD: Duration = Duration::from_millis(500);
const DNS_PERIOD: Duration = Duration::from_secs(2);

/// The file that a config was loaded from.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    pub path: PathBuf,
    pub flags: Flags,
    pub stamps: Stamps,
}

pub struct Reloader {
    applier: Applier,
    admin_auth: AdminAuth,
    overlap: Arc<Overlap>,
    /// Held for the whole of a change, so that changes come one at a time.
    sources: tokio::sync::Mutex<Sources>,
    status: Mutex<ReloadStatus>,
    audit_log: AuditLog,
}

struct Sources {
    file: Option<ConfigFile>,
    /// The last good file, without the edits.
    base: Config,
    saved: SavedEdits,
    addresses: Addresses,
    /// That of the run-time tenants that are in force.
    tenants_version: u64,
    /// A newer process has taken over, and would not hear of a change here.
    is_replaced: bool,
}

/// No change is made while this exists.
pub(super) struct Paused<'a> {
    sources: tokio::sync::MutexGuard<'a, Sources>,
    has_refused_file: bool,
}

impl Paused<'_> {
    /// Refuses the changes that wait, and all later ones.
    pub fn end(&mut self) {
        self.sources.is_replaced = true;
    }

    /// Whether the file says something else than the config in force.
    pub async fn is_behind_file(&self) -> bool {
        let Some(ConfigFile { stamps, .. }) = self.sources.file.clone() else { return false };
        self.has_refused_file
            || spawn_blocking(move || stamps.renewed() != stamps).await.unwrap_or(true)
    }
}

pub(super) struct ReloadStatus {
    pub path: Option<PathBuf>,
    /// Counts the configs that have been in force.
    pub generation: u64,
    pub applied_at: SystemTime,
    /// Why the file is not the config in force.
    pub error: Option<String>,
    pub edits: Edits,
}

impl Reloader {
    /// The trigger of a change that is in the audit log as a request.
    pub const BY_ADMIN_API: &str = "the admin API";

    /// For a gateway that has these sources in force.
    pub(super) fn new(
        applier: Applier,
        admin_auth: AdminAuth,
        overlap: Arc<Overlap>,
        base: Config,
        file: Option<ConfigFile>,
        saved: SavedEdits,
        addresses: Addresses,
    ) -> Arc<Self> {
        let tenants_version = *applier.proxy.registry.tenants_version.borrow();
        let audit_log = AuditLog::at(&base.data_dir);
        let (path, edits) = (file.as_ref().map(|file| file.path.clone()), saved.edits.clone());
        let status =
            ReloadStatus { path, generation: 1, applied_at: SystemTime::now(), error: None, edits };
        let sources = Sources { file, base, saved, addresses, tenants_version, is_replaced: false };
        Arc::new(Self {
            applier,
            admin_auth,
            overlap,
            sources: sources.into(),
            status: status.into(),
            audit_log,
        })
    }

    /// Loads the file again. On an error, which is also logged, the running config stays.
    pub async fn reload(self: &Arc<Self>, trigger: &'static str) -> Result<(), ApiError> {
        let this = self.clone();
        uninterrupted(async move {
            let mut sources = this.begin_change().await?;
            let result = this.load_file(&mut sources).await;
            this.applier.proxy.telemetry.metrics().reloaded(result.is_ok());
            this.applier.proxy.telemetry.events.reloaded(trigger, &result);
            this.status().error = result.clone().err().filter(|_| sources.file.is_some());
            match &result {
                Ok(()) => tracing::info!(trigger, "config reloaded"),
                Err(cause) => {
                    tracing::error!(trigger, %cause, "cannot reload; the old config stays")
                }
            }
            if result.is_ok() {
                this.audit("reload", trigger).await;
            }
            result.map_err(|cause| ErrorCode::InvalidRequest.because(cause))
        })
        .await
    }

    /// `json` is the table that [`Edits::add`] takes.
    pub async fn add_backend(
        self: &Arc<Self>,
        name: String,
        json: Vec<u8>,
    ) -> Result<(), ApiError> {
        self.edit(move |edits, base| {
            edits.add(base, &name, &json)?;
            tracing::info!(backend = name, "backend added through the admin API");
            Ok(())
        })
        .await
    }

    pub async fn remove_backend(self: &Arc<Self>, name: String) -> Result<(), ApiError> {
        let named = self.snapshot().backends_called(&name);
        let configured = named.first().map(|backend| backend.configured());
        if let Some(server) = configured.map(|it| &it.name).filter(|server| **server != name) {
            let message = format!("it is a rank of {server:?}; drain it, or remove the server");
            return Err(ErrorCode::InvalidRequest.because(message));
        } else if let Some(group) = configured.and_then(|it| it.group.as_ref()) {
            let message =
                format!("{group:?} discovers it; drain it, or take it out of DNS or the file");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        self.edit(move |edits, _| {
            edits.remove(&name)?;
            tracing::info!(backend = name, "backend removed through the admin API");
            Ok(())
        })
        .await
    }

    pub async fn set_draining(
        self: &Arc<Self>,
        name: String,
        draining: bool,
    ) -> Result<(), ApiError> {
        let this = self.clone();
        uninterrupted(async move {
            let (mut sources, proxy) = (this.begin_change().await?, &this.applier.proxy);
            let snapshot = this.snapshot();
            let named = snapshot.backends_called(&name);
            let Some(backend) = named.first() else { return Ok(()) };
            proxy.fleet.router.apply(|update| {
                named.iter().for_each(|backend| update.set_draining(backend.id, draining));
            });
            this.overlap.announce_change();
            proxy.experiments.take_inventory();
            if draining {
                tracing::info!(backend = name, "backend gets no new requests");
            } else {
                tracing::info!(backend = name, "backend resumed");
            }
            let (mut saved, url) = (sources.saved.clone(), backend.spec.url.to_string());
            let keys = ranks::drain_keys(&proxy.fleet, &snapshot, backend);
            let saving = spawn_blocking(move || (saved.set_drains(&url, &keys), saved));
            let (result, saved) = saving.await.map_err(failed)?;
            sources.saved = saved;
            result.map_err(|error| failed(format!("it is in force, but not saved: {error}")))
        })
        .await
    }

    pub fn audit_log(&self) -> &AuditLog {
        &self.audit_log
    }

    /// Puts the same sources in force again, under the rollouts as they are now.
    pub(super) async fn reapply(self: &Arc<Self>) -> Result<(), ApiError> {
        self.edit(|_, _| Ok(())).await
    }

    /// For a change that a signal or the file may have set off.
    pub(super) async fn audit(self: &Arc<Self>, action: &str, trigger: &str) {
        if trigger != Self::BY_ADMIN_API {
            let change = Change { by: trigger.into(), action: action.into(), ..Change::default() };
            let this = self.clone();
            let _ = spawn_blocking(move || this.audit_log.append(&change)).await;
        }
    }

    pub(super) fn status(&self) -> MutexGuard<'_, ReloadStatus> {
        self.status.lock()
    }

    pub(super) async fn pause(&self) -> Paused<'_> {
        let sources = self.sources.lock().await;
        Paused { sources, has_refused_file: self.status().error.is_some() }
    }

    async fn begin_change(&self) -> Result<tokio::sync::MutexGuard<'_, Sources>, ApiError> {
        let sources = Some(self.sources.lock().await).filter(|sources| !sources.is_replaced);
        sources.ok_or_else(|| failed("a new process has just taken over; send it again"))
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        self.applier.proxy.fleet.snapshot()
    }

    /// Nothing changes unless `change` succeeds.
    async fn edit(
        self: &Arc<Self>,
        change: impl FnOnce(&mut SavedEdits, &Config) -> Result<(), ApiError> + Send + 'static,
    ) -> Result<(), ApiError> {
        let this = self.clone();
        uninterrupted(async move {
            let mut sources = this.begin_change().await?;
            let (mut saved, base) = (sources.saved.clone(), sources.base.clone());
            let changing = spawn_blocking(move || change(&mut saved, &base).map(|()| saved));
            sources.saved = changing.await.map_err(failed)??;
            this.put_in_force(&mut sources).await.map_err(failed)
        })
        .await
    }

    async fn load_file(self: &Arc<Self>, sources: &mut Sources) -> Result<(), String> {
        let file = sources.file.as_mut().ok_or("the gateway was started without --config")?;
        let (path, flags) = (file.path.clone(), file.flags.clone());
        let loading = spawn_blocking(move || Config::load_stamped(&path, &flags));
        let (config, stamps) = loading.await.map_err(|error| error.to_string())?;
        file.stamps = stamps;
        let mut config = config.map_err(|error| error.to_string())?;
        if let Some(obstacle) = config.obstacle_to_replacing(&sources.base) {
            return Err(format!("{}: {obstacle}", file.path.display()));
        }
        tenants::check_clashes(self.registry(), &config)?;
        let tokenizers = &self.applier.proxy.fleet.tokenizers;
        tokenizers.load_configured(&config).await.map_err(|error| error.to_string())?;
        let (this, mut saved) = (self.clone(), sources.saved.clone());
        let storing = spawn_blocking(move || {
            this.applier.proxy.experiments.load_for(&config).map_err(|error| error.to_string())?;
            saved.rebase(&config);
            saved.guard_api(&mut config, this.registry().directory.has_tenants());
            Ok::<_, String>((config, saved))
        });
        let (config, saved) = storing.await.map_err(|error| error.to_string())??;
        sources.saved = saved;
        let is_known = |host| sources.addresses.contains_key(host);
        if !config.groups.iter().filter_map(|group| group.host()).all(is_known) {
            sources.addresses =
                discovery::refresh(&config, &sources.addresses, &mut HashSet::new()).await;
        }
        sources.base = config;
        self.put_in_force(sources).await
    }

    async fn put_in_force(self: &Arc<Self>, sources: &mut Sources) -> Result<(), String> {
        let config = sources.saved.edits.over(&sources.base).with_members(&sources.addresses);
        sources.tenants_version = *self.registry().tenants_version.borrow();
        let ready = self.applier.probe_new_backends(&config).await;
        let (this, mut saved) = (self.clone(), sources.saved.clone());
        let applying = spawn_blocking(move || {
            let old = this.snapshot();
            saved.end_drains(&old, &config);
            this.applier.apply(config, &ready, &saved.drains);
            if !old.config.needs_generated_token() {
                this.admin_auth.provide_token(&this.snapshot().config);
            }
            this.applier.proxy.experiments.refresh();
            saved
        });
        sources.saved = applying.await.map_err(|error| error.to_string())?;
        self.overlap.announce_change();
        let mut status = self.status();
        status.generation += 1;
        (status.applied_at, status.edits) = (SystemTime::now(), sources.saved.edits.clone());
        Ok(())
    }

    /// It polls, which works alike on every file system and through any swap of links.
    pub(super) async fn watch_files(self: Arc<Self>) {
        let mut last_seen = None;
        loop {
            tokio::time::sleep(WATCH_PERIOD).await;
            let Some(ConfigFile { stamps: loaded, .. }) =
                self.begin_change().await.ok().and_then(|sources| sources.file.clone())
            else {
                return;
            };
            let changes =
                spawn_blocking(move || Some(loaded.renewed()).filter(|now| *now != loaded));
            let seen = changes.await.ok().flatten();
            if seen.is_some() && seen == last_seen {
                let _ = self.reload("a changed file").await;
            }
            last_seen = seen;
        }
    }

    pub(super) async fn watch_dns(self: Arc<Self>) {
        let mut failing = HashSet::new();
        loop {
            tokio::time::sleep(DNS_PERIOD).await;
            // The lookup may be slow, and must not hold up a reload.
            let before = self.sources.lock().await.addresses.clone();
            let addresses =
                discovery::refresh(&self.snapshot().config, &before, &mut failing).await;
            let Ok(mut sources) = self.begin_change().await else { return };
            if addresses != before && sources.addresses == before {
                let members: usize = addresses.values().map(|of_name| of_name.len()).sum();
                tracing::info!(members, "DNS has changed the backends");
                sources.addresses = addresses;
                let _ = self.put_in_force(&mut sources).await;
            }
        }
    }
}

/// Runs it as a task, so that a caller that hangs up does not leave a change half made.
async fn uninterrupted(
    change: impl Future<Output = Result<(), ApiError>> + Send + 'static,
) -> Result<(), ApiError> {
    tokio::spawn(change).await.map_err(failed)?
}

fn failed(cause: impl ToString) -> ApiError {
    ErrorCode::Overloaded.because(cause.to_string())
}
