//! Ledger, cache belief, speeds, queues and health, with no I/O.
//!
//! Events and the time go in; decisions come out of [`Scheduler::next_decision`]. A ticket is
//! live from [`Scheduler::submit`] until [`Scheduler::finish`], which is right in every state.

mod backend;
mod belief;
mod budget;
mod eligibility;
mod health;
mod parallelism;
mod policy;
mod pool;
mod replica;
mod scheduler;
mod speed;
mod types;

pub use health::Health;
pub use scheduler::Scheduler;
pub use types::*;
