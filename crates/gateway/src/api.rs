//! The API's routes.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    CONTENT_TYPE, VARY,
};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tailwise_core::Endpoint;
use tailwise_protocol::{ApiError, ErrorCode};

use crate::body::ReplyBody;
use crate::catalog::Route;
use crate::guard::Guard;
use crate::live::Live;
use crate::tenants::Tenant;
use crate::{Gateway, RequestId, exchange, headers, intake};

/// The guard is made before the future, which hyper never polls if the client has already left.
pub(crate) fn handle(
    gateway: Arc<Gateway>,
    peer: IpAddr,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<ReplyBody>, Infallible>> {
    let (id, live) = (RequestId::of(request.headers()), gateway.live());
    let origin = live.access.check(&request);
    let path = request.uri().path();
    let endpoint = Endpoint::ALL.iter().copied().find(|endpoint| endpoint.path() == path);
    let guard =
        endpoint.filter(|_| origin.is_ok() && request.method() == Method::POST).and_then(|it| {
            let caller = live.recognise(request.headers())?;
            Some(Guard::new(gateway.clone(), live.clone(), caller, &id, it))
        });
    async move {
        let mut response = match (guard, &origin) {
            (Some(guard), _) => routed(&gateway, guard, &id, request).await,
            (None, Err(error)) => {
                error.to_response_on(endpoint.unwrap_or(Endpoint::Chat)).map(ReplyBody::whole)
            }
            (None, Ok(Some(_))) if request.method() == Method::OPTIONS => {
                preflight(request.headers())
            }
            (None, Ok(_)) => Box::pin(unrouted(&gateway, &live, peer, endpoint, request)).await,
        };
        id.stamp(response.headers_mut());
        if let Ok(Some(origin)) = origin {
            let headers = response.headers_mut();
            headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
            headers.append(VARY, HeaderValue::from_static("origin"));
        }
        Ok(response)
    }
}

async fn routed(
    gateway: &Gateway,
    guard: Box<Guard>,
    id: &RequestId,
    request: Request<Incoming>,
) -> Response<ReplyBody> {
    let limited = guard.tenant.as_ref().filter(|it| it.has_rate_limit()).map(|it| it.id);
    let (endpoint, is_multiplexed) = (guard.record.endpoint, request.version() == Version::HTTP_2);
    let mut response = exchange::serve(guard, id, request).await;
    if let Some(id) = limited {
        let status = gateway.dispatcher.with(|scheduler, now| scheduler.tenant_status(now, id));
        headers::state_rate_limits(response.headers_mut(), &status);
    }
    response.map(|body| if is_multiplexed { gateway.unread.over(body, endpoint) } else { body })
}

/// A page, or the refusal of a call's key.
async fn unrouted(
    gateway: &Gateway,
    live: &Live,
    peer: IpAddr,
    endpoint: Option<Endpoint>,
    request: Request<Incoming>,
) -> Response<ReplyBody> {
    let Some(endpoint) = endpoint.filter(|_| request.method() == Method::POST) else {
        let page = page(gateway, live, peer, &request).await;
        return page.map_or_else(|error| error.to_response(), json_response).map(ReplyBody::whole);
    };
    let (head, body) = request.into_parts();
    let error = gateway.refuse_key(&head.headers, peer).await;
    intake::discard(&head.headers, body);
    error.to_response_on(endpoint).map(ReplyBody::whole)
}

async fn page(
    gateway: &Gateway,
    live: &Live,
    peer: IpAddr,
    request: &Request<Incoming>,
) -> Result<Value, ApiError> {
    let (method, path) = (request.method(), request.uri().path());
    let unknown = || {
        if Endpoint::ALL.iter().any(|it| it.path().strip_prefix("/v1") == Some(path)) {
            return ErrorCode::NotFound.because("no such route; the base URL must end in /v1");
        }
        let posts: Vec<_> = Endpoint::ALL.iter().map(|endpoint| endpoint.path()).collect();
        ErrorCode::NotFound.because(format!(
            "no such route; the gateway serves GET /v1/models, /health, /ready and POST {}",
            posts.join(", ")
        ))
    };
    if method != Method::GET && method != Method::HEAD {
        return Err(unknown());
    }
    match path {
        "/health" => Ok(json!({"status": "ok"})),
        "/ready" => {
            accepting(gateway)?;
            match gateway.can_serve() {
                true => Ok(json!({"status": "ready"})),
                false => Err(ErrorCode::NoBackend.because("no backend with a model is up")),
            }
        }
        "/v1/models" => {
            let tenant = gateway.identify(live, request.headers(), peer).await?;
            let listed = gateway.catalog.listed_for(tenant.as_deref());
            let models: Vec<_> = listed.iter().map(|route| describe(gateway, route)).collect();
            let id = |route: Option<&Arc<Route>>| route.map(|route| route.name.to_string());
            let (first, last) = (id(listed.first()), id(listed.last()));
            Ok(
                json!({"object": "list", "data": models, "has_more": false, "first_id": first, "last_id": last}),
            )
        }
        _ => {
            let name = percent_decode_str(path.strip_prefix("/v1/models/").ok_or_else(unknown)?);
            let tenant = gateway.identify(live, request.headers(), peer).await?;
            one_model(gateway, &name.decode_utf8_lossy(), tenant.as_deref())
        }
    }
}

fn one_model(gateway: &Gateway, name: &str, tenant: Option<&Tenant>) -> Result<Value, ApiError> {
    let route = gateway
        .catalog
        .find(name)
        .filter(|route| tenant.is_none_or(|it| it.spec.may_use(&route.name)));
    let missing = || gateway.catalog.refuse(ErrorCode::ModelNotFound, name, tenant);
    route.map(|route| describe(gateway, &route)).ok_or_else(missing)
}

pub(crate) fn accepting(gateway: &Gateway) -> Result<(), ApiError> {
    match gateway.draining.load(Ordering::Relaxed) {
        true => Err(ErrorCode::NoBackend.because("the gateway is shutting down")),
        false => Ok(()),
    }
}

/// In OpenAI's shape and Anthropic's at once. Clients also look for the context under vLLM's key or
/// OpenRouter's.
fn describe(gateway: &Gateway, route: &Route) -> Value {
    let context = route.context(&gateway.experiments);
    json!({
        "id": &*route.name,
        "object": "model",
        "created": route.created,
        "owned_by": "tailwise",
        "max_model_len": context,
        "context_length": context,
        "type": "model",
        "display_name": &*route.name,
        "created_at": jiff::Timestamp::from_second(route.created as i64).unwrap_or_default().to_string(),
        "max_input_tokens": context,
    })
}

fn json_response(page: Value) -> Response<Bytes> {
    let mut response = Response::new(page.to_string().into());
    response.headers_mut().insert(CONTENT_TYPE, headers::JSON);
    response
}

fn preflight(asked: &HeaderMap) -> Response<ReplyBody> {
    let mut response = Response::new(ReplyBody::whole(Bytes::new()));
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(names) = asked.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}
