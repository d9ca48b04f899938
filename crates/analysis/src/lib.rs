//! Reports, from records alone.
