//! The gateway's parts, put together.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use http::{Request, Response};
use hyper::body::{Body, Incoming};
use parking_lot::Mutex;
use tailwise_config::{Addresses, Config};
use tailwise_protocol::ApiError;
use tailwise_scheduler::TenantId;
use tailwise_store::journal::Journal;
use tailwise_store::state::State;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tower::{BoxError, Service};

use super::admin_auth::AdminAuth;
use super::apply::{Applier, journal_options};
use super::checkpoint::Checkpointer;
use super::edits::SavedEdits;
use super::reload::{ConfigFile, Reloader};
use super::status::Status;
use super::upgrade::{Overlap, Predecessor, Upgrades};
use super::{discovery, housekeeping, ranks, scrape, systemd};
use crate::experiment::Experiments;
use crate::fleet::{Fleet, Probes, Tokenizers};
use crate::observe::Telemetry;
use crate::proxy::Proxy;
use crate::server::{self, Api, Connection, ListenerSettings, Phase};
use crate::supervisor::Supervisor;
use crate::tenants::{KeyRefusals, Registry};

const MAX_ADMIN_CONNECTIONS: u32 = 256;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Tokenizer(#[from] tailwise_prompt::LoadError),
    #[error(transparent)]
    Store(#[from] tailwise_store::Error),
    #[error("{0}")]
    Tenants(String),
}

pub struct Gateway {
    pub(super) proxy: Arc<Proxy>,
    pub(super) api: Arc<Api>,
    pub(super) reloader: Arc<Reloader>,
    admin_auth: AdminAuth,
    pub(super) api_phase: watch::Sender<Phase>,
    pub(super) admin_phase: watch::Sender<Phase>,
    /// `None` once a newer process has taken over the saving.
    pub(super) checkpointer: Mutex<Option<Checkpointer>>,
    pub(super) upgrades: Upgrades,
    pub(super) overlap: Arc<Overlap>,
}

impl Gateway {
    /// Loads the tokenizers, opens the journal, and gives the backends a moment to answer.
    pub async fn start(
        mut config: Config,
        file: Option<ConfigFile>,
    ) -> Result<Arc<Self>, StartError> {
        tailwise_store::prepare_folder(&config.data_dir)?;
        let state = State::at(&config.data_dir);
        let mut saved = SavedEdits::load(state.clone(), &config, file.as_ref())?;
        let tokenizers = Tokenizers::new(&config);
        tokenizers.load_configured(&config).await?;
        let addresses = discovery::refresh(&config, &Addresses::new(), &mut HashSet::new()).await;

        let journal = Journal::open(&config.data_dir, journal_options(&config))?;
        let telemetry = Arc::new(Telemetry::new(journal));
        let fleet = Fleet::new(&config, tokenizers);
        let registry = Registry::open(&config.data_dir, fleet.router.cluster().cloned())?;
        saved.guard_api(&mut config, registry.directory.has_tenants());
        let experiments = Arc::new(Experiments::new(fleet.clone(), config.data_dir.clone()));
        let threads =
            config.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
        let proxy = Arc::new(Proxy::new(
            fleet.clone(),
            telemetry.clone(),
            experiments.clone(),
            registry.clone(),
            threads,
        ));
        let key_refusals = Arc::new(KeyRefusals::new(telemetry.clone()));
        let admin_auth = AdminAuth::new(state, key_refusals.clone());
        let supervisor = Supervisor::default();

        experiments.load_for(&config)?;
        let watching = experiments.clone();
        let probes =
            Arc::new(Probes::new(fleet.clone(), telemetry, supervisor.clone(), move || {
                watching.take_inventory()
            }));
        let applier = Applier::new(proxy.clone(), probes.clone());
        let edited = saved.edits.over(&config).with_members(&addresses);
        applier.apply(edited.clone(), &[], &saved.drains);
        admin_auth.provide_token(&fleet.snapshot().config);
        let router = fleet.router.clone();
        supervisor.spawn("scheduler", move || router.clone().keep_ticking());
        probes.first_results().await;
        if ranks::have_changed(&fleet) {
            applier.apply(edited, &[], &saved.drains);
        }
        experiments.refresh();
        let checkpointer = Checkpointer::new(&config.data_dir, fleet.router.clone());
        let overlap = Overlap::new(fleet.router.clone());
        let reloader = Reloader::new(
            applier,
            admin_auth.clone(),
            overlap.clone(),
            config,
            file,
            saved,
            addresses,
        );
        let api = Api { proxy: proxy.clone(), key_refusals, stalled: Arc::default(), supervisor };
        let gateway = Arc::new(Self {
            proxy,
            api: Arc::new(api),
            reloader,
            admin_auth,
            api_phase: watch::Sender::new(Phase::Open),
            admin_phase: watch::Sender::new(Phase::Open),
            checkpointer: Mutex::new(Some(checkpointer)),
            upgrades: Upgrades::default(),
            overlap,
        });
        housekeeping::start(&gateway);
        gateway.spawn("experiments", |it| it.proxy.experiments.clone().keep_refreshing());
        gateway.spawn("config watcher", |it| it.reloader.clone().watch_files());
        gateway.spawn("DNS watcher", |it| it.reloader.clone().watch_dns());
        gateway.spawn("ranks' watcher", ranks::keep_following);
        if let Some(cluster) = fleet.router.cluster() {
            gateway.spawn("cluster link", |it| it.proxy.fleet.router.clone().keep_in_touch());
            cluster.joined().await;
            gateway
                .spawn("tenants' replication", |it| it.proxy.registry.clone().keep_replicating());
            registry.caught_up().await;
            experiments.share_stops(&gateway.api.supervisor).await;
        }
        gateway.reloader.start_with_tenants().await.map_err(StartError::Tenants)?;
        gateway.spawn("tenants' watcher", |it| it.reloader.clone().watch_tenants());
        gateway.follow_rollouts().await;
        gateway.spawn("rollouts", Self::keep_following_rollouts);
        Ok(gateway)
    }

    /// Goes on from what the last process had counted: the one that this one replaces, or else the
    /// checkpoint. [`Self::run`] must follow at once, as the predecessor then accepts no more.
    pub async fn take_over(self: &Arc<Self>, predecessor: Option<Predecessor>) -> io::Result<()> {
        let this = self.clone();
        let taking_over = tokio::task::spawn_blocking(move || match predecessor {
            Some(predecessor) => predecessor.take_over(&this.overlap),
            None => {
                this.checkpointer.lock().iter_mut().for_each(Checkpointer::restore);
                systemd::notify("READY=1");
                Ok(())
            }
        });
        taking_over.await?
    }

    /// Runs a background task, and again whenever it panics. `/health` fails if it keeps doing so.
    pub fn spawn<F>(
        self: &Arc<Self>,
        name: &'static str,
        task: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let this = self.clone();
        self.api.supervisor.spawn(name, move || task(this.clone()));
    }

    /// Reloads, and the admin API's changes to backends.
    pub fn reloader(&self) -> &Arc<Reloader> {
        &self.reloader
    }

    pub fn experiments(&self) -> &Experiments {
        &self.proxy.experiments
    }

    pub fn status(&self) -> Status<'_> {
        Status { proxy: &self.proxy, reloader: &self.reloader, overlap: &self.overlap }
    }

    /// The Prometheus page.
    pub fn render_metrics(&self) -> String {
        let is_config_valid = self.reloader.status().error.is_none();
        scrape::render(&self.proxy, is_config_valid)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.proxy.fleet.current.load().config.data_dir.clone()
    }

    /// Serves the admin listener for as long as [`Self::run`] wants it.
    pub async fn serve_admin<S, B>(
        &self,
        listener: TcpListener,
        service_for: impl Fn(Arc<Connection>) -> S,
    ) where
        S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>,
        S: Clone + Send + 'static,
        S::Future: Send + 'static,
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let settings = || {
            let config = &self.proxy.fleet.current.load().config;
            ListenerSettings {
                tls: config.admin.tls.clone(),
                client_timeout: config.limits.client_timeout,
                max_connections: MAX_ADMIN_CONNECTIONS,
                max_buffered: config.limits.buffered_bytes(),
            }
        };
        // Its few connections are outside the memory budget, so a scrape does not measure itself.
        server::serve(listener, settings, None, service_for, self.admin_phase.subscribe()).await;
    }

    pub async fn admit_to_admin(
        &self,
        request: &Request<()>,
        connection: &Connection,
    ) -> Result<(), ApiError> {
        self.admin_auth
            .admit(&self.proxy.fleet.snapshot().config, request, connection.peer)
            .await?;
        connection.admit(TenantId::NONE, false)
    }

    /// Blocks on the disk.
    pub(super) fn save_checkpoint(&self) {
        self.checkpointer.lock().iter_mut().for_each(Checkpointer::save);
    }

    /// Blocks on the disk. A newer process that has taken over knows better, and saves for itself.
    pub(super) fn save_learnt(&self) {
        if self.checkpointer.lock().is_some() {
            self.proxy.fleet.save_learnt();
        }
    }
}
