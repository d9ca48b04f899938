//! Stores and reads request records.

mod blob;
mod budget;
mod cells;
mod clock;
mod database;
mod feedback;
mod figures;
mod handle;
mod loss_log;
mod losses;
mod pending;
mod reader;
mod recovery;
mod retention;
mod row;
mod schema;
mod secret;
mod seqs;
mod writer;

pub use feedback::{Score, Scores, request_key};
pub use figures::Figures;
pub use handle::{Journal, Options, Stats};
pub use losses::{Cause, Loss};
pub use reader::{Period, Position, Query, Reader, Records};
