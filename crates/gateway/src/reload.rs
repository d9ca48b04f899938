//! Where new configs come from: the file, when it changes or on request, DNS, and the admin
//! API's edits.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tailwise_config::{Addresses, Config, Edits, Flags, Stamps};
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::task::spawn_blocking;

use crate::apply::{apply, meet_newcomers};
use crate::edits::SavedEdits;
use crate::{Gateway, discovery};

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

pub(crate) struct Reloader {
    /// Held for the whole of a change, so that changes come one at a time.
    sources: tokio::sync::Mutex<Sources>,
    pub status: Mutex<Status>,
}

struct Sources {
    file: Option<ConfigFile>,
    /// The last good file, without the edits.
    base: Config,
    saved: SavedEdits,
    addresses: Addresses,
}

#[derive(Clone)]
pub(crate) struct Status {
    pub path: Option<PathBuf>,
    /// Counts the configs that have been in force.
    pub generation: u64,
    pub applied_at: SystemTime,
    /// Why the file is not the config in force.
    pub error: Option<String>,
    pub edits: Edits,
}

impl Reloader {
    pub fn new(
        base: Config,
        file: Option<ConfigFile>,
        saved: SavedEdits,
        addresses: Addresses,
    ) -> Self {
        let (path, edits) = (file.as_ref().map(|file| file.path.clone()), saved.edits.clone());
        let status =
            Status { path, generation: 1, applied_at: SystemTime::now(), error: None, edits };
        Self { sources: Sources { file, base, saved, addresses }.into(), status: status.into() }
    }
}

impl Gateway {
    /// Loads the file again. On an error, which is also logged, the running config stays.
    pub async fn reload(self: &Arc<Self>, trigger: &'static str) -> Result<(), ApiError> {
        let gateway = self.clone();
        to_the_end(async move {
            let mut sources = gateway.reloader.sources.lock().await;
            let result = gateway.load_file(&mut sources).await;
            gateway.metrics.reloaded(result.is_ok());
            gateway.reloader.status.lock().error =
                result.clone().err().filter(|_| sources.file.is_some());
            match &result {
                Ok(()) => tracing::info!(trigger, "config reloaded"),
                Err(cause) => {
                    tracing::error!(trigger, %cause, "cannot reload; the old config stays")
                }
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
        if let Some(group) = self.live().backend_named(&name).and_then(|it| it.spec.group.as_ref())
        {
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
        let gateway = self.clone();
        to_the_end(async move {
            let mut sources = gateway.reloader.sources.lock().await;
            let Some(backend) = gateway.live().backend_named(&name).cloned() else { return Ok(()) };
            gateway.dispatcher.with(|it, now| it.set_draining(now, backend.id, draining));
            gateway.survey_arms();
            match draining {
                true => tracing::info!(backend = name, "backend gets no new requests"),
                false => tracing::info!(backend = name, "backend resumed"),
            }
            let (mut saved, url) = (sources.saved.clone(), backend.spec.url.to_string());
            let saving = spawn_blocking(move || (saved.set_drained(url, draining), saved));
            let (result, saved) = saving.await.map_err(failed)?;
            sources.saved = saved;
            result.map_err(|error| failed(format!("it is in force, but not saved: {error}")))
        })
        .await
    }

    /// Nothing changes unless `change` succeeds.
    async fn edit(
        self: &Arc<Self>,
        change: impl FnOnce(&mut SavedEdits, &Config) -> Result<(), ApiError> + Send + 'static,
    ) -> Result<(), ApiError> {
        let gateway = self.clone();
        to_the_end(async move {
            let mut sources = gateway.reloader.sources.lock().await;
            let (mut saved, base) = (sources.saved.clone(), sources.base.clone());
            let changing = spawn_blocking(move || change(&mut saved, &base).map(|()| saved));
            sources.saved = changing.await.map_err(failed)??;
            gateway.put_in_force(&mut sources).await.map_err(failed)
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
        self.tokenizers.load_configured(&config).await.map_err(|error| error.to_string())?;
        let (gateway, mut saved) = (self.clone(), sources.saved.clone());
        let storing = spawn_blocking(move || {
            gateway.experiments.load_for(&config).map_err(|error| error.to_string())?;
            saved.rebase(&config);
            saved.guard_api(&mut config);
            gateway.provide_admin_token(&config);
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
        let met = meet_newcomers(&self.live(), &config).await;
        let (gateway, mut saved) = (self.clone(), sources.saved.clone());
        let applying = spawn_blocking(move || {
            // What a removed backend has taught is kept for its return.
            gateway.learnt.note(&gateway);
            saved.end_drains(&gateway.live(), &config);
            apply(&gateway, config, &met, &saved.drains);
            gateway.save_experiments();
            saved
        });
        sources.saved = applying.await.map_err(|error| error.to_string())?;
        let mut status = self.reloader.status.lock();
        status.generation += 1;
        (status.applied_at, status.edits) = (SystemTime::now(), sources.saved.edits.clone());
        Ok(())
    }
}

/// A caller that hangs up must not leave a change half made.
async fn to_the_end(
    change: impl Future<Output = Result<(), ApiError>> + Send + 'static,
) -> Result<(), ApiError> {
    tokio::spawn(change).await.map_err(failed)?
}

fn failed(cause: impl ToString) -> ApiError {
    ErrorCode::Overloaded.because(cause.to_string())
}

/// It polls, which works alike on every file system and through any swap of links.
pub(crate) async fn watch_files(gateway: Arc<Gateway>) {
    let mut last_seen = None;
    loop {
        tokio::time::sleep(WATCH_PERIOD).await;
        let Some(ConfigFile { stamps: loaded, .. }) =
            gateway.reloader.sources.lock().await.file.clone()
        else {
            return;
        };
        let changes = spawn_blocking(move || Some(loaded.renewed()).filter(|now| *now != loaded));
        let seen = changes.await.ok().flatten();
        if seen.is_some() && seen == last_seen {
            let _ = gateway.reload("a changed file").await;
        }
        last_seen = seen;
    }
}

pub(crate) async fn watch_dns(gateway: Arc<Gateway>) {
    let mut failing = HashSet::new();
    loop {
        tokio::time::sleep(DNS_PERIOD).await;
        // The lookup may be slow, and must not hold up a reload.
        let before = gateway.reloader.sources.lock().await.addresses.clone();
        let addresses = discovery::refresh(&gateway.live().config, &before, &mut failing).await;
        let mut sources = gateway.reloader.sources.lock().await;
        if addresses != before && sources.addresses == before {
            let members: usize = addresses.values().map(|it| it.len()).sum();
            tracing::info!(members, "DNS has changed the backends");
            sources.addresses = addresses;
            let _ = gateway.put_in_force(&mut sources).await;
        }
    }
}
