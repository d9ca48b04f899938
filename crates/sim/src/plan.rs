//! The capacity planner.

mod fit;
mod forecast;
mod memory;
mod sizing;

pub use fit::{Fitted, fit};
pub use forecast::{Change, Forecast, History};
pub use memory::{Hardware, Memory};
pub use sizing::Sizing;
