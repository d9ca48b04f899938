//! The admin listener: its API and the dashboard.

mod dashboard;
mod extract;
mod figures;
mod openapi;
mod reply;
mod routes;

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use tailwise_gateway::{Gateway, RequestIdLayer};
use tailwise_protocol::ErrorCode;
use tokio::net::TcpListener;
use tower::ServiceBuilder;

use figures::Figures;
use reply::Refused;

/// Serves until it is dropped.
pub async fn serve(listener: TcpListener, gateway: Arc<Gateway>) {
    let figures = Arc::<Figures>::default();
    let guarded = routes::all(figures.clone()).layer(from_fn_with_state(gateway.clone(), admit));
    let routes = guarded.with_state(gateway.clone());
    let service_for = |peer: IpAddr| {
        ServiceBuilder::new().layer(RequestIdLayer).layer(Extension(peer)).service(routes.clone())
    };
    let settings = || gateway.admin_listener_settings();
    let serving = tailwise_gateway::serve(listener, settings, service_for, std::future::pending());
    tokio::join!(serving, figures.keep_judging(gateway.clone()));
}

async fn admit(
    State(gateway): State<Arc<Gateway>>,
    Extension(peer): Extension<IpAddr>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let head = Request::from_parts(head, ());
    match gateway.admit_to_admin(&head, peer).await {
        Ok(()) => next.run(head.map(|()| body)).await,
        Err(error) if error.code == ErrorCode::InvalidApiKey && head.uri().path() == "/" => {
            dashboard::page(error.code.status())
        }
        Err(error) => Refused(error).into_response(),
    }
}
