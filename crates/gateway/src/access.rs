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
    /// What to do about a refused `Host`, and about a refused `Origin`.
    fixes: [&'static str; 2],
}

impl Access {
    pub fn new(listen: SocketAddr, allowed: Allowed, has_keys: bool) -> Self {
        let fixes = ["add the name to allowed_hosts", "add it to allowed_origins"];
        Self { has_keys, on_loopback: listen.ip().is_loopback(), allowed, fixes }
    }

    /// The pages and names that the config allows are for the API, and get nothing here.
    pub fn of_admin() -> Self {
        let fixes = ["set admin.token to reach the admin listener from elsewhere"; 2];
        Self { has_keys: false, on_loopback: true, allowed: Allowed::default(), fixes }
    }

    /// Returns the request's `Origin` if it is one that the config allows.
    pub fn check<B>(&self, request: &Request<B>) -> Result<Option<HeaderValue>, ApiError> {
        let host = match request.uri().authority() {
            Some(authority) => Some(authority.as_str()),
            None => request.headers().get(HOST).map(|host| host.to_str().unwrap_or_default()),
        };
        let host_is_ours = host.is_none_or(|host| self.is_ours(host));
        // On a network its names are known only if the config lists them.
        let knows_its_names = self.on_loopback || !self.allowed.hosts.is_empty();
        let ([host_fix, origin_fix], refuse) =
            (self.fixes, |why| ErrorCode::Forbidden.because(why));
        if knows_its_names && !host_is_ours && !self.has_keys && !self.is_address(host) {
            return Err(refuse(format!("the Host header is not this machine's; {host_fix}")));
        }
        let Some(header) = request.headers().get(ORIGIN) else { return Ok(None) };
        let origin = header.to_str().unwrap_or_default();
        let origin_host = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if lists(&self.allowed.origins, origin) {
            Ok(Some(header.clone()))
        } else if self.has_keys || (host_is_ours && host.is_some() && origin_host == host) {
            Ok(None)
        } else {
            Err(refuse(format!("this Origin may not call the gateway; {origin_fix}")))
        }
    }

    /// Probes call a pod by its address, and no page can rebind an address.
    fn is_address(&self, host: Option<&str>) -> bool {
        let authority = host.and_then(|host| host.parse::<Authority>().ok());
        let is_ip = |it: Authority| it.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        !self.on_loopback && authority.is_some_and(is_ip)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_network_a_list_of_hosts_shuts_out_other_names_and_no_address() {
        let admits = |hosts: &[&str], host| {
            let hosts = hosts.iter().map(ToString::to_string).collect();
            let allowed = Allowed { hosts, ..Allowed::default() };
            let access = Access::new(([0, 0, 0, 0], 8099).into(), allowed, false);
            access.check(&Request::get("/").header(HOST, host).body(()).unwrap()).is_ok()
        };
        let hosts = ["gateway:8099", "localhost", "192.0.2.1:8099", "rebound.test"];
        assert_eq!(hosts.map(|host| admits(&["gateway"], host)), [true, true, true, false]);
        assert!(admits(&[], "rebound.test"));
    }
}
