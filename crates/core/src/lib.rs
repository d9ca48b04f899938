//! The types that all crates share: ids, the SLO, the request record.

mod bom;
mod duration;
mod gaps;
mod kinds;
mod moment;
mod parameters;
mod record;
mod regression;
pub mod signs;
mod slo;

pub use bom::without_bom;
pub use duration::parse_duration;
pub use gaps::Gaps;
pub use kinds::{
    Endpoint, EngineKind, FinishReason, Metric, OnOverload, Outcome, Policy, Priority, Role, Sign,
    Verdict,
};
pub use moment::Moment;
pub use parameters::Parameters;
pub use record::{
    Ahead, EngineState, Failover, Labels, Prediction, Quality, Record, TokenCount, Trial,
};
pub use regression::Regression;
pub use slo::Slo;
