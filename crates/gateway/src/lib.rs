//! The request's path: listener, forwarding, relay and probes.

mod access;
mod api;
mod attempt;
mod backend;
mod body;
mod catalog;
mod check;
mod connect;
mod dispatcher;
mod exchange;
mod explain;
mod gateway;
mod guard;
mod headers;
mod intake;
mod learnt;
mod listener;
mod metrics;
mod offers;
mod probe;
mod relay;
mod survey;
mod tokenizers;
mod unread;
mod upstream;

pub use access::Access;
pub use check::{BackendFindings, Findings, ModelFindings, check};
pub use gateway::{Gateway, StartError};
pub use headers::RequestId;
pub use listener::{bind, serve};
