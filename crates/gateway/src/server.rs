//! The API's listener, its routes, and the tower layers that each request passes first.

mod access;
mod auth;
mod idle;
mod listener;
mod models;
mod rate_limit_headers;
mod request_id;
mod routes;
mod stalled;

use std::sync::Arc;

use tokio::net::TcpListener;
use tower::ServiceBuilder;

use crate::proxy::Proxy;
use crate::tenants::KeyRefusals;
use access::AccessLayer;
pub(crate) use access::check_admin_access;
use auth::AuthLayer;
pub use listener::{ListenError, ListenerSettings, bind, serve};
pub use request_id::RequestIdLayer;
use routes::Routes;
pub(crate) use stalled::StalledStreams;

pub(crate) struct Api {
    pub proxy: Arc<Proxy>,
    pub key_refusals: Arc<KeyRefusals>,
    pub stalled: Arc<StalledStreams>,
}

impl Api {
    /// Serves until `shutdown` resolves.
    pub async fn serve(self, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let current = &self.proxy.fleet.current;
        // Tenants' limits are enforced by the lease and not by a layer, because tower's limit layers
        // free their permit when the headers are sent, and a stream runs long after that.
        let service_for = |peer| {
            ServiceBuilder::new()
                .layer(RequestIdLayer)
                .layer(AccessLayer::new(current.clone()))
                .layer(AuthLayer::new(self.key_refusals.clone(), peer))
                .service(Routes::new(self.proxy.clone(), self.stalled.clone()))
        };
        let settings = || {
            let config = &current.load().config;
            ListenerSettings {
                tls: config.tls.clone(),
                client_timeout: config.limits.client_timeout,
                max_connections: config.limits.max_connections,
            }
        };
        serve(listener, settings, service_for, shutdown).await;
    }
}
