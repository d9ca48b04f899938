//! Reports and A/B statistics, from records alone.

mod backends;
mod curve;
mod error;
pub mod experiment;
mod export;
mod failover;
mod findings;
mod key;
mod latency;
mod missing;
mod overview;
pub mod present;
mod report;
mod row;
mod selection;
mod sorted_runs;
mod sweep;
mod tally;

pub use curve::{Crossing, Curve, crossings};
pub use error::Error;
pub use export::exported;
pub use findings::{Finding, in_context};
pub use key::Key;
pub use latency::Latency;
pub use missing::Missing;
pub use overview::Traffic;
pub use report::Report;
pub use row::Row;
pub use selection::Selection;
