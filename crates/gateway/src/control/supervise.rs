//! The gateway's periodic work: flushing, saving, tidying, and logging what has changed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tailwise_router::Status;
use tailwise_scheduler::{BackendId, Health, PoolId};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::fleet::Fleet;
use crate::proxy::Proxy;
use crate::server::StalledStreams;
use crate::snapshot::Backend;

const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(500);
const SAVE_LEARNT_PERIOD: Duration = Duration::from_secs(10);

pub(super) fn start(proxy: &Arc<Proxy>, stalled: &Arc<StalledStreams>) {
    let (telemetry, current) = (proxy.telemetry.clone(), proxy.fleet.current.clone());
    tokio::spawn(async move {
        tokio::join!(telemetry.recorder.keep_flushing(), telemetry.traces.keep_sending(current))
    });
    tokio::spawn(keep_saving_learnt(proxy.fleet.clone()));
    tokio::spawn(keep_house(proxy.clone(), stalled.clone()));
}

async fn keep_saving_learnt(fleet: Arc<Fleet>) {
    loop {
        sleep(SAVE_LEARNT_PERIOD).await;
        let fleet = fleet.clone();
        let _ = spawn_blocking(move || fleet.save_learnt()).await;
    }
}

async fn keep_house(proxy: Arc<Proxy>, stalled: Arc<StalledStreams>) {
    let mut logged = Logged::default();
    loop {
        sleep(HOUSEKEEPING_PERIOD).await;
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
