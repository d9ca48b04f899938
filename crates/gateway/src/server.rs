//! The API's listener, its routes, and the tower layers that each request passes first.

mod access;
mod activity;
mod auth;
mod connections;
mod feedback;
mod http;
mod listener;
mod models;
mod pieces;
mod rate_limit_headers;
mod request_id;
mod routes;
mod stalled;
mod usage;

use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tower::ServiceBuilder;

use crate::proxy::Proxy;
use crate::supervisor::Supervisor;
use crate::tenants::KeyRefusals;
use access::AccessLayer;
pub(crate) use access::check_admin_access;
use auth::AuthLayer;
pub use connections::Connection;
pub use listener::{ListenError, bind};
pub(crate) use listener::{ListenerSettings, Phase, serve};
pub use request_id::RequestIdLayer;
use routes::Routes;
pub(crate) use stalled::StalledStreams;

pub(crate) struct Api {
    pub proxy: Arc<Proxy>,
    pub key_refusals: Arc<KeyRefusals>,
    pub stalled: Arc<StalledStreams>,
    pub supervisor: Supervisor,
}

impl Api {
    pub async fn serve(self: Arc<Self>, listener: TcpListener, phase: watch::Receiver<Phase>) {
        let current = &self.proxy.fleet.current;
        // Tenants' limits are enforced by the lease and not by a layer, because tower's limit layers
        // free their permit when the headers are sent, and a stream runs long after that.
        let service_for = |connection| {
            ServiceBuilder::new()
                .layer(RequestIdLayer)
                .layer(AccessLayer::new(current.clone()))
                .layer(AuthLayer::new(
                    self.proxy.registry.clone(),
                    self.key_refusals.clone(),
                    connection,
                ))
                .service(Routes(self.clone()))
        };
        let settings = || {
            let config = &current.load().config;
            ListenerSettings {
                tls: config.tls.clone(),
                client_timeout: config.limits.client_timeout,
                max_connections: config.limits.max_connections,
                max_buffered: config.limits.buffered_bytes(),
            }
        };
        // Connections keep to their own part of the budget, so this charge needs no limit.
        let charge = self.proxy.parser.buffers.charge(u64::MAX);
        serve(listener, settings, Some(charge), service_for, phase).await;
    }
}
