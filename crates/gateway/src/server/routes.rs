//! The API's routes.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::{BoxFuture, ok};
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, Version};
use http_body_util::Either;
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tailwise_core::Endpoint;
use tailwise_engines::client::JSON;
use tailwise_protocol::{ApiError, ErrorCode};
use tower::Service;

use super::pieces::Pieces;
use super::stalled::Watched;
use super::{Api, models, rate_limit_headers, usage};
use crate::proxy::ReplyBody;
use crate::tenants::Caller;

pub(super) type Reply = Response<Either<Pieces, Watched>>;

/// What a request's method and path ask for.
pub(super) enum Target {
    Proxied(Endpoint),
    Feedback,
    Models,
    Model(String),
    Usage,
    Health,
    Ready,
    Unknown,
}

#[derive(Clone)]
pub(super) struct Routes(pub Arc<Api>);

impl Target {
    pub fn of<B>(request: &Request<B>) -> Self {
        let path = request.uri().path();
        match (request.method(), path) {
            (&Method::POST, "/v1/feedback") => Self::Feedback,
            (&Method::POST, _) => Endpoint::at(path).map_or(Self::Unknown, Self::Proxied),
            (&Method::GET | &Method::HEAD, "/health") => Self::Health,
            (&Method::GET | &Method::HEAD, "/ready") => Self::Ready,
            (&Method::GET | &Method::HEAD, "/v1/models") => Self::Models,
            (&Method::GET | &Method::HEAD, "/v1/usage") => Self::Usage,
            (&Method::GET | &Method::HEAD, _) => match path.strip_prefix("/v1/models/") {
                Some(name) => Self::Model(percent_decode_str(name).decode_utf8_lossy().into()),
                None => Self::Unknown,
            },
            _ => Self::Unknown,
        }
    }

    pub fn needs_key(&self) -> bool {
        !matches!(self, Self::Health | Self::Ready | Self::Unknown)
    }
}

impl Routes {
    fn check_health(&self) -> Result<(), ApiError> {
        let failing = Vec::from_iter(self.0.supervisor.failing()).join(", ");
        if failing.is_empty() {
            return Ok(());
        }
        let message = format!("background tasks keep failing ({failing}); restart the gateway");
        Err(ErrorCode::Internal.because(message))
    }

    fn proxied(
        &self,
        caller: Caller,
        endpoint: Endpoint,
        request: Request<Incoming>,
    ) -> BoxFuture<'static, Result<Reply, Infallible>> {
        let tenant = caller.tenant.as_ref().filter(|tenant| tenant.has_rate_limit());
        let limited = tenant.map(|tenant| (tenant.id, self.0.proxy.fleet.router.clone()));
        let budgeted = caller.tenant.as_ref().filter(|tenant| tenant.spec.budget.is_some());
        let budgeted = budgeted.map(|tenant| (tenant.clone(), self.0.proxy.registry.clone()));
        let stalled = (request.version() == Version::HTTP_2).then(|| self.0.stalled.clone());
        let serving = Box::pin(self.0.proxy.clone().serve(caller, endpoint, request));
        Box::pin(async move {
            let mut response = serving.await;
            if let Some((tenant, router)) = limited {
                rate_limit_headers::add(response.headers_mut(), &router.status().tenant(tenant));
            }
            if let Some((tenant, registry)) = budgeted {
                usage::add_budget(&mut response, &registry, &tenant).await;
            }
            Ok(response.map(Pieces::of).map(|body| match stalled {
                Some(stalled) => Either::Right(stalled.watch(body, endpoint)),
                None => Either::Left(body),
            }))
        })
    }
}

impl Service<(Caller, Target, Request<Incoming>)> for Routes {
    type Response = Reply;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Reply, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(
        &mut self,
        (caller, target, request): (Caller, Target, Request<Incoming>),
    ) -> Self::Future {
        let proxy = &self.0.proxy;
        let page = match target {
            Target::Proxied(endpoint) => return self.proxied(caller, endpoint, request),
            Target::Feedback => {
                let serving = super::feedback::serve(proxy.clone(), caller, request);
                return Box::pin(async move { Ok(serving.await) });
            }
            Target::Models => Ok(models::list(proxy, &caller)),
            Target::Model(name) => models::one(proxy, &caller, &name),
            Target::Usage => usage::page(proxy, &caller),
            Target::Health => self.check_health().map(|()| json!({"status": "ok"})),
            Target::Ready => {
                let ready =
                    proxy.check_not_draining().and_then(|()| proxy.check_some_backend_is_up());
                ready.map(|()| json!({"status": "ready"}))
            }
            Target::Unknown => Err(unknown_route(request.uri().path())),
        };
        Box::pin(ok(page.map_or_else(|error| error_reply(&error, None), |page| json_reply(&page))))
    }
}

pub(super) fn whole_reply(response: Response<Bytes>) -> Reply {
    response.map(|bytes| Either::Left(Pieces::of(ReplyBody::whole(bytes))))
}

/// In the shape of the endpoint's API, or else OpenAI's.
pub(super) fn error_reply(error: &ApiError, endpoint: Option<Endpoint>) -> Reply {
    whole_reply(error.to_response_on(endpoint.unwrap_or(Endpoint::Chat)))
}

pub(super) fn json_reply(page: &Value) -> Reply {
    let mut response = Response::new(page.to_string().into());
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    whole_reply(response)
}

fn unknown_route(path: &str) -> ApiError {
    if Endpoint::at(&format!("/v1{path}")).is_some() {
        return ErrorCode::NotFound.because("no such route; the base URL must end in /v1");
    }
    let posts: Vec<_> = Endpoint::ALL.iter().map(|endpoint| endpoint.path()).collect();
    ErrorCode::NotFound.because(format!(
        "no such route; the gateway serves GET /v1/models, /v1/usage, /health, /ready and POST {}, \
         /v1/feedback",
        posts.join(", ")
    ))
}
