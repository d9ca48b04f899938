//! The `slo` policy: each request goes where, and when, it costs the fewest expected SLO misses.
//!
//! - [`cost`] estimates one request on one backend, given that backend's [`backend_plan`].
//! - [`select`] picks among a request's estimates.
//! - [`plan`] lays several requests out on the backends, in order of deadline.
//! - [`round`] does that for each tenant's [`turn`], and decides what starts now.
//! - [`overload`] deals with the requests that cannot be on time, and may [`spill`] them.
//! - [`backfill`] gives batch work the room that is left, and takes it back.
//!
//! `docs/internals/routing.md` has the formulas.

mod backend_plan;
mod backfill;
mod cost;
mod overload;
mod plan;
mod round;
mod select;
mod shortlist;
mod spill;
mod turn;
mod waiter;

use tailwise_core::Moment;

use super::{Choice, PoolView, Selection, Step};
use crate::decision::{Considered, Reason, Refusal};
use crate::fleet::{Eligible, candidates};
use crate::id::{BackendId, Ticket};
use crate::model::duration;
use crate::request::Request;
use backend_plan::Planner;
pub(super) use backend_plan::backend_plans;
pub(crate) use backfill::to_preempt;
use cost::Demand;
pub(crate) use overload::next_overdue;
pub(crate) use round::{Outcome, plan_round};
pub(crate) use shortlist::try_few;
pub(super) use waiter::Waiter;

/// What becomes of a request as it arrives.
pub(crate) enum Arrival {
    Now(Step),
    /// It joins the queue, which is then planned.
    Queue {
        latest_start: Option<Moment>,
        /// If set, it needs no plan, and is routed again at that time.
        wakes_at: Option<Moment>,
    },
}

/// Starts a request at once if nobody waits and its best backend is free, which is the usual case.
pub(crate) fn on_arrival(view: PoolView<'_>, ticket: Ticket) -> Arrival {
    let start = |selection| Arrival::Now(overload::start(view, selection, false));
    let job = match view.job(ticket) {
        Ok(job) => job,
        Err(refusal) => return Arrival::Now(Step::Refuse(refusal)),
    };
    if let Some(arrival) = shortlist::try_few(view, job) {
        return arrival;
    }
    let mut waiter = match Waiter::new(view, ticket, job) {
        Ok(waiter) => waiter,
        Err(refusal) => return Arrival::Now(Step::Refuse(refusal)),
    };
    let mut plans = backend_plans(view);
    waiter.find_unavoidable_risk(&plans);
    let spare = waiter.demand.ttft_left - waiter.idle_ttft(&plans);
    if spare <= 0.0 && waiter.spill_price.is_some() {
        return Arrival::Now(Step::Refuse(Refusal::Spill));
    } else if spare <= 0.0 && job.request.scope.is_spilled {
        return Arrival::Now(overload::shed(view, waiter.tenant));
    }
    if view.queue.is_empty()
        && spare > 0.0
        && let Some(Some(selection)) = plan::lay_out(view, &mut plans, &[waiter]).pop()
        && selection.choice.estimate.starts_now
    {
        return start(selection);
    }
    // A request that even an idle fleet would serve late has no deadline to lose, and is never shed.
    Arrival::Queue {
        latest_start: (spare > 0.0).then(|| view.now + duration(spare)),
        wakes_at: None,
    }
}

/// The last moment at which a request could start and be on time, if that is still to come.
pub(crate) fn latest_start(view: PoolView<'_>, ticket: Ticket) -> Option<Moment> {
    let mut waiter = Waiter::new(view, ticket, view.job(ticket).ok()?).ok()?;
    let plans = backend_plans(view);
    waiter.find_unavoidable_risk(&plans);
    let spare = waiter.demand.ttft_left - waiter.idle_ttft(&plans);
    (spare > 0.0).then(|| view.now + duration(spare))
}

/// What a request would cost now on each backend that may take it, the best first.
pub(crate) fn explain(view: PoolView<'_>, ticket: Ticket) -> Option<Vec<Considered>> {
    let waiter = Waiter::new(view, ticket, view.job(ticket).ok()?).ok()?;
    let selection = select::cheapest(view, waiter.choices(&backend_plans(view)))?;
    Some(selection.into_considered(view.pool))
}

/// Estimates a request on the backend that another gateway has already chosen for it.
pub(crate) fn estimate_on(
    view: PoolView<'_>,
    request: &Request,
    backend: BackendId,
) -> Option<Selection> {
    let deployment = view.pool.index_of(backend)?;
    let count = view.pool.calibration.count(&request.prompt);
    let eligible = [Eligible { deployment, count }];
    let candidate = candidates(view.now, view.pool, view.backends, request, &eligible).pop()?;
    let demand = Demand::new(view, request, count.tokens);
    let estimate = cost::estimate(&Planner::new(view).plan(deployment), &candidate, demand);
    let choice = Choice { candidate, estimate };
    Some(Selection { choice, reason: Reason::Policy, among: Vec::new() })
}
