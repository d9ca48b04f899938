//! The gateway's life from its first request to its exit.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Gateway, systemd};
use crate::server::Phase;

/// How long the requests that were cut off get to send their errors.
const FLUSH_TIME: Duration = Duration::from_secs(2);
/// How long they then get to write their records.
const SETTLE_TIME: Duration = Duration::from_secs(1);
/// After a hand-over, how long an admin connection that was just accepted gets to send its request.
/// Idle ones are then closed, as this process's figures are no longer the gateway's.
const ADMIN_GRACE: Duration = Duration::from_secs(1);

impl Gateway {
    /// Serves until `stop` resolves or a new process takes over, and then finishes its requests.
    /// They are cut off if `stop` resolves twice. `admin` runs [`Self::serve_admin`].
    pub async fn run(
        self: &Arc<Self>,
        listener: TcpListener,
        admin: impl Future<Output = ()> + Send + 'static,
        mut stop: impl AsyncFnMut(),
    ) -> io::Result<()> {
        // As tasks they run on workers, so that a new connection wakes no other thread.
        let api = tokio::spawn(self.api.clone().serve(listener, self.api_phase.subscribe()));
        let (api, admin) = (api.map(drop).shared(), tokio::spawn(admin).map(drop).shared());
        let (mut phase, mut result) = (self.api_phase.subscribe(), Ok(()));
        let is_handed_over = tokio::select! {
            biased;
            () = Phase::HandedOver.reached(&mut phase) => true,
            () = stop() => false,
            _ = futures_util::future::select(api.clone(), admin.clone()) => {
                // An idle listener ends at the hand-over, which may have come since the first branch
                // was polled.
                let is_handed_over = *self.api_phase.borrow() >= Phase::HandedOver;
                if !is_handed_over {
                    result = Err(io::Error::other("a listener's task has failed"));
                }
                is_handed_over
            }
        };
        self.upgrades.cancel().await;
        self.proxy.shadows.abort_all();
        let in_flight = &self.proxy.telemetry.in_flight;
        let drain_timeout = self.proxy.fleet.snapshot().config.limits.drain_timeout;
        let deadline = Instant::now() + drain_timeout;

        if is_handed_over {
            tracing::info!(requests = in_flight.count(), "finishing this process's connections");
            let close_admin = async {
                let _ = timeout(ADMIN_GRACE, admin.clone()).await;
                self.admin_phase.send_replace(Phase::Closing);
            };
            let close_api = async {
                tokio::select! {
                    () = api.clone() => return,
                    () = self.overlap.outdated() => {}
                }
                // A request on an idle connection could use a revoked key, or a drained backend.
                tracing::info!("the config or the drains have changed; closing idle connections");
                self.api_phase.send_replace(Phase::Closing);
                api.clone().await;
            };
            tokio::select! {
                biased;
                () = stop() => self.overlap.stop(),
                () = self.overlap.stopping() => {}
                () = sleep_until(deadline) => {}
                _ = async { tokio::join!(close_api, close_admin) } => {}
            }
        } else {
            systemd::notify("STOPPING=1");
            self.overlap.stop();
        }

        in_flight.start_draining();
        tracing::info!(requests = in_flight.count(), "draining");
        let drained = async {
            in_flight.until_empty(drain_timeout).await;
            self.api_phase.send_replace(Phase::Closing);
            api.clone().await;
        };
        let is_hurried = tokio::select! {
            () = drained => false,
            () = sleep_until(deadline) => false,
            () = stop() => true,
        };

        in_flight.start_cutting_off();
        self.enter(Phase::Closing);
        let closed = async || _ = tokio::join!(api.clone(), admin.clone());
        let _ = timeout(FLUSH_TIME, closed()).await;
        in_flight.start_dropping_replies();
        self.enter(Phase::Closed);
        closed().await;
        in_flight.until_empty(SETTLE_TIME).await;

        self.flush().await;
        if !is_hurried {
            tokio::select! {
                () = self.overlap.older_processes_ended() => {}
                () = stop() => {}
            }
        }
        self.overlap.leave().await;
        self.save_checkpoint();
        result
    }

    /// The API goes first, as [`Self::run`] reads its phase to tell why either listener has ended.
    pub(super) fn enter(&self, phase: Phase) {
        self.api_phase.send_replace(phase);
        self.admin_phase.send_replace(phase);
    }

    async fn flush(&self) {
        let (fleet, telemetry) = (&self.proxy.fleet, &self.proxy.telemetry);
        self.proxy.registry.sync_with_replicas().await;
        self.proxy.registry.close();
        if let Some(cluster) = fleet.router.cluster() {
            cluster.leave().await;
        }
        telemetry.traces.flush(&fleet.snapshot().config).await;
        telemetry.recorder.flush();
        telemetry.recorder.journal.close();
        self.save_learnt();
        self.proxy.experiments.refresh();
    }
}
