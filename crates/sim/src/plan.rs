//! The capacity planner.

mod fit;
mod forecast;
mod memory;
mod sizing;
mod turnover;

pub use fit::{Fitted, fit};
pub use forecast::{Change, Forecast, History};
pub use memory::{Hardware, Memory, Model, WeightsSource};
pub use sizing::Sizing;
pub use turnover::keep_present;
