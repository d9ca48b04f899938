//! Which backends may take a request at all.

use std::cmp::Reverse;

use tailwise_core::{Endpoint, Moment};
use tailwise_prompt::Count;

use crate::backend::Backend;
use crate::pool::Pool;
use crate::replica::Replica;
use crate::{BackendId, Context, Health, Lack, PoolId, Refusal, Request};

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
    /// What it said that it does not have.
    pub lack: Option<Lack>,
}

/// Reasons to use a backend only if no other will do, worst first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Doubts {
    silent: bool,
    lacks_feature: bool,
    ejected: bool,
    asked_for_pause: bool,
    failed_another_model: bool,
    fit: Fit,
    warming_up: bool,
}

/// How a request fits a context, best first. These are estimates, so none rules a backend out.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    #[default]
    Whole,
    /// The likely reply fits, and one of `max_output` would not.
    LikelyReply,
    PromptOnly,
    /// An engine that refuses a long prompt comes before one that has to be asked first.
    Doubtful {
        truncates: bool,
    },
    Unlikely {
        context: Reverse<u32>,
        truncates: bool,
    },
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
    // One count for all, or a conversation near the context would move between like backends.
    let size = longest_input(request, pool.calibration.count(&request.prompt));
    let mut best = None;
    let mut chosen = Vec::with_capacity(indexes.len());
    let mut unsuitable: Option<Refusal> = None;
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
        let (backend, known) = (&backends[replica.backend.0], replica.offer.context.known());
        if let Some(context) = too_short(replica, backend, request, tried) {
            let too_long = Refusal::Context { context };
            unsuitable = Some(unsuitable.map_or(too_long, |other| too_long.or_more_telling(other)));
            continue;
        }
        let has_said_no = |it: &Tried| {
            it.backend == replica.backend && it.only_in == Some(request.pool) && it.lack.is_some()
        };
        some_would_fit |= !tried.iter().any(has_said_no);
        let breaker = &backend.breaker;
        let failures = || tried.iter().filter(|it| it.backend == replica.backend);
        let rules_out = |it: &Tried| it.only_in.is_none_or(|pool| pool == request.pool);
        if !backend.may_be_tried() || failures().any(rules_out) {
            continue;
        }
        let doubts = Doubts {
            silent: !backend.is_in_service(),
            lacks_feature: replica.lacks.concern(now, request),
            ejected: breaker.health() == Health::Ejected && !breaker.allows_trial(now),
            asked_for_pause: now < backend.paused_until,
            failed_another_model: failures().next().is_some(),
            fit: fit(now, pool, replica, request, size),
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
            let calibration = replica.calibration.as_deref().unwrap_or(&pool.calibration);
            let count = calibration.count(&request.prompt);
            // The engine cuts a longer prompt or refuses it, so it is never more work than this.
            let most = known.unwrap_or(u32::MAX).saturating_mul(request.prompt.inputs);
            let count = Count { tokens: count.tokens.min(most), ..count };
            chosen.push(Eligible { replica: index, count });
        }
    }
    match unsuitable {
        _ if !chosen.is_empty() => Ok((chosen, best != Some(Doubts::default()))),
        Some(refusal) if !some_would_fit => Err(refusal),
        _ => Err(Refusal::NoBackend),
    }
}

pub(crate) fn longest_input(request: &Request, count: Count) -> Count {
    let share =
        |tokens: u32| (f64::from(tokens) * f64::from(request.prompt.longest_input)).round() as u32;
    Count { tokens: share(count.tokens), margin: share(count.margin) }
}

/// The context that rules a backend out: one that the prompt is surely longer than, or that an
/// engine has just refused it for.
fn too_short(
    replica: &Replica,
    backend: &Backend,
    request: &Request,
    tried: &[Tried],
) -> Option<u32> {
    let known = replica.offer.context.known();
    let least = if request.allows_truncation { 0 } else { request.prompt.least.in_one_input };
    let refused = tried.iter().filter(|it| it.only_in == Some(request.pool)).filter_map(|it| {
        let Some(Lack::Context(context)) = it.lack else { return None };
        // An unknown context is worth a try, and not worth a wait.
        let is_no_longer = known.map_or(!backend.may_be_tried(), |known| known <= context);
        (is_no_longer || it.backend == replica.backend).then_some(context)
    });
    known.filter(|context| least > *context).or(refused.max())
}

fn fit(now: Moment, pool: &Pool, replica: &Replica, request: &Request, size: Count) -> Fit {
    let stated = match replica.offer.context {
        Context::Known(tokens) | Context::Presumed(tokens) => Some(tokens),
        Context::Unknown => None,
    };
    let Some(context) = stated.into_iter().chain(replica.lacks.context(now)).min() else {
        return Fit::Whole;
    };
    let (Count { tokens, margin }, truncates) = (size, replica.offer.truncates);
    let room = context.saturating_sub(tokens);
    if tokens.saturating_sub(margin) > context {
        Fit::Unlikely { context: Reverse(context), truncates }
    } else if margin > room || tokens > context {
        Fit::Doubtful { truncates }
    } else if request.max_output.is_none_or(|limit| limit <= room) {
        Fit::Whole
    } else if pool.lengths.mean <= room.into() {
        Fit::LikelyReply
    } else {
        Fit::PromptOnly
    }
}
