//! The audit log: the layer that writes every route's changes to it, and the route that reads it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailwise_gateway::{Connection, Gateway};
use tailwise_protocol::ErrorCode;
use tailwise_store::state::{AuditEntry, Change};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Query, page_size};
use crate::reply::{Refused, Reply, off_thread};

const DEFAULT_PAGE_ENTRIES: u32 = 100;
const MAX_PAGE_ENTRIES: u32 = 10_000;

/// What a handler adds to its reply, for its entry. A request's body is never stored, since it may
/// hold a secret.
#[derive(Clone)]
pub(crate) struct Detail(pub Value);

pub(crate) fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new().routes(routes!(audit_log))
}

/// A change is in the log before it is acknowledged. A request that got a 4xx changed nothing, and
/// is left out: its path may hold a key that was pasted in place of an id.
pub(crate) async fn record_changes(
    State(gateway): State<Arc<Gateway>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    let id = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
    let mut change = Change {
        by: connection.peer.to_canonical().to_string(),
        action: format!("{} {}", request.method(), request.uri().path()),
        request_id: id.map(Into::into),
        ..Change::default()
    };
    // As a task, so that a caller that hangs up does not keep its change out of the log.
    let recorded = tokio::spawn(async move {
        let mut reply = next.run(request).await;
        if !reply.status().is_client_error() {
            change.status = Some(reply.status().as_u16());
            change.detail = reply.extensions_mut().remove().map(|Detail(detail)| detail);
            let _ = off_thread(move || gateway.reloader().audit_log().append(&change)).await;
        }
        reply
    });
    recorded.await.map_err(internal).into_response()
}

#[derive(Serialize, ToSchema)]
struct AuditPage {
    entries: Vec<AuditEntry>,
    /// Pass it as `before` to get the next page. Null on the last one.
    next: Option<i64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct AuditQuery {
    /// The size of a page: 100 by default, and at most 10,000.
    limit: Option<u32>,
    /// Only entries with a lower `seq`.
    before: Option<i64>,
}

/// The changes that were made through this gateway, newest first
#[utoipa::path(
    get, path = "/api/audit", operation_id = "listAudit",
    params(AuditQuery), responses((status = OK, body = AuditPage))
)]
async fn audit_log(
    State(gateway): State<Arc<Gateway>>,
    Query(AuditQuery { limit, before }): Query<AuditQuery>,
) -> Reply<AuditPage> {
    let limit = page_size(limit.unwrap_or(DEFAULT_PAGE_ENTRIES), MAX_PAGE_ENTRIES)?;
    let read = off_thread(move || gateway.reloader().audit_log().read(before, limit + 1));
    let mut entries = read.await?.map_err(internal)?;
    let has_more = entries.len() > limit as usize;
    entries.truncate(limit as usize);
    let next = entries.last().filter(|_| has_more).map(|last| last.seq);
    Ok(Json(AuditPage { entries, next }))
}

fn internal(error: impl ToString) -> Refused {
    ErrorCode::Internal.because(error.to_string()).into()
}
