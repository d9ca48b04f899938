//! Tells the journal what the backends cost, since an idle one leaves no record.

use std::sync::Arc;
use std::time::Duration;

use tailwise_store::journal::FleetCosts;

use super::Gateway;

/// How late a change of the fleet, or of the number of replicas, may be noted.
const PERIOD: Duration = Duration::from_millis(500);

pub(super) async fn keep_noting(gateway: Arc<Gateway>) {
    let (fleet, journal) = (&gateway.proxy.fleet, &gateway.proxy.telemetry.recorder.journal);
    loop {
        let per_hour = fleet
            .snapshot()
            .backends()
            .filter_map(|backend| Some((backend.name.to_string(), backend.spec.cost_per_hour?)))
            .collect();
        let replicas = fleet.router.cluster().map_or(1, |cluster| cluster.status().replicas);
        journal.set_costs(FleetCosts { per_hour, replicas });
        tokio::time::sleep(PERIOD).await;
    }
}
