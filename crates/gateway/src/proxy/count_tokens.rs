//! Anthropic's `count_tokens`. Engines take no slot for it, so it waits for none here either.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Response};
use serde_json::{Value, json};
use tailwise_config::Translate;
use tailwise_core::Outcome;
use tailwise_engines::client::JSON;
use tailwise_engines::{Blame, blame};
use tailwise_protocol::{Dialect, EngineError};
use tailwise_router::Report;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::{Proxy, ReplyBody, answer, headers, refusal};
use crate::observe::Recording;
use crate::request::{Call, Share};
use crate::snapshot::Backend;
use crate::tenants::Caller;

/// Past any of these limits the gateway gives its own count.
const MAX_BACKENDS_ASKED: usize = 4;
const TIME_LIMIT: Duration = Duration::from_secs(2);
const MAX_AT_ONCE: usize = 64;
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// Bounds the counts that engines are asked for at once.
pub(super) struct TokenCounter(Semaphore);

impl Default for TokenCounter {
    fn default() -> Self {
        Self(Semaphore::new(MAX_AT_ONCE))
    }
}

/// One of the counts that may run at once.
struct Place<'a> {
    _permit: SemaphorePermit<'a>,
    share: Option<Arc<Share>>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(share) = &self.share {
            share.counts.fetch_sub(1, Relaxed);
        }
    }
}

impl TokenCounter {
    /// A tenant may hold as many places as it leaves free.
    fn take_place(&self, share: Option<Arc<Share>>) -> Option<Place<'_>> {
        let _permit = self.0.try_acquire().ok()?;
        let held = share.as_ref().map_or(0, |share| share.counts.fetch_add(1, Relaxed));
        let place = Place { _permit, share };
        (held as usize <= self.0.available_permits()).then_some(place)
    }

    pub async fn serve(
        &self,
        proxy: &Proxy,
        caller: &Caller,
        call: &Call,
        mut recording: Box<Recording>,
    ) -> Response<ReplyBody> {
        let (fleet, share) = (&proxy.fleet, proxy.parser.shares.of(caller));
        let (router, pool) = (&fleet.router, call.route.pool());
        let candidates = match router.admit_count(caller.id(), pool) {
            Ok(candidates) => candidates,
            Err(refused) => {
                let error = refusal::explain(refused, &call.route.name, caller);
                return answer::refused(&error, recording);
            }
        };
        let (snapshot, place) = (fleet.snapshot(), self.take_place(share));
        // A backend that never gets the request as it is would count another prompt.
        let is_asked = |id| {
            let backend = snapshot.backend(id);
            backend.spec.translate != Translate::Always
                && (!backend.is_hosted() || caller.may_go_to_provider(&call.route.name))
        };
        let candidates = candidates.iter().filter(|(id, _)| is_asked(*id));
        for (id, model) in candidates.take(MAX_BACKENDS_ASKED).filter(|_| place.is_some()) {
            let backend = snapshot.backend(*id);
            let Ok(Some(mut response)) = timeout(TIME_LIMIT, ask(backend, model, call)).await
            else {
                continue;
            };
            let (status, body) = (response.status(), response.body());
            let is_count =
                serde_json::from_slice(body).is_ok_and(|json: Value| json["input_tokens"].is_u64());
            let outcome = match blame(
                backend.engine(),
                call.endpoint,
                status.as_u16(),
                &EngineError::read(body),
            ) {
                _ if status.is_success() && is_count => Outcome::Ok,
                // The request itself may yet be served, as a chat.
                Blame::Request
                    if backend.spec.translate == Translate::Auto
                        && proxy.parser.translate(caller, call, None).await.is_ok() =>
                {
                    continue;
                }
                Blame::Request => Outcome::ClientError,
                Blame::NoEndpoint | Blame::Mismatch => {
                    router.report(*id, Report::CannotCount(pool));
                    continue;
                }
                _ => continue,
            };
            let record = &mut recording.record;
            (record.backend, record.engine) = (Some(backend.name.clone()), Some(backend.engine()));
            record.attempts = 1;
            response.headers_mut().insert(headers::BACKEND, backend.name_header.clone());
            return respond(response, outcome, recording);
        }
        let count = json!({"input_tokens": router.status().estimate_tokens(pool, &call.prompt)});
        respond(Response::new(count.to_string().into()), Outcome::Ok, recording)
    }
}

async fn ask(backend: &Backend, model: &str, call: &Call) -> Option<Response<Bytes>> {
    let (model, parameters) =
        (Some(model).filter(|name| *name != call.model), &call.route.parameters);
    let dialect = Dialect { model, parameters: Some(parameters), ..Dialect::default() };
    let (body, headers) = (call.rewrite.apply(&call.body, dialect), call.headers_for(backend));
    let sent = backend.client.send(Method::POST, call.endpoint.path(), &headers, body).await;
    let (head, reply) = sent.ok()?.into_parts();
    let mut response = Response::new(reply.read_whole(MAX_ANSWER_BYTES).await.ok()?);
    *response.status_mut() = head.status;
    Some(response)
}

fn respond(
    mut response: Response<Bytes>,
    outcome: Outcome,
    mut recording: Box<Recording>,
) -> Response<ReplyBody> {
    recording.record.status = Some(response.status().as_u16());
    recording.end(outcome);
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response.map(|bytes| ReplyBody::owned(bytes, recording))
}
