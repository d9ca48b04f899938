//! The background work: health checks, surveys, load reports and the scheduler's tick.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tailwise_engines::{ProbeError, check_health, quirks, read_load};
use tailwise_scheduler::{BackendId, Health};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::survey::survey;
use crate::{Gateway, learnt, outbox};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(500);
/// A backend that is down is probed this many times as often, and at least this often. That is also
/// the least time between two probes.
const RETRIES_A_PERIOD: u32 = 4;
const LONGEST_RETRY_PERIOD: Duration = Duration::from_secs(5);
const SURVEY_PERIOD: Duration = Duration::from_secs(5);
/// A larger fleet is probed as much less often.
const MOST_AT_FULL_RATE: usize = 32;
const MOST_STRETCH: usize = 8;
/// Without traffic the engines' load is of no use, and scraping could keep them from sleeping.
const IDLE_AFTER: Duration = Duration::from_secs(60);
/// Start-up waits this long for the first backend to answer, and then this long for the rest.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
const LATER_ANSWERS: Duration = Duration::from_millis(500);

pub(crate) fn watch(gateway: &Arc<Gateway>, id: BackendId, watchers: &mut JoinSet<()>) {
    watchers.spawn(watch_health(gateway.clone(), id));
    watchers.spawn(watch_load(gateway.clone(), id));
}

/// Returns when the backends that are up have had time to say so.
pub(crate) async fn start(gateway: &Arc<Gateway>) {
    let ticking = gateway.clone();
    tokio::spawn(async move { ticking.dispatcher.keep_ticking().await });
    tokio::spawn(learnt::keep_saving(gateway.clone()));
    tokio::spawn(outbox::keep_emptying(gateway.clone()));
    tokio::spawn(keep_house(gateway.clone()));
    let mut deadline = Instant::now() + FIRST_ANSWER;
    let live = gateway.live();
    let mut first_results: FuturesUnordered<_> =
        live.backends().map(|it| it.seen.probed.notified()).collect();
    while let Ok(Some(())) = timeout_at(deadline, first_results.next()).await {
        if live.backends().any(|backend| gateway.status_of(backend).health != Health::Down) {
            deadline = deadline.min(Instant::now() + LATER_ANSWERS);
        }
    }
}

fn stretch(gateway: &Gateway) -> u32 {
    gateway.live.load().config.backends.len().div_ceil(MOST_AT_FULL_RATE).clamp(1, MOST_STRETCH)
        as u32
}

async fn watch_health(gateway: Arc<Gateway>, id: BackendId) {
    let health = || gateway.dispatcher.with(|scheduler, _| scheduler.health(id));
    let mut next_survey = Instant::now();
    let mut last_error = None;
    loop {
        let (backend, stretch) = (&gateway.live().backend(id).clone(), stretch(&gateway));
        let was_down = health() == Health::Down;
        let mut result = Ok(());
        if was_down || Instant::now() >= next_survey {
            result = survey(&gateway, backend, was_down).await;
            let has_models =
                backend.seen.facts.read().as_ref().is_some_and(|facts| !facts.models.is_empty());
            next_survey =
                Instant::now() + if has_models { SURVEY_PERIOD * stretch } else { Duration::ZERO };
        }
        if result.is_ok() {
            result = check_health(&backend.prober(), backend.engine()).await;
        }
        gateway.dispatcher.with(|scheduler, now| match &result {
            Ok(()) => scheduler.probe_passed(now, id),
            Err(ProbeError::Timeout(_)) => scheduler.probe_timed_out(now, id),
            Err(ProbeError::NotAsked(_) | ProbeError::Status(_, 429)) => {}
            Err(_) => scheduler.probe_failed(now, id),
        });
        let is_down = health() == Health::Down;
        match &result {
            Ok(()) if was_down => {
                tracing::info!(backend = &*backend.name, engine = %backend.engine(), "backend is up")
            }
            Err(error) if is_down && last_error.as_ref() != Some(error) => {
                tracing::warn!(backend = &*backend.name, cause = %error, "backend is down");
            }
            _ => {}
        }
        if is_down != was_down {
            gateway.survey_arms();
        }
        last_error = result.err().filter(|_| is_down);
        backend.seen.probed.notify_one();
        let period = quirks(backend.spec.engine.unwrap_or(backend.engine())).probe_period;
        let pause = (period / RETRIES_A_PERIOD).min(LONGEST_RETRY_PERIOD);
        sleep(pause).await;
        if !is_down
            && timeout(period * stretch - pause, backend.seen.resurvey.notified()).await.is_ok()
        {
            next_survey = Instant::now();
        }
    }
}

/// Apart from health, because llama.cpp's metrics block for as long as a prefill takes.
async fn watch_load(gateway: Arc<Gateway>, id: BackendId) {
    let (mut requests_seen, mut busy_at) = (0, Instant::now());
    let mut warned = false;
    loop {
        let period = quirks(gateway.live().backend(id).engine()).load_period;
        sleep(period * stretch(&gateway)).await;
        let backend = gateway.live().backend(id).clone();
        let journal = gateway.journal.stats();
        let requests = journal.written + journal.dropped;
        if std::mem::replace(&mut requests_seen, requests) != requests
            || gateway.active.load(Ordering::Relaxed) > 0
        {
            busy_at = Instant::now();
        }
        let is_down = gateway.dispatcher.with(|scheduler, _| scheduler.health(id)) == Health::Down;
        let load = match is_down || busy_at.elapsed() > IDLE_AFTER {
            true => None,
            false => read_load(&backend.prober(), backend.engine()).await.unwrap_or_else(|error| {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(backend = &*backend.name, cause = %error, "no load report; routing by the gateway's own count");
                }
                None
            }),
        };
        if let Some(load) = load {
            let requests = load.running.saturating_add(load.waiting);
            gateway.dispatcher.with(|scheduler, now| scheduler.load_reported(now, id, requests));
        }
        let before = std::mem::replace(&mut *backend.seen.load.lock(), load);
        if let Some((before, now)) = before.and_then(|it| it.preemptions.zip(load?.preemptions)) {
            backend.seen.preemptions.fetch_add(now.saturating_sub(before), Ordering::Relaxed);
        }
    }
}

async fn keep_house(gateway: Arc<Gateway>) {
    let mut ejected = HashSet::new();
    let mut slowed = HashSet::new();
    loop {
        sleep(HOUSEKEEPING_PERIOD).await;
        gateway.metrics.fold_samples();
        gateway.replicas.iter().for_each(|it| it.forget_silent_peers(&gateway));
        let live = gateway.live();
        gateway.unread.cut_off_after(live.config.limits.client_timeout);
        live.seats.iter().for_each(|backend| backend.upstream.close_stale());
        for backend in live.backends() {
            for learnt in gateway.learnt_about(backend) {
                let (key, backend, model) =
                    ((backend.id, learnt.pool), &*backend.name, &*learnt.model);
                if learnt.slowed && slowed.insert(key) {
                    let factor = format_args!("{:.1}", learnt.slowdown);
                    tracing::warn!(backend, model, %factor, "backend has slowed; shifting traffic away");
                } else if !learnt.slowed && slowed.remove(&key) {
                    tracing::info!(backend, model, "backend is back at its usual speed");
                }
            }
            let health = gateway.dispatcher.with(|scheduler, _| scheduler.health(backend.id));
            let was_ejected = match health {
                Health::Ejected => !ejected.insert(backend.id),
                _ => ejected.remove(&backend.id),
            };
            match (was_ejected, health) {
                (false, Health::Ejected) => tracing::warn!(
                    backend = &*backend.name,
                    "backend ejected: its requests keep failing"
                ),
                (true, Health::Up) => {
                    tracing::info!(backend = &*backend.name, "backend serves again")
                }
                _ => {}
            }
        }
    }
}
