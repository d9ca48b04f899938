//! The layer that keeps web pages from using a listener that has no keys, directly or by rebinding
//! a DNS name, and answers for the pages that the config allows (CORS).

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either, TryFutureExt, ok};
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, HOST,
    ORIGIN, VARY,
};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use tailwise_config::{Allowed, Auth, Config};
use tailwise_core::Endpoint;
use tailwise_protocol::{ApiError, ErrorCode};
use tower::{Layer, Service};

use super::routes::{Reply, error_reply, whole_reply};
use crate::snapshot::{Current, Snapshot};

/// How long a browser may reuse the answer to a preflight.
const PREFLIGHT_MAX_AGE_SECONDS: u32 = 600;

pub(super) struct AccessLayer(Current);

/// It takes the snapshot that the request will keep, and passes that inwards with it.
#[derive(Clone)]
pub(super) struct WithAccess<S> {
    current: Current,
    inner: S,
}

impl AccessLayer {
    pub fn new(current: Current) -> Self {
        Self(current)
    }
}

impl<S> Layer<S> for AccessLayer {
    type Service = WithAccess<S>;

    fn layer(&self, inner: S) -> Self::Service {
        WithAccess { current: self.0.clone(), inner }
    }
}

impl<S> Service<Request<Incoming>> for WithAccess<S>
where
    S: Service<(Arc<Snapshot>, Request<Incoming>), Response = Reply, Error = Infallible>,
    S::Future: Send + 'static,
{
    type Response = Reply;
    type Error = Infallible;
    type Future = Either<S::Future, BoxFuture<'static, Result<Reply, Infallible>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let snapshot = self.current.load_full();
        Either::Right(match Access::of_api(&snapshot.config).check(&request) {
            Ok(None) => return Either::Left(self.inner.call((snapshot, request))),
            Ok(Some(origin)) if request.method() == Method::OPTIONS => {
                Box::pin(ok(allow(origin, preflight(request.headers()))))
            }
            Ok(Some(origin)) => {
                Box::pin(self.inner.call((snapshot, request)).map_ok(|reply| allow(origin, reply)))
            }
            Err(error) => Box::pin(ok(error_reply(&error, Endpoint::at(request.uri().path())))),
        })
    }
}

/// For an admin listener that has no token. The pages and names that the config allows are for the
/// API, and get nothing here.
pub(crate) fn check_admin_access<B>(request: &Request<B>) -> Result<(), ApiError> {
    let fixes = ["set admin.token to reach the admin listener from elsewhere"; 2];
    let access = Access { has_keys: false, on_loopback: true, allowed: &Allowed::default(), fixes };
    access.check(request).map(drop)
}

struct Access<'a> {
    /// A page that has no key can do nothing, so none need be refused.
    has_keys: bool,
    on_loopback: bool,
    allowed: &'a Allowed,
    /// What to do about a refused `Host`, and about a refused `Origin`.
    fixes: [&'static str; 2],
}

impl<'a> Access<'a> {
    fn of_api(config: &'a Config) -> Self {
        Self {
            has_keys: config.auth == Auth::Keys,
            on_loopback: config.listen.ip().is_loopback(),
            allowed: &config.allowed,
            fixes: ["add the name to allowed_hosts", "add it to allowed_origins"],
        }
    }

    /// Returns the request's `Origin` if it is one that the config allows.
    fn check<B>(&self, request: &Request<B>) -> Result<Option<HeaderValue>, ApiError> {
        let host = match request.uri().authority() {
            Some(authority) => Some(authority.as_str()),
            None => request.headers().get(HOST).map(|host| host.to_str().unwrap_or_default()),
        };
        let host_is_ours = || host.is_none_or(|host| self.is_ours(host));
        // On a network its names are known only if the config lists them.
        let knows_its_names = self.on_loopback || !self.allowed.hosts.is_empty();
        let ([host_fix, origin_fix], refuse) =
            (self.fixes, |why| ErrorCode::Forbidden.because(why));
        if knows_its_names && !self.has_keys && !host_is_ours() && !self.is_address(host) {
            return Err(refuse(format!("the Host header is not this machine's; {host_fix}")));
        }
        let Some(header) = request.headers().get(ORIGIN) else { return Ok(None) };
        let origin = header.to_str().unwrap_or_default();
        let origin_host = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if lists(&self.allowed.origins, origin) {
            Ok(Some(header.clone()))
        } else if self.has_keys || (host_is_ours() && host.is_some() && origin_host == host) {
            Ok(None)
        } else {
            Err(refuse(format!("this Origin may not call the gateway; {origin_fix}")))
        }
    }

    /// Probes call a pod by its address, and no page can rebind an address.
    fn is_address(&self, host: Option<&str>) -> bool {
        let authority = host.and_then(|host| host.parse::<Authority>().ok());
        !self.on_loopback && authority.as_ref().and_then(address_in).is_some()
    }

    fn is_ours(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        authority.host().eq_ignore_ascii_case("localhost")
            || address_in(&authority).is_some_and(|ip| ip.is_loopback() || ip.is_unspecified())
            || lists(&self.allowed.hosts, authority.host())
            || lists(&self.allowed.hosts, host)
    }
}

fn address_in(authority: &Authority) -> Option<IpAddr> {
    authority.host().trim_matches(['[', ']']).parse().ok()
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}

fn preflight(asked: &HeaderMap) -> Reply {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(ACCESS_CONTROL_MAX_AGE, PREFLIGHT_MAX_AGE_SECONDS.into());
    if let Some(names) = asked.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    whole_reply(response)
}

fn allow(origin: HeaderValue, mut reply: Reply) -> Reply {
    let headers = reply.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    headers.append(VARY, HeaderValue::from_static("origin"));
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_network_a_list_of_hosts_shuts_out_other_names_and_no_address() {
        let admits = |hosts: &[&str], host| {
            let hosts = hosts.iter().map(ToString::to_string).collect();
            let allowed = &Allowed { hosts, ..Allowed::default() };
            let access = Access { has_keys: false, on_loopback: false, allowed, fixes: [""; 2] };
            access.check(&Request::get("/").header(HOST, host).body(()).unwrap()).is_ok()
        };
        let hosts = ["gateway:8099", "localhost", "192.0.2.1:8099", "rebound.test"];
        assert_eq!(hosts.map(|host| admits(&["gateway"], host)), [true, true, true, false]);
        assert!(admits(&[], "rebound.test"));
    }
}
