//! The scheduler's refusals, in words for the client.

use std::time::Duration;

use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::Refusal;

use crate::tenants::Caller;

pub(super) fn shutting_down() -> ApiError {
    ErrorCode::NoBackend.because("the gateway is shutting down")
}

pub(super) fn explain(refusal: Refusal, model: &str, caller: &Caller) -> ApiError {
    use ErrorCode::*;
    let limits = &caller.snapshot.config.limits;
    let (max_queue, (timeout, timeout_key)) = (limits.max_queue, caller.queue_timeout());
    let at_once = Duration::ZERO;
    let (code, retry_after, message) = match refusal {
        Refusal::NoBackend | Refusal::NoRetry | Refusal::Spill => (
            NoBackend,
            at_once,
            format!("no backend that can serve this request for {model} is up"),
        ),
        Refusal::PromptForm => (
            InvalidRequest,
            at_once,
            format!("the backends of {model} take a prompt only as one string"),
        ),
        Refusal::Endpoint => {
            (NotFound, at_once, format!("no backend of {model} serves this route"))
        }
        Refusal::Context { context } => return ApiError::overflow(None, Some(context)),
        Refusal::QueueFull { retry_after } => (
            Overloaded,
            retry_after,
            format!("every backend is busy and {max_queue} requests wait (limits.max_queue)"),
        ),
        Refusal::Shed { retry_after } => (
            Overloaded,
            retry_after,
            format!("no backend can serve this request inside the SLO of {model} (on_overload)"),
        ),
        Refusal::QueueTimeout { retry_after } => (
            Overloaded,
            retry_after,
            format!("no backend had room within {timeout:?} ({timeout_key})"),
        ),
        Refusal::HoldTimeout => (
            Overloaded,
            at_once,
            format!(
                "other conversations filled the KV memory of {model} for {}",
                match caller.own_queue_timeout() {
                    None => format!("{:?} (limits.max_hold)", limits.max_hold()),
                    Some(_) =>
                        format!("as long as a turn may be held (limits.max_hold, {timeout_key})"),
                }
            ),
        ),
        Refusal::UnknownTenant => {
            (InvalidApiKey, at_once, "the API key has just been revoked".into())
        }
        Refusal::TenantCap { limit, waited, retry_after } => {
            let why = if waited {
                format!("none was free within {timeout:?} ({timeout_key})")
            } else {
                "no more may wait (max_queue)".into()
            };
            let message = format!(
                "this tenant is at its limit of {limit} at once (max_concurrency), and {why}"
            );
            (ConcurrencyLimitExceeded, retry_after, message)
        }
        Refusal::TenantQueueFull { limit, retry_after } => (
            ConcurrencyLimitExceeded,
            retry_after,
            format!(
                "every backend is busy, and {limit} of this tenant's requests may wait (max_queue)"
            ),
        ),
        Refusal::RequestRate { limit, retry_after } => (
            RateLimitExceeded,
            retry_after,
            format!("this tenant may send {limit} requests a minute (requests_per_minute)"),
        ),
        Refusal::TokenRate { limit, tokens, retry_after } => (
            RateLimitExceeded,
            retry_after,
            format!(
                "this tenant may use {limit} tokens a minute (tokens_per_minute), and has fewer \
                 left than the {tokens} that this request is likely to use"
            ),
        ),
        Refusal::OverTokenLimit { prompt_tokens, limit } => (
            RequestTooLarge,
            at_once,
            format!(
                "the prompt has at least {prompt_tokens} tokens, and this tenant may use {limit} a \
                 minute (tokens_per_minute); shorten it"
            ),
        ),
    };
    ApiError { code, message, retry_after }
}
