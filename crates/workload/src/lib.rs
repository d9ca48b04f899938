//! Traffic generators and the load driver.

mod chat;
mod client;
mod conversations;
mod driver;
mod prompt_file;
mod prose;
pub mod random;
mod replay;
mod schedule;
mod trace;

pub use client::{Failure, MAX_REPLY_BYTES, read_stream, stream_observer};
pub use conversations::Conversations;
pub use driver::{ChatLoad, InvalidLoad};
pub use prompt_file::{Prompt, PromptFileError};
pub use replay::{Agents, Api, Lateness, Replay, Timing, Turn};
pub use schedule::{Lag, MAX_IN_FLIGHT, Schedule};
pub use trace::{Call, Excerpt, Pattern, Reading, Recording, TimeUnit, Trace, TraceError};
