//! The routes that tell how the gateway is doing now, and what has happened to it.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use serde::{Deserialize, Serialize};
use tailwise_gateway::{Event, Gateway, SloNow};
use utoipa::{IntoParams, ToSchema};

use crate::extract::Query;

#[derive(Serialize, ToSchema)]
pub(crate) struct Now {
    /// By the gateway's clock, in seconds since 1970.
    now: f64,
    /// The request showed the read-only token.
    read_only: bool,
    slo: SloNow,
}

/// Whether the SLO holds now, and why not
#[utoipa::path(get, path = "/api/status", operation_id = "getStatus", responses((status = OK, body = Now)))]
pub(crate) async fn status(State(gateway): State<Arc<Gateway>>, headers: HeaderMap) -> Json<Now> {
    Json(Now {
        now: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        read_only: gateway.status().is_read_only(&headers),
        slo: gateway.status().slo(),
    })
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Events {
    events: Vec<Event>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct EventsQuery {
    /// Only those about this backend.
    backend: Option<String>,
    /// At most so many.
    limit: Option<usize>,
}

/// The last 1,000 events since the gateway started, newest first
#[utoipa::path(
    get, path = "/api/events", operation_id = "listEvents",
    params(EventsQuery), responses((status = OK, body = Events))
)]
pub(crate) async fn events(
    State(gateway): State<Arc<Gateway>>,
    Query(EventsQuery { backend, limit }): Query<EventsQuery>,
) -> Json<Events> {
    let mut events = gateway.status().events(backend.as_deref());
    events.truncate(limit.unwrap_or(usize::MAX));
    Json(Events { events })
}
