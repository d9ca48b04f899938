//! The HTTP faces, over loopback sockets.
#![cfg(test)]

mod client;
mod connections;
mod discovery;
mod refusals;
mod replies;
