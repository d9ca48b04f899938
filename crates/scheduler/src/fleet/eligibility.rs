//! Which deployments may take a request at all, whether or not they have room now.
//!
//! Facts rule a deployment out. Estimates and suspicions only rank it behind the others.

use std::cmp::Reverse;

use tailwise_core::{Endpoint, Moment};
use tailwise_prompt::Count;

use super::backend::Backend;
use super::deployment::Deployment;
use super::health::Health;
use super::pool::Pool;
use super::retry::Attempts;
use crate::decision::{Context, Refusal};
use crate::request::{Lack, Request};

pub(crate) struct Eligible {
    /// Its index in the pool.
    pub deployment: usize,
    /// The prompt's tokens, as this deployment counts them.
    pub count: Count,
}

/// The deployments with the fewest drawbacks. There is at least one.
pub(crate) struct Eligibility {
    pub deployments: Vec<Eligible>,
    pub has_drawbacks: bool,
}

/// Reasons to use a deployment only if no other will do. They compare in this order, worst first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    probes_time_out: bool,
    lacks_feature: bool,
    is_ejected: bool,
    is_paused: bool,
    /// Its backend failed this request for another model.
    has_failed_it: bool,
    fit: Fit,
    is_warming_up: bool,
}

/// How a request is estimated to fit a context, best first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// The prompt fits, with a reply of `max_output`.
    #[default]
    Whole,
    /// The prompt fits, with a reply of the mean length.
    LikelyReply,
    PromptOnly,
    /// The prompt is within the count's margin of the context. An engine that refuses a long prompt
    /// comes before one that would cut it.
    Uncertain {
        truncates: bool,
    },
    Unlikely {
        context: Reverse<u32>,
        truncates: bool,
    },
}

/// Looks at the pool's deployments with these `indexes`.
pub(crate) fn eligible_among(
    indexes: impl ExactSizeIterator<Item = usize>,
    now: Moment,
    pool: &Pool,
    backends: &[Backend],
    request: &Request,
    attempts: &Attempts,
) -> Result<Eligibility, Refusal> {
    if pool.is_shadow && !request.scope.is_copy && request.scope.only.is_none() {
        return Err(Refusal::NoBackend);
    }
    // One count for all, or a conversation near the context would move between like backends.
    let size = request.longest_input(pool.calibration.count(&request.prompt));
    let screen = Screen { now, pool, request, attempts, size };
    let mut fewest = None;
    let mut deployments = Vec::with_capacity(indexes.len());
    let mut unsuitable: Option<Refusal> = None;
    let mut is_any_suitable = false;
    for index in indexes {
        let deployment = &pool.deployments[index];
        let backend = &backends[deployment.backend.0];
        if deployment.withdrawn || !request.scope.allows(deployment.backend) {
            continue;
        }
        if let Some(refusal) = screen.unsupported(deployment) {
            unsuitable.get_or_insert(refusal);
            continue;
        }
        if let Some(context) = screen.context_too_short(deployment, backend) {
            let too_long = Refusal::Context { context };
            unsuitable =
                Some(unsuitable.map_or(too_long, |other| too_long.or_more_informative(other)));
            continue;
        }
        is_any_suitable |= !screen.has_reported_lack(deployment);
        let Some(drawbacks) = screen.drawbacks(deployment, backend) else { continue };
        // Most deployments are alike, and equality is the cheaper comparison.
        if fewest != Some(drawbacks) {
            if fewest.is_some_and(|fewest| fewest < drawbacks) {
                continue;
            }
            fewest = Some(drawbacks);
            deployments.clear();
        }
        deployments.push(Eligible { deployment: index, count: screen.count(deployment) });
    }
    match (fewest, unsuitable) {
        (Some(fewest), _) => {
            Ok(Eligibility { deployments, has_drawbacks: fewest != Drawbacks::default() })
        }
        // The request is blamed only if no backend could have served it, had all been up.
        (None, Some(refusal)) if !is_any_suitable => Err(refusal),
        (None, _) => Err(Refusal::NoBackend),
    }
}

/// Tests deployments against one request.
struct Screen<'a> {
    now: Moment,
    pool: &'a Pool,
    request: &'a Request,
    attempts: &'a Attempts,
    /// The tokens of its longest input.
    size: Count,
}

impl Screen<'_> {
    fn unsupported(&self, deployment: &Deployment) -> Option<Refusal> {
        let Request { endpoint, prompt, .. } = self.request;
        let is_text =
            *endpoint != Endpoint::Completions || (prompt.token_ids == 0 && prompt.inputs == 1);
        if deployment.model.lacks.contains(endpoint) {
            Some(Refusal::Endpoint)
        } else if deployment.model.text_prompts_only && !is_text {
            Some(Refusal::PromptForm)
        } else {
            None
        }
    }

    /// The context length that rules the deployment out: one that the prompt certainly exceeds, or
    /// that an engine has just refused it for.
    #[inline]
    fn context_too_short(&self, deployment: &Deployment, backend: &Backend) -> Option<u32> {
        let (request, known) = (self.request, deployment.model.context.known());
        let least = if request.allows_truncation { 0 } else { request.prompt.least.in_one_input };
        let in_pool =
            self.attempts.failed.iter().filter(|failed| failed.only_in == Some(request.pool));
        let refused = in_pool.filter_map(|failed| {
            let Some(Lack::Context(context)) = failed.lack else { return None };
            // An unknown context may be longer, but that is no reason to wait for a dead backend.
            let is_no_longer = known.map_or(!backend.may_be_tried(), |known| known <= context);
            (is_no_longer || failed.backend == deployment.backend).then_some(context)
        });
        known.filter(|context| least > *context).or(refused.max())
    }

    fn has_reported_lack(&self, deployment: &Deployment) -> bool {
        let mut failures = self.attempts.on(deployment.backend);
        failures.any(|failed| failed.only_in == Some(self.request.pool) && failed.lack.is_some())
    }

    /// `None` if the deployment is not to be tried at all.
    #[inline]
    fn drawbacks(&self, deployment: &Deployment, backend: &Backend) -> Option<Drawbacks> {
        let Self { now, request, attempts, .. } = *self;
        let failures = || attempts.on(deployment.backend);
        if !backend.may_be_tried()
            || failures().any(|failed| failed.only_in.is_none_or(|pool| pool == request.pool))
        {
            return None;
        }
        let probes_time_out = !backend.is_in_service();
        let is_ejected = backend.health() == Health::Ejected && !backend.breaker.allows_trial(now);
        // A fallback is a better bet than a failing backend, and a retry has waited long enough.
        if ((is_ejected || probes_time_out) && request.scope.has_fallback)
            || (probes_time_out && !attempts.failed.is_empty())
        {
            return None;
        }
        let warm_up_allowance = backend.warm_up_allowance(now);
        Some(Drawbacks {
            probes_time_out,
            lacks_feature: deployment.lacks.affect(now, request),
            is_ejected,
            is_paused: backend.is_paused(now),
            has_failed_it: failures().next().is_some(),
            fit: self.fit(deployment),
            is_warming_up: warm_up_allowance.is_some_and(|most| backend.in_flight() >= most),
        })
    }

    fn fit(&self, deployment: &Deployment) -> Fit {
        let stated = match deployment.model.context {
            Context::Known(tokens) | Context::Presumed(tokens) => Some(tokens),
            Context::Unknown => None,
        };
        let Some(context) = stated.into_iter().chain(deployment.lacks.context(self.now)).min()
        else {
            return Fit::Whole;
        };
        let (Count { tokens, margin }, truncates) = (self.size, deployment.model.truncates);
        let room = context.saturating_sub(tokens);
        if tokens.saturating_sub(margin) > context {
            Fit::Unlikely { context: Reverse(context), truncates }
        } else if margin > room || tokens > context {
            Fit::Uncertain { truncates }
        } else if self.request.max_output.is_none_or(|limit| limit <= room) {
            Fit::Whole
        } else if self.pool.lengths.mean <= room.into() {
            Fit::LikelyReply
        } else {
            Fit::PromptOnly
        }
    }

    fn count(&self, deployment: &Deployment) -> Count {
        let prompt = &self.request.prompt;
        let count =
            deployment.calibration.as_deref().unwrap_or(&self.pool.calibration).count(prompt);
        // The engine cuts a longer prompt or refuses it, so it is never more work than this.
        let most =
            deployment.model.context.known().unwrap_or(u32::MAX).saturating_mul(prompt.inputs);
        Count { tokens: count.tokens.min(most), ..count }
    }
}
