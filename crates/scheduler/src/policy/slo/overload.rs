//! What becomes of requests that cannot be on time.
//!
//! Such a request *yields* its place. Under `reject` it is then *shed*, that is, refused, and
//! one that can *spill* goes to another model. Under `defer` it takes room that no other request wants, until it has *aged* and goes first.
//!
//! Long prompts are the first to yield, so lasting overload would starve them. Each request that
//! starts therefore adds credit to its tenant's *reserved share*, and a long prompt that has
//! yielded may spend that credit to start after all.

use std::time::Duration;

use super::turn::{Turn, window};
use super::waiter::Waiter;
use crate::decision::Refusal;
use crate::id::{TenantId, Ticket};
use crate::job::Job;
use crate::model::duration;
use crate::policy::{PoolView, Selection, Step};
use crate::queue::TenantQueue;

/// The chance of a miss above which a request yields. It `is_strict` under `reject`, and for a
/// request that can spill during a peak. Outside one, misses are too rare to pay for avoiding them.
pub(super) fn max_risk(view: PoolView<'_>, is_strict: bool) -> f64 {
    /// An admitted request is then promised the SLO, so the bar is lower by this share.
    const REJECT_REDUCTION: f64 = 0.9;
    /// A new pool's predictions are too rough to refuse a request for a small risk, so the bar falls
    /// over this many dispatches.
    const DISPATCHES_TO_MATURE: f64 = 100.0;

    let bar = view.tuning().yield_risk;
    let maturity = (view.pool.dispatches as f64 / DISPATCHES_TO_MATURE).min(1.0);
    if is_strict { bar - bar * REJECT_REDUCTION * maturity * maturity } else { bar }
}

/// Starts a request, which adds to its tenant's reserved share unless it is `on_credit` from that.
pub(super) fn start(view: PoolView<'_>, selection: Selection, on_credit: bool) -> Step {
    let tokens = f64::from(selection.choice.candidate.uncached());
    let credit = if on_credit { -tokens } else { tokens * view.tuning().reserved_share };
    Step::Start { selection, credit }
}

pub(super) fn shed(view: PoolView<'_>, tenant: TenantId) -> Step {
    Step::Refuse(Refusal::Shed { retry_after: view.retry_after(tenant) })
}

/// A waiting request that can no longer meet its deadline, and what becomes of it.
pub(crate) fn next_overdue(view: PoolView<'_>) -> Option<(Ticket, Step)> {
    let (_, ticket) =
        view.queue.most_urgent().filter(|(latest_start, _)| *latest_start < view.now)?;
    let request = &view.job(ticket).ok()?.request;
    let step = if request.spills() {
        Step::Refuse(Refusal::Spill)
    } else if request.rejects() {
        shed(view, request.queues_as())
    } else {
        Step::Defer
    };
    Some((ticket, step))
}

/// Whether a request has been deferred for so long that it goes first.
pub(super) fn has_aged(view: PoolView<'_>, job: &Job) -> bool {
    job.entry().is_some_and(|entry| {
        entry.latest_start.is_none()
            && entry.expires.since(view.now) <= time_left_when_aged(view, job)
    })
}

/// A request ages after its deferral, or halfway to the queue's time limit if that is sooner.
fn time_left_when_aged(view: PoolView<'_>, job: &Job) -> Duration {
    let limit = job.request.queue_timeout(view.settings);
    limit - duration(view.pool.time_scale() * view.tuning().max_deferral).min(limit / 2)
}

/// The deferred requests that go first in a turn: those that have aged.
///
/// If a tenant's backlog cannot be cleared in time anyway, that would only make every request late.
/// Then one request at a time starts on the reserved share, and is added to `favoured`. It is the
/// newest, as the oldest are about to expire.
pub(super) fn promoted(
    view: PoolView<'_>,
    turn: &Turn,
    favoured: &mut Vec<(TenantId, Ticket)>,
) -> Vec<Ticket> {
    let has_aged = |ticket: &&Ticket| view.job(**ticket).is_ok_and(|job| has_aged(view, job));
    let mut promoted = Vec::new();
    for &tenant in &turn.tenants {
        let Some(own) = view.queue.tenant(tenant) else { continue };
        let mut aged = own.deferred().iter().take(window(view.pool)).filter(has_aged).peekable();
        let oldest = aged.peek().and_then(|ticket| view.job(**ticket).ok());
        if oldest.is_none_or(|oldest| can_clear(view, own, oldest)) {
            promoted.extend(aged);
            continue;
        }
        let still_waiting = own.favoured.filter(|ticket| own.deferred().contains(ticket));
        let newest = own.deferred().last().copied().filter(|_| own.has_credit());
        if let Some(ticket) = still_waiting.or(newest) {
            favoured.push((tenant, ticket));
            promoted.push(ticket);
        }
    }
    promoted.truncate(turn.max_requests(view.pool));
    promoted
}

/// Whether a tenant's waiting requests can all start before they expire.
fn can_clear(view: PoolView<'_>, own: &TenantQueue, oldest: &Job) -> bool {
    /// The estimate must fit this many times, since new requests take room meanwhile.
    const SAFETY_FACTOR: u32 = 2;
    let limit = oldest.request.queue_timeout(view.settings);
    let is_timing_out = own.last_timeout.is_some_and(|last| view.now.since(last) < limit);
    !is_timing_out
        && view.queue.time_to_clear(view.pool, view.backends, own)
            <= time_left_when_aged(view, oldest) / SAFETY_FACTOR
}

/// Nothing is deferred under `reject`, so there the reserved share goes to the longest prompt.
/// Returns its index among `waiters`.
pub(super) fn longest_on_credit(view: PoolView<'_>, waiters: &[Waiter]) -> Option<usize> {
    let has_credit =
        |waiter: &Waiter| view.queue.tenant(waiter.tenant).is_some_and(TenantQueue::has_credit);
    let least_prefill =
        |waiter: &Waiter| waiter.candidates.iter().map(|candidate| candidate.uncached()).min();
    let on_credit =
        waiters.iter().enumerate().filter(|(_, waiter)| waiter.rejects && has_credit(waiter));
    on_credit.max_by_key(|(_, waiter)| least_prefill(waiter)).map(|(nth, _)| nth)
}
