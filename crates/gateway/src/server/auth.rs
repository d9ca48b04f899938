//! The layer that finds a request's tenant by its key.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, Either, ok};
use http::Request;
use hyper::body::Incoming;
use tailwise_config::Auth;
use tailwise_core::Endpoint;
use tower::{Layer, Service};

use super::Connection;
use super::routes::{Reply, Target, error_reply};
use crate::request::discard_body;
use crate::snapshot::Snapshot;
use crate::tenants::{Caller, KeyRefusals, Registry};

#[derive(Clone)]
pub(super) struct AuthLayer {
    registry: Arc<Registry>,
    refusals: Arc<KeyRefusals>,
    connection: Arc<Connection>,
}

/// It passes a request inwards with its caller, unless that needs a key and has none.
#[derive(Clone)]
pub(super) struct WithAuth<S> {
    layer: AuthLayer,
    inner: S,
}

impl AuthLayer {
    pub fn new(
        registry: Arc<Registry>,
        refusals: Arc<KeyRefusals>,
        connection: Arc<Connection>,
    ) -> Self {
        Self { registry, refusals, connection }
    }
}

impl<S> Layer<S> for AuthLayer {
    type Service = WithAuth<S>;

    fn layer(&self, inner: S) -> Self::Service {
        WithAuth { layer: self.clone(), inner }
    }
}

impl<S> Service<(Arc<Snapshot>, Request<Incoming>)> for WithAuth<S>
where
    S: Service<(Caller, Target, Request<Incoming>), Response = Reply, Error = Infallible>,
{
    type Response = Reply;
    type Error = Infallible;
    type Future = Either<S::Future, BoxFuture<'static, Result<Reply, Infallible>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, (snapshot, request): (Arc<Snapshot>, Request<Incoming>)) -> Self::Future {
        let (target, endpoint) = (Target::of(&request), Endpoint::at(request.uri().path()));
        if !target.needs_key() {
            let caller = Caller::without_tenant(snapshot);
            return Either::Left(self.inner.call((caller, target, request)));
        }
        let AuthLayer { registry, refusals, connection } = &self.layer;
        let error = match Caller::recognise(snapshot, registry, request.headers()) {
            Ok(caller) => {
                let config = &caller.snapshot.config;
                let is_shared = config.tenants.len() + usize::from(config.auth == Auth::None) > 1;
                match connection.admit(caller.id(), is_shared) {
                    Ok(()) => return Either::Left(self.inner.call((caller, target, request))),
                    Err(error) => error,
                }
            }
            Err(Some(why)) => refusals.refuse_ended(why),
            Err(None) => {
                let (head, body) = request.into_parts();
                let refusal = refusals.refuse("api", "API key", &head.headers, connection.peer);
                discard_body(&head.headers, body);
                return Either::Right(Box::pin(async move {
                    Ok(error_reply(&refusal.await, endpoint))
                }));
            }
        };
        // The connection stays open, as closing it with the body unread could lose the answer.
        let (head, body) = request.into_parts();
        discard_body(&head.headers, body);
        Either::Right(Box::pin(ok(error_reply(&error, endpoint))))
    }
}
