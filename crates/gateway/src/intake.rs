//! Reads a request's body and works out what it asks for.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, EXPECT};
use http::{HeaderMap, HeaderValue, Request};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tailwise_config::Limits;
use tailwise_core::Endpoint;
use tailwise_prompt::Prompt;
use tailwise_protocol::{ApiError, ErrorCode, RequestView, Rewrite};
use tailwise_scheduler::BackendId;
use tokio::time::timeout;
use xxhash_rust::xxh3::xxh3_64;

use crate::Gateway;
use crate::body::{ReadError, read_whole};
use crate::buffers::Charge;
use crate::catalog::Route;
use crate::decompress::Coding;
use crate::guard::Guard;
use crate::live::Live;
use crate::tenants::{Tenant, may_steer, own_id};

/// Bodies up to these sizes take well under a millisecond, so they stay on the I/O thread.
const INLINE_BYTES: usize = 256 << 10;
const INLINE_BYTES_WITH_TOKENIZER: usize = 16 << 10;
/// How long a refused body is read and dropped, so that its sender sees the error and not a reset.
const LINGER: Duration = Duration::from_secs(5);

/// Windows tools write one, and most engines skip it.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// What a template, or a provider's own tools, may add to a prompt. A token is at least a byte.
const MOST_TEMPLATE_TOKENS: u32 = 32_768;
/// The longest context that is sold.
const MOST_PROMPT_TOKENS: u32 = 2 << 20;
/// Some engines leave reasoning out of the limit or ignore it, and none writes more than the second.
const REPLY_TOKENS: (u32, u32) = (32_768, 262_144);

/// A body that has arrived.
pub(crate) struct Received {
    body: Bytes,
    charge: Charge,
    coding: Option<Coding>,
    form_type: Option<HeaderValue>,
}

/// A request that names a served model.
#[derive(Clone)]
pub(crate) struct Call {
    pub route: Arc<Route>,
    pub endpoint: Endpoint,
    /// The name as the client spelt it.
    pub model: String,
    /// It has been moved to another model than the one that it names.
    pub fell_back: bool,
    pub body: Bytes,
    /// Its `Content-Type`, if it is a multipart form.
    pub form_type: Option<HeaderValue>,
    pub rewrite: Rewrite,
    pub prompt: Arc<Prompt>,
    pub stream: bool,
    pub wants_usage: bool,
    /// As the client sent it.
    asked_output: Option<u32>,
    pub allows_truncation: bool,
    /// A hash of its `prompt_cache_key`.
    pub cache_key: Option<u64>,
    pub choices: u32,
    pub continues: Option<String>,
    /// The backends that it is confined to.
    pub only: Option<Arc<[BackendId]>>,
    _charge: Arc<Charge>,
}

impl Call {
    /// Stands for the conversation where there is none.
    pub fn fingerprint(&self) -> u64 {
        self.prompt.replay_hashes.last().copied().unwrap_or(0)
    }

    /// With its model's default and cap.
    pub fn max_output(&self) -> Option<u32> {
        self.route.parameters.output_limit(self.asked_output).filter(|_| self.endpoint.generates())
    }

    /// The most prompt tokens and output tokens that an engine could rightly report.
    pub fn most_usage(&self, context: Option<u32>) -> (u32, u32) {
        let is_all_text =
            !(self.prompt.has_media() || self.continues.is_some() || self.endpoint.is_opaque());
        let inputs = self.prompt.inputs;
        let prompt = match is_all_text {
            true => {
                (self.body.len() as u32).saturating_add(MOST_TEMPLATE_TOKENS.saturating_mul(inputs))
            }
            false => MOST_PROMPT_TOKENS,
        };
        let output = self.max_output().unwrap_or(u32::MAX).clamp(REPLY_TOKENS.0, REPLY_TOKENS.1);
        // A context that the operator set may be less than the engine's.
        let room = context
            .filter(|_| !self.endpoint.is_opaque())
            .map_or(u32::MAX, |it| it.saturating_mul(2));
        let (prompt, output) = (prompt.min(room.saturating_mul(inputs)), output.min(room));
        let replies = self.choices.saturating_mul(inputs);
        (prompt.saturating_mul(self.choices), output.saturating_mul(replies))
    }

    pub fn model_in_reply(&self) -> &str {
        if self.fell_back { &self.route.name } else { &self.model }
    }
}

/// `None` if the client left.
pub(crate) async fn read(
    guard: &Guard,
    request: Request<Incoming>,
) -> Option<Result<(HeaderMap, Received), ApiError>> {
    let (limits, (head, mut body)) = (&guard.live.config.limits, request.into_parts());
    let mut charge = guard.gateway.buffers.charge(limits.buffered_bytes());
    let reading = read_whole(&mut body, limits.max_body, Some(&mut charge));
    let error = match timeout(limits.client_timeout, reading).await {
        Ok(Ok(body)) => {
            let is_form = |it: &&HeaderValue| {
                guard.record.endpoint.is_opaque()
                    && it.as_bytes().to_ascii_lowercase().starts_with(b"multipart/form-data")
            };
            let form_type = head.headers.get(CONTENT_TYPE).filter(is_form).cloned();
            let received = Coding::of(&head.headers).map(|coding| Received {
                body,
                charge,
                coding,
                form_type,
            });
            return Some(received.map(|received| (head.headers, received)));
        }
        Ok(Err(ReadError::Broken(_))) => return None,
        Ok(Err(ReadError::TooLarge)) => too_large("body", limits.max_body),
        Ok(Err(ReadError::NoRoom)) => no_room(),
        Err(_) => {
            let limit = limits.client_timeout;
            let message =
                format!("the body did not arrive within {limit:?} (limits.client_timeout)");
            return Some(Err(ErrorCode::RequestTimeout.because(message)));
        }
    };
    discard(&head.headers, body);
    Some(Err(error))
}

pub(crate) fn too_large(what: &str, limit: u64) -> ApiError {
    ErrorCode::RequestTooLarge
        .because(format!("the {what} is over {limit} bytes (limits.max_body)"))
}

pub(crate) fn no_room() -> ApiError {
    ErrorCode::Overloaded
        .because("the gateway holds as many bodies as it may (limits.max_buffered)")
}

pub(crate) fn discard(headers: &HeaderMap, mut body: Incoming) {
    if !headers.contains_key(EXPECT) && !body.is_end_stream() {
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}

pub(crate) async fn understand(guard: &Guard, received: Received) -> Result<Call, ApiError> {
    let (gateway, endpoint) = (&guard.gateway, guard.record.endpoint);
    let inline =
        if gateway.tokenizers.any_loaded() { INLINE_BYTES_WITH_TOKENIZER } else { INLINE_BYTES };
    if received.body.len() <= inline && received.coding.is_none() {
        return scan(gateway, &guard.live, guard.tenant.as_deref(), endpoint, received);
    }
    let permit = gateway.measuring.clone().acquire_owned().await;
    let (gateway, live, tenant) = (gateway.clone(), guard.live.clone(), guard.tenant.clone());
    let work = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        scan(&gateway, &live, tenant.as_deref(), endpoint, received)
    });
    work.await
        .unwrap_or_else(|_| Err(ErrorCode::InvalidRequest.because("the prompt could not be read")))
}

fn scan(
    gateway: &Gateway,
    live: &Live,
    tenant: Option<&Tenant>,
    endpoint: Endpoint,
    Received { mut body, mut charge, coding, form_type }: Received,
) -> Result<Call, ApiError> {
    let limits = &live.config.limits;
    if let Some(coding) = coding {
        let mut expanded = charge.another();
        body = coding.expand(&body, limits.max_body, &mut expanded)?.into();
        charge = expanded;
    }
    if form_type.is_none() && body.starts_with(BYTE_ORDER_MARK) {
        body = body.slice(BYTE_ORDER_MARK.len()..);
    }
    let mut view = match &form_type {
        Some(kind) => RequestView::scan_form(endpoint, kind.to_str().unwrap_or_default(), &body),
        None => RequestView::scan(endpoint, &body),
    }?;
    check_shape(&view, limits)?;
    let route = gateway.catalog.find(&view.model);
    let name = route.as_ref().map_or(&*view.model, |route| &route.name);
    if tenant.is_some_and(|tenant| !tenant.spec.may_use(name)) {
        return Err(gateway.catalog.refuse(ErrorCode::Forbidden, &view.model, tenant));
    }
    if !may_steer(tenant) {
        if let Some(field) = view.unseen_input() {
            let message = format!(
                "this key may not send {field}, as the gateway cannot count what it does; leave it out, or have the tenant marked trusted"
            );
            return Err(ErrorCode::Forbidden.because(message));
        }
        view.drop_placement_hints();
    }
    let is_limited = tenant.is_some_and(|tenant| tenant.spec.models.is_some());
    if let Some(field) = view.adapter_field.filter(|_| is_limited) {
        let message =
            format!("this key is limited to some models; name an adapter in model, not {field}");
        return Err(ErrorCode::Forbidden.because(message));
    }
    live.tenants.salt(tenant, &mut view)?;
    // vLLM keeps a response under this id, over any that had it before.
    if let Some(chosen) = view.text("request_id").filter(|_| !live.config.tenants.is_empty()) {
        view.rewrite.set_text("request_id", &own_id(tenant, &chosen));
    }
    let route = route.ok_or_else(|| match gateway.can_serve() {
        true => gateway.catalog.refuse(ErrorCode::ModelNotFound, &view.model, tenant),
        false => ErrorCode::NoBackend.because("no backend with a model is up"),
    })?;
    view.assume(&route.parameters);
    let cache_key = view.text("prompt_cache_key").map(|key| xxh3_64(key.as_bytes()));
    let prompt = Arc::new(Prompt::measure(&view, route.tokenizer.get().map(|it| &**it)));
    let RequestView {
        model,
        stream,
        wants_usage,
        max_output,
        allows_truncation,
        choices,
        continues,
        rewrite,
        ..
    } = view;
    Ok(Call {
        route,
        endpoint,
        model,
        fell_back: false,
        only: gateway.crashers.victims_of(&body),
        body,
        form_type,
        rewrite,
        prompt,
        stream,
        wants_usage,
        asked_output: max_output,
        allows_truncation,
        cache_key,
        choices,
        continues,
        _charge: Arc::new(charge),
    })
}

fn check_shape(view: &RequestView<'_>, limits: &Limits) -> Result<(), ApiError> {
    let Limits { max_nesting, max_messages, .. } = *limits;
    if view.is_deeper_than(max_nesting) {
        let message = format!("the body nests over {max_nesting} levels deep (limits.max_nesting)");
        return Err(ErrorCode::InvalidRequest.because(message));
    } else if view.has_more_messages_than(max_messages) {
        let message = format!("the request has over {max_messages} messages (limits.max_messages)");
        return Err(ErrorCode::RequestTooLarge.because(message));
    }
    Ok(())
}
