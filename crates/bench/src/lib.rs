//! Benchmarks of any OpenAI endpoint, and their result files.

mod compare;
mod exchange;
mod findings;
mod http_runner;
mod interval;
mod lengths;
mod measured;
mod prompts;
mod queue;
mod results;
mod runner;
mod search;
mod session;
#[cfg(test)]
mod simulated;
mod spec;
mod summary;
mod sweep;
mod target;
mod unlike;

pub use lengths::Lengths;
pub use results::Results;
pub use session::Session;
pub use spec::{Load, Spec, TargetSpec, Targets, Workload};
pub use summary::Summary;
