//! The closed loop: throughput against the number of agents.

mod fleet;
mod heat;
mod plan;
mod report;
mod score;
mod standings;

pub use plan::{Args, heats};
pub use report::{chart, text};
pub use standings::tables;
