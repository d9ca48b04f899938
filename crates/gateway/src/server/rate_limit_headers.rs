//! A tenant's rate limits, in the headers that OpenAI uses for them.

use std::time::Duration;

use http::HeaderMap;
use tailwise_scheduler::TenantStatus;

pub(super) fn add(headers: &mut HeaderMap, status: &TenantStatus) {
    let names = [
        [
            "x-ratelimit-limit-requests",
            "x-ratelimit-remaining-requests",
            "x-ratelimit-reset-requests",
        ],
        ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
    ];
    for (allowance, [limit, remaining, reset]) in [status.requests, status.tokens].iter().zip(names)
    {
        let Some(allowance) = allowance else { continue };
        headers.insert(limit, allowance.limit.into());
        headers.insert(remaining, allowance.remaining.into());
        if let Ok(time) = as_openai_writes(allowance.reset).try_into() {
            headers.insert(reset, time);
        }
    }
}

/// Such as `20ms`, `1.5s` or `6m0s`.
fn as_openai_writes(time: Duration) -> String {
    let millis = time.as_micros().div_ceil(1000);
    let seconds = (millis % 60_000) as f64 / 1e3;
    match millis {
        1..1000 => format!("{millis}ms"),
        0..60_000 => format!("{seconds}s"),
        _ => format!("{}m{seconds}s", millis / 60_000),
    }
}
