//! The OpenAI wire: request views, byte splices, stream scanning and errors.
//!
//! Nothing here does I/O or reads a clock.

mod cache_hits;
mod conversation;
mod end_user;
mod engine_fields;
mod error;
mod event;
mod form;
mod json;
mod members;
mod outline;
mod packed;
mod pattern;
mod quality;
mod reply;
mod request;
mod resume;
mod rewrite;
mod splice;
pub mod sse;
mod stream;
mod translate;

pub use cache_hits::{hide_cache_hits, hide_cache_hits_in_events};
pub use conversation::{Piece, PromptReader, Stretch, read_prompt, walk_prompt};
pub use error::{ApiError, ErrorCode};
pub use outline::{KnownRuns, MIN_RUN_BYTES, Run};
pub use quality::{Expected, Opening, Output, fits_schema};
pub use reply::{EngineError, Usage, WholeReply};
pub use request::RequestView;
pub use resume::{Seam, SequenceNumber, Transcript};
pub use rewrite::{Dialect, Rewrite};
pub use stream::{StreamEnd, StreamObserver, StreamOptions};
pub use translate::{Encoder, ReplyOptions, Translation, Untranslatable, is_translatable};
