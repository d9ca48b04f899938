//! Keys in requests, and the answer to a wrong one.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use pingora_limits::rate::Rate;
use tailwise_protocol::{ApiError, ErrorCode};

use crate::observe::Telemetry;

/// After this many wrong keys from an address within a window or two, each answer comes a step
/// later than the last. That slows guessing, and lets a mistyped key be corrected at once.
const FREE_FAILURES: isize = 10;
const FAILURE_WINDOW: Duration = Duration::from_secs(60);
const DELAY_STEP: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(2);

/// Answers the requests that have no valid key, on either listener.
pub(crate) struct KeyRefusals {
    /// By address, in a sketch of fixed size. It may count too many, which costs nothing to a
    /// caller whose key is right.
    failures: Rate,
    telemetry: Arc<Telemetry>,
}

impl KeyRefusals {
    pub fn new(telemetry: Arc<Telemetry>) -> Self {
        Self { failures: Rate::new(FAILURE_WINDOW), telemetry }
    }

    /// For a key that once was valid. That is no guess, so its answer is not delayed.
    pub fn refuse_ended(&self, why: &str) -> ApiError {
        self.telemetry.metrics().auth_failed("api");
        ErrorCode::InvalidApiKey.because(why)
    }

    /// `what` is the kind of key that was needed, in words for the client. Nothing of the request
    /// is held while the answer is delayed.
    pub fn refuse(
        &self,
        listener: &'static str,
        what: &str,
        headers: &HeaderMap,
        peer: IpAddr,
    ) -> impl Future<Output = ApiError> + use<> {
        self.telemetry.metrics().auth_failed(listener);
        let (message, delay) = if keys_in(headers).next().is_none() {
            (format!("send the {what} as Authorization: Bearer, or as x-api-key"), Duration::ZERO)
        } else {
            (format!("the {what} is not valid"), count_failure(&self.failures, peer))
        };
        if delay == DELAY_STEP {
            tracing::warn!(listener, %peer, "wrong keys keep coming; slowing the answers to them");
        }
        async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            ErrorCode::InvalidApiKey.because(message)
        }
    }
}

pub(crate) fn keys_in(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
    });
    let plain = headers.get("x-api-key").map(|value| value.as_bytes());
    bearer.into_iter().chain(plain).map(<[u8]>::trim_ascii).filter(|key| !key.is_empty())
}

/// Returns how long its answer is to wait.
fn count_failure(failures: &Rate, peer: IpAddr) -> Duration {
    // One IPv6 host has a whole /64.
    let source = match peer.to_canonical() {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits() >> 64 << 64,
    };
    let count =
        failures.observe(&source, 1) + failures.rate_with(&source, |rate| rate.prev_samples);
    let steps = u32::try_from(count - FREE_FAILURES).unwrap_or(0);
    DELAY_STEP.saturating_mul(steps).min(LONGEST_DELAY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_that_keeps_failing_is_slowed() {
        let failures = Rate::new(FAILURE_WINDOW);
        let delay = |address: &str| count_failure(&failures, address.parse().unwrap());
        let delays: Vec<_> = (0..40).map(|host| delay(&format!("2001:db8::{host}"))).collect();
        assert_eq!(delays[9..12], [Duration::ZERO, DELAY_STEP, DELAY_STEP * 2]);
        assert_eq!(delays[39], LONGEST_DELAY);
        assert_eq!([delay("2001:db8:0:1::1"), delay("192.0.2.1")], [Duration::ZERO; 2]);
    }
}
