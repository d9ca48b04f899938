//! Emulated engines: a step model, and an HTTP face for each engine.
//!
//! [`model::Engine`] runs in whatever time its caller supplies. [`Emulator`] runs one against the
//! real clock, behind the HTTP API of one of seven engines.

mod api;
mod call;
mod face;
mod fault;
mod job;
pub mod model;
mod pacer;
mod profile;
mod script;
mod server;
mod tokens;

pub use profile::{Curve, InvalidProfile, Profile, UnknownName};
pub use script::{InvalidScript, Script};
pub use server::{Emulator, Options, StartError};
