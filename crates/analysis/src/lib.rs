//! Reports, from records alone.

mod error;
mod key;
mod latency;
mod report;
mod row;
mod table;
mod tally;

pub use error::Error;
pub use key::Key;
pub use latency::Latency;
pub use report::Report;
pub use row::Row;
