//! The scheduler through its public interface, in virtual time.

#![allow(clippy::unwrap_used, clippy::panic)]

mod admission;
mod decisions;
mod eligibility;
mod fleet;
mod health;
mod peers;
mod policies;
mod queueing;
mod reconfiguring;
mod shared_queue;
mod shares;
mod spare_room;
mod spill;
mod stalls;
mod steering;
mod swapping;
mod tenants;
mod toy;
