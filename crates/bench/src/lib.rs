//! Benchmarks of any OpenAI endpoint, and their result files.

mod compare;
mod drive;
mod exchange;
mod lengths;
mod prompts;
mod results;
mod search;
mod session;
mod spec;
mod summary;
mod target;
mod unlike;

pub use lengths::Lengths;
pub use results::Results;
pub use session::Session;
pub use spec::{Load, Spec, TargetSpec, Targets, Workload};
pub use summary::Summary;
