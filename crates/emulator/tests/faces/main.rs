//! The HTTP faces, over loopback sockets.
#![cfg(test)]

mod apis;
mod client;
mod connections;
mod discovery;
mod refusals;
mod replies;
mod scripts;
