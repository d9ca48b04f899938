//! Keeps the old and the new process within the same limits while both run.
//!
//! The old one reports, and the new one answers with a report of its own. After several upgrades
//! in quick succession the processes form a chain, and each passes on what it hears. So none exits
//! before those older than it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tailwise_router::{Held, Router, StoredResponse};
use tailwise_scheduler::{Spent, TenantId};
use tokio::sync::watch;

use super::channel::{Channel, Message, Report};

/// It bounds how long a freed slot stays unused, and a taken one can be taken twice.
const REPORT_PERIOD: Duration = Duration::from_millis(20);
/// A process that has been silent for this long is taken to be gone.
const MAX_SILENCE: Duration = Duration::from_secs(10);

pub(in crate::control) struct Overlap {
    router: Arc<Router>,
    /// The slots that older and newer processes hold, by [`Side`].
    held: Mutex<[Option<Held>; 2]>,
    status: watch::Sender<Status>,
}

#[derive(Clone, Copy)]
enum Side {
    Older,
    Newer,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Status {
    older_processes: u32,
    has_successor: bool,
    /// This process or a newer one has been told to stop.
    is_stopping: bool,
    /// This process has changed its config or its drains.
    has_changed: bool,
    /// A newer process has another config, or other drains.
    is_outdated: bool,
    /// The next report to the successor is the last.
    is_leaving: bool,
}

/// Dropping it, even in a panic, forgets the processes on its side.
struct Link(Arc<Overlap>, Side);

impl Overlap {
    pub fn new(router: Arc<Router>) -> Arc<Self> {
        Arc::new(Self { router, held: Mutex::default(), status: watch::Sender::default() })
    }

    pub fn older_processes(&self) -> u32 {
        self.status.borrow().older_processes
    }

    /// The requests that older processes run on a backend, or have waiting and may send there.
    pub fn older_requests_on(&self, identity: u64) -> u32 {
        let older = &self.held.lock()[Side::Older as usize];
        older.as_ref().and_then(|held| held.backends.get(&identity).copied()).unwrap_or(0)
    }

    /// Tells the older processes that their rules no longer hold.
    pub fn announce_change(&self) {
        self.change(|status| status.has_changed = true);
    }

    pub fn mark_outdated(&self) {
        self.change(|status| status.is_outdated = true);
    }

    pub async fn outdated(&self) {
        self.until(|status| status.is_outdated).await;
    }

    /// Passes a shutdown on to the older processes.
    pub fn stop(&self) {
        self.change(|status| status.is_stopping = true);
    }

    pub async fn stopping(&self) {
        self.until(|status| status.is_stopping).await;
    }

    pub async fn older_processes_ended(&self) {
        self.until(|status| status.older_processes == 0).await;
    }

    /// Returns once the successor, if there is one, has had the last report.
    pub async fn leave(&self) {
        self.change(|status| status.is_leaving = true);
        self.until(|status| !status.has_successor).await;
    }

    /// What a new process starts from.
    pub(super) fn all_counts(&self, cursor: &mut u64) -> Report {
        self.report(Side::Newer, self.router.take_all_spent(), cursor)
    }

    pub(super) fn take_in_all(&self, mut report: Report, cursor: &mut u64) {
        self.charge(std::mem::take(&mut report.charges));
        self.take_in(Side::Older, report);
        // The old process need not be told of these.
        self.router.responses_since(cursor);
    }

    pub(super) fn report_to_successor(self: &Arc<Self>, mut channel: Channel, mut cursor: u64) {
        self.change(|status| status.has_successor = true);
        self.spawn_link(Side::Newer, move |this| {
            channel.set_timeout(MAX_SILENCE)?;
            loop {
                let is_last = this.status.borrow().is_leaving;
                let report = this.report(Side::Newer, this.router.take_charges(), &mut cursor);
                channel.send(&Message::Report(report))?;
                this.take_in(Side::Newer, channel.receive_report()?);
                if is_last {
                    return Ok(());
                }
                std::thread::sleep(REPORT_PERIOD);
            }
        });
    }

    pub(super) fn answer_predecessor(
        self: &Arc<Self>,
        mut channel: Channel,
        first: Report,
        mut cursor: u64,
    ) {
        self.take_in(Side::Older, first);
        self.spawn_link(Side::Older, move |this| {
            channel.set_timeout(MAX_SILENCE)?;
            loop {
                channel.send(&Message::Report(this.report(
                    Side::Older,
                    Vec::new(),
                    &mut cursor,
                )))?;
                this.take_in(Side::Older, channel.receive_report()?);
            }
        });
    }

    fn spawn_link(
        self: &Arc<Self>,
        side: Side,
        exchange: impl FnOnce(&Self) -> io::Result<()> + Send + 'static,
    ) {
        let link = Link(self.clone(), side);
        tokio::task::spawn_blocking(move || {
            let link = link;
            match (side, exchange(&link.0)) {
                (Side::Newer, Ok(())) => {}
                (Side::Newer, Err(error)) => tracing::error!(%error, "the new process is gone"),
                (Side::Older, _) => tracing::info!("the old process has ended"),
            }
        });
    }

    /// The older process's requests came first, so the newer leaves room for those that wait.
    fn report(&self, to: Side, charges: Vec<(TenantId, Spent)>, cursor: &mut u64) -> Report {
        let (own, beyond) = match to {
            Side::Newer => (self.router.held(true), Side::Older),
            Side::Older => (self.router.held(false), Side::Newer),
        };
        let Held { tenants, backends } =
            self.held.lock()[beyond as usize].iter().fold(own, Held::plus);
        let charges = charges.into_iter().map(|(id, spent)| (id.0, spent.requests, spent.tokens));
        let responses = self.router.responses_since(cursor).into_iter();
        let responses = responses.map(|(id, it)| (id, it.tenant.0, it.server, it.conversation));
        let Status { older_processes, is_stopping, has_changed, is_outdated, .. } =
            *self.status.borrow();
        Report {
            tenant_slots: tenants,
            backend_slots: backends,
            charges: charges.collect(),
            responses: responses.collect(),
            older_processes,
            is_stopping,
            has_changed: has_changed || is_outdated,
        }
    }

    fn take_in(&self, from: Side, report: Report) {
        // Replicas hear of each other's charges through Redis.
        if self.router.cluster().is_none() {
            self.charge(report.charges);
        }
        for (id, tenant, server, conversation) in report.responses {
            let tenant = TenantId(tenant);
            self.router.restore_response(id, StoredResponse { tenant, server, conversation });
        }
        let held = Held { tenants: report.tenant_slots, backends: report.backend_slots };
        self.set_held(from, Some(held));
        self.change(|status| match from {
            Side::Older => status.older_processes = report.older_processes + 1,
            Side::Newer => {
                status.is_stopping |= report.is_stopping;
                status.is_outdated |= report.has_changed;
            }
        });
    }

    fn charge(&self, charges: Vec<(u64, f64, f64)>) {
        for (tenant, requests, tokens) in charges {
            self.router.charge(TenantId(tenant), Spent { requests, tokens }, Duration::ZERO);
        }
    }

    fn set_held(&self, side: Side, held: Option<Held>) {
        let mut sides = self.held.lock();
        sides[side as usize] = held;
        let sum = sides.iter().flatten().cloned().reduce(|sum, held| sum.plus(&held));
        self.router.set_held_elsewhere(sum);
    }

    fn change(&self, change: impl FnOnce(&mut Status)) {
        self.status.send_modify(change);
    }

    async fn until(&self, is_so: impl FnMut(&Status) -> bool) {
        let _ = self.status.subscribe().wait_for(is_so).await;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let Self(overlap, side) = self;
        overlap.set_held(*side, None);
        overlap.change(|status| match side {
            Side::Older => status.older_processes = 0,
            Side::Newer => status.has_successor = false,
        });
    }
}
