//! Ledger, cache belief, speeds, queues, tenants and health, with no I/O.
//!
//! Events and the time go in; decisions come out of [`Scheduler::next_decision`]. A ticket is
//! live from [`Scheduler::submit`] until [`Scheduler::finish`], which is right in every state.

mod backend;
mod belief;
mod bucket;
mod budget;
mod candidate;
mod eligibility;
mod flood;
mod guardrail;
mod health;
mod lane;
mod ledger;
mod lengths;
mod parallelism;
mod plan;
mod pool;
mod prefills;
mod queue;
mod recency;
mod replica;
mod scheduler;
mod slowdown;
mod speed;
mod tenant;
mod turn;
mod types;
mod usage;
mod warm_up;

pub use bucket::{Allowance, Bucket};
pub use guardrail::{Count, Harm, Harms};
pub use health::Health;
pub use scheduler::{Denial, Knowledge, Learnt, Scheduler};
pub use tenant::{Share, TenantId, TenantRules, TenantStatus};
pub use types::*;
