//! The capacity planner.

mod fit;
mod fleet;
mod forecast;
mod memory;
mod sizing;
mod sweep;
mod usage;

pub use fit::{Fitted, fit};
pub use fleet::Fleet;
pub use forecast::{Change, Forecast, History};
pub use memory::{Hardware, Memory, Model, WeightsSource};
pub use sizing::{Demand, Sizing};
pub use usage::{BusyHour, Usage};

/// A capacity is given if backends that are held to what they were seen to do reach this share of
/// it. Otherwise it rests on extrapolation, and only theirs is given, as a lower bound.
const SUPPORTED_SHARE: f64 = 0.85;
