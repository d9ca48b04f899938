//! The scheduler in real time: its lock, its tick and the other replicas.
//!
//! A [`Router`] has four faces:
//!
//! - [`Router::admit`] takes a request and returns its [`Lease`].
//! - [`Router::apply`] changes the backends, pools and tenants, all in one step.
//! - [`Router::report`] takes what a probe or a reply has shown of a backend.
//! - [`Router::status`] reads the state back as plain data.
//!
//! It also shares with the other replicas which backend keeps each stored response, and
//! passes what it has counted to the gateway's next process (`restart.rs`).
//!
//! All its times are on tokio's clock, so a test can pause them.

mod clock;
mod fleet;
mod lease;
mod replicas;
mod responses;
mod restart;
mod router;
mod status;

pub use clock::Clock;
pub use fleet::FleetUpdate;
pub use lease::{Lease, Waits};
pub use responses::StoredResponse;
pub use restart::Held;
pub use router::{Report, Router};
pub use status::Status;
