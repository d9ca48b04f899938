//! What the gateway tells of its requests: records, metrics, traces, explanations and the log.

mod events;
mod explanations;
mod in_flight;
mod labels;
pub mod log;
mod metrics;
mod metrics_help;
mod pair;
mod peers;
mod recent;
mod recorder;
mod recording;
mod refusals;
mod running;
mod search;
mod series;
mod slo_now;
mod traces;
mod usage;
mod waterfall;
mod why_slow;

use tailwise_router::Router;
use tailwise_store::journal::Journal;

pub use events::Event;
pub(crate) use events::{Events, Kind, unix_seconds};
pub use explanations::Explanation;
pub(crate) use explanations::Routing;
pub(crate) use in_flight::InFlight;
pub(crate) use metrics::Metrics;
pub(crate) use pair::Pair;
pub(crate) use recent::{Readings, Recent};
pub(crate) use recorder::Recorder;
pub(crate) use recording::Recording;
pub(crate) use refusals::{LastRefusal, Refusals};
use running::Running;
use search::JustEnded;
pub use search::Requests;
pub(crate) use search::Search;
use slo_now::SloWatch;
pub use slo_now::{Output, SloNow};
pub(crate) use traces::{Trace, Traces};
pub(crate) use usage::TenantUsage;
pub use why_slow::spoken;

/// Everything that a request's record goes to.
pub(crate) struct Telemetry {
    pub in_flight: InFlight,
    pub recorder: Recorder,
    running: Running,
    recent: JustEnded,
    pub slo: SloWatch,
    pub events: Events,
    pub refusals: Refusals,
    pub usage: TenantUsage,
    pub traces: Traces,
}

impl Telemetry {
    pub fn new(journal: Journal) -> Self {
        Self {
            in_flight: InFlight::default(),
            recorder: Recorder::new(journal),
            running: Running::default(),
            recent: JustEnded::default(),
            slo: SloWatch::default(),
            events: Events::default(),
            refusals: Refusals::default(),
            usage: TenantUsage::default(),
            traces: Traces::default(),
        }
    }

    /// Looks at every running request.
    pub fn judge_slo(&self, router: &Router) {
        self.slo.judge(router.clock().now(), self.running.census(router), &self.events);
    }

    pub fn metrics(&self) -> &Metrics {
        &self.recorder.metrics
    }
}
