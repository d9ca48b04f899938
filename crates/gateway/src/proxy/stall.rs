//! When a request gives up on a backend that says nothing, before any timeout.
//!
//! A busy engine can look like a stuck one, so work is given up only if another backend would
//! take it. A request that has nowhere else to go waits as it would without the gateway.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tailwise_core::{Moment, Record};
use tailwise_engines::quirks;
use tailwise_router::Lease;
use tailwise_scheduler::{Alternatives, BackendId, Failure, Health};

use super::Proxy;
use super::fallback::Fallback;
use crate::request::Call;
use crate::snapshot::Backend;

/// How often a running request looks at its backend, and for the end of the gateway's drain. It is
/// well within the time that connections stay open after that.
pub(super) const CHECK_PERIOD: Duration = Duration::from_millis(500);

pub(super) const FROZEN: &str = "stopped answering, and is down";

/// Reads the state of a request that a backend has.
#[derive(Clone, Copy)]
pub(super) struct StallCheck<'a> {
    pub proxy: &'a Proxy,
    pub lease: &'a Lease,
    pub fallback: &'a Fallback,
    pub call: &'a Call,
    pub record: &'a Record,
}

impl StallCheck<'_> {
    /// It is down, and sends nothing either. One that still does is finishing what it has, as vLLM
    /// does on SIGTERM. llama.cpp then stops generating, and keeps its streams open.
    pub fn is_frozen(self, backend: &Backend) -> bool {
        backend.server.stays_down.load(Ordering::Relaxed) && self.lease.has_gone_silent()
    }

    /// Its probes pass, but it fails its requests and has stopped its streams too. A stream that
    /// has had its `last_token` since the last check knows better, without the scheduler's lock.
    pub fn is_ejected_and_silent(self, backend: &Backend, last_token: Moment) -> bool {
        let router = &self.proxy.fleet.router;
        router.clock().now().since(last_token) >= CHECK_PERIOD
            && self.lease.has_gone_silent()
            && router.status().health(backend.id) == Health::Ejected
    }

    pub fn is_overdue(self, backend: &Backend) -> bool {
        !quirks(backend.engine()).works_unseen && self.lease.is_overdue()
    }

    pub fn raise_alarm(self, backend: &Backend, waited: Duration) {
        self.proxy.telemetry.metrics().attempt_overdue(&backend.name);
        tracing::error!(
            request = &*self.record.id,
            backend = &*backend.name,
            waited = format_args!("{waited:.0?}"),
            "a first token is long overdue, and the backend sends nothing to anyone; it may hang"
        );
    }

    /// Whether another backend would get the request after such a failure.
    pub fn can_move(self, failure: Failure) -> bool {
        self.has_alternative(failure, false, &[], true)
    }

    /// Whether another backend of its own model, and none of the `excluded`, would start it now.
    pub fn can_start_elsewhere(self, failure: Failure, excluded: &[BackendId]) -> bool {
        self.has_alternative(failure, true, excluded, false)
    }

    pub fn has_alternative(
        self,
        failure: Failure,
        needs_free_slot: bool,
        excluded: &[BackendId],
        may_change_model: bool,
    ) -> bool {
        let pools = &self.fallback.pools(self.proxy, self.call, self.record, may_change_model);
        self.lease.has_alternative(Alternatives { pools, excluded, failure, needs_free_slot })
    }
}
