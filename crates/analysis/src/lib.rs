//! Reports and A/B statistics, from records alone.

mod backends;
mod curve;
mod error;
pub mod experiment;
mod export;
mod findings;
mod groups;
mod key;
mod latency;
mod missing;
mod overview;
pub mod present;
mod reading;
mod replicas;
mod report;
mod row;
mod scope;
mod selection;
mod sorted_runs;
mod sweep;
mod tally;
mod token_cost;

pub use curve::{Crossing, Curve, crossings};
pub use error::Error;
pub use export::exported;
pub use findings::{Finding, in_context};
pub use key::Key;
pub use latency::Latency;
pub use missing::Missing;
pub use overview::Traffic;
pub use report::{Report, Summary};
pub use row::Row;
pub use scope::Scope;
pub use selection::Selection;
pub use token_cost::TokenCost;
