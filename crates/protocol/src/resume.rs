//! Finishing a broken stream on another backend.
//!
//! A [`Transcript`] keeps the text that the client has had. [`Rewrite::continued`] makes the request
//! that has an engine go on from there, and a [`Seam`] makes that engine's events read as part of
//! the first stream. Only chat and completions have them so far.
//!
//! [`Rewrite::continued`]: crate::Rewrite::continued

mod request;
mod seam;
mod transcript;

pub use seam::Seam;
pub use transcript::Transcript;
