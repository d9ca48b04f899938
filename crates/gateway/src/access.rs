//! Keeps web pages from using a listener that has no keys, directly or by rebinding a DNS name.

use std::net::{IpAddr, SocketAddr};

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderValue, Request};
use tailwise_config::Allowed;
use tailwise_protocol::{ApiError, ErrorCode};

#[derive(Clone, Debug)]
pub(crate) struct Access {
    /// A page that has no key can do nothing, so none need be refused.
    has_keys: bool,
    on_loopback: bool,
    allowed: Allowed,
}

impl Access {
    pub fn new(listen: SocketAddr, allowed: Allowed, has_keys: bool) -> Self {
        Self { has_keys, on_loopback: listen.ip().is_loopback(), allowed }
    }

    /// Returns the request's `Origin` if it is one that the config allows.
    pub fn check<B>(&self, request: &Request<B>) -> Result<Option<HeaderValue>, ApiError> {
        let host = match request.uri().authority() {
            Some(authority) => Some(authority.as_str()),
            None => request.headers().get(HOST).map(|host| host.to_str().unwrap_or_default()),
        };
        let host_is_ours = host.is_none_or(|host| self.is_ours(host));
        if self.on_loopback && !host_is_ours && !self.has_keys {
            return Err(ErrorCode::Forbidden
                .because("the Host header is not this machine's; add the name to allowed_hosts"));
        }
        let Some(header) = request.headers().get(ORIGIN) else { return Ok(None) };
        let origin = header.to_str().unwrap_or_default();
        let origin_host = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if lists(&self.allowed.origins, origin) {
            Ok(Some(header.clone()))
        } else if self.has_keys || (host_is_ours && host.is_some() && origin_host == host) {
            Ok(None)
        } else {
            Err(ErrorCode::Forbidden
                .because("this Origin may not call the gateway; add it to allowed_origins"))
        }
    }

    fn is_ours(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name
                .trim_matches(['[', ']'])
                .parse()
                .is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
            || lists(&self.allowed.hosts, name)
            || lists(&self.allowed.hosts, host)
    }
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}
