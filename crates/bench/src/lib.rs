//! Benchmarks of any OpenAI endpoint, and their result files.

mod additions;
mod changes;
mod compare;
mod contract;
mod engine_load;
mod exchange;
mod faults;
mod findings;
mod gate;
mod http_runner;
mod interval;
mod lengths;
mod measured;
mod method;
mod prompts;
mod queue;
mod real_prompts;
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

pub use additions::{Additions, Source};
pub use gate::{Gate, Outcome};
pub use lengths::Lengths;
pub use results::Results;
pub use session::Session;
pub use spec::{Load, Spec, TargetSpec, Targets, Workload};
pub use summary::{Question, Summary};
