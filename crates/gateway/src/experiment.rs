//! Experiments in force: their epochs, their stops and the guardrail, and each request's part in one.

mod enrolment;
mod inventory;
mod registry;
mod running;
mod stops;

pub(crate) use enrolment::Enrolment;
pub use registry::Experiments;
