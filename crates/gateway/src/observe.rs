//! What the gateway tells of its requests: records, metrics, traces, explanations and the log.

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
mod traces;
mod usage;

use tailwise_store::journal::Journal;

pub use explanations::Explanation;
pub(crate) use explanations::{Explanations, Routing};
pub(crate) use in_flight::InFlight;
pub(crate) use metrics::Metrics;
pub(crate) use pair::Pair;
pub(crate) use recent::{Readings, Recent};
pub(crate) use recorder::Recorder;
pub(crate) use recording::Recording;
pub(crate) use traces::{Trace, Traces};
pub(crate) use usage::TenantUsage;

/// Everything that a request's record goes to.
pub(crate) struct Telemetry {
    pub in_flight: InFlight,
    pub recorder: Recorder,
    pub explanations: Explanations,
    pub usage: TenantUsage,
    pub traces: Traces,
}

impl Telemetry {
    pub fn new(journal: Journal) -> Self {
        Self {
            in_flight: InFlight::default(),
            recorder: Recorder::new(journal),
            explanations: Explanations::default(),
            usage: TenantUsage::default(),
            traces: Traces::default(),
        }
    }

    pub fn metrics(&self) -> &Metrics {
        &self.recorder.metrics
    }
}
