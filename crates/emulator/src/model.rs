//! The step model. It does no I/O and reads no clock: time goes in and events come out, and the
//! same seed and calls give the same events.

mod cost;
mod engine;
mod kv;

use tailwise_core::Moment;

pub use engine::Engine;

/// Tokens in a block, the unit of KV memory and of the prefix cache.
pub const BLOCK_TOKENS: u32 = 16;

#[derive(Clone, Debug)]
pub struct Request {
    /// The caller's name for it, unique among the requests in this engine.
    pub id: u64,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// A hash for each whole block of the prompt and then the output, each covering all that
    /// precedes it. The list may end early: later blocks take memory and are never reused.
    pub block_hashes: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub id: u64,
    pub at: Moment,
    pub kind: EventKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// It left the queue. Not repeated after a preemption.
    Started {
        cached_tokens: u32,
    },
    Token,
    /// Follows the last token, at the same moment.
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("a request needs at least one token of prompt and one of output")]
    Empty,
    #[error("the prompt and the output do not fit the context")]
    TooLong,
    #[error("the queue is full")]
    QueueFull,
}

/// What an engine holds now, and what it has done since it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Held by running requests.
    pub used_blocks: usize,
    /// Held by no request, and kept until the room is needed.
    pub idle_blocks: usize,
    pub capacity_blocks: usize,
    pub totals: Totals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Of the requests that started, cached tokens included.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub preemptions: u64,
}
