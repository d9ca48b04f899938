//! Stores and reads request records.

mod blob;
mod budget;
mod cells;
mod database;
mod figures;
mod handle;
mod loss_log;
mod pending;
mod reader;
mod retention;
mod row;
pub(crate) mod schema;
mod secret;
mod writer;

pub use figures::Figures;
pub use handle::{Journal, Options, Stats};
pub use reader::{Period, Position, Query, Reader, Records};
