//! Reads a request's body, and works out what it asks for.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::{HeaderMap, Request};
use hyper::body::Incoming;
use tailwise_config::Limits;
use tailwise_core::Endpoint;
use tailwise_prompt::Memo;
use tailwise_protocol::{ApiError, ErrorCode, RequestView};
use tokio::sync::Semaphore;
use xxhash_rust::xxh3::xxh3_64;

use super::buffers::{Buffers, Charge};
use super::decompress::Coding;
use super::shares::Shares;
use super::{Call, body, headers};
use crate::fleet::Fleet;
use crate::tenants::{Caller, end_user};

/// Bodies up to these sizes take well under a millisecond, so they stay on the I/O thread.
const INLINE_BYTES: usize = 256 << 10;
const INLINE_BYTES_WITH_TOKENIZER: usize = 16 << 10;
/// Windows tools write one, and most engines skip it.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(crate) struct Parser {
    fleet: Arc<Fleet>,
    pub buffers: Buffers,
    pub shares: Shares,
    memo: Arc<Memo>,
    /// Bounds the threads that work on large bodies.
    threads: Arc<Semaphore>,
}

pub(crate) enum ParseError {
    /// The client left, or framed its body badly.
    BodyBroken,
    Refused(ApiError),
}

/// A request that has arrived whole.
pub(crate) struct Received {
    endpoint: Endpoint,
    headers: HeaderMap,
    body: Bytes,
    coding: Option<Coding>,
    charge: Charge,
}

impl From<ApiError> for ParseError {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

impl Parser {
    pub fn new(fleet: Arc<Fleet>, threads: usize) -> Self {
        Self {
            fleet,
            buffers: Buffers::default(),
            shares: Shares::default(),
            memo: Arc::default(),
            threads: Semaphore::new(threads).into(),
        }
    }

    pub async fn receive(
        &self,
        caller: &Caller,
        endpoint: Endpoint,
        request: Request<Incoming>,
    ) -> Result<Received, ParseError> {
        let (head, body) = request.into_parts();
        let limits = &caller.snapshot.config.limits;
        let mut charge =
            self.buffers.charge(limits.buffered_bytes()).within(self.shares.of(caller));
        let body = body::receive(&head.headers, body, limits, &mut charge).await?;
        let coding = Coding::of(&head.headers)?;
        Ok(Received { endpoint, headers: head.headers, body, coding, charge })
    }

    pub async fn parse(&self, caller: &Caller, received: Received) -> Result<Call, ApiError> {
        let has_tokenizer = self.fleet.tokenizers.any_loaded();
        let inline_bytes = if has_tokenizer { INLINE_BYTES_WITH_TOKENIZER } else { INLINE_BYTES };
        if received.body.len() <= inline_bytes && received.coding.is_none() {
            return received.parse(&self.fleet, &self.memo, caller);
        }
        let (fleet, memo, owner) = (self.fleet.clone(), self.memo.clone(), caller.clone());
        let parsed = self.on_thread(caller, move || received.parse(&fleet, &memo, &owner)).await;
        parsed.unwrap_or_else(|| {
            Err(ErrorCode::InvalidRequest.because("the prompt could not be read"))
        })
    }

    /// `None` if the work panicked.
    pub(super) async fn on_thread<T: Send + 'static>(
        &self,
        caller: &Caller,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let share = self.shares.of(caller);
        let turn = OptionFuture::from(share.as_ref().map(|share| share.parsing_turn.lock())).await;
        let permit = self.threads.clone().acquire_owned().await;
        drop(turn);
        let working = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        working.await.ok()
    }
}

impl Received {
    fn parse(self, fleet: &Fleet, memo: &Memo, caller: &Caller) -> Result<Call, ApiError> {
        let Self { endpoint, headers: sent, mut body, coding, mut charge } = self;
        let (limits, catalog) = (&caller.snapshot.config.limits, &fleet.catalog);
        if let Some(coding) = coding {
            let mut expanded = charge.another();
            body = coding.expand(&body, limits.max_body, &mut expanded)?.into();
            charge = expanded;
        }
        let form_type = endpoint.is_opaque().then(|| headers::form_type(&sent)).flatten();
        if form_type.is_none() && body.starts_with(BYTE_ORDER_MARK) {
            body = body.slice(BYTE_ORDER_MARK.len()..);
        }
        let memo = memo.of(caller.id().0);
        let mut view = match form_type {
            Some(kind) => {
                RequestView::scan_form(endpoint, kind.to_str().unwrap_or_default(), &body)
            }
            None => memo.scan(endpoint, &body),
        }?;
        check_shape(&view, limits)?;

        let route = catalog.find(&view.model);
        // Checked first, so that a tenant cannot tell which of the other models exist.
        if !caller.may_use(route.as_ref().map_or(&view.model, |route| &route.name)) {
            return Err(catalog.refuse(ErrorCode::Forbidden, &view.model, caller));
        }
        caller.confine(&mut view)?;
        let route =
            route.ok_or_else(|| catalog.refuse(ErrorCode::ModelNotFound, &view.model, caller))?;
        view.assume(&route.parameters);

        let named = headers::session(&sent).map(|name| xxh3_64(name.as_bytes()));
        let named =
            named.or_else(|| view.text("prompt_cache_key").map(|key| xxh3_64(key.as_bytes())));
        let prompt = memo.measure(&view, route.tokenizer.get().map(Arc::as_ref));
        let is_resumable = route.resumes && view.is_resumable(&route.parameters);
        let wants_storing = view.wants_storing(&route.parameters);
        let mut room = charge.another();
        let expected = view
            .expected(prompt.has_prefill, |copy| room.keep(copy.len()).then(|| room.hold(copy)));
        Ok(Call {
            route,
            endpoint,
            user: end_user(&view, &sent),
            model: view.model,
            fell_back: false,
            rewrite: view.rewrite,
            headers: headers::for_backend(&sent, form_type, caller.may_steer_engine()),
            prompt: prompt.into(),
            stream: view.stream,
            wants_usage: view.wants_usage,
            takes_unknown_events: !headers::is_official_sdk(&sent),
            allows_truncation: view.allows_truncation,
            choices: view.choices,
            // Two tenants may choose the same name.
            session: named.map(|hash| hash ^ caller.id().0),
            continues: view.continues,
            wants_storing,
            only: None,
            is_resumable,
            seam: None,
            expected,
            pair: Default::default(),
            asked_output: view.max_output,
            body_bytes: body.len(),
            body: body.clone(),
            charge: charge.into(),
        })
    }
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
