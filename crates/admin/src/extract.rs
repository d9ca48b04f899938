//! axum's extractors, with errors in the API's own shape.

use std::fmt::Display;
use std::time::Duration;

use axum::body::to_bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use tailwise_protocol::ErrorCode;
use tokio::time::timeout;

use crate::reply::Refused;

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// A request's body.
pub(crate) struct Bytes(pub Vec<u8>);

pub(crate) struct Path<T = String>(pub T);

pub(crate) struct Query<T>(pub T);

pub(crate) fn page_size<N>(limit: N, most: N) -> Result<N, Refused>
where
    N: Copy + Display + From<u8> + PartialOrd,
{
    let refusal = || ErrorCode::InvalidRequest.because(format!("limit must be from 1 to {most}"));
    (N::from(1)..=most).contains(&limit).then_some(limit).ok_or_else(|| refusal().into())
}

impl<S: Send + Sync> FromRequest<S> for Bytes {
    type Rejection = Refused;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refused> {
        let body = timeout(BODY_TIMEOUT, to_bytes(request.into_body(), MAX_BODY_BYTES)).await;
        let late = format!("the body did not arrive within {BODY_TIMEOUT:?}");
        let large = format!("the body is over {MAX_BODY_BYTES} bytes, or was cut off");
        let body = body.map_err(|_| ErrorCode::RequestTimeout.because(late))?;
        Ok(Self(body.map_err(|_| ErrorCode::RequestTooLarge.because(large))?.into()))
    }
}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refused> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        Ok(Self(path.map_err(|_| ErrorCode::InvalidRequest.because("the path is not UTF-8"))?.0))
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refused> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|error| ErrorCode::InvalidRequest.because(error.body_text()))?.0))
    }
}
