//! The real scheduler, emulated engines and a trace, in virtual time.
//!
//! A run does no I/O and reads no clock, so a scenario always gives the same result.

mod capacity;
mod ceiling;
mod misses;
pub mod plan;
mod prompts;
mod results;
mod scenario;
mod world;

pub use capacity::capacity;
pub use ceiling::ceiling;
pub use misses::{Cause, misses};
pub use results::{Fate, Results};
pub use scenario::{Agents, Clients, Incident, Replicas, Scenario, Tenant, discovered};
