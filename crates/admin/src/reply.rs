//! The admin API's replies and errors.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tailwise_protocol::{ApiError, ErrorCode};

pub(crate) type Reply<T> = Result<Json<T>, Refused>;

pub(crate) struct Refused(pub ApiError);

pub(crate) fn found<T>(value: Option<T>, otherwise: &str) -> Reply<T> {
    value.map(Json).ok_or_else(|| ErrorCode::NotFound.because(otherwise).into())
}

/// For work that blocks, or that would pause the streams on this thread. A panic in it is a 500.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| ErrorCode::Internal.because(error.to_string()))
}

/// For a list that may have thousands of entries.
pub(crate) async fn json_off_thread<T: Serialize>(
    build: impl FnOnce() -> T + Send + 'static,
) -> Result<Response, Refused> {
    Ok(off_thread(move || Json(build()).into_response()).await?)
}

impl From<ApiError> for Refused {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        self.0.to_response().map(Body::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_while_rendering_is_a_server_error() {
        let reply = json_off_thread(|| -> u8 { panic!("a bug") }).await.into_response();
        assert_eq!(reply.status(), 500);
    }
}
