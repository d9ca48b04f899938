//! The routes that find requests.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use tailwise_gateway::{Explanation, Gateway, Requests, Wanted};
use tailwise_protocol::ApiError;
use tokio::sync::Semaphore;
use utoipa::IntoParams;

use crate::extract::{Path, Query};
use crate::reply::{Reply, found, off_thread};

/// A search may read the whole journal, so only this many run at once.
static SEARCHES: Semaphore = Semaphore::const_new(2);

/// Search the running requests and the journal
#[utoipa::path(
    get, path = "/api/requests", operation_id = "listRequests",
    params(Wanted), responses((status = OK, body = Requests))
)]
pub(crate) async fn search(
    State(gateway): State<Arc<Gateway>>,
    Query(wanted): Query<Wanted>,
) -> Reply<Requests> {
    Ok(Json(in_turn(move || gateway.search_requests(wanted)).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct Which {
    /// Picks one of several requests with this id. The default is the latest.
    arrived_at_ms: Option<i64>,
}

/// Where a request's time went, and why it went to its backend
#[utoipa::path(
    get, path = "/api/requests/{id}", operation_id = "explainRequest",
    params(("id" = String, Path), Which), responses((status = OK, body = Explanation))
)]
pub(crate) async fn explain(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
    Query(Which { arrived_at_ms }): Query<Which>,
) -> Reply<Explanation> {
    let request = in_turn(move || gateway.find_request(id, arrived_at_ms)).await?;
    found(request, "no request that runs here or is in this gateway's journal has this id")
}

async fn in_turn<T: Send + 'static>(
    search: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let turn = SEARCHES.acquire().await;
    // The search goes on if its client leaves, and so must keep its turn.
    off_thread(move || (search(), turn).0).await?
}
