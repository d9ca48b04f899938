//! What is learnt of a model on a server, from the requests that it serves.
//!
//! Times are in seconds, as `f64`. `docs/internals/routing.md` describes what is learnt from what.

mod lengths;
mod parallelism;
mod performance;
mod prefill_mode;
mod slowdown;
mod speed;
mod utilization;

use std::time::Duration;

pub(crate) use lengths::ReplyLengths;
pub use parallelism::Slots;
pub(crate) use parallelism::{Parallelism, Room};
pub(crate) use performance::{Completion, DecodePeriod, Performance, Timing};
pub(crate) use speed::{REFERENCE_TOKENS, Speed, Work};
pub(crate) use utilization::RecentWork;

/// Floors for a time that is divided by, since a learnt time can be zero.
pub(crate) const MICROSECOND: f64 = 1e-6;
pub(crate) const NANOSECOND: f64 = 1e-9;

/// Converts a predicted time, which may be negative or infinite.
pub(crate) fn duration(seconds: f64) -> Duration {
    /// A day: longer than any wait, and short enough to add to any moment.
    const MAX_SECONDS: f64 = 86_400.0;
    Duration::try_from_secs_f64(seconds.min(MAX_SECONDS)).unwrap_or_default()
}

/// Adds `sample` to a moving average over about `window` samples. Zero stands for no sample yet.
pub(crate) fn moving_average(average: Duration, sample: Duration, window: u32) -> Duration {
    if average.is_zero() { sample } else { (average * (window - 1) + sample) / window }
}
