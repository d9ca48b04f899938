//! Which requests go to another model, because they would miss the SLO in their own pool.

use super::backend_plan::BackendPlan;
use super::waiter::Waiter;
use crate::fleet::Candidate;
use crate::policy::{Choice, PoolView};
use crate::request::Request;

/// What a request would cost if it spilled. `None` if it has to stay.
///
/// It stays if that is the only way to learn that it could: a backend is idle, and its speed is
/// unknown or has not been measured for many spills.
pub(super) fn price(
    view: PoolView<'_>,
    request: &Request,
    candidates: &[Candidate],
) -> Option<f64> {
    let spill = request.scope.spill?;
    let needs_measuring = |candidate: &Candidate| {
        candidate.load == 0
            && (view.pool.spills.is_recheck_due()
                || !view.pool.deployments[candidate.deployment].speed().is_measured())
    };
    let prompt_tokens = f64::from(candidates.first()?.count.tokens);
    let output_tokens = view.pool.expected_output(request) * request.replies();
    let price = prompt_tokens * spill.input_price + output_tokens * spill.output_price;
    (!candidates.iter().any(needs_measuring)).then_some(price)
}

/// The misses that a request's prefill would cause in replies that do not stream. That is a rough
/// guess, so it counts only against a request that has somewhere else to go.
pub(super) fn unseen_misses(
    view: PoolView<'_>,
    plan: &BackendPlan<'_>,
    waiter: &Waiter,
    Choice { candidate, estimate }: &Choice,
) -> f64 {
    /// For each TTFT target by which they fall behind. Most go on for long enough to make that up.
    const MISSES_PER_TARGET: f64 = 0.5;
    if waiter.spill_price.is_none() {
        return 0.0;
    }
    let deficit = estimate.occupancy - plan.unseen_slack(view, candidate);
    MISSES_PER_TARGET * deficit.max(0.0) / view.pool.time_scale()
}
