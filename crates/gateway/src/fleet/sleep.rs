//! Wakes a sleeping vLLM for a request, and puts an idle one to sleep if its config says so.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tailwise_core::EngineKind;
use tailwise_diagnosis::Finding;
use tailwise_engines::client::Prober;
use tailwise_engines::sleep::{Support, may_be_asleep, put_to_sleep, wake};
use tailwise_engines::{Facts, ProbeError, read_load};
use tailwise_scheduler::{BackendId, BackendStatus, Health, Placement};
use tokio::time::{Instant, sleep};

use super::Fleet;
use super::probe::slowdown;
use crate::snapshot::Backend;

/// A request to a server that someone else has just put to sleep hangs for about this long.
const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// How often an idle server's own counts are read. It sleeps at most this much later than asked.
const COUNT_PERIOD: Duration = Duration::from_secs(5);

impl Backend {
    pub(super) fn has_sleep_mode(&self) -> bool {
        self.engine() == EngineKind::Vllm
    }

    /// Call it only with the placement in the router's ledger; see [`Fleet::put_to_sleep`].
    pub fn must_be_woken(&self, placement: &Placement) -> bool {
        self.server.residency.was_put_to_sleep.load(Ordering::SeqCst)
            || (placement.loads_model && self.has_sleep_mode())
    }
}

impl Fleet {
    /// Returns once the backend is awake. Callers that wait together share one wake-up.
    pub async fn wake(&self, backend: &Arc<Backend>) -> Result<(), ProbeError> {
        let asked = Instant::now();
        let mut last = backend.server.residency.transition.clone().lock_owned().await;
        if let Some((_, outcome)) = last.as_ref().filter(|(ended, _)| *ended > asked) {
            return outcome.clone();
        }
        let (backend, timeout) = (backend.clone(), self.transition_timeout());
        // It is a task, so that it goes on for the others if this client leaves.
        let waking = tokio::spawn(async move {
            let woken = wake(&Prober { client: &backend.client, timeout }).await;
            note_wake(&backend, &woken, asked);
            last.insert((Instant::now(), woken.map(drop))).1.clone()
        });
        waking.await.unwrap_or_else(|error| Err(ProbeError::NotAsked(error.to_string())))
    }

    /// A request enters the ledger and then reads the flag, and this sets the flag and then reads
    /// the ledger. So either the server stays awake, or the request waits to wake it.
    async fn put_to_sleep(&self, backend: &Backend) {
        let residency = &backend.server.residency;
        let mut last_wake = residency.transition.lock().await;
        residency.was_put_to_sleep.store(true, Ordering::SeqCst);
        if self.has_requests_on(backend.id) {
            return residency.was_put_to_sleep.store(false, Ordering::SeqCst);
        }
        *last_wake = None;
        let prober = Prober { client: &backend.client, timeout: self.transition_timeout() };
        let backend = &*backend.name;
        match put_to_sleep(&prober).await {
            Ok(()) => tracing::info!(backend, "backend was idle, and is now asleep"),
            Err(cause) => tracing::warn!(backend, %cause, "could not put the backend to sleep"),
        }
        residency.changed.notify_one();
    }

    /// This gateway's, another replica's, or those that the engine has reported.
    fn has_requests_on(&self, id: BackendId) -> bool {
        self.statuses(id).any(|status| status.in_flight > 0 || status.outside > 0)
    }

    /// One for each of the server's data-parallel ranks, which sleep together.
    fn statuses(&self, id: BackendId) -> impl Iterator<Item = BackendStatus> {
        self.snapshot().ranks_of(id).into_iter().map(|rank| self.router.status().backend(rank.id))
    }

    fn transition_timeout(&self) -> Duration {
        self.current.load().config.limits.first_token_timeout
    }
}

fn note_wake(backend: &Backend, woken: &Result<bool, ProbeError>, asked: Instant) {
    let residency = &backend.server.residency;
    match woken {
        Ok(has_slept) => {
            residency.was_put_to_sleep.store(false, Ordering::SeqCst);
            if *has_slept {
                residency.loads.fetch_add(1, Ordering::Relaxed);
                let took = asked.elapsed();
                tracing::info!(backend = &*backend.name, ?took, "backend was woken");
            }
        }
        Err(error) => residency.wake_failed(error.clone()),
    }
    residency.changed.notify_one();
}

pub(super) async fn watch_sleep(fleet: Arc<Fleet>, id: BackendId) {
    let mut idleness: Option<Idleness> = None;
    loop {
        sleep(CHECK_PERIOD * slowdown(&fleet)).await;
        let backend = fleet.snapshot().backend(id).clone();
        let facts =
            backend.server.facts.read().as_ref().map(|it| (it.sleep_support, it.is_asleep()));
        let Some((Some(support @ (Support::PauseOnly | Support::Full)), is_asleep)) = facts else {
            continue;
        };
        let is_up = fleet.router.status().health(id) != Health::Down;
        let is_busy = fleet.statuses(id).any(|status| status.in_flight > 0);
        if is_up && is_busy && may_be_asleep(&backend.prober()).await {
            // A failure takes the backend down, which its requests see.
            let _ = fleet.wake(&backend).await;
        }
        let may_sleep = support == Support::Full && is_up && !is_asleep;
        match backend.spec.sleep_after.filter(|_| may_sleep && !fleet.has_requests_on(id)) {
            None => idleness = None,
            Some(time) if Idleness::has_lasted(&mut idleness, &backend, time).await => {
                fleet.put_to_sleep(&backend).await;
                idleness = None;
            }
            Some(_) => {}
        }
    }
}

/// A span in which an engine, by its own counts, has had no request from anyone.
struct Idleness {
    since: Instant,
    read_at: Instant,
    /// The requests that it had finished when the span began.
    finished: Option<u32>,
}

impl Idleness {
    /// It is true only straight after a reading.
    async fn has_lasted(span: &mut Option<Self>, backend: &Backend, time: Duration) -> bool {
        let is_due = |span: &Self| span.since.elapsed() >= time;
        if span.as_ref().is_some_and(|it| !is_due(it) && it.read_at.elapsed() < COUNT_PERIOD) {
            return false;
        }
        let load = read_load(&backend.prober(), EngineKind::Vllm).await.ok().flatten();
        let idle = load.filter(|load| load.running == 0 && load.waiting == 0);
        let (now, before) = (Instant::now(), span.take());
        *span = idle.map(|load| {
            let before = before.filter(|before| before.finished == load.finished);
            Self { since: before.map_or(now, |it| it.since), read_at: now, finished: load.finished }
        });
        span.as_ref().is_some_and(is_due)
    }
}

pub(crate) const CANNOT_SLEEP: &str = "cannot_sleep";

/// For a backend whose `sleep_after` has no effect.
pub(super) fn finding(backend: &tailwise_config::Backend, facts: &Facts) -> Option<Finding> {
    const START_WITH: &str = "start it with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode";
    backend.sleep_after?;
    let (evidence, fix) = match facts.sleep_support {
        _ if facts.engine != EngineKind::Vllm => ("It is not vLLM.", "remove sleep_after"),
        Some(Support::Full) => return None,
        Some(Support::PauseOnly) => ("Its enable_sleep_mode is false.", START_WITH),
        Some(Support::NoRoutes) => ("It has no /is_sleeping.", START_WITH),
        None => (
            "It has not told its sleep state.",
            "let the gateway read its /metrics, and start it without --disable-log-stats",
        ),
    };
    let text = format!("{} has sleep_after, and cannot be put to sleep: {fix}.", backend.name);
    Some(Finding { kind: CANNOT_SLEEP, text, evidence: evidence.into() })
}
