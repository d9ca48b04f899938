//! The gateway's parts put together, and its life from start to drain.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use tailwise_config::{Addresses, Config};
use tailwise_protocol::ApiError;
use tailwise_store::journal::Journal;
use tailwise_store::state::State;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::admin_auth::AdminAuth;
use super::apply::{Applier, journal_options};
use super::edits::SavedEdits;
use super::reload::{ConfigFile, Reloader};
use super::status::Status;
use super::{discovery, scrape, supervise};
use crate::experiment::Experiments;
use crate::fleet::{Fleet, Probes, Tokenizers};
use crate::observe::Telemetry;
use crate::proxy::Proxy;
use crate::server::{Api, ListenerSettings, StalledStreams};
use crate::tenants::KeyRefusals;

const MAX_ADMIN_CONNECTIONS: u32 = 256;
/// How long requests that were cut off get to write their records.
const SETTLE_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Tokenizer(#[from] tailwise_prompt::LoadError),
    #[error(transparent)]
    Store(#[from] tailwise_store::Error),
}

pub struct Gateway {
    proxy: Arc<Proxy>,
    reloader: Arc<Reloader>,
    key_refusals: Arc<KeyRefusals>,
    admin_auth: AdminAuth,
    stalled: Arc<StalledStreams>,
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
        saved.guard_api(&mut config);
        let tokenizers = Tokenizers::new(&config);
        tokenizers.load_configured(&config).await?;
        let addresses = discovery::refresh(&config, &Addresses::new(), &mut HashSet::new()).await;

        let journal = Journal::open(&config.data_dir, journal_options(&config))?;
        let telemetry = Arc::new(Telemetry::new(journal));
        let fleet = Fleet::new(&config, tokenizers);
        let experiments = Arc::new(Experiments::new(fleet.clone(), config.data_dir.clone()));
        let threads =
            config.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
        let proxy =
            Arc::new(Proxy::new(fleet.clone(), telemetry.clone(), experiments.clone(), threads));
        let key_refusals = Arc::new(KeyRefusals::new(telemetry.clone()));
        let admin_auth = AdminAuth::new(state, key_refusals.clone());
        let stalled = Arc::<StalledStreams>::default();

        experiments.load_for(&config)?;
        admin_auth.provide_token(&config);
        let watching = experiments.clone();
        let probes =
            Arc::new(Probes::new(fleet.clone(), telemetry, move || watching.take_inventory()));
        let applier = Applier::new(proxy.clone(), probes.clone());
        applier.apply(saved.edits.over(&config).with_members(&addresses), &[], &saved.drains);
        fleet.router.start();
        supervise::start(&proxy, &stalled);
        probes.first_results().await;
        experiments.refresh();
        tokio::spawn(experiments.clone().keep_refreshing());
        let reloader = Reloader::start(applier, admin_auth.clone(), config, file, saved, addresses);
        fleet.router.join_replicas().await;
        experiments.share_stops().await;
        Ok(Arc::new(Self { proxy, reloader, key_refusals, admin_auth, stalled }))
    }

    /// Serves the API until `stop` resolves, then drains and flushes the journal. The drain ends
    /// early if `stop` resolves again.
    pub async fn run(&self, listener: TcpListener, mut stop: impl AsyncFnMut()) {
        let Proxy { fleet, telemetry, experiments, shadows, .. } = &*self.proxy;
        let api = Api {
            proxy: self.proxy.clone(),
            key_refusals: self.key_refusals.clone(),
            stalled: self.stalled.clone(),
        };
        let (close, closed) = oneshot::channel();
        // As a task it runs on a worker, so that a new connection wakes no other thread.
        let serving = tokio::spawn(api.serve(listener, async { _ = closed.await }));
        stop().await;

        telemetry.in_flight.start_draining();
        shadows.abort_all();
        tracing::info!(requests = telemetry.in_flight.count(), "draining");
        tokio::select! {
            () = telemetry.in_flight.until_empty(fleet.snapshot().config.limits.drain_timeout) => {}
            () = stop() => {}
        }
        telemetry.in_flight.start_cutting_off();
        let _ = (close.send(()), serving.await);
        telemetry.in_flight.until_empty(SETTLE_TIME).await;

        if let Some(cluster) = fleet.router.cluster() {
            cluster.leave().await;
        }
        telemetry.traces.flush(&fleet.snapshot().config).await;
        telemetry.recorder.flush();
        telemetry.recorder.journal.close();
        fleet.save_learnt();
        experiments.refresh();
    }

    /// Reloads, and the admin API's changes to backends.
    pub fn reloader(&self) -> &Arc<Reloader> {
        &self.reloader
    }

    pub fn experiments(&self) -> &Experiments {
        &self.proxy.experiments
    }

    pub fn status(&self) -> Status<'_> {
        Status { proxy: &self.proxy, reloader: &self.reloader }
    }

    /// The Prometheus page.
    pub fn render_metrics(&self) -> String {
        let is_config_valid = self.reloader.status().error.is_none();
        scrape::render(&self.proxy, is_config_valid)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.proxy.fleet.current.load().config.data_dir.clone()
    }

    pub fn admin_listener_settings(&self) -> ListenerSettings {
        let config = &self.proxy.fleet.current.load().config;
        ListenerSettings {
            tls: config.admin.tls.clone(),
            client_timeout: config.limits.client_timeout,
            max_connections: MAX_ADMIN_CONNECTIONS,
        }
    }

    pub async fn admit_to_admin(
        &self,
        request: &Request<()>,
        peer: IpAddr,
    ) -> Result<(), ApiError> {
        self.admin_auth.admit(&self.proxy.fleet.snapshot().config, request, peer).await
    }
}
