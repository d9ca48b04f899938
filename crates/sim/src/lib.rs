//! The real scheduler, emulated engines and a trace, in virtual time.
//!
//! A run does no I/O and reads no clock, so a scenario always gives the same result.

mod capacity;
pub mod plan;
mod prompts;
mod results;
mod scenario;
mod world;

pub use capacity::capacity;
pub use results::{Fate, Results};
pub use scenario::{Clients, Incident, Scenario, Tenant};
