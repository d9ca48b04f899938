//! The routes that change tenants and their keys.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tailwise_gateway::status::Tenant;
use tailwise_gateway::{Gateway, Key};
use tailwise_protocol::ErrorCode;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::audit::Detail;
use crate::extract::{Bytes, Path, Query, page_size};
use crate::reply::{Refused, found, off_thread};

/// About 2 MB of JSON.
const MAX_PAGE_KEYS: u32 = 10_000;
const NO_TENANT: &str = "no tenant has this name; see /api/tenants";

type Shared = State<Arc<Gateway>>;

pub(crate) fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new()
        .routes(routes!(put_tenant, remove_tenant))
        .routes(routes!(keys, add_key))
        .routes(routes!(revoke_key))
}

/// Make a tenant, or replace all of its settings
#[utoipa::path(
    put, path = "/api/tenants/{name}", operation_id = "putTenant",
    request_body(content = Object, description = "The keys of a [tenants.NAME] table, without keys."),
    params(("name" = String, Path)), responses((status = OK, body = Tenant))
)]
async fn put_tenant(
    State(gateway): Shared,
    Path(name): Path,
    Bytes(body): Bytes,
) -> Result<Response, Refused> {
    let settings: Map<String, Value> = serde_json::from_slice(&body).map_err(|_| {
        ErrorCode::InvalidRequest.because("send a JSON object, such as {\"max_concurrency\": 8}")
    })?;
    gateway.reloader().put_tenant(name.clone(), settings.clone()).await?;
    let tenant = found(gateway.status().tenant(&name), NO_TENANT)?;
    Ok(changed(&gateway, (Extension(Detail(settings.into())), tenant)))
}

/// Remove a tenant, and end its keys for good; its requests finish
#[utoipa::path(
    delete, path = "/api/tenants/{name}", operation_id = "removeTenant",
    params(("name" = String, Path)), responses((status = NO_CONTENT))
)]
async fn remove_tenant(State(gateway): Shared, Path(name): Path) -> Result<Response, Refused> {
    gateway.reloader().remove_tenant(name).await?;
    Ok(changed(&gateway, StatusCode::NO_CONTENT))
}

#[derive(Serialize, ToSchema)]
struct Keys {
    keys: Vec<Key>,
    /// Pass it as `after` to get the next page. Null on the last one.
    next: Option<Arc<str>>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct KeysQuery {
    /// The size of a page: at most 10,000, which is the default.
    limit: Option<u32>,
    /// Only those whose ids sort after this.
    after: Option<String>,
}

/// A page of the keys that were made for a tenant, by id
#[utoipa::path(
    get, path = "/api/tenants/{name}/keys", operation_id = "listKeys",
    params(("name" = String, Path), KeysQuery), responses((status = OK, body = Keys))
)]
async fn keys(
    State(gateway): Shared,
    Path(name): Path,
    Query(KeysQuery { limit, after }): Query<KeysQuery>,
) -> Result<Response, Refused> {
    let limit = page_size(limit.unwrap_or(MAX_PAGE_KEYS), MAX_PAGE_KEYS)? as usize;
    let page = move || {
        let page = gateway.reloader().keys(&name, after.as_deref(), limit + 1).map(|mut keys| {
            let next = keys.get(limit).and(keys.get(limit - 1)).map(|last| last.id.clone());
            keys.truncate(limit);
            Keys { keys, next }
        });
        found(page, NO_TENANT).into_response()
    };
    Ok(off_thread(page).await?)
}

#[derive(Serialize, ToSchema)]
struct MadeKey {
    /// The key itself, which is never shown again.
    key: String,
    #[serde(flatten)]
    about: Key,
}

/// Make a key
#[utoipa::path(
    post, path = "/api/tenants/{name}/keys", operation_id = "addKey",
    request_body(
        content = Option<Object>,
        description = "It may have name, and expires_at in seconds since 1970 or in RFC 3339."
    ),
    params(("name" = String, Path)), responses((status = OK, body = MadeKey))
)]
async fn add_key(
    State(gateway): Shared,
    Path(name): Path,
    Bytes(body): Bytes,
) -> Result<Response, Refused> {
    let (about, key) = gateway.reloader().add_key(name, &body).await?;
    let detail =
        Detail(json!({"id": about.id, "name": about.name, "expires_at": about.expires_at}));
    let uncached = [("cache-control", "no-store")];
    Ok(changed(&gateway, (Extension(detail), uncached, Json(MadeKey { key, about }))))
}

/// Revoke a key, for good; its requests finish
#[utoipa::path(
    delete, path = "/api/tenants/{name}/keys/{id}", operation_id = "revokeKey",
    params(("name" = String, Path), ("id" = String, Path)), responses((status = NO_CONTENT))
)]
async fn revoke_key(
    State(gateway): Shared,
    Path((name, id)): Path<(String, String)>,
) -> Result<Response, Refused> {
    gateway.reloader().revoke_key(name, id).await?;
    Ok(changed(&gateway, StatusCode::NO_CONTENT))
}

/// Tells the operator if the other replicas do not know of a change yet.
fn changed(gateway: &Gateway, reply: impl IntoResponse) -> Response {
    let is_alone = !gateway.reloader().is_replicated();
    (is_alone.then_some([("x-tailwise-replicated", "false")]), reply).into_response()
}
