//! The layer that finds a request's tenant by its key.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, Either};
use http::Request;
use hyper::body::Incoming;
use tailwise_core::Endpoint;
use tower::{Layer, Service};

use super::routes::{Reply, Target, error_reply};
use crate::request::discard_body;
use crate::snapshot::Snapshot;
use crate::tenants::{Caller, KeyRefusals};

#[derive(Clone)]
pub(super) struct AuthLayer {
    refusals: Arc<KeyRefusals>,
    peer: IpAddr,
}

/// It passes a request inwards with its caller, unless that needs a key and has none.
#[derive(Clone)]
pub(super) struct WithAuth<S> {
    layer: AuthLayer,
    inner: S,
}

impl AuthLayer {
    pub fn new(refusals: Arc<KeyRefusals>, peer: IpAddr) -> Self {
        Self { refusals, peer }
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
        let target = Target::of(&request);
        let caller = if target.needs_key() {
            Caller::recognise(snapshot, request.headers())
        } else {
            Some(Caller { snapshot, tenant: None })
        };
        if let Some(caller) = caller {
            return Either::Left(self.inner.call((caller, target, request)));
        }
        let (AuthLayer { refusals, peer }, (head, body)) =
            (self.layer.clone(), request.into_parts());
        Either::Right(Box::pin(async move {
            let error = refusals.refuse("api", "API key", &head.headers, peer).await;
            discard_body(&head.headers, body);
            Ok(error_reply(&error, Endpoint::at(head.uri.path())))
        }))
    }
}
