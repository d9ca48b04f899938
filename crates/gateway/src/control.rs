//! The gateway as a whole: its start and its drain, new configs, and what the admin API sees.

mod admin_auth;
mod apply;
mod check;
mod discovery;
mod edits;
mod gateway;
mod reload;
mod scrape;
pub mod status;
mod supervise;

pub use check::{BackendFindings, Findings, ModelFindings, check};
pub use discovery::resolve;
pub use gateway::{Gateway, StartError};
pub use reload::{ConfigFile, Reloader};
