//! The gateway's shared state, and its life from start to drain.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use tailwise_config::Config;
use tailwise_journal::Journal;
use tailwise_scheduler::{BackendId, Learnt};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::backend::Backend;
use crate::catalog::Catalog;
use crate::dispatcher::Dispatcher;
use crate::explain::Explanations;
use crate::metrics::Metrics;
use crate::tokenizers::Tokenizers;
use crate::unread::Watch;
use crate::{Access, api, learnt, listener, probe};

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
    Journal(#[from] tailwise_journal::Error),
}

pub struct Gateway {
    pub(crate) config: Config,
    pub(crate) access: Access,
    pub(crate) backends: Vec<Backend>,
    pub(crate) catalog: Catalog,
    pub(crate) tokenizers: Tokenizers,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) journal: Journal,
    pub(crate) metrics: Metrics,
    pub(crate) explanations: Explanations,
    pub(crate) learnt: learnt::Store,
    pub(crate) unread: Watch,
    /// Bounds the threads that work on large prompts.
    pub(crate) measuring: Arc<Semaphore>,
    /// Requests that have arrived and are not yet recorded.
    pub(crate) active: AtomicUsize,
    pub(crate) draining: AtomicBool,
    /// The drain is over, so a request that ends now was ended by the gateway.
    pub(crate) cutting_off: AtomicBool,
}

impl Gateway {
    /// Loads the tokenizers, opens the journal, and gives the backends a moment to answer.
    pub async fn start(config: Config) -> Result<Arc<Self>, StartError> {
        let tokenizers = Tokenizers::load_configured(&config).await?;
        let journal = tailwise_journal::Options {
            max_age: config.journal.max_age,
            max_bytes: config.journal.max_size,
            max_pending: config.journal.max_pending as usize,
        };
        let dispatcher = Dispatcher::new(&config);
        let cores = config.threads.or(std::thread::available_parallelism().ok());
        let gateway = Arc::new(Self {
            access: Access::new(config.listen, config.allowed.clone()),
            backends: Backend::all(&config),
            catalog: Catalog::new(&config, &dispatcher, &tokenizers),
            tokenizers,
            dispatcher,
            journal: Journal::open(&config.data_dir, journal)?,
            metrics: Metrics::new(),
            explanations: Explanations::default(),
            learnt: learnt::Store::open(&config.data_dir),
            unread: Watch::default(),
            measuring: Arc::new(Semaphore::new(cores.map_or(1, usize::from))),
            active: AtomicUsize::new(0),
            draining: AtomicBool::new(false),
            cutting_off: AtomicBool::new(false),
            config,
        });
        probe::start(&gateway).await;
        Ok(gateway)
    }

    /// Serves the API until `stop` resolves, then drains and flushes the journal. The drain ends
    /// early if `stop` resolves again.
    pub async fn run(self: Arc<Self>, listener: TcpListener, mut stop: impl AsyncFnMut()) {
        let drain = async {
            stop().await;
            self.draining.store(true, Ordering::Relaxed);
            tracing::info!(requests = self.active.load(Ordering::Relaxed), "draining");
            tokio::select! {
                () = self.idle(self.config.limits.drain_timeout) => {}
                () = stop() => {}
            }
            self.cutting_off.store(true, Ordering::Relaxed);
        };
        let gateway = self.clone();
        let service =
            hyper::service::service_fn(move |request| api::handle(gateway.clone(), request));
        listener::serve(listener, service, self.config.limits.client_timeout, drain).await;
        self.idle(SETTLE_TIME).await;
        self.journal.close();
        self.learnt.save(&self);
    }

    /// The Prometheus page.
    pub fn render_metrics(&self) -> String {
        self.metrics.render(self)
    }

    pub(crate) fn backend(&self, id: BackendId) -> &Backend {
        &self.backends[id.0]
    }

    pub(crate) fn learnt_about(&self, backend: &Backend) -> Vec<Learnt> {
        self.dispatcher.with(|scheduler, _| scheduler.learnt_about(backend.id).collect())
    }

    async fn idle(&self, longest: Duration) {
        let deadline = Instant::now() + longest;
        while self.active.load(Ordering::Acquire) > 0 && Instant::now() < deadline {
            sleep(DRAIN_POLL).await;
        }
    }
}
