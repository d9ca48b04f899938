//! Lays requests out on the backends, each on its cheapest after those before it.

use super::backend_plan::BackendPlan;
use super::waiter::Waiter;
use super::{select, spill};
use crate::decision::Reason;
use crate::policy::{Choice, PoolView, Selection};

/// Returns each waiter's selection, or `None` if it yields, and books the selections in `plans`.
///
/// It follows Moore and Hodgson's rule for the fewest late jobs: take them in order of deadline, and
/// when one would be late, drop the longest so far.
pub(super) fn lay_out(
    view: PoolView<'_>,
    plans: &mut [BackendPlan<'_>],
    waiters: &[Waiter],
) -> Vec<Option<Selection>> {
    /// Dropping an earlier request starts the layout again, so this bounds its cost.
    const MAX_RESTARTS: usize = 4;

    let unbooked = if waiters.len() > 1 { plans.to_vec() } else { Vec::new() };
    let mut dropped: Vec<usize> = Vec::new();
    let mut selections: Vec<Option<Selection>> = Vec::with_capacity(waiters.len());
    while let Some(waiter) = waiters.get(selections.len()) {
        let is_dropped = dropped.contains(&selections.len());
        let Some(selection) = (!is_dropped).then(|| place(view, plans, waiter)).flatten() else {
            selections.push(None);
            continue;
        };
        let Choice { candidate, estimate } = &selection.choice;
        let unseen =
            spill::unseen_misses(view, &plans[candidate.deployment], waiter, &selection.choice);
        let interference = estimate.interference + unseen;
        if waiter.is_protected || !is_too_risky(&selection, interference, waiter) {
            plans[candidate.deployment].book(candidate, estimate);
            selections.push(Some(selection));
        } else if let Some((longest, gain)) = best_to_yield(waiters, &selections)
            && gain > waiter.gain_by_yielding(candidate.uncached())
            && dropped.len() < MAX_RESTARTS
        {
            dropped.push(longest);
            selections.clear();
            plans.copy_from_slice(&unbooked);
        } else {
            selections.push(None);
        }
    }
    selections
}

/// A request's cheapest backend. One that has aged does not wait for that if another has room.
pub(super) fn place(
    view: PoolView<'_>,
    plans: &[BackendPlan<'_>],
    waiter: &Waiter,
) -> Option<Selection> {
    let selection = select::cheapest(view, waiter.choices(plans))?;
    Some(if waiter.has_aged { select::or_at_once(view, selection, |_| true) } else { selection })
}

/// Whether the request's chance of being late, plus `extra`, is more than it accepts. A recheck goes
/// ahead regardless, or it would stay due for ever.
pub(super) fn is_too_risky(selection: &Selection, extra: f64, waiter: &Waiter) -> bool {
    selection.reason != Reason::Recheck
        && selection.choice.estimate.late_risk + extra > waiter.max_risk
}

/// Of the waiters laid out so far that may yield, the one that the others gain most by.
fn best_to_yield(
    waiters: &[Waiter],
    selections: &[Option<Selection>],
) -> Option<(usize, (bool, f64))> {
    let laid_out = waiters.iter().zip(selections).enumerate();
    let gains = laid_out.filter_map(|(nth, (waiter, selection))| {
        let uncached =
            selection.as_ref().filter(|_| !waiter.is_protected)?.choice.candidate.uncached();
        Some((nth, waiter.gain_by_yielding(uncached)))
    });
    gains.max_by(|(_, one), (_, other)| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)))
}
