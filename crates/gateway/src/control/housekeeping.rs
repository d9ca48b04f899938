//! The gateway's periodic work: flushing, saving, tidying, and logging what has changed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tailwise_router::Status;
use tailwise_scheduler::{BackendId, Health, PoolId};
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::sleep;

use super::Gateway;
use crate::server::Api;
use crate::snapshot::Backend;

const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(500);
const SAVE_LEARNT_PERIOD: Duration = Duration::from_secs(10);
/// It is how much of the spent rate limits and stored responses a killed process forgets.
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(1);
/// It is how soon gateways that share a folder know of each other's keys and spend.
const TENANTS_PERIOD: Duration = Duration::from_millis(100);

pub(super) fn start(gateway: &Arc<Gateway>) {
    gateway.spawn("records", |it| async move { it.proxy.telemetry.recorder.keep_flushing().await });
    gateway.spawn("traces", |it| async move {
        it.proxy.telemetry.traces.keep_sending(it.proxy.fleet.current.clone()).await;
    });
    gateway.spawn("learnt speeds", |it| keep_saving(it, SAVE_LEARNT_PERIOD, Gateway::save_learnt));
    gateway.spawn("checkpoint", |it| keep_saving(it, CHECKPOINT_PERIOD, Gateway::save_checkpoint));
    gateway.spawn("tenants", |it| keep_saving(it, TENANTS_PERIOD, |it| it.proxy.registry.save()));
    gateway.spawn("backend costs", super::costs::keep_noting);
    gateway.spawn("housekeeping", keep_house);
    gateway.spawn("timeline", super::timeline::keep_watching);
}

async fn keep_saving(gateway: Arc<Gateway>, period: Duration, save: fn(&Gateway)) {
    loop {
        sleep(period).await;
        let gateway = gateway.clone();
        // A panic is the supervisor's to count.
        if let Err(Ok(panic)) =
            spawn_blocking(move || save(&gateway)).await.map_err(JoinError::try_into_panic)
        {
            std::panic::resume_unwind(panic);
        }
    }
}

async fn keep_house(gateway: Arc<Gateway>) {
    let Api { proxy, stalled, supervisor, .. } = &*gateway.api;
    let (mut logged, mut journal_failure) = (Logged::default(), None);
    loop {
        sleep(HOUSEKEEPING_PERIOD).await;
        // The writer recovers from a panic by itself, so only a thread that is gone shows here.
        if proxy.telemetry.recorder.journal.has_lost_its_writer() {
            journal_failure.get_or_insert_with(|| supervisor.fail("journal writer"));
        }
        let snapshot = proxy.fleet.snapshot();
        proxy.telemetry.metrics().fold_samples();
        stalled.cut_off_after(snapshot.config.limits.client_timeout);
        for backend in &snapshot.all_backends {
            backend.client.close_stale();
        }
        for backend in snapshot.backends() {
            logged.log_changes(backend, proxy.fleet.router.status());
        }
    }
}

/// The troubles that the log has told of, and not yet of their end. The scheduler does no I/O, so
/// it cannot log them itself.
#[derive(Default)]
struct Logged {
    ejected: HashSet<BackendId>,
    slowed: HashSet<(BackendId, PoolId)>,
}

impl Logged {
    fn log_changes(&mut self, backend: &Backend, status: Status<'_>) {
        let (id, backend) = (backend.id, &*backend.name);
        for learnt in status.learnt(id) {
            let model = &*learnt.model;
            if learnt.slowed && self.slowed.insert((id, learnt.pool)) {
                let factor = format_args!("{:.1}", learnt.slowdown);
                tracing::warn!(backend, model, %factor, "backend has slowed; shifting traffic away");
            } else if !learnt.slowed && self.slowed.remove(&(id, learnt.pool)) {
                tracing::info!(backend, model, "backend is back at its usual speed");
            }
        }
        let health = status.health(id);
        if health == Health::Ejected {
            if self.ejected.insert(id) {
                tracing::warn!(backend, "backend ejected: its requests keep failing");
            }
        } else if self.ejected.remove(&id) && health == Health::Up {
            tracing::info!(backend, "backend serves again");
        }
    }
}
