//! Stores and reads request records.
