//! Token counts and chained prefix hashes.
