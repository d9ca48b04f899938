//! Batch work runs in the room that interactive requests leave, and is preempted when they need it.

use super::backend_plan::{BackendPlan, Planner, backend_plans};
use super::waiter::Waiter;
use super::{cost, select};
use crate::decision::{CostEstimate, Reason};
use crate::fleet::Preemptible;
use crate::id::Ticket;
use crate::policy::{Choice, PoolView, Selection};

/// Where a batch request goes.
pub(super) enum Place {
    /// It starts there now if its estimate says so.
    On(Selection),
    /// It waits for a backend that has its prefix, and leaves the others to the requests behind it.
    AfterItsPrefix,
}

/// Nobody waits for a batch request, so it goes where it is least work, or to a backend that is idle.
pub(super) fn place(
    view: PoolView<'_>,
    plans: &[BackendPlan<'_>],
    waiter: &Waiter,
) -> Option<Place> {
    let mut choices = waiter.choices(plans);
    let (all, cached) =
        (choices.len(), choices.iter().map(|it| it.candidate.overlap.tokens).max()?);
    choices.retain(|Choice { candidate, .. }| {
        let loses_little =
            cached.saturating_sub(candidate.credited_tokens) <= candidate.uncached() / 2;
        loses_little || plans[candidate.deployment].is_idle()
    });
    for choice in choices.iter_mut().filter(|choice| choice.estimate.starts_now) {
        let plan = &plans[choice.candidate.deployment];
        choice.estimate.starts_now = !is_making_way(view, choice)
            && is_within_slow_start(view, plan, choice)
            && leaves_headroom(view, plan, choice);
    }
    if choices.len() < all && !choices.iter().any(|choice| choice.estimate.starts_now) {
        return Some(Place::AfterItsPrefix);
    }
    let selection = select::or_at_once(view, select::cheapest(view, choices)?, |_| true);
    Some(Place::On(Selection { reason: Reason::Leftover, ..selection }))
}

/// Whether so many interactive requests wait that the pool has no room to spare.
pub(super) fn must_pause(view: PoolView<'_>) -> bool {
    /// In a large pool, some always wait for particular backends.
    const DEPLOYMENTS_PER_WAITER: usize = 8;
    view.queue.interactive().nth(view.pool.deployments.len() / DEPLOYMENTS_PER_WAITER).is_some()
}

/// Whether the backend would still have room for a burst. Preemption frees slots and memory at once,
/// but it cannot give running replies back the slack that batch prefills have spent.
fn leaves_headroom(view: PoolView<'_>, plan: &BackendPlan<'_>, choice: &Choice) -> bool {
    /// Prefills take at most this share of the time. The gaps absorb errors, which would otherwise
    /// add up to a queue in the engine that no first token shows.
    const MAX_PREFILL_SHARE: f64 = 0.75;
    /// This share of the KV memory is left for conversations to stay cached in.
    const FREE_MEMORY: f64 = 0.3;
    /// In TTFT targets: the slack that streams must have, so that a new request need not wait for it.
    const STREAM_SLACK: f64 = 0.15;
    /// A prefill may take this share of the slack of the replies that do not stream, as theirs is
    /// only inferred.
    const SHARE_OF_UNSEEN_SLACK: f64 = 0.3;

    let (PoolView { now, pool, .. }, Choice { candidate, estimate }) = (view, choice);
    let deployment = &pool.deployments[candidate.deployment];
    let spares_replies =
        || estimate.occupancy <= SHARE_OF_UNSEEN_SLACK * plan.unseen_slack(view, candidate);
    if plan.is_idle() || !estimate.is_deprioritized {
        return spares_replies();
    }
    let own = deployment.recent_backfill.utilization(now, pool.recent_window(), plan.speed);
    let memory = f64::from(deployment.model.kv_tokens.unwrap_or(0));
    plan.kv_free - estimate.kv_tokens >= FREE_MEMORY * memory
        && (!plan.has_serial_prefill
            || (plan.prefill_share + own.prefill <= MAX_PREFILL_SHARE
                && plan.least_slack() >= STREAM_SLACK * pool.time_scale()
                && spares_replies()))
}

/// Until a backend's speed is known, nothing else tells when it is full. As in TCP, each reply that
/// has been timed allows for one more request at once.
fn is_within_slow_start(view: PoolView<'_>, plan: &BackendPlan<'_>, choice: &Choice) -> bool {
    const INITIAL_WINDOW: f64 = 4.0;
    /// By this many timings the estimates have settled.
    const SAMPLES_TO_SETTLE: u32 = 100;
    let samples = view.pool.deployments[choice.candidate.deployment].speed().samples;
    samples >= SAMPLES_TO_SETTLE || plan.streams < INITIAL_WINDOW + f64::from(samples)
}

/// Room that has just been taken back is kept free for a TTFT target, for the rest of the burst.
fn is_making_way(view: PoolView<'_>, choice: &Choice) -> bool {
    let preempted_at = view.backend(choice.candidate.deployment).preempted_at;
    preempted_at.is_some_and(|at| view.now.seconds_after(at) < view.pool.time_scale())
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
    const WASTE_WEIGHT: f64 = 0.0005;
    /// The same for the request itself, which must be sent and prefilled again.
    const COST_PER_VICTIM: f64 = 0.0005;

    /// The cost of having waited a TTFT target for a slot. When one will free is only a guess, which
    /// should not keep a request waiting until its deadline is near.
    const SLOT_WAIT_WEIGHT: f64 = 0.05;

    let misses = |estimate: &CostEstimate| estimate.risk + estimate.interference;
    let mut best: Option<(f64, Choice, usize)> = None;
    for &candidate in &waiter.candidates {
        let (mut plan, mut waste) = (plans[candidate.deployment], 0.0);
        let mut runs = victims[candidate.deployment].iter();
        for count in 0.. {
            let estimate = cost::estimate(&plan, &candidate, waiter.demand);
            let waited = (1.0 - waiter.demand.ttft_left / plan.pool.time_scale()).max(0.0);
            let slot_wait = if plan.has_slot() { 0.0 } else { SLOT_WAIT_WEIGHT * waited };
            let cost = misses(&estimate) + slot_wait + waste;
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
