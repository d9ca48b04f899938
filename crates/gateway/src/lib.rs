//! The request's path: listener, forwarding, relay and probes.
