//! What the engines have in their prefix caches, and so where a conversation belongs.

mod affinity;
mod directory;
mod index;
mod runs;
mod size;

pub(crate) use affinity::Affinities;
pub(crate) use directory::Directory;
pub(crate) use index::{Bounds, Overlap, PrefixIndex};
pub(crate) use size::CacheScale;
pub use size::CacheSize;
