//! Decides which backend serves each request, and when. It does no I/O and reads no clock, so the
//! same code runs in the gateway, the simulator and the planner.
//!
//! Events and the time go into [`Scheduler`], and decisions come out of
//! [`Scheduler::next_decision`]. `docs/internals/routing.md` describes the rules.
//!
//! A module imports only those above it in this table, which `tests/layout.rs` checks.
//!
//! | Module | Holds |
//! |---|---|
//! | `id`, `settings`, `request`, `decision` | The plain data that goes in and comes out |
//! | `model` | What is learnt of a model on a server: speed, parallelism, reply lengths |
//! | `cache` | The prefix index, and conversations' affinity |
//! | `fleet` | Backends, their ledgers and health, and the pools that they form |
//! | `tenant` | Concurrency caps and rate limits |
//! | `queue` | Fair queues |
//! | `admission` | Which conversations are in the working set |
//! | `job` | The state of one request |
//! | `policy` | The choice of a backend. It reads all of the above and changes nothing |
//! | `scheduler` | Passes each event to those parts, and carries out the policy's choices |
//!
//! A *backend* is a server. A *deployment* is one model on one backend, and a *pool* is the
//! deployments behind one public model name. TTFT is the time to the first token, and TPOT the time
//! for each output token after it.

mod admission;
mod cache;
mod decision;
mod fleet;
mod guardrail;
mod id;
mod job;
mod model;
mod policy;
mod queue;
mod request;
mod scheduler;
mod settings;
mod tenant;

pub use cache::CacheSize;
pub use decision::{
    Considered, Context, CostEstimate, Decision, Denial, Placement, Reason, Refusal, Wait,
};
pub use fleet::{
    Alternatives, BackendStatus, Capacity, Health, Knowledge, Learnt, Load, ModelLimit, ServedModel,
};
pub use guardrail::{Count, Harm, Harms};
pub use id::{BackendId, PoolId, TenantId, Ticket};
pub use model::Slots;
pub use request::{Ending, Failure, Lack, Progress, Request, Scope, Served, Spill};
pub use scheduler::Scheduler;
pub use settings::{Rules, Settings, Tuning};
pub use tenant::{Allowance, Bucket, Share, Spent, TenantRules, TenantStatus};
