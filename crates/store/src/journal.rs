//! Stores and reads request records.

mod blob;
mod budget;
mod cells;
mod clock;
mod costs;
mod database;
mod failover;
mod feedback;
mod figures;
mod handle;
mod loss_log;
mod losses;
mod pending;
mod reader;
mod recovery;
mod retention;
mod rollups;
mod row;
mod schema;
mod search;
mod secret;
mod seqs;
mod spilled;
mod sums;
mod writer;

pub use costs::{CostSpan, FleetCosts};
pub use failover::Part;
pub use feedback::{Score, Scores, request_key};
pub use figures::Figures;
pub use handle::{Journal, Options, Stats};
pub use losses::{Cause, Loss};
pub use reader::{Period, Position, Query, Reader, Records};
pub use rollups::{Cut, Grain, Histograms, Remainder, Rollup, RollupUse, View};
pub use search::{Filter, Found, Session};
pub use sums::{Sums, Targets};
