//! Which requests go to another model, because they would miss the SLO in their own pool.

use crate::fleet::Candidate;
use crate::policy::PoolView;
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
