//! Finishing a broken stream on another backend.
//!
//! A [`Transcript`] keeps the text that the client has had. [`Rewrite::continued`] makes the request
//! that has an engine go on from there, and a [`Seam`] makes that engine's events read as part of
//! the first stream. A Messages or Responses stream is continued as a chat, through an [`Encoder`].
//!
//! [`Encoder`]: crate::Encoder
//! [`Rewrite::continued`]: crate::Rewrite::continued

mod place;
mod request;
mod seam;
mod sequence;
mod transcript;

pub(crate) use request::PREFILL_FLAGS;
pub use seam::Seam;
pub use sequence::SequenceNumber;
pub use transcript::Transcript;
