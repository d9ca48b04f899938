//! Reads a request's body and works out what it asks for.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, EXPECT};
use http::{HeaderMap, Request};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tailwise_config::Limits;
use tailwise_core::Endpoint;
use tailwise_prompt::Prompt;
use tailwise_protocol::{ApiError, ErrorCode, RequestView, Rewrite};
use tokio::time::timeout;

use crate::Gateway;
use crate::body::{ReadError, read_whole};
use crate::catalog::Route;
use crate::guard::Guard;
use crate::tenants::{Tenant, Tenants};

/// Bodies up to these sizes take well under a millisecond, so they stay on the I/O thread.
const INLINE_BYTES: usize = 256 << 10;
const INLINE_BYTES_WITH_TOKENIZER: usize = 16 << 10;
/// How long a refused body is read and dropped, so that its sender sees the error and not a reset.
const LINGER: Duration = Duration::from_secs(5);

/// A request that names a served model.
#[derive(Clone)]
pub(crate) struct Call {
    pub route: Arc<Route>,
    pub endpoint: Endpoint,
    /// The name as the client spelt it, which its reply carries.
    pub model: String,
    pub body: Bytes,
    pub rewrite: Rewrite,
    pub prompt: Arc<Prompt>,
    pub stream: bool,
    pub wants_usage: bool,
    pub max_output: Option<u32>,
    pub choices: u32,
}

/// `None` if the client left.
pub(crate) async fn read(
    limits: &Limits,
    request: Request<Incoming>,
) -> Option<Result<(HeaderMap, Bytes), ApiError>> {
    let (head, mut body) = request.into_parts();
    let error = match timeout(limits.client_timeout, read_whole(&mut body, limits.max_body)).await {
        Ok(Ok(_))
            if head.headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") =>
        {
            ErrorCode::InvalidRequest
                .because("compressed bodies are not supported; send plain JSON")
        }
        Ok(Ok(bytes)) => return Some(Ok((head.headers, bytes))),
        Ok(Err(ReadError::Broken(_))) => return None,
        Ok(Err(ReadError::TooLarge)) => {
            discard(&head.headers, body);
            let limit = limits.max_body;
            ErrorCode::RequestTooLarge
                .because(format!("the body is over {limit} bytes (limits.max_body)"))
        }
        Err(_) => ErrorCode::RequestTimeout.because(format!(
            "the body did not arrive within {:?} (limits.client_timeout)",
            limits.client_timeout
        )),
    };
    Some(Err(error))
}

pub(crate) fn discard(headers: &HeaderMap, mut body: Incoming) {
    if !headers.contains_key(EXPECT) && !body.is_end_stream() {
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}

pub(crate) async fn understand(guard: &Guard, body: Bytes) -> Result<Call, ApiError> {
    let (gateway, endpoint) = (&guard.gateway, guard.record.endpoint);
    let inline =
        if gateway.tokenizers.any_loaded() { INLINE_BYTES_WITH_TOKENIZER } else { INLINE_BYTES };
    if body.len() <= inline {
        return scan(gateway, &guard.live.tenants, guard.tenant.as_deref(), endpoint, body);
    }
    let permit = gateway.measuring.clone().acquire_owned().await;
    let (gateway, live, tenant) = (gateway.clone(), guard.live.clone(), guard.tenant.clone());
    let work = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        scan(&gateway, &live.tenants, tenant.as_deref(), endpoint, body)
    });
    work.await
        .unwrap_or_else(|_| Err(ErrorCode::InvalidRequest.because("the prompt could not be read")))
}

fn scan(
    gateway: &Gateway,
    tenants: &Tenants,
    tenant: Option<&Tenant>,
    endpoint: Endpoint,
    body: Bytes,
) -> Result<Call, ApiError> {
    let mut view = RequestView::scan(endpoint, &body)?;
    if tenant.is_some_and(|tenant| !tenant.spec.may_use(&view.model)) {
        return Err(gateway.catalog.refuse(ErrorCode::Forbidden, &view.model, tenant));
    }
    tenants.salt(tenant, &mut view)?;
    let route = gateway.catalog.find(&view.model).ok_or_else(|| {
        match gateway.dispatcher.with(|scheduler, _| scheduler.can_serve()) {
            true => gateway.catalog.refuse(ErrorCode::ModelNotFound, &view.model, tenant),
            false => ErrorCode::NoBackend.because("no backend with a model is up"),
        }
    })?;
    let prompt = Arc::new(Prompt::measure(&view, route.tokenizer.get().map(|it| &**it)));
    let RequestView { model, stream, wants_usage, max_output, choices, rewrite, .. } = view;
    Ok(Call {
        route,
        endpoint,
        model,
        body,
        rewrite,
        prompt,
        stream,
        wants_usage,
        max_output,
        choices,
    })
}
