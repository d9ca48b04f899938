//! Batch work runs in the room that interactive requests leave, and is preempted when they need it.

use super::backend_plan::{BackendPlan, Planner, backend_plans};
use super::waiter::Waiter;
use super::{cost, select};
use crate::decision::{CostEstimate, Reason};
use crate::fleet::Preemptible;
use crate::id::Ticket;
use crate::policy::{Choice, PoolView, Selection};

/// A batch request's cheapest backend, or another that has room now and loses little of its cache.
pub(super) fn place(
    view: PoolView<'_>,
    plans: &[BackendPlan<'_>],
    waiter: &Waiter,
) -> Option<Selection> {
    let mut choices = waiter.choices(plans);
    for choice in choices.iter_mut().filter(|choice| choice.estimate.starts_now) {
        choice.estimate.starts_now = spares_whole_replies(view, plans, choice);
    }
    let selection = select::cheapest(view, choices)?;
    let cached = selection.choice.candidate.overlap.tokens;
    let selection = select::or_at_once(view, selection, |Choice { candidate, .. }| {
        candidate.credited_tokens >= cached / 2 || plans[candidate.deployment].is_idle()
    });
    Some(Selection { reason: Reason::Leftover, ..selection })
}

/// Whether the interactive replies that do not stream can bear this prefill. A stream's slack is
/// in the cost estimate, but theirs is not, since their progress is not seen.
fn spares_whole_replies(view: PoolView<'_>, plans: &[BackendPlan<'_>], choice: &Choice) -> bool {
    /// The rest of the slack is for errors, and for the prefills of interactive requests.
    const SHARE_OF_SLACK: f64 = 0.5;

    let deployment = choice.candidate.deployment;
    let (plan, ledger) = (&plans[deployment], &view.backend(deployment).ledger);
    !plan.has_serial_prefill
        || choice.estimate.occupancy
            <= SHARE_OF_SLACK * ledger.least_unseen_slack(view.now, plan.speed, plan.step)
}

/// Whether a request that would be late could be on time, if the batch work were preempted.
pub(super) fn would_make_way(view: PoolView<'_>, waiter: &Waiter) -> bool {
    let mut planner = Planner::new(view);
    waiter.candidates.iter().any(|candidate| {
        let ledger = &view.backend(candidate.deployment).ledger;
        ledger.has_preemptible() && {
            let mut plan = planner.plan(candidate.deployment);
            ledger.preemptible(view.now).for_each(|run| plan.remove(&run));
            cost::estimate(&plan, candidate, waiter.demand).late_risk <= waiter.max_risk
        }
    })
}

/// The batch requests to cancel, so that the interactive ones that wait can be on time.
pub(crate) fn to_preempt(view: PoolView<'_>) -> Vec<Ticket> {
    /// More are looked at as soon as these have started.
    const MAX_WAITERS: usize = 8;

    let deployments = 0..view.pool.deployments.len();
    let mut waiting = view.queue.interactive().take(MAX_WAITERS).peekable();
    if waiting.peek().is_none()
        || !deployments.clone().any(|at| view.backend(at).ledger.has_preemptible())
    {
        return Vec::new();
    }
    let mut plans = backend_plans(view);
    let mut victims: Vec<Vec<Preemptible>> = Vec::new();
    for at in deployments {
        let (leaving, staying): (Vec<_>, Vec<_>) =
            view.backend(at).ledger.preemptible(view.now).partition(|run| run.is_preempted);
        leaving.iter().for_each(|run| plans[at].remove(run));
        victims.push(staying);
    }
    let mut preempted = Vec::new();
    for ticket in waiting {
        let Some(waiter) = view.job(ticket).ok().and_then(|job| {
            let waiter = Waiter::new(view, ticket, job).ok()?;
            let has_deadline = job.entry()?.latest_start.is_some();
            Some(if has_deadline { waiter } else { waiter.due_in(view.pool.time_scale()) })
        }) else {
            continue;
        };
        let Some((Choice { candidate, estimate }, count)) = relieve(&plans, &victims, &waiter)
        else {
            continue;
        };
        let plan = &mut plans[candidate.deployment];
        for run in victims[candidate.deployment].drain(..count) {
            plan.remove(&run);
            preempted.push(run.ticket);
        }
        plan.book(&candidate, &estimate);
    }
    preempted
}

/// A request's best backend, and how many of the newest batch requests there must go for it.
fn relieve(
    plans: &[BackendPlan<'_>],
    victims: &[Vec<Preemptible>],
    waiter: &Waiter,
) -> Option<(Choice, usize)> {
    /// What throwing away one TTFT target of a batch request's time costs, in expected misses. It
    /// is small, as batch work has no target to miss, but spares it where nothing is at risk.
    const WASTE_WEIGHT: f64 = 0.002;
    /// The same for the request itself, which must be sent and prefilled again.
    const COST_PER_VICTIM: f64 = 0.002;

    let misses = |estimate: &CostEstimate| estimate.risk + estimate.interference;
    let mut best: Option<(f64, Choice, usize)> = None;
    for &candidate in &waiter.candidates {
        let (mut plan, mut waste) = (plans[candidate.deployment], 0.0);
        let mut runs = victims[candidate.deployment].iter();
        for count in 0.. {
            let estimate = cost::estimate(&plan, &candidate, waiter.demand);
            let cost = misses(&estimate) + waste;
            if best.is_none_or(|(least, ..)| cost < least) {
                best = Some((cost, Choice { candidate, estimate }, count));
            }
            let may_gain = best.is_some_and(|(least, ..)| waste + COST_PER_VICTIM < least);
            let Some(run) = runs.next().filter(|_| may_gain) else { break };
            plan.remove(run);
            waste += COST_PER_VICTIM + WASTE_WEIGHT * run.seconds / plan.pool.time_scale();
        }
    }
    best.map(|(_, choice, count)| (choice, count))
}
