//! Experiments in force: their epochs, stops, rollouts and guardrail, each request's part in one,
//! and clients' scores.

mod enrolment;
mod feedback;
mod inventory;
mod losers;
mod registry;
mod rollouts;
mod running;
mod stops;

pub(crate) use enrolment::Enrolment;
pub(crate) use feedback::Delivery;
pub use registry::Experiments;
pub use rollouts::RolloutChange;
