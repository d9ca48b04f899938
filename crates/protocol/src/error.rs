use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use serde_json::json;
use tailwise_core::Endpoint;

/// In seconds. Claude Code gives up at once if it is told to wait longer.
const LONGEST_ANTHROPIC_WAIT: u64 = 60;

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
    InsufficientQuota,
    Internal,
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
            Self::InsufficientQuota => (StatusCode::TOO_MANY_REQUESTS, "insufficient_quota"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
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
    /// Agents compact their history on reading this. Claude Code parses its first clause, aider
    /// looks for its second, and the others go by the code.
    pub fn overflow(prompt_tokens: Option<u32>, context: Option<u32>) -> Self {
        let figures = prompt_tokens.zip(context).filter(|(tokens, context)| tokens > context);
        let figures =
            figures.map(|(tokens, context)| format!(": {tokens} tokens > {context} maximum"));
        let context =
            context.map_or("less than it needs".into(), |tokens| format!("{tokens} tokens"));
        ErrorCode::ContextLengthExceeded.because(format!(
            "prompt is too long{}; this model's maximum context length is {context}, so shorten the prompt",
            figures.unwrap_or_default()
        ))
    }

    fn json(&self, endpoint: Endpoint) -> serde_json::Value {
        let is_anthropic = matches!(endpoint, Endpoint::Messages | Endpoint::CountTokens);
        let kind = match self.code.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            _ if self.is_final() && !is_anthropic => "insufficient_quota",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::NOT_FOUND if is_anthropic => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE if is_anthropic => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE if is_anthropic => "overloaded_error",
            status if status.is_client_error() => "invalid_request_error",
            _ if is_anthropic => "api_error",
            _ => "server_error",
        };
        let (message, code) = (&self.message, self.code.as_str());
        if is_anthropic {
            json!({"type": "error", "error": {"type": kind, "message": message, "code": code}})
        } else {
            json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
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
            _ if self.is_final() => {
                headers.insert(RETRY_AFTER, self.seconds_to_wait().into());
                headers.insert("x-should-retry", HeaderValue::from_static("false"));
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                let most =
                    if endpoint == Endpoint::Messages { LONGEST_ANTHROPIC_WAIT } else { u64::MAX };
                headers.insert(RETRY_AFTER, self.seconds_to_wait().min(most).into());
            }
            StatusCode::UNAUTHORIZED => {
                headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        response
    }

    /// A 429 that SDKs must not retry.
    fn is_final(&self) -> bool {
        self.code == ErrorCode::InsufficientQuota
    }

    fn seconds_to_wait(&self) -> u64 {
        self.retry_after.as_secs_f64().ceil().max(1.0) as u64
    }

    /// The end of a stream whose headers have been sent. `response_id` is that of the Responses
    /// stream, if one has begun.
    pub fn to_event(&self, endpoint: Endpoint, response_id: Option<&str>) -> Bytes {
        let json = self.json(endpoint);
        match endpoint {
            Endpoint::Responses => self.to_failed_response(&json["error"], response_id),
            Endpoint::Messages => format!("event: error\ndata: {json}\n\n").into(),
            _ => format!("data: {json}\n\n").into(),
        }
    }

    /// The SDKs raise on the first event, if it has the nested form too. Codex acts on the second,
    /// and reads how long to wait from its message.
    fn to_failed_response(&self, nested: &serde_json::Value, id: Option<&str>) -> Bytes {
        let (message, code) = (&self.message, self.code.as_str());
        let error = json!({"type": "error", "code": code, "message": message, "param": null, "error": nested});
        let cause = match self.code.status() {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE if !self.is_final() => {
                let message = format!("{message}; try again in {}s", self.seconds_to_wait());
                json!({"code": ErrorCode::RateLimitExceeded.as_str(), "message": message})
            }
            _ => json!({"code": code, "message": message}),
        };
        let response = json!({"id": id.unwrap_or("resp_failed"), "object": "response", "status": "failed", "error": cause, "output": []});
        let failed = json!({"type": "response.failed", "response": response});
        format!("event: error\ndata: {error}\n\nevent: response.failed\ndata: {failed}\n\n").into()
    }
}
