//! Which backends may take a request at all.

use tailwise_core::{Endpoint, Moment};
use tailwise_prompt::Count;

use crate::backend::Backend;
use crate::pool::Pool;
use crate::{BackendId, Context, Health, Offer, PoolId, Refusal, Request};

pub(crate) struct Eligible {
    pub replica: usize,
    pub count: Count,
}

/// A backend that has failed the request.
#[derive(Debug)]
pub(crate) struct Tried {
    pub backend: BackendId,
    /// It answered with an error, and so may yet serve the model's fallback.
    pub only_in: Option<PoolId>,
}

/// Reasons to use a backend only if no other will do, worst first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Doubts {
    silent: bool,
    refused_endpoint: bool,
    ejected: bool,
    failed_another_model: bool,
    may_not_fit: bool,
    warming_up: bool,
}

enum Fit {
    Sure,
    Doubtful,
    TooLong { context: u32 },
}

/// The least doubtful backends, whether or not they have room now.
pub(crate) fn eligible(
    now: Moment,
    pool: &Pool,
    backends: &[Backend],
    request: &Request,
    tried: &[Tried],
) -> Result<Vec<Eligible>, Refusal> {
    eligible_among(0..pool.replicas.len(), now, pool, backends, request, tried).map(|it| it.0)
}

/// Also tells whether there is any doubt about them.
pub(crate) fn eligible_among(
    indexes: impl ExactSizeIterator<Item = usize>,
    now: Moment,
    pool: &Pool,
    backends: &[Backend],
    request: &Request,
    tried: &[Tried],
) -> Result<(Vec<Eligible>, bool), Refusal> {
    if pool.is_shadow && !request.scope.is_copy && request.scope.only.is_none() {
        return Err(Refusal::NoBackend);
    }
    let is_text = request.endpoint != Endpoint::Completions
        || (request.prompt.token_ids == 0 && request.prompt.inputs == 1);
    let mut best = None;
    let mut chosen = Vec::with_capacity(indexes.len());
    let mut unsuitable = None;
    let mut some_would_fit = false;
    let excluded = request.scope.excluded.as_deref().unwrap_or_default();
    for index in indexes {
        let replica = &pool.replicas[index];
        let is_allowed = request.scope.only.as_ref().is_none_or(|it| it.contains(&replica.backend));
        if replica.withdrawn || !is_allowed || excluded.contains(&replica.backend) {
            continue;
        }
        if replica.offer.lacks.contains(&request.endpoint) {
            unsuitable.get_or_insert(Refusal::Endpoint);
            continue;
        }
        if replica.offer.text_prompts_only && !is_text {
            unsuitable.get_or_insert(Refusal::PromptForm);
            continue;
        }
        let count =
            replica.calibration.as_deref().unwrap_or(&pool.calibration).count(&request.prompt);
        let fit = fit(&replica.offer, request, count);
        if let Fit::TooLong { context } = fit {
            if !matches!(unsuitable, Some(Refusal::Context { context: other, .. }) if other >= context)
            {
                let Count { tokens, margin } = longest_input(request, count);
                let output_tokens = request.max_output.unwrap_or(0);
                unsuitable = Some(Refusal::Context {
                    prompt_tokens: tokens,
                    margin,
                    output_tokens,
                    context,
                });
            }
            continue;
        }
        some_would_fit = true;
        let backend = &backends[replica.backend.0];
        let breaker = &backend.breaker;
        let failures = || tried.iter().filter(|it| it.backend == replica.backend);
        let rules_out = |it: &Tried| it.only_in.is_none_or(|pool| pool == request.pool);
        if !backend.may_be_tried() || failures().any(rules_out) {
            continue;
        }
        let doubts = Doubts {
            silent: !backend.is_in_service(),
            refused_endpoint: replica.lately_refused(now, request.endpoint),
            ejected: breaker.health() == Health::Ejected && !breaker.allows_trial(now),
            failed_another_model: failures().next().is_some(),
            may_not_fit: matches!(fit, Fit::Doubtful),
            warming_up: backend
                .warm_up_allowance(now)
                .is_some_and(|most| backend.in_flight() >= most),
        };
        if ((doubts.ejected || doubts.silent) && request.scope.has_fallback)
            || (doubts.silent && !tried.is_empty())
        {
            continue;
        }
        if best.is_none_or(|best| doubts < best) {
            best = Some(doubts);
            chosen.clear();
        }
        if best == Some(doubts) {
            chosen.push(Eligible { replica: index, count });
        }
    }
    match unsuitable {
        _ if !chosen.is_empty() => Ok((chosen, best != Some(Doubts::default()))),
        Some(refusal) if !some_would_fit => Err(refusal),
        _ => Err(Refusal::NoBackend),
    }
}

/// The most context that the request is likely to take.
pub(crate) fn most_context(request: &Request, count: Count) -> u32 {
    let Count { tokens, margin } = longest_input(request, count);
    tokens.saturating_add(margin).saturating_add(request.max_output.unwrap_or(0))
}

fn longest_input(request: &Request, count: Count) -> Count {
    let share =
        |tokens: u32| (f64::from(tokens) * f64::from(request.prompt.longest_input)).round() as u32;
    Count { tokens: share(count.tokens), margin: share(count.margin) }
}

/// Doubt about the count goes against an engine that would truncate, and for one that would
/// refuse: there the engine has the last word.
fn fit(offer: &Offer, request: &Request, count: Count) -> Fit {
    let most = most_context(request, count);
    let least = most.saturating_sub(longest_input(request, count).margin.saturating_mul(2));
    match offer.context {
        Context::Unknown => Fit::Sure,
        Context::Known(context) | Context::Presumed(context) if most <= context => Fit::Sure,
        Context::Known(context) if offer.truncates || least > context => Fit::TooLong { context },
        Context::Known(_) | Context::Presumed(_) => Fit::Doubtful,
    }
}
