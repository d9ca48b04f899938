//! What a gateway keeps in its data folder: a journal that may drop records, state that is on the
//! disk before a change is acknowledged, and a checkpoint of what it counts in memory.

pub mod checkpoint;
mod error;
mod files;
pub mod journal;
mod migrations;
pub mod state;

pub use error::Error;
pub use files::{lock_folder, prepare_folder, replace_file};
