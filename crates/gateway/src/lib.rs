//! The gateway: everything between a client's socket and the router.
//!
//! A request's path is in `proxy.rs`. The folders are listed here in the order in which they may
//! depend on each other: each imports only those above it.

// Restarts background tasks.
mod supervisor;

// The config in force, as data.
mod snapshot;

// Records, metrics, traces, explanations and the log.
mod observe;

// Keys, and what keeps tenants apart.
mod tenants;

// Probes, backends' facts and the catalog of models.
mod fleet;

// From a request's bytes to a `Call`.
mod request;

// Arms, shadows and the guardrail.
mod experiment;

// Attempts, retries and the relay of a reply.
mod proxy;

// Listeners, routes and their layers.
mod server;

// Start, reload, upgrade and periodic work. It alone sees every part.
mod control;

pub use control::{
    BackendFindings, ConfigFile, Findings, Gateway, Listeners, ModelFindings, Origin, Predecessor,
    Reloader, StartError, Wanted, check, resolve, status,
};
pub use experiment::{Experiments, RolloutChange};
pub use fleet::served_models::served_names;
pub use observe::{Event, Explanation, Requests, SloNow, log, spoken};
pub use server::{Connection, ListenError, RequestIdLayer, bind};
pub use tenants::Key;
