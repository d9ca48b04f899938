//! Traffic generators and the load driver.

mod chat;
mod client;
mod driver;
mod prose;
pub mod random;
mod replay;
mod trace;

pub use client::Failure;
pub use driver::{ChatLoad, InvalidLoad};
pub use replay::{Api, Lag, Lateness, Replay, Timing};
pub use trace::{Call, Excerpt, Pattern, Reading, Recording, TimeUnit, Trace, TraceError};
