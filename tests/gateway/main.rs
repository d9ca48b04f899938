//! The real binary, from outside: over loopback sockets, with scripted or emulated engines.
#![cfg(test)]

mod access;
mod admin;
mod bench;
mod bodies;
mod broken_streams;
mod caps;
mod check;
mod commands;
mod config;
mod connections;
mod disconnects;
mod eligibility;
mod errors;
mod export;
mod failover;
mod fairness;
mod figures;
mod health;
mod journal;
mod keys;
mod late_commit;
mod logs;
mod metrics;
mod models;
mod plan;
mod rates;
mod reload;
mod routing;
mod shutdown;
mod steering;
mod support;
mod tls;
mod tokenizers;
