//! Stores and reads request records.

mod blob;
mod budget;
mod cells;
mod clock;
mod database;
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
mod search;
mod secret;
mod seqs;
mod writer;

pub use figures::Figures;
pub use handle::{Journal, Options, Stats};
pub use losses::{Cause, Loss};
pub use reader::{Period, Position, Query, Reader, Records};
pub use search::{Filter, Found, Session};
