//! Ledger, cache belief, speeds, queues and health, with no I/O.
