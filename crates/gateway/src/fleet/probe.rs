//! The tasks that watch each server: its health and facts, and its own report of its load.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tailwise_engines::{Load, ProbeError, check_health, quirks};
use tailwise_router::Report;
use tailwise_scheduler::{BackendId, Health};
use tokio::task::{JoinError, JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::diagnosis::Diagnoser;
use super::sleep::watch_sleep;
use super::swapping::watch_models;
use super::{Fleet, ranks};
use crate::observe::Telemetry;
use crate::snapshot::Backend;
use crate::supervisor::Supervisor;

/// A backend that is down is probed this many times as often, so that its return is seen soon.
/// That is also the least time between two probes.
const RETRIES_PER_PERIOD: u32 = 4;
const LONGEST_RETRY_PERIOD: Duration = Duration::from_secs(5);
/// A shorter one may be a lost probe, which is no reason to give up running requests.
const LASTING_OUTAGE: Duration = Duration::from_secs(4);
const FACTS_PERIOD: Duration = Duration::from_secs(5);
const DIAGNOSIS_PERIOD: Duration = Duration::from_secs(1);
/// A larger fleet is probed as much less often, up to a limit, so that probes cost about the same.
const MAX_BACKENDS_AT_FULL_RATE: usize = 32;
const MAX_SLOWDOWN: usize = 8;
/// Without traffic the engines' load is of no use, and scraping could keep them from sleeping.
const IDLE_AFTER: Duration = Duration::from_secs(60);
/// Start-up waits this long for the first backend to answer, and then this long for the rest.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
const LATER_ANSWERS: Duration = Duration::from_millis(500);

pub(crate) struct Probes {
    fleet: Arc<Fleet>,
    telemetry: Arc<Telemetry>,
    supervisor: Supervisor,
    /// Called when a backend is found down, or up again.
    on_change: Arc<dyn Fn() + Send + Sync>,
    /// Dropping a backend's set ends its tasks.
    tasks: Mutex<HashMap<BackendId, JoinSet<()>>>,
}

impl Probes {
    pub fn new(
        fleet: Arc<Fleet>,
        telemetry: Arc<Telemetry>,
        supervisor: Supervisor,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let watched = (fleet.clone(), telemetry.clone());
        supervisor
            .spawn("diagnosis", move || keep_diagnosing(watched.0.clone(), watched.1.clone()));
        Self {
            fleet,
            telemetry,
            supervisor,
            on_change: Arc::new(on_change),
            tasks: Mutex::default(),
        }
    }

    /// Starts and stops tasks to match the newest snapshot.
    pub fn follow_snapshot(&self) {
        let mut tasks = self.tasks.lock();
        for backend in &self.fleet.snapshot().all_backends {
            if backend.retired {
                tasks.remove(&backend.id);
                backend.server.set_draining(true);
            } else if !backend.stands_for_server() {
                continue;
            } else if tasks.contains_key(&backend.id) {
                backend.server.refresh_facts.notify_one();
            } else {
                let own = tasks.entry(backend.id).or_default();
                let (fleet, id, on_change) =
                    (self.fleet.clone(), backend.id, self.on_change.clone());
                let health = move || watch_health(fleet.clone(), id, on_change.clone());
                own.spawn(self.supervisor.clone().supervise("health probe", health));
                let (fleet, telemetry) = (self.fleet.clone(), self.telemetry.clone());
                let load = move || watch_load(fleet.clone(), telemetry.clone(), id);
                own.spawn(self.supervisor.clone().supervise("load probe", load));
                let fleet = self.fleet.clone();
                let models = move || watch_models(fleet.clone(), id);
                own.spawn(self.supervisor.clone().supervise("model probe", models));
                let fleet = self.fleet.clone();
                let sleep = move || watch_sleep(fleet.clone(), id);
                own.spawn(self.supervisor.clone().supervise("sleep probe", sleep));
            }
        }
    }

    /// Returns when the backends that are up have had time to say so.
    pub async fn first_results(&self) {
        let (snapshot, status) = (self.fleet.snapshot(), self.fleet.router.status());
        let mut deadline = Instant::now() + FIRST_ANSWER;
        let mut probed: FuturesUnordered<_> =
            snapshot.servers().map(|backend| backend.server.probed.notified()).collect();
        while let Ok(Some(())) = timeout_at(deadline, probed.next()).await {
            if snapshot.backends().any(|backend| status.health(backend.id) != Health::Down) {
                deadline = deadline.min(Instant::now() + LATER_ANSWERS);
            }
        }
    }
}

/// How many times less often than usual each backend is probed.
pub(super) fn slowdown(fleet: &Fleet) -> u32 {
    let backends = fleet.current.load().config.backends.len();
    backends.div_ceil(MAX_BACKENDS_AT_FULL_RATE).clamp(1, MAX_SLOWDOWN) as u32
}

async fn watch_health(fleet: Arc<Fleet>, id: BackendId, on_change: Arc<dyn Fn() + Send + Sync>) {
    let ranks = || fleet.snapshot().ranks_of(id);
    let is_rank_down = |rank: &Backend| fleet.router.status().health(rank.id) == Health::Down;
    let is_down = || ranks().iter().any(|rank| is_rank_down(rank));
    let (mut facts_due, mut last_error, mut down_since) = (Instant::now(), None, None);
    loop {
        let (backend, slowdown) = (&fleet.snapshot().backend(id).clone(), slowdown(&fleet));
        for rank in ranks() {
            rank.server
                .set_draining(rank.retired || fleet.router.status().backend(rank.id).draining);
        }
        let (was_down, mut result) = (is_down(), Ok(()));
        if was_down || Instant::now() >= facts_due {
            result = fleet.read_facts(backend, was_down).await;
            let has_models =
                backend.server.facts.read().as_ref().is_some_and(|facts| !facts.models.is_empty());
            facts_due =
                Instant::now() + if has_models { FACTS_PERIOD * slowdown } else { Duration::ZERO };
        }
        if result.is_ok() {
            result = check_health(&backend.prober(), backend.engine()).await;
        }
        fleet.report_probe(&ranks(), &result);
        let is_down = is_down();
        down_since = is_down.then(|| down_since.unwrap_or_else(Instant::now));
        // It takes two timeouts to be marked down, so those have lasted as long already.
        let has_lasted = |since: Instant| {
            matches!(result, Err(ProbeError::Timeout(_))) || since.elapsed() >= LASTING_OUTAGE
        };
        for rank in ranks() {
            let stays_down = down_since.is_some_and(has_lasted) && is_rank_down(&rank);
            rank.server.stays_down.store(stays_down, Ordering::Relaxed);
        }
        let name = &*backend.configured().name;
        match &result {
            Ok(()) if was_down => {
                tracing::info!(backend = name, engine = %backend.engine(), "backend is up")
            }
            Err(error) if is_down && last_error.as_ref() != Some(error) => {
                tracing::warn!(backend = name, cause = %error, "backend is down");
            }
            _ => {}
        }
        if is_down != was_down {
            on_change();
        }
        last_error = result.err().filter(|_| is_down);
        backend.server.probed.notify_one();

        let period = quirks(backend.spec.engine.unwrap_or(backend.engine())).probe_period;
        let pause = (period / RETRIES_PER_PERIOD).min(LONGEST_RETRY_PERIOD);
        sleep(pause).await;
        let rest = period * slowdown - pause;
        if !is_down && timeout(rest, backend.server.refresh_facts.notified()).await.is_ok() {
            facts_due = Instant::now();
        }
    }
}

async fn keep_diagnosing(fleet: Arc<Fleet>, telemetry: Arc<Telemetry>) {
    let mut diagnoser = Diagnoser::default();
    loop {
        sleep(DIAGNOSIS_PERIOD * slowdown(&fleet)).await;
        let (fleet, telemetry) = (fleet.clone(), telemetry.clone());
        let round = spawn_blocking(move || {
            diagnoser.run(&fleet, &telemetry);
            diagnoser
        });
        diagnoser = match round.await.map_err(JoinError::try_into_panic) {
            Ok(diagnoser) => diagnoser,
            // A panic is the supervisor's to count.
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(_)) => return,
        };
    }
}

/// It is a task of its own because llama.cpp's metrics block for as long as a prefill takes.
async fn watch_load(fleet: Arc<Fleet>, telemetry: Arc<Telemetry>, id: BackendId) {
    let (mut arrivals_seen, mut busy_at, mut has_warned) = (0, Instant::now(), false);
    // Each rank's last count. It outlasts a pause in the readings, so that none are missed.
    let mut preemptions = Vec::new();
    loop {
        sleep(quirks(fleet.snapshot().backend(id).engine()).load_period * slowdown(&fleet)).await;
        let (backend, arrivals) =
            (fleet.snapshot().backend(id).clone(), telemetry.in_flight.arrived());
        if std::mem::replace(&mut arrivals_seen, arrivals) != arrivals
            || telemetry.in_flight.count() > 0
        {
            busy_at = Instant::now();
        }
        let mut loads = Vec::new();
        if fleet.router.status().health(id) != Health::Down && busy_at.elapsed() <= IDLE_AFTER {
            match ranks::read_loads(&backend).await {
                Ok(reported) => loads = reported,
                Err(cause) if !std::mem::replace(&mut has_warned, true) => {
                    let backend = &*backend.configured().name;
                    tracing::warn!(backend, %cause, "no load report; routing by the gateway's own count");
                }
                Err(_) => {}
            }
        }
        let ranks = fleet.snapshot().ranks_of(id);
        preemptions.resize(ranks.len(), None);
        for (at, rank) in ranks.iter().enumerate() {
            // Another number of them is from a server that has restarted with other ranks.
            let load = loads.get(at).copied().filter(|_| loads.len() == ranks.len());
            if let Some(Load { running, waiting, finished, .. }) = load {
                let counts = tailwise_scheduler::Load { running, waiting };
                fleet.router.report(rank.id, Report::Load(counts));
                if let Some(count) = finished {
                    fleet.router.report(rank.id, Report::Finished(count));
                }
            }
            keep_load(rank, load, &mut preemptions[at]);
        }
    }
}

fn keep_load(backend: &Backend, load: Option<Load>, preemptions: &mut Option<u32>) {
    let is_share = |usage: &f64| (0.0..=1.0).contains(usage);
    let load = load.map(|load| Load { kv_usage: load.kv_usage.filter(is_share), ..load });
    if let Some(now) = load.and_then(|load| load.preemptions)
        && let Some(before) = preemptions.replace(now)
    {
        // A lower count is that of an engine that has restarted.
        let new = now.checked_sub(before).unwrap_or(now);
        backend.server.preemptions.fetch_add(new, Ordering::Relaxed);
    }
    *backend.server.load.lock() = load;
}
