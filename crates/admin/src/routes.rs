//! The admin API's routes. A handler's comment and attribute are its entry in the OpenAPI document.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use serde::{Deserialize, Serialize};
use tailwise_gateway::status::{Backend, Config, Tenant};
use tailwise_gateway::{Gateway, Reloader};
use tailwise_protocol::ErrorCode;
use utoipa::{IntoParams, OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::dashboard;
use crate::extract::{Bytes, Path, Query, page_size};
use crate::figures::{Experiment, Figures, Overview, Window};
use crate::openapi::{self, Document, NewBackend};
use crate::reply::{Refused, Reply, found, json_off_thread, off_thread};

/// About 4 MB of JSON. Programs that know nothing of pages get every tenant up to this many.
const MAX_PAGE_TENANTS: usize = 10_000;

type Shared = State<Arc<Gateway>>;
type Computed = Extension<Arc<Figures>>;

pub(crate) fn all(figures: Arc<Figures>) -> Router<Arc<Gateway>> {
    let (router, document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(metrics))
        .routes(routes!(describe))
        .routes(routes!(config))
        .routes(routes!(reload))
        .routes(routes!(upgrade))
        .routes(routes!(backends))
        .routes(routes!(backend, add_backend, remove_backend))
        .routes(routes!(drain_backend))
        .routes(routes!(resume_backend))
        .routes(routes!(tenants))
        .routes(routes!(tenant))
        .routes(routes!(crate::requests::search))
        .routes(routes!(crate::requests::explain))
        .routes(routes!(crate::now::status))
        .routes(routes!(crate::now::events))
        .routes(routes!(crate::capacity::capacity))
        .merge(crate::tenants::routes())
        .merge(crate::audit::routes())
        .routes(routes!(overview))
        .routes(routes!(experiments))
        .routes(routes!(experiment))
        .routes(routes!(stop_arm))
        .routes(routes!(resume_arm))
        .merge(crate::rollout::routes())
        .split_for_parts();
    router
        .route("/", get(async || dashboard::page(StatusCode::OK)))
        .method_not_allowed_fallback(no_route)
        .fallback(no_route)
        .layer(Extension(figures))
        .layer(Extension(Arc::new(openapi::finish(document))))
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String)))]
async fn metrics(State(gateway): Shared) -> Result<Response, Refused> {
    let page = off_thread(move || gateway.render_metrics()).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response())
}

/// This description
#[utoipa::path(get, path = "/api/openapi.json", responses((status = OK, body = Object, content_type = "application/json")))]
async fn describe(Extension(document): Extension<Arc<utoipa::openapi::OpenApi>>) -> Response {
    Json(document).into_response()
}

/// Which config is in force
#[utoipa::path(get, path = "/api/config", operation_id = "getConfig", responses((status = OK, body = Config)))]
async fn config(State(gateway): Shared) -> Json<Config> {
    Json(gateway.status().config())
}

/// Load the config file again; a broken one gets 400 and changes nothing
#[utoipa::path(post, path = "/api/reload", responses((status = OK, body = Config)))]
async fn reload(State(gateway): Shared) -> Reply<Config> {
    gateway.reloader().reload(Reloader::BY_ADMIN_API).await?;
    Ok(Json(gateway.status().config()))
}

#[derive(Serialize, ToSchema)]
struct Upgraded {
    /// The id of the process that serves now.
    pid: u32,
}

/// Start the binary again and hand it the listeners; if it fails to start, 400 and nothing changes
#[utoipa::path(post, path = "/api/upgrade", responses((status = OK, body = Upgraded)))]
async fn upgrade(State(gateway): Shared) -> Reply<Upgraded> {
    Ok(Json(Upgraded { pid: gateway.upgrade(Reloader::BY_ADMIN_API).await? }))
}

#[derive(Serialize, ToSchema)]
struct Backends {
    backends: Vec<Backend>,
}

/// Every backend
#[utoipa::path(get, path = "/api/backends", operation_id = "listBackends", responses((status = OK, body = Backends)))]
async fn backends(State(gateway): Shared) -> Result<Response, Refused> {
    json_off_thread(move || Backends { backends: gateway.status().backends() }).await
}

/// One backend
#[utoipa::path(
    get, path = "/api/backends/{name}", operation_id = "getBackend",
    params(("name" = String, Path)), responses((status = OK, body = Backend))
)]
async fn backend(State(gateway): Shared, Path(name): Path) -> Reply<Backend> {
    find_backend(&gateway, &name)
}

/// Add a backend
#[utoipa::path(
    put, path = "/api/backends/{name}", operation_id = "addBackend", request_body = NewBackend,
    params(("name" = String, Path)), responses((status = OK, body = Backend))
)]
async fn add_backend(
    State(gateway): Shared,
    Path(name): Path,
    Bytes(body): Bytes,
) -> Reply<Backend> {
    gateway.reloader().add_backend(name.clone(), body).await?;
    find_backend(&gateway, &name)
}

/// Remove a backend; its requests finish
#[utoipa::path(
    delete, path = "/api/backends/{name}", operation_id = "removeBackend",
    params(("name" = String, Path)), responses((status = NO_CONTENT))
)]
async fn remove_backend(State(gateway): Shared, Path(name): Path) -> Result<StatusCode, Refused> {
    let _ = find_backend(&gateway, &name)?;
    gateway.reloader().remove_backend(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Send it no new requests
#[utoipa::path(
    post, path = "/api/backends/{name}/drain", operation_id = "drainBackend",
    params(("name" = String, Path)), responses((status = OK, body = Backend))
)]
async fn drain_backend(State(gateway): Shared, Path(name): Path) -> Reply<Backend> {
    gateway.reloader().set_draining(name.clone(), true).await?;
    find_backend(&gateway, &name)
}

/// Send it requests again, few at first
#[utoipa::path(
    post, path = "/api/backends/{name}/resume", operation_id = "resumeBackend",
    params(("name" = String, Path)), responses((status = OK, body = Backend))
)]
async fn resume_backend(State(gateway): Shared, Path(name): Path) -> Reply<Backend> {
    gateway.reloader().set_draining(name.clone(), false).await?;
    find_backend(&gateway, &name)
}

#[derive(Serialize, ToSchema)]
struct Tenants {
    tenants: Vec<Tenant>,
    /// Pass it as `after` to get the next page. Null on the last one.
    next: Option<Arc<str>>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct TenantsQuery {
    /// The size of a page: at most 10,000, which is the default.
    limit: Option<usize>,
    /// Only those whose names sort after this.
    after: Option<String>,
    /// Instead of a page, only so many, by their count of requests. At most 10,000 are returned.
    busiest: Option<usize>,
}

/// A page of the tenants by name, with their use
#[utoipa::path(
    get, path = "/api/tenants", operation_id = "listTenants",
    params(TenantsQuery), responses((status = OK, body = Tenants))
)]
async fn tenants(
    State(gateway): Shared,
    Query(TenantsQuery { limit, after, busiest }): Query<TenantsQuery>,
) -> Result<Response, Refused> {
    if let Some(most) = busiest {
        if limit.is_some() || after.is_some() {
            let why = "busiest has no pages; leave out limit and after";
            return Err(ErrorCode::InvalidRequest.because(why).into());
        }
        let busiest = move || gateway.status().busiest_tenants(most.min(MAX_PAGE_TENANTS));
        return json_off_thread(move || Tenants { tenants: busiest(), next: None }).await;
    }
    let limit = page_size(limit.unwrap_or(MAX_PAGE_TENANTS), MAX_PAGE_TENANTS)?;
    json_off_thread(move || {
        let (tenants, has_more) = gateway.status().tenants(after.as_deref(), limit);
        let next = tenants.last().filter(|_| has_more).map(|last| last.name.clone());
        Tenants { tenants, next }
    })
    .await
}

/// One tenant
#[utoipa::path(
    get, path = "/api/tenants/{name}", operation_id = "getTenant",
    params(("name" = String, Path)), responses((status = OK, body = Tenant))
)]
async fn tenant(State(gateway): Shared, Path(name): Path) -> Reply<Tenant> {
    found(gateway.status().tenant(&name), "no tenant has this name; see /api/tenants")
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OverviewQuery {
    #[serde(default)]
    #[param(inline)]
    window: Window,
}

/// A report by backend of the latest traffic, and the same over time
#[utoipa::path(
    get, path = "/api/overview", operation_id = "getOverview",
    params(OverviewQuery), responses((status = OK, body = Overview))
)]
async fn overview(
    State(gateway): Shared,
    Extension(figures): Computed,
    Query(query): Query<OverviewQuery>,
) -> Reply<Overview> {
    Ok(Json(figures.overview(gateway, query.window).await?))
}

#[derive(Serialize, ToSchema)]
struct Experiments {
    experiments: Vec<Experiment>,
}

/// Every experiment's report
#[utoipa::path(get, path = "/api/experiments", operation_id = "listExperiments", responses((status = OK, body = Experiments)))]
async fn experiments(State(gateway): Shared, Extension(figures): Computed) -> Reply<Experiments> {
    Ok(Json(Experiments { experiments: figures.experiments(gateway).await? }))
}

/// One experiment's report
#[utoipa::path(
    get, path = "/api/experiments/{name}", operation_id = "getExperiment",
    params(("name" = String, Path)), responses((status = OK, body = Experiment))
)]
async fn experiment(
    State(gateway): Shared,
    Extension(figures): Computed,
    Path(name): Path,
) -> Reply<Experiment> {
    let mut experiments = figures.experiments(gateway).await?.into_iter();
    let named = experiments.find(|experiment| experiment.report.name == name);
    found(named, "no experiment has this name; see /api/experiments")
}

/// Give the arm's users to the control, until it is resumed
#[utoipa::path(
    post, path = "/api/experiments/{name}/arms/{arm}/stop", operation_id = "stopArm",
    params(("name" = String, Path), ("arm" = String, Path)), responses((status = NO_CONTENT))
)]
async fn stop_arm(
    State(gateway): Shared,
    Path((name, arm)): Path<(String, String)>,
) -> Result<StatusCode, Refused> {
    off_thread(move || gateway.experiments().set_stopped(&name, &arm, true)).await??;
    Ok(StatusCode::NO_CONTENT)
}

/// Send to a stopped arm again, in a new epoch
#[utoipa::path(
    post, path = "/api/experiments/{name}/arms/{arm}/resume", operation_id = "resumeArm",
    params(("name" = String, Path), ("arm" = String, Path)), responses((status = NO_CONTENT))
)]
async fn resume_arm(
    State(gateway): Shared,
    Path((name, arm)): Path<(String, String)>,
) -> Result<StatusCode, Refused> {
    off_thread(move || gateway.experiments().set_stopped(&name, &arm, false)).await??;
    Ok(StatusCode::NO_CONTENT)
}

async fn no_route() -> Refused {
    ErrorCode::NotFound.because("no such route or method; see /api/openapi.json").into()
}

fn find_backend(gateway: &Gateway, name: &str) -> Reply<Backend> {
    found(gateway.status().backend(name), "no backend has this name; see /api/backends")
}
