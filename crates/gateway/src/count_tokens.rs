//! Anthropic's `count_tokens`. Engines take no slot for it, so it waits for none here either.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Response};
use serde_json::{Value, json};
use tailwise_engines::{Blame, blame};
use tailwise_protocol::{Dialect, EngineError, WholeReply};
use tokio::time::timeout;

use crate::backend::Backend;
use crate::guard::Guard;
use crate::intake::Call;
use crate::respond::Answer;
use crate::{headers, refusal};

/// Past any of these limits the gateway gives its own count.
const MAX_BACKENDS_ASKED: usize = 4;
const TIME_LIMIT: Duration = Duration::from_secs(2);
pub(crate) const MAX_AT_ONCE: usize = 64;
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// With the backend that answered, if one did.
pub(crate) async fn count(
    guard: &mut Guard,
    call: &Call,
    headers: &HeaderMap,
) -> (Option<HeaderValue>, Answer) {
    let (gateway, pool, tenant) = (guard.gateway.clone(), call.route.pool(), guard.tenant_id());
    let admitted = gateway.dispatcher.with(|scheduler, now| {
        scheduler.admit_count(now, tenant).map(|()| scheduler.counters(now, pool))
    });
    let counters = match admitted {
        Ok(counters) => counters,
        Err(refused) => {
            let error = refusal::explain(refused, &call.route.name, &guard.live.config.limits);
            return (None, Answer::Refused(error));
        }
    };
    let (fleet, permit) = (gateway.live(), gateway.counting.try_acquire());
    for (id, model) in counters.iter().take(MAX_BACKENDS_ASKED).filter(|_| permit.is_ok()) {
        let backend = fleet.backend(*id);
        let Ok(Some(response)) = timeout(TIME_LIMIT, ask(backend, model, call, headers)).await
        else {
            continue;
        };
        let (status, body) = (response.status(), response.body());
        let is_count =
            serde_json::from_slice(body).is_ok_and(|it: Value| it["input_tokens"].is_u64());
        let answer =
            match blame(backend.engine(), call.endpoint, status.as_u16(), &EngineError::read(body))
            {
                _ if status.is_success() && is_count => whole(response),
                Blame::Request => Answer::EngineRefused(response),
                Blame::NoEndpoint | Blame::Mismatch => {
                    gateway
                        .dispatcher
                        .with(|scheduler, now| scheduler.cannot_count(now, pool, *id));
                    continue;
                }
                _ => continue,
            };
        guard.record.backend = Some(backend.name.clone());
        (guard.record.engine, guard.record.attempts) = (Some(backend.engine()), 1);
        return (Some(backend.name_header.clone()), answer);
    }
    let tokens = gateway.dispatcher.with(|it, _| it.estimate_tokens(pool, &call.prompt));
    let mut response = Response::new(Bytes::from(json!({"input_tokens": tokens}).to_string()));
    response.headers_mut().insert(CONTENT_TYPE, headers::JSON);
    (None, whole(response))
}

async fn ask(
    backend: &Backend,
    model: &str,
    call: &Call,
    headers: &HeaderMap,
) -> Option<Response<Bytes>> {
    let (model, parameters) = (Some(model).filter(|it| *it != call.model), &call.route.parameters);
    let dialect = Dialect { model, parameters: Some(parameters), ..Dialect::default() };
    let (body, headers) = (call.rewrite.apply(&call.body, dialect), backend.headers_from(headers));
    let sent = backend.upstream.send(Method::POST, call.endpoint.path(), &headers, body).await;
    let (head, reply) = sent.ok()?.into_parts();
    let mut response = Response::new(reply.read_whole(MAX_ANSWER_BYTES).await.ok()?);
    *response.status_mut() = head.status;
    response.headers_mut().insert(CONTENT_TYPE, headers::JSON);
    Some(response)
}

fn whole(response: Response<Bytes>) -> Answer {
    Answer::Whole(response.map(|body| WholeReply { body, ..WholeReply::default() }))
}
