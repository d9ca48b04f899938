//! The admin listener: its API and the dashboard.

mod audit;
mod capacity;
mod dashboard;
mod extract;
mod figures;
mod now;
mod openapi;
mod reply;
mod requests;
mod rollout;
mod routes;
mod tenants;

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use tailwise_gateway::{Connection, Gateway, RequestIdLayer};
use tailwise_protocol::ErrorCode;
use tokio::net::TcpListener;
use tower::ServiceBuilder;

use figures::Figures;
use reply::Refused;

/// Serves until the gateway ends.
pub async fn serve(listener: TcpListener, gateway: Arc<Gateway>) {
    let figures = Arc::<Figures>::default();
    let guarded = routes::all(figures.clone())
        .layer(from_fn_with_state(gateway.clone(), audit::record_changes))
        .layer(from_fn_with_state(gateway.clone(), admit));
    let routes = guarded.with_state(gateway.clone());
    let service_for = |connection: Arc<Connection>| {
        ServiceBuilder::new()
            .layer(RequestIdLayer)
            .layer(Extension(connection))
            .service(routes.clone())
    };
    gateway.spawn("experiments' verdicts", move |gateway| {
        let figures = figures.clone();
        async move { figures.keep_judging(gateway).await }
    });
    gateway.serve_admin(listener, service_for).await;
}

async fn admit(
    State(gateway): State<Arc<Gateway>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let head = Request::from_parts(head, ());
    match gateway.admit_to_admin(&head, &connection).await {
        Ok(()) => next.run(head.map(|()| body)).await,
        Err(error) if error.code == ErrorCode::InvalidApiKey && head.uri().path() == "/" => {
            dashboard::page(error.code.status())
        }
        Err(error) => Refused(error).into_response(),
    }
}
