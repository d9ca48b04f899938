//! The layer that gives each request an `x-request-id`, and its reply the same.

use std::task::{Context, Poll};

use futures_util::future::{MapOk, TryFutureExt};
use http::{Request, Response};
use tower::{Layer, Service};

use crate::request::RequestId;

#[derive(Clone, Copy)]
pub struct RequestIdLayer;

#[derive(Clone)]
pub struct WithRequestId<S>(S);

type Stamp<B> = Box<dyn FnOnce(Response<B>) -> Response<B> + Send>;

impl<S> Layer<S> for RequestIdLayer {
    type Service = WithRequestId<S>;

    fn layer(&self, inner: S) -> Self::Service {
        WithRequestId(inner)
    }
}

impl<S, A, B> Service<Request<A>> for WithRequestId<S>
where
    S: Service<Request<A>, Response = Response<B>>,
{
    type Response = Response<B>;
    type Error = S::Error;
    type Future = MapOk<S::Future, Stamp<B>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<A>) -> Self::Future {
        let id = RequestId::of(request.headers());
        id.stamp(request.headers_mut());
        self.0.call(request).map_ok(Box::new(move |mut response| {
            id.stamp(response.headers_mut());
            response
        }))
    }
}
