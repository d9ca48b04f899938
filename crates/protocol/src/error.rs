use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use serde_json::json;
use tailwise_core::Endpoint;

/// The errors that the gateway itself gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    InvalidRequest,
    ContextLengthExceeded,
    InvalidApiKey,
    Forbidden,
    ModelNotFound,
    NotFound,
    RequestTimeout,
    RequestTooLarge,
    ConcurrencyLimitExceeded,
    RateLimitExceeded,
    BackendError,
    Overloaded,
    NoBackend,
    BackendTimeout,
}

impl ErrorCode {
    fn wire(self) -> (StatusCode, &'static str) {
        match self {
            Self::InvalidRequest => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::ContextLengthExceeded => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::InvalidApiKey => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
            Self::ModelNotFound => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::RequestTimeout => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            Self::RequestTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::ConcurrencyLimitExceeded => {
                (StatusCode::TOO_MANY_REQUESTS, "concurrency_limit_exceeded")
            }
            Self::RateLimitExceeded => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::BackendError => (StatusCode::BAD_GATEWAY, "backend_error"),
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Self::NoBackend => (StatusCode::SERVICE_UNAVAILABLE, "no_backend"),
            Self::BackendTimeout => (StatusCode::GATEWAY_TIMEOUT, "backend_timeout"),
        }
    }

    pub fn status(self) -> StatusCode {
        self.wire().0
    }

    pub fn as_str(self) -> &'static str {
        self.wire().1
    }

    pub fn because(self, message: impl Into<String>) -> ApiError {
        ApiError { code: self, message: message.into(), retry_after: Duration::ZERO }
    }
}

/// An error of the gateway's own. The message may quote the request, so it is for the client alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    /// Sent with a 429 or a 503, rounded up to whole seconds.
    pub retry_after: Duration,
}

impl ApiError {
    fn json(&self, endpoint: Endpoint) -> serde_json::Value {
        let is_anthropic = matches!(endpoint, Endpoint::Messages | Endpoint::CountTokens);
        let kind = match self.code.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::NOT_FOUND if is_anthropic => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE if is_anthropic => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE if is_anthropic => "overloaded_error",
            status if status.is_client_error() => "invalid_request_error",
            _ if is_anthropic => "api_error",
            _ => "server_error",
        };
        let (message, code) = (&self.message, self.code.as_str());
        match is_anthropic {
            true => {
                json!({"type": "error", "error": {"type": kind, "message": message, "code": code}})
            }
            false => {
                json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
            }
        }
    }

    /// In OpenAI's shape.
    pub fn to_response(&self) -> Response<Bytes> {
        self.to_response_on(Endpoint::Chat)
    }

    pub fn to_response_on(&self, endpoint: Endpoint) -> Response<Bytes> {
        let mut response = Response::new(Bytes::from(self.json(endpoint).to_string()));
        *response.status_mut() = self.code.status();
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        match self.code.status() {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                let seconds = self.retry_after.as_secs_f64().ceil().max(1.0) as u64;
                headers.insert(RETRY_AFTER, seconds.into());
            }
            StatusCode::UNAUTHORIZED => {
                headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        response
    }

    /// The last event of a stream whose headers have been sent.
    pub fn to_event(&self, endpoint: Endpoint) -> Bytes {
        let mut json = self.json(endpoint);
        // The API's own event is flat, and the SDKs raise only on the nested form.
        if endpoint == Endpoint::Responses {
            let (message, code) = (&self.message, self.code.as_str());
            json = json!({"type": "error", "code": code, "message": message, "param": null, "error": json["error"]});
        }
        let is_named = matches!(endpoint, Endpoint::Messages | Endpoint::Responses);
        format!("{}data: {json}\n\n", if is_named { "event: error\n" } else { "" }).into()
    }
}
