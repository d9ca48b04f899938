//! The admin API's routes. `openapi.json` describes them.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tailwise_gateway::Gateway;
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::time::timeout;

use crate::dashboard;
use crate::figures::{Figures, WINDOWS};

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

type Shared = State<Arc<Gateway>>;
type Computed = Extension<Arc<Figures>>;
type Answer = Result<Response, Refused>;

pub(crate) struct Refused(pub ApiError);

/// The name or id in the path.
struct Name<T = String>(T);

pub(crate) fn all(figures: Arc<Figures>) -> Router<Arc<Gateway>> {
    Router::new()
        .route("/", get(async || dashboard::page(StatusCode::OK)))
        .route("/metrics", get(metrics))
        .route("/api/openapi.json", get(async || as_json(include_str!("openapi.json"))))
        .route("/api/config", get(config))
        .route("/api/reload", post(reload))
        .route("/api/backends", get(backends))
        .route("/api/backends/{name}", get(backend).put(add_backend).delete(remove_backend))
        .route("/api/backends/{name}/drain", post(|gateway, name| drain(gateway, name, true)))
        .route("/api/backends/{name}/resume", post(|gateway, name| drain(gateway, name, false)))
        .route("/api/tenants", get(tenants))
        .route("/api/tenants/{name}", get(tenant))
        .route("/api/requests", get(requests))
        .route("/api/requests/{id}", get(explain))
        .route("/api/overview", get(overview))
        .route("/api/experiments", get(experiments))
        .route("/api/experiments/{name}", get(experiment))
        .route(
            "/api/experiments/{name}/arms/{arm}/stop",
            post(|gateway, names| set_stopped(gateway, names, true)),
        )
        .route(
            "/api/experiments/{name}/arms/{arm}/resume",
            post(|gateway, names| set_stopped(gateway, names, false)),
        )
        .method_not_allowed_fallback(no_route)
        .fallback(no_route)
        .layer(Extension(figures))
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

async fn drain(State(gateway): Shared, Name(name): Name, draining: bool) -> Answer {
    gateway.set_draining(name.clone(), draining).await?;
    found_backend(gateway.backend_named(&name))
}

async fn tenants(State(gateway): Shared, uri: Uri) -> Answer {
    let busiest = parameter(&uri, "busiest").map(str::parse).transpose();
    let busiest = busiest.map_err(|_| ErrorCode::InvalidRequest.because("busiest is a count"))?;
    Ok(as_json(off_thread(move || json!({"tenants": gateway.tenants(busiest)}).to_string()).await))
}

async fn tenant(State(gateway): Shared, Name(name): Name) -> Answer {
    found(gateway.tenant_named(&name), "no tenant has this name; see /api/tenants")
}

async fn explain(State(gateway): Shared, Name(id): Name) -> Answer {
    found(gateway.explain(&id), "no recent request has this id, or it is still queued")
}

async fn requests(State(gateway): Shared) -> Response {
    as_json(json!({"requests": gateway.recent_requests()}))
}

async fn overview(State(gateway): Shared, Extension(figures): Computed, uri: Uri) -> Answer {
    let (names, asked) = (WINDOWS.map(|(name, _)| name), parameter(&uri, "window").unwrap_or("5m"));
    let window = names.iter().position(|name| *name == asked).ok_or_else(|| {
        ErrorCode::InvalidRequest.because(format!("window is one of: {}", names.join(", ")))
    })?;
    Ok(as_json(figures.overview(gateway, window).await?))
}

async fn experiments(State(gateway): Shared, Extension(figures): Computed) -> Answer {
    Ok(as_json(json!({"experiments": figures.experiments(gateway).await?})))
}

async fn experiment(
    State(gateway): Shared,
    Extension(figures): Computed,
    Name(name): Name,
) -> Answer {
    let report = figures.experiments(gateway).await?.into_iter().find(|it| it["name"] == name);
    found(report, "no experiment has this name; see /api/experiments")
}

async fn set_stopped(
    State(gateway): Shared,
    Name(names): Name<(String, String)>,
    stopped: bool,
) -> Answer {
    let change =
        tokio::task::spawn_blocking(move || gateway.set_stopped(&names.0, &names.1, stopped));
    change.await.map_err(|error| ErrorCode::Overloaded.because(error.to_string()))??;
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<&'a str> {
    uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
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

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Name<T> {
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
