//! The gateway as a whole: its start, upgrade and shutdown, new configs, and what the admin API sees.

mod admin_auth;
mod apply;
mod check;
mod checkpoint;
mod costs;
mod discovery;
mod edits;
mod gateway;
mod housekeeping;
mod ranks;
mod reload;
mod rollouts;
mod scrape;
mod search;
mod shutdown;
pub mod status;
mod systemd;
mod timeline;
mod upgrade;

pub use check::{BackendFindings, Findings, ModelFindings, check};
pub use discovery::resolve;
pub use gateway::{Gateway, StartError};
pub use reload::{ConfigFile, Reloader};
pub use search::Wanted;
pub use upgrade::{Listeners, Origin, Predecessor};
