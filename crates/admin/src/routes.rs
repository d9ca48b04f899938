//! The admin API's routes. `openapi.json` describes them.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};
use tailwise_gateway::Gateway;
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::time::timeout;

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

type Shared = State<Arc<Gateway>>;
type Answer = Result<Response, Refused>;

pub(crate) struct Refused(pub ApiError);

/// The name or id in the path.
struct Name(String);

pub(crate) fn all() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/api/openapi.json", get(async || as_json(include_str!("openapi.json"))))
        .route("/api/config", get(config))
        .route("/api/reload", post(reload))
        .route("/api/backends", get(backends))
        .route("/api/backends/{name}", get(backend).put(add_backend).delete(remove_backend))
        .route("/api/backends/{name}/drain", post(async |gateway, name| drain(gateway, name, true)))
        .route(
            "/api/backends/{name}/resume",
            post(async |gateway, name| drain(gateway, name, false)),
        )
        .route("/api/tenants", get(tenants))
        .route("/api/tenants/{name}", get(tenant))
        .route("/api/requests/{id}", get(explain))
        .method_not_allowed_fallback(no_route)
        .fallback(no_route)
}

async fn metrics(State(gateway): Shared) -> Response {
    let page = off_thread(move || gateway.render_metrics()).await;
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response()
}

async fn config(State(gateway): Shared) -> Response {
    as_json(gateway.config_status())
}

async fn reload(State(gateway): Shared) -> Answer {
    gateway.reload("the admin API").await?;
    Ok(as_json(gateway.config_status()))
}

async fn backends(State(gateway): Shared) -> Response {
    as_json(off_thread(move || json!({"backends": gateway.backends()}).to_string()).await)
}

async fn backend(State(gateway): Shared, Name(name): Name) -> Answer {
    found_backend(gateway.backend_named(&name))
}

async fn add_backend(State(gateway): Shared, Name(name): Name, body: Body) -> Answer {
    let body = timeout(BODY_TIMEOUT, to_bytes(body, MAX_BODY_BYTES)).await;
    let late = format!("the body did not arrive within {BODY_TIMEOUT:?}");
    let large = format!("the body is over {MAX_BODY_BYTES} bytes, or was cut off");
    let body = body.map_err(|_| ErrorCode::RequestTimeout.because(late))?;
    let body = body.map_err(|_| ErrorCode::RequestTooLarge.because(large))?;
    gateway.add_backend(name.clone(), body.into()).await?;
    found_backend(gateway.backend_named(&name))
}

async fn remove_backend(State(gateway): Shared, Name(name): Name) -> Answer {
    found_backend(gateway.backend_named(&name))?;
    gateway.remove_backend(name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn drain(State(gateway): Shared, Name(name): Name, draining: bool) -> Answer {
    gateway.set_draining(&name, draining);
    found_backend(gateway.backend_named(&name))
}

async fn tenants(State(gateway): Shared) -> Response {
    as_json(off_thread(move || json!({"tenants": gateway.tenants()}).to_string()).await)
}

async fn tenant(State(gateway): Shared, Name(name): Name) -> Answer {
    found(gateway.tenant_named(&name), "no tenant has this name; see /api/tenants")
}

async fn explain(State(gateway): Shared, Name(id): Name) -> Answer {
    found(gateway.explain(&id), "no recent request has this id, or it is still queued")
}

async fn no_route() -> Answer {
    found(None, "no such route or method; see /api/openapi.json")
}

fn found_backend(backend: Option<Value>) -> Answer {
    found(backend, "no backend has this name; see /api/backends")
}

fn found(value: Option<Value>, otherwise: &str) -> Answer {
    value.map(as_json).ok_or_else(|| ErrorCode::NotFound.because(otherwise).into())
}

fn as_json(json: impl ToString) -> Response {
    ([(CONTENT_TYPE, "application/json")], json.to_string()).into_response()
}

/// A page of thousands of tenants must not pause the streams on this thread.
async fn off_thread(render: impl FnOnce() -> String + Send + 'static) -> String {
    tokio::task::spawn_blocking(render).await.unwrap_or_default()
}

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refused> {
        let name = Path::from_request_parts(parts, state).await.map(|Path(name)| Self(name));
        name.map_err(|_| ErrorCode::InvalidRequest.because("the path is not UTF-8").into())
    }
}

impl From<ApiError> for Refused {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        self.0.to_response().map(Body::from)
    }
}
