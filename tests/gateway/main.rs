//! The real binary, from outside: over loopback sockets, with scripted or emulated engines.
#![cfg(test)]

mod access;
mod bodies;
mod broken_streams;
mod check;
mod commands;
mod config;
mod connections;
mod disconnects;
mod eligibility;
mod errors;
mod failover;
mod figures;
mod health;
mod journal;
mod late_commit;
mod metrics;
mod models;
mod routing;
mod shutdown;
mod steering;
mod support;
mod tokenizers;
