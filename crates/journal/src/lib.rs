//! Stores and reads request records.

mod blob;
mod budget;
mod cells;
mod error;
mod figures;
mod history;
mod journal;
mod loss_log;
mod pending;
mod reader;
mod replace;
mod retention;
mod row;
mod schema;
mod secret;
mod store;
mod writer;

pub use error::Error;
pub use figures::Figures;
pub use history::{ArmFacts, Epoch, EpochArm, History, Log, Stop};
pub use journal::{Journal, Options, Stats};
pub use reader::{Period, Position, Query, Reader, Records};
pub use replace::replace_file;
