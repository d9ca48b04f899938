//! The gateway's shared state, and its life from start to drain.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use hyper::service::service_fn;
use tailwise_config::{Addresses, Config};
use tailwise_scheduler::Learnt;
use tailwise_store::journal::Journal;
use tailwise_store::state::State;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep};

use crate::apply::{apply, journal_options};
use crate::auth::Failures;
use crate::backend::Backend;
use crate::buffers::Buffers;
use crate::catalog::Catalog;
use crate::cluster::Replicas;
use crate::continuations::Continuations;
use crate::crashers::Crashers;
use crate::dispatcher::Dispatcher;
use crate::edits::SavedEdits;
use crate::experiment::Register;
use crate::explain::Explanations;
use crate::live::Live;
use crate::metrics::Metrics;
use crate::outbox::Outbox;
use crate::reload::Reloader;
use crate::tenants::Tenants;
use crate::tokenizers::Tokenizers;
use crate::traces::Traces;
use crate::unread::Watch;
use crate::{
    ConfigFile, Entrance, api, discovery, experiment, learnt, listener, probe, reload, traces,
};

const MAX_ADMIN_CONNECTIONS: u32 = 256;
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// How long requests that were cut off get to write their records.
const SETTLE_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {address}: {reason}")]
    Listen { address: SocketAddr, reason: std::io::Error },
    #[error(transparent)]
    Tokenizer(#[from] tailwise_prompt::LoadError),
    #[error(transparent)]
    Store(#[from] tailwise_store::Error),
}

pub struct Gateway {
    /// Replaced only under the scheduler's lock, so that it has every backend that is decided on.
    pub(crate) live: ArcSwap<Live>,
    pub(crate) reloader: Reloader,
    pub(crate) failures: Failures,
    pub(crate) catalog: Catalog,
    pub(crate) tokenizers: Tokenizers,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) journal: Journal,
    pub(crate) state: State,
    pub(crate) metrics: Metrics,
    pub(crate) outbox: Outbox,
    pub(crate) explanations: Explanations,
    pub(crate) experiments: Register,
    pub(crate) learnt: learnt::Store,
    pub(crate) unread: Watch,
    pub(crate) buffers: Buffers,
    pub(crate) continuations: Continuations,
    pub(crate) crashers: Crashers,
    pub(crate) replicas: Option<Arc<Replicas>>,
    pub(crate) traces: Traces,
    /// Bounds the threads that work on large prompts.
    pub(crate) measuring: Arc<Semaphore>,
    /// Bounds the token counts that engines are asked for.
    pub(crate) counting: Semaphore,
    /// Requests that have arrived and are not yet recorded.
    pub(crate) active: AtomicUsize,
    pub(crate) draining: AtomicBool,
    /// The drain is over, so a request that ends now was ended by the gateway.
    pub(crate) cutting_off: AtomicBool,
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
        let cores = config.threads.or(std::thread::available_parallelism().ok());
        let gateway = Arc::new(Self {
            live: ArcSwap::from_pointee(Live::new(config.clone(), Tenants::default(), Vec::new())),
            reloader: Reloader::new(config.clone(), file, saved.clone(), addresses.clone()),
            failures: Failures::default(),
            catalog: Catalog::default(),
            tokenizers,
            dispatcher: Dispatcher::new(&config.limits),
            journal: Journal::open(&config.data_dir, journal_options(&config))?,
            state,
            metrics: Metrics::new(),
            outbox: Outbox::default(),
            explanations: Explanations::default(),
            experiments: Register::new(config.data_dir.clone()),
            learnt: learnt::Store::open(&config.data_dir),
            unread: Watch::default(),
            buffers: Buffers::default(),
            continuations: Continuations::default(),
            crashers: Crashers::default(),
            replicas: config.cluster.as_ref().map(Replicas::new),
            traces: Traces::default(),
            measuring: Arc::new(Semaphore::new(cores.map_or(1, usize::from))),
            counting: Semaphore::new(crate::count_tokens::MAX_AT_ONCE),
            active: AtomicUsize::new(0),
            draining: AtomicBool::new(false),
            cutting_off: AtomicBool::new(false),
        });
        gateway.experiments.load_for(&config)?;
        gateway.provide_admin_token(&config);
        apply(&gateway, saved.edits.over(&config).with_members(&addresses), &[], &saved.drains);
        probe::start(&gateway).await;
        gateway.save_experiments();
        tokio::spawn(experiment::keep_saving(gateway.clone()));
        tokio::spawn(reload::watch_files(gateway.clone()));
        tokio::spawn(reload::watch_dns(gateway.clone()));
        tokio::spawn(traces::keep_sending(gateway.clone()));
        if let Some(replicas) = &gateway.replicas {
            replicas.join(&gateway).await;
        }
        Ok(gateway)
    }

    /// Serves the API until `stop` resolves, then drains and flushes the journal. The drain ends
    /// early if `stop` resolves again.
    pub async fn run(self: Arc<Self>, listener: TcpListener, mut stop: impl AsyncFnMut()) {
        let (close, closed) = oneshot::channel();
        // As a task it runs on a worker, so that a new connection wakes no other thread.
        let serving = tokio::spawn(self.clone().accept(listener, closed));
        stop().await;
        self.draining.store(true, Ordering::Relaxed);
        self.experiments.shadows.lock().abort_all();
        tracing::info!(requests = self.active.load(Ordering::Relaxed), "draining");
        tokio::select! {
            () = self.idle(self.live().config.limits.drain_timeout) => {}
            () = stop() => {}
        }
        self.cutting_off.store(true, Ordering::Relaxed);
        let _ = (close.send(()), serving.await);
        self.idle(SETTLE_TIME).await;
        if let Some(replicas) = &self.replicas {
            replicas.cluster.leave().await;
        }
        self.traces.flush(&self).await;
        self.empty_outbox();
        self.journal.close();
        self.learnt.save(&self);
        self.save_experiments();
    }

    /// The Prometheus page.
    pub fn render_metrics(&self) -> String {
        self.empty_outbox();
        self.metrics.render(self)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.live.load().config.data_dir.clone()
    }

    pub fn admin_entrance(&self) -> Entrance {
        let config = &self.live.load().config;
        Entrance {
            tls: config.admin.tls.clone(),
            patience: config.limits.client_timeout,
            max_connections: MAX_ADMIN_CONNECTIONS,
        }
    }

    pub(crate) fn live(&self) -> Arc<Live> {
        self.live.load_full()
    }

    /// Some model has a backend in service.
    pub(crate) fn can_serve(&self) -> bool {
        let routes = self.catalog.listed();
        let pools: Vec<_> =
            routes.iter().flat_map(|it| it.serving_pools(&self.experiments)).collect();
        self.dispatcher.with(|scheduler, _| pools.iter().any(|it| scheduler.is_in_service(*it)))
    }

    pub(crate) fn learnt_about(&self, backend: &Backend) -> Vec<Learnt> {
        self.dispatcher.with(|scheduler, _| scheduler.learnt_about(backend.id).collect())
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, closed: oneshot::Receiver<()>) {
        let service_for = |peer| {
            let gateway = self.clone();
            service_fn(move |request| Box::pin(api::handle(gateway.clone(), peer, request)))
        };
        let entrance = || {
            let config = &self.live.load().config;
            Entrance {
                tls: config.tls.clone(),
                patience: config.limits.client_timeout,
                max_connections: config.limits.max_connections,
            }
        };
        listener::serve(listener, entrance, service_for, async { _ = closed.await }).await;
    }

    async fn idle(&self, longest: Duration) {
        let deadline = Instant::now() + longest;
        while self.active.load(Ordering::Acquire) > 0 && Instant::now() < deadline {
            sleep(DRAIN_POLL).await;
        }
    }
}
