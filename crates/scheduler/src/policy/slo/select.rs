//! Picks one of a request's choices: the cheapest, unless there is a reason to prefer another.

use crate::decision::Reason;
use crate::fleet::break_tie;
use crate::policy::{Choice, PoolView, Selection};

pub(super) fn cheapest(view: PoolView<'_>, among: Vec<Choice>) -> Option<Selection> {
    let best = among.iter().min_by(|one, other| one.by_cost(other))?;
    let (choice, reason) = if best.candidate.has_affinity {
        (best, Reason::Affinity)
    } else if let Some(own) = among.iter().find(|choice| keeps_cold_affinity(choice, best)) {
        (own, Reason::Affinity)
    } else if let Some(stale) = among.iter().find(|choice| needs_recheck(view, choice)) {
        (stale, Reason::Recheck)
    } else {
        let max_cost = best.estimate.cost + tie_margin(view, best);
        let is_tied =
            |choice: &&Choice| choice.estimate.starts_now && choice.estimate.cost <= max_cost;
        match break_tie(view.pool, among.iter().filter(is_tied), |choice| &choice.candidate) {
            Some(tied) if tied.candidate.deployment != best.candidate.deployment => {
                (tied, Reason::Tie)
            }
            _ => (best, Reason::LowestCost),
        }
    };
    Some(Selection { choice: *choice, reason, among })
}

/// If `selection` cannot start now, the cheapest of the `acceptable` other choices that can.
pub(super) fn or_at_once(
    view: PoolView<'_>,
    selection: Selection,
    acceptable: impl Fn(&Choice) -> bool,
) -> Selection {
    if selection.choice.estimate.starts_now {
        return selection;
    }
    let ready =
        selection.among.iter().filter(|choice| choice.estimate.starts_now && acceptable(choice));
    match cheapest(view, ready.copied().collect()) {
        Some(Selection { choice, .. }) => {
            Selection { choice, reason: Reason::Leftover, ..selection }
        }
        None => selection,
    }
}

/// Costs that are this close to the best differ only by noise, and following them would pile
/// requests on one backend.
fn tie_margin(view: PoolView<'_>, best: &Choice) -> f64 {
    /// The margin is worth the best TTFT divided by this: about the error of its prediction.
    const TTFT_DIVISOR: f64 = 5.0;
    /// Bounds on it in TTFT targets, so that there are always ties and no client notices one.
    const MIN_MARGIN: f64 = 0.01;
    const MAX_MARGIN: f64 = 0.03;
    let margin = best.estimate.ttft / view.pool.time_scale() / TTFT_DIVISOR;
    view.tuning().latency_weight * margin.clamp(MIN_MARGIN, MAX_MARGIN)
}

/// Whether a request should stay on its session's idle backend, which caches none of it.
///
/// An agent's request for a summary shares no prefix with its conversation. That backend's price is
/// then high only from the conversation's own turns, and a move would leave their cache behind.
fn keeps_cold_affinity(Choice { candidate, estimate }: &Choice, best: &Choice) -> bool {
    /// How much slower it may be, and how much likelier to miss: little enough to go unnoticed.
    const MAX_SLOWNESS: f64 = 1.2;
    const MAX_EXTRA_RISK: f64 = 0.01;
    candidate.has_affinity
        && candidate.overlap.blocks == 0
        && candidate.load == 0
        && estimate.starts_now
        && estimate.ttft <= best.estimate.ttft * MAX_SLOWNESS
        && estimate.risk <= best.estimate.risk + MAX_EXTRA_RISK
}

/// Whether an idle deployment has been passed over for so long that it should get a request. One
/// that was once judged slow could otherwise never be judged again. No recheck loads a model.
fn needs_recheck(view: PoolView<'_>, Choice { candidate, estimate }: &Choice) -> bool {
    /// A recheck with more risk than this is made this many times rarer, since it may cost a miss.
    const SAFE_RISK: f64 = 0.02;
    const RISKY_INTERVALS: u64 = 20;

    let pool = view.pool;
    let is_safe = estimate.risk < SAFE_RISK;
    let interval = pool.dispatches_until_stale();
    let interval = if is_safe { interval } else { interval * RISKY_INTERVALS };
    pool.times_passed_over(candidate.deployment) >= interval
        // Light tenants are planned first, and would otherwise get all of the risky rechecks.
        && (is_safe || estimate.is_deprioritized || view.queue.waiting_tenants() <= 1)
        && candidate.load == 0
        && estimate.starts_now
        && !pool.deployments[candidate.deployment].model.unloaded
}
