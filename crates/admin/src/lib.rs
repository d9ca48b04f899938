//! The admin listener.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper_util::service::TowerToHyperService;
use subtle::ConstantTimeEq;
use tailwise_config::{Config, Secret};
use tailwise_gateway::{Access, Gateway, RequestId};
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::net::TcpListener;

enum Door {
    Token(Secret),
    Keyless(Access),
}

/// Serves until it is dropped.
pub fn serve(
    listener: TcpListener,
    gateway: Arc<Gateway>,
    config: &Config,
) -> impl Future<Output = ()> + use<> {
    let door = match &config.admin.token {
        Some(token) => Door::Token(token.clone()),
        None => Door::Keyless(Access::new(config.admin.listen, config.allowed.clone())),
    };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/api/requests/{id}", get(explain))
        .method_not_allowed_fallback(not_found)
        .fallback(not_found)
        .layer(from_fn_with_state(Arc::new(door), admit))
        .with_state(gateway);
    let service = TowerToHyperService::new(routes);
    tailwise_gateway::serve(listener, service, config.limits.client_timeout, std::future::pending())
}

async fn metrics(State(gateway): State<Arc<Gateway>>) -> Response {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], gateway.render_metrics())
        .into_response()
}

async fn explain(State(gateway): State<Arc<Gateway>>, Path(id): Path<String>) -> Response {
    match gateway.explain(&id) {
        Some(explanation) => {
            ([(CONTENT_TYPE, "application/json")], explanation.to_string()).into_response()
        }
        None => refuse(
            &ErrorCode::NotFound.because("no recent request has this id, or it is still queued"),
        ),
    }
}

async fn not_found() -> Response {
    refuse(&ErrorCode::NotFound.because("no such route; see GET /metrics and /api/requests/{id}"))
}

async fn admit(State(door): State<Arc<Door>>, request: Request, next: Next) -> Response {
    let id = RequestId::of(request.headers());
    let admitted = match &*door {
        Door::Token(token) => check_token(&request, token),
        Door::Keyless(access) => access.check(&request).map(drop),
    };
    let mut response = match admitted {
        Ok(()) => next.run(request).await,
        Err(error) => refuse(&error),
    };
    id.stamp(response.headers_mut());
    response
}

fn check_token(request: &Request, token: &Secret) -> Result<(), ApiError> {
    let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let bearer = header(AUTHORIZATION.as_str())
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let given = bearer.map(|(_, given)| given).or(header("x-api-key")).unwrap_or_default();
    match given.trim().as_bytes().ct_eq(token.expose().as_bytes()).into() {
        true => Ok(()),
        false => {
            Err(ErrorCode::InvalidApiKey.because("send the admin token as Authorization: Bearer"))
        }
    }
}

fn refuse(error: &ApiError) -> Response {
    error.to_response().map(Body::from)
}
