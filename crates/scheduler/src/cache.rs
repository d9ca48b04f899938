//! What the engines have in their prefix caches, and so where a conversation belongs.

mod affinity;
mod index;
mod runs;
mod size;

pub(crate) use affinity::Affinities;
pub(crate) use index::{Bounds, Overlap, PrefixIndex};
pub(crate) use size::CacheScale;
pub use size::CacheSize;
