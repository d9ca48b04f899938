//! One routed request: read it, try backends until one answers, and commit to that answer.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Request, Response};
use hyper::body::Incoming;
use tailwise_core::{Endpoint, Role};
use tailwise_protocol::ErrorCode;
use tailwise_scheduler::Failure;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::attempt::Attempt;
use crate::backend::Backend;
use crate::body::{ReplyBody, keep_alive_for};
use crate::detour::Detour;
use crate::guard::Guard;
use crate::intake::{self, Call};
use crate::last_error::LastError;
use crate::private_cache::Mask;
use crate::respond::{Answer, continue_stream, respond};
use crate::tenants::may_steer;
use crate::traces::Trace;
use crate::{RequestId, api, count_tokens, experiment, headers, refusal, truncation};

pub(crate) async fn serve(
    mut guard: Box<Guard>,
    id: &RequestId,
    request: Request<Incoming>,
) -> Response<ReplyBody> {
    guard.trace = guard.live.config.tracing.as_ref().map(|it| Trace::of(request.headers(), it));
    let accepting = api::accepting(&guard.gateway);
    let Some(read) = intake::read(&guard, request).await else {
        let error = ErrorCode::InvalidRequest.because("the body ended early or was badly framed");
        return error.to_response_on(guard.record.endpoint).map(ReplyBody::whole);
    };
    let understood = match accepting.and(read) {
        Ok((sent, body)) => intake::understand(&guard, body).await.map(|call| (sent, call)),
        Err(error) => Err(error),
    };
    let (sent, mut call) = match understood {
        Ok(understood) => understood,
        Err(error) => return respond(guard, None, Answer::Refused(error)),
    };
    if let Err(error) = guard.follow_response(&mut call).await {
        return respond(guard, None, Answer::Refused(error));
    }

    let session = headers::session(&sent).map(|name| xxh3_64(name.as_bytes())).or(call.cache_key);
    // Two tenants may choose the same name.
    let session = session.map(|hash| hash ^ guard.tenant_id().0);
    guard.describe(&call, session);
    let arm = guard.record.arm.as_deref().and_then(|name| HeaderValue::from_str(name).ok());
    let (early_commit, keep_alive) =
        (guard.early_commit.clone(), guard.live.config.limits.keep_alive);
    let mut headers =
        headers::for_backend(&sent, id, call.form_type.take(), may_steer(guard.tenant.as_deref()));
    guard.trace.iter().for_each(|trace| trace.pass_on(&mut headers));
    // The SDKs' stream helpers raise on an event before `response.created`, and count any bytes.
    let takes_events = !sent.contains_key("x-stainless-lang");
    let filler = keep_alive_for(call.endpoint, takes_events);
    drop(sent);
    if call.endpoint == Endpoint::CountTokens {
        let (backend, answer) = Box::pin(count_tokens::count(&mut guard, &call, &headers)).await;
        return respond(guard, backend, answer);
    }
    let mut routing = Box::pin(route(guard, call, headers, session));
    // `early_commit` is only set while `routing` is being polled, so it needs no waker.
    let routed = poll_fn(|cx| match (routing.as_mut().poll(cx), early_commit.get()) {
        (Poll::Ready(routed), _) => Poll::Ready(Ok(routed)),
        (Poll::Pending, Some(backend)) => Poll::Ready(Err(backend.clone())),
        (Poll::Pending, None) => Poll::Pending,
    });
    let mut response = match routed.await {
        Ok((guard, backend, answer)) => respond(guard, backend, answer),
        Err(backend) => {
            let body = async move {
                let (guard, _, answer) = routing.await;
                continue_stream(guard, answer)
            };
            let mut response =
                Response::new(ReplyBody::awaited(Box::pin(body), keep_alive, filler));
            headers::mark_as_stream(response.headers_mut());
            response.headers_mut().insert(headers::BACKEND, backend);
            response
        }
    };
    // Or the headers would tell when the reply really came.
    if let ReplyBody::Masked(masked) = response.body_mut() {
        poll_fn(|cx| masked.poll_due(cx)).await;
    }
    response.headers_mut().extend(arm.map(|arm| (headers::ARM, arm)));
    response
}

/// Returns the reply to a shadow's copy. It is boxed because [`route`] is what makes copies.
pub(crate) fn serve_copy(
    guard: Box<Guard>,
    call: Call,
    headers: HeaderMap,
    session: Option<u64>,
) -> BoxFuture<'static, ReplyBody> {
    Box::pin(async move {
        let (guard, _, answer) = route(guard, call, headers, session).await;
        respond(guard, None, answer).into_body()
    })
}

/// Returns the answer for the client, and the backend that it is from or that was tried last.
async fn route(
    mut guard: Box<Guard>,
    mut call: Call,
    headers: HeaderMap,
    session: Option<u64>,
) -> (Box<Guard>, Option<HeaderValue>, Answer) {
    let (gateway, live) = (guard.gateway.clone(), guard.live.clone());
    let limits = &live.config.limits;
    let (mut last_backend, mut last_error, mut first_dispatch) = (None, LastError::default(), None);
    let (mut detour, mut last_model) = (Detour::of(&guard, &call), None);
    let mut victims: Vec<Arc<Backend>> = Vec::new();
    let mut verified_on = Vec::new();
    let mut decision = guard.submit(&call, session, detour.is_open).await;
    let answer = loop {
        if decision.is_err() && detour.is_open {
            decision = Box::pin(detour.follow(&mut guard, &mut call, decision)).await;
        }
        let mut placement = match decision {
            Ok(placement) => placement,
            Err(refusal) => {
                let Some((answer, backend)) = last_error.instead_of(refusal) else {
                    break Answer::Refused(refusal::explain(refusal, &call.route.name, limits));
                };
                last_backend = Some(backend);
                break answer;
            }
        };
        // The backend may be newer than the request.
        let fleet = gateway.live();
        let backend = fleet.backend(placement.backend);
        let first_dispatch = *first_dispatch.get_or_insert_with(Instant::now);
        let considered = std::mem::take(&mut placement.considered);
        let attempt = Attempt {
            gateway: &gateway,
            limits,
            backend,
            placement: &placement,
            call: &call,
            headers: &headers,
            has_tenants: !live.config.tenants.is_empty(),
            first_dispatch,
        };
        let (began, mut verified) = (Instant::now(), Ok(()));
        if attempt.must_verify_context() && !verified_on.contains(&backend.id) {
            verified_on.push(backend.id);
            let loading = truncation::verify_context(&gateway, &attempt)
                .map_err(|error| attempt.fault(format!("could not load the model: {error}")));
            verified = attempt.timed(Box::pin(loading), &guard.early_commit).await;
            if verified.is_ok() {
                decision = guard.resubmit(None).await;
                continue;
            }
        }
        guard.sending(&fleet, &call, &placement, considered);
        experiment::send_copy(&mut guard, &call, &headers, session);
        last_backend = Some(backend.name_header.clone());
        last_model.clone_from(&guard.record.model);
        let mask = live
            .tenants
            .has_several_caches
            .then(|| Mask::begin(&attempt, guard.tenant_id()))
            .flatten();
        if mask.as_ref().is_some_and(|mask| mask.may_hit_anothers_prefix) {
            guard.ignore_wait();
        }
        let tried = match verified {
            Ok(()) => attempt.run(&guard.early_commit).await,
            Err(setback) => Err(setback),
        };
        match tried {
            Ok(answer) => {
                let mask = mask.filter(|_| !guard.record.has_role(Role::Shadow));
                guard.mask = mask.and_then(|mask| mask.fit(&attempt, &answer));
                break answer;
            }
            Err(setback) => {
                setback.report(&guard, backend);
                let failure = setback.failure;
                if !setback.is_mismatch() {
                    guard.attempt_failed(backend, began.elapsed());
                }
                if (setback.is_mismatch() || failure == Failure::Busy) && !call.fell_back {
                    detour.fallback = None;
                }
                let is_victim =
                    setback.may_have_crashed && !victims.iter().any(|it| it.id == backend.id);
                victims.extend(is_victim.then(|| backend.clone()));
                if is_victim && Box::pin(gateway.crashers.suspect(&call.body, &victims)).await {
                    tracing::error!(
                        request = &*guard.record.id,
                        "backends die when they get this request; it goes to no more"
                    );
                    let message =
                        "two backends died while they had this request, so no other gets it";
                    break Answer::Refused(ErrorCode::BackendError.because(message));
                }
                last_error.note(*setback, &backend.name_header, call.fell_back);
                decision = guard.resubmit(Some(failure)).await;
            }
        }
    };
    // The record names the last backend, and so must name the model that it was asked for.
    if let Answer::Refused(_) | Answer::EngineRefused(_) = answer {
        guard.record.model = last_model.or(guard.record.model.take());
    }
    (guard, last_backend, answer)
}
