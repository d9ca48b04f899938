//! Who is calling: a tenant by its key, or the operator by the admin token.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};
use pingora_limits::rate::Rate;
use tailwise_config::{Auth, Config, KeyHash};
use tailwise_protocol::{ApiError, ErrorCode};

use crate::Gateway;
use crate::access::Access;
use crate::live::Live;
use crate::tenants::Tenant;

const FAILURE_WINDOW: Duration = Duration::from_secs(60);
const FREE_FAILURES: isize = 10;
const DELAY_STEP: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(2);

/// Wrong keys by address, in a sketch of fixed size. It may count too many, which costs nothing
/// to a caller whose key is right.
pub(crate) struct Failures(Rate);

impl Default for Failures {
    fn default() -> Self {
        Self(Rate::new(FAILURE_WINDOW))
    }
}

impl Failures {
    fn delay_for(&self, peer: IpAddr) -> Duration {
        // One IPv6 host has a whole /64.
        let source = match peer.to_canonical() {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => address.to_bits() >> 64 << 64,
        };
        let this_window = self.0.observe(&source, 1);
        let failures = this_window + self.0.rate_with(&source, |rate| rate.prev_samples);
        let steps = u32::try_from(failures - FREE_FAILURES).unwrap_or(0);
        DELAY_STEP.saturating_mul(steps).min(LONGEST_DELAY)
    }
}

/// `None` is one without a tenant, where the config lets those in.
pub(crate) type Caller = Option<Arc<Tenant>>;

impl Live {
    pub fn recognise(&self, headers: &HeaderMap) -> Option<Caller> {
        let tenant = keys(headers).find_map(|key| self.tenants.with_key(key)).cloned();
        (tenant.is_some() || self.config.auth == Auth::None).then_some(tenant)
    }
}

impl Gateway {
    pub(crate) async fn identify(
        &self,
        live: &Live,
        headers: &HeaderMap,
        peer: IpAddr,
    ) -> Result<Caller, ApiError> {
        match live.recognise(headers) {
            Some(caller) => Ok(caller),
            None => Err(self.refuse_key(headers, peer).await),
        }
    }

    pub(crate) async fn refuse_key(&self, headers: &HeaderMap, peer: IpAddr) -> ApiError {
        self.turn_away("api", headers, peer, "API key").await
    }

    pub async fn admit_to_admin<B>(
        &self,
        request: &Request<B>,
        peer: IpAddr,
    ) -> Result<(), ApiError> {
        let live = self.live();
        let (token, what) = match &live.config.admin.token {
            Some(token) => (token.expose().to_owned(), "admin token"),
            None => {
                Access::of_admin().check(request)?;
                if request.method().is_safe() || !live.config.needs_generated_token() {
                    return Ok(());
                }
                (self.generated_token().await?, "admin token (admin.token in the data folder)")
            }
        };
        let token = KeyHash::of(token.as_bytes());
        if keys(request.headers()).any(|given| KeyHash::of(given) == token) {
            return Ok(());
        }
        Err(self.turn_away("admin", request.headers(), peer, what).await)
    }

    /// Read for each change, so that replacing or deleting the file revokes the old token.
    async fn generated_token(&self) -> Result<String, ApiError> {
        let state = self.state.clone();
        let failed =
            |cause: String| ErrorCode::Overloaded.because(format!("no admin token: {cause}"));
        let read = tokio::task::spawn_blocking(move || state.admin_token_or_new()).await;
        read.map_err(|it| failed(it.to_string()))?.map_err(|it| failed(it.to_string()))
    }

    /// Blocks on the disk.
    pub(crate) fn provide_admin_token(&self, config: &Config) {
        if !config.needs_generated_token() {
            return;
        }
        let path = self.state.admin_token_path();
        match self.state.admin_token_or_new() {
            Ok(_) => tracing::info!(?path, "changes through the admin API need the token there"),
            Err(error) => {
                tracing::error!(%error, "no admin token, so the admin API takes no change")
            }
        }
    }

    async fn turn_away(
        &self,
        listener: &'static str,
        headers: &HeaderMap,
        peer: IpAddr,
        what: &str,
    ) -> ApiError {
        self.metrics.auth_failed(listener);
        if keys(headers).next().is_none() {
            let message = format!("send the {what} as Authorization: Bearer, or as x-api-key");
            return ErrorCode::InvalidApiKey.because(message);
        }
        let delay = self.failures.delay_for(peer);
        if delay == DELAY_STEP {
            tracing::warn!(listener, %peer, "wrong keys keep coming; slowing the answers to them");
        }
        tokio::time::sleep(delay).await;
        ErrorCode::InvalidApiKey.because(format!("the {what} is not valid"))
    }
}

fn keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
    });
    let plain = headers.get("x-api-key").map(|value| value.as_bytes());
    bearer.into_iter().chain(plain).map(<[u8]>::trim_ascii).filter(|key| !key.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_that_keeps_failing_is_slowed() {
        let failures = Failures::default();
        let delay = |address: &str| failures.delay_for(address.parse().unwrap());
        let delays: Vec<_> = (0..40).map(|host| delay(&format!("2001:db8::{host}"))).collect();
        assert_eq!(delays[9..12], [Duration::ZERO, DELAY_STEP, DELAY_STEP * 2]);
        assert_eq!(delays[39], LONGEST_DELAY);
        assert_eq!([delay("2001:db8:0:1::1"), delay("192.0.2.1")], [Duration::ZERO; 2]);
    }
}
