//! The attempt driver, which owns a request from its admission to its last byte.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use tailwise_core::{Outcome, Prediction, Role, TokenCount};
use tailwise_prompt::Calibration;
use tailwise_protocol::{EngineError, ErrorCode, WholeReply};
use tailwise_router::{Lease, StoredResponse};
use tailwise_scheduler::{Decision, Ending, Failure, Placement, Progress, Refusal, Request, Scope};
use tokio::time::Instant;

use super::answer::{Answer, Relayed, Source};
use super::attempt::{Attempt, AttemptError};
use super::body::{ReplyBody, keep_alive_for};
use super::fallback::Fallback;
use super::measurements::Measurements;
use super::private_cache::{Mask, Masked};
use super::retry::{Next, Retries};
use super::{Proxy, headers, refusal};
use crate::experiment::Enrolment;
use crate::observe::{Recording, Routing};
use crate::request::Call;
use crate::snapshot::{Backend, Snapshot};
use crate::tenants::Caller;

/// The handler polls it until a backend answers, and the reply's body from then on, so a stream
/// needs no task of its own. Dropping it, on any path, closes the connection to the backend, frees
/// the lease and writes the record.
pub(crate) struct Driver {
    proxy: Arc<Proxy>,
    caller: Caller,
    call: Call,
    lease: Lease,
    recording: Box<Recording>,
    enrolment: Option<Enrolment>,
    fallback: Fallback,
    retries: Retries,
    /// The chunks so far, which the router reads without being called.
    progress: Progress,
    /// Set, to the backend's name, when a stream's headers must go out without its first token.
    early_commit: Arc<OnceLock<HeaderValue>>,
    /// Where the last attempt went, and for which public model.
    last_attempt: Option<(Arc<Backend>, Arc<str>)>,
    /// The reply that is being passed on.
    source: Option<Source>,
    /// Set if the reply must not show cache hits.
    mask: Option<Mask>,
    measurements: Measurements,
    /// Why its reply broke off.
    broke: Option<Failure>,
}

impl Driver {
    pub(super) fn admit(
        proxy: Arc<Proxy>,
        caller: Caller,
        call: Call,
        mut recording: Box<Recording>,
        enrolment: Option<Enrolment>,
    ) -> Box<Self> {
        if !call.endpoint.is_opaque() {
            recording.record.prompt_tokens = Some(estimate(Calibration::rough_count(&call.prompt)));
        }
        let is_copy = enrolment.as_ref().is_some_and(Enrolment::is_copy);
        let fallback = Fallback::of(&proxy.fleet, &caller, &call, is_copy);
        let (pool, scope) = match (call.only.as_ref().and_then(|ids| ids.first()), &enrolment) {
            (Some(id), _) => {
                let pool = call.route.pool_of(proxy.fleet.snapshot().backend(*id));
                (pool, Scope { only: call.only.clone(), ..Scope::default() })
            }
            (None, Some(enrolment)) => enrolment.first_pool(),
            (None, None) => (
                call.route.pool(),
                Scope { has_fallback: fallback.is_possible(), ..Scope::default() },
            ),
        };
        let progress = Progress::default();
        let own_choice = caller.tenant.as_ref().and_then(|tenant| tenant.spec.on_overload);
        let lease = proxy.fleet.router.admit(Request {
            pool,
            tenant: caller.id(),
            slo: recording.record.slo,
            on_overload: own_choice.unwrap_or(call.route.routing.on_overload),
            arrived: recording.arrived,
            endpoint: call.endpoint,
            prompt: call.prompt.clone(),
            max_output: call.max_output(),
            allows_truncation: call.allows_truncation,
            choices: call.choices,
            streams: call.stream,
            session: call.session,
            progress: progress.clone(),
            scope,
        });
        Box::new(Self {
            proxy,
            caller,
            call,
            lease,
            recording,
            enrolment,
            fallback,
            retries: Retries::default(),
            progress,
            early_commit: Arc::default(),
            last_attempt: None,
            source: None,
            mask: None,
            measurements: Measurements::default(),
            broke: None,
        })
    }

    /// Resolves when there are headers for the client: with the first token, or sooner if a stream
    /// has been silent for so long that it must be kept alive.
    pub(super) async fn respond(mut self: Box<Self>) -> Response<ReplyBody> {
        let arm = self.recording.record.arm.as_deref().and_then(|name| name.try_into().ok());
        let (early_commit, keep_alive) =
            (self.early_commit.clone(), self.caller.snapshot.config.limits.keep_alive);
        let filler = keep_alive_for(self.call.endpoint, self.call.takes_unknown_events);
        let mut trying = Box::pin(async move {
            let answered = self.try_backends().await;
            (self, answered)
        });
        // `early_commit` is only set while `trying` is being polled, so it needs no waker.
        let tried = poll_fn(|cx| match (trying.as_mut().poll(cx), early_commit.get()) {
            (Poll::Ready(tried), _) => Poll::Ready(Ok(tried)),
            (Poll::Pending, Some(backend)) => Poll::Ready(Err(backend.clone())),
            (Poll::Pending, None) => Poll::Pending,
        });
        let (mut response, backend) = match tried.await {
            Ok((driver, (answer, backend))) => (driver.into_response(answer), backend),
            Err(backend) => {
                let body = Box::pin(async move {
                    let (driver, (answer, _)) = trying.await;
                    driver.into_committed_stream(answer)
                });
                let mut response = Response::new(ReplyBody::awaited(body, keep_alive, filler));
                headers::mark_as_stream(response.headers_mut());
                (response, Some(backend))
            }
        };
        // Headers that went out at once would tell when the reply really came.
        if let ReplyBody::Masked(masked) = response.body_mut() {
            poll_fn(|cx| masked.poll_due(cx)).await;
        }
        response.headers_mut().extend(backend.map(|name| (headers::BACKEND, name)));
        response.headers_mut().extend(arm.map(|name| (headers::ARM, name)));
        response
    }

    /// For a request whose reply nobody waits for, and which so needs no keep-alive.
    pub(super) async fn run_unobserved(mut self: Box<Self>) {
        let (answer, _) = self.try_backends().await;
        let mut reply = self.into_response(answer).into_body();
        while reply.frame().await.is_some() {}
    }

    /// The reply's next bytes. One that breaks off ends in an error event, or else in an error
    /// that closes the client's connection.
    pub(super) fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        let Some(source) = &mut self.source else { return Poll::Ready(None) };
        let relayed = source.poll(cx, &self.proxy.fleet.router);
        self.note_progress();
        Poll::Ready(match ready!(relayed) {
            Relayed::Bytes(bytes) => Some(Ok(bytes)),
            Relayed::End => None,
            Relayed::Broke(breakage) => {
                let record = &self.recording.record;
                let (request, backend) = (&*record.id, record.backend.as_deref());
                tracing::warn!(request, backend, cause = breakage.cause, "stream failed");
                self.broke = Some(breakage.failure);
                self.fail(breakage.code);
                Some(breakage.event.ok_or(io::ErrorKind::ConnectionAborted.into()))
            }
        })
    }

    /// Returns the answer for the client, and the backend that it is from or that was tried last.
    async fn try_backends(&mut self) -> (Answer, Option<HeaderValue>) {
        let (answer, backend) = loop {
            let placement = match self.placement().await {
                Ok(placement) => placement,
                Err(refusal) => break self.give_up(refusal),
            };
            // The backend may be newer than the request's own snapshot.
            let snapshot = self.proxy.fleet.snapshot();
            let (backend, began) = (snapshot.backend(placement.backend), Instant::now());
            let error = match self.attempt(&snapshot, placement).await {
                Ok(Some(answer)) => break (answer, Some(backend.name_header.clone())),
                Ok(None) => continue,
                Err(error) => error,
            };
            error.report(self.proxy.telemetry.metrics(), &self.recording.record.id, backend);
            if error.shows_model_is_up() && !self.call.fell_back {
                self.fallback.rule_out_other_model();
            }
            let (call, quarantine) = (&self.call, &self.proxy.quarantine);
            match self.retries.after(*error, backend, began.elapsed(), call, quarantine).await {
                Next::Retry(failure) => self.lease.retry(failure),
                Next::Stop(error) => {
                    let request = &*self.recording.record.id;
                    tracing::error!(
                        request,
                        "backends die when they get this request; it goes to no more"
                    );
                    break (Answer::Refused(error), Some(backend.name_header.clone()));
                }
            }
        };
        // The record names the last backend, and so must name the model that it was asked for.
        if let Some((_, model)) = &self.last_attempt {
            self.recording.record.model = Some(model.clone());
        }
        // Nothing is sent again from here on, and a stream may run for minutes.
        self.call.release_body();
        self.retries = Retries::default();
        (answer, backend)
    }

    /// Waits for the router, and asks pool after pool while there is another to fall back on.
    async fn placement(&mut self) -> Decision {
        loop {
            let decision = self.lease.decision().await;
            self.recording.record.queued = self.lease.queued();
            let Err(refusal) = decision else { return decision };
            if let Refusal::Shed { .. } | Refusal::QueueTimeout { .. } = refusal {
                self.recording.explain(Routing {
                    reason: None,
                    considered: self.lease.considered(),
                    waited: self.recording.elapsed(),
                    backend_names: self.proxy.fleet.snapshot().backend_names.clone(),
                });
            }
            if !(self.fallback.is_possible() && refusal.is_of_the_pool()) {
                return decision;
            }
            if let Some(enrolment) = self.enrolment.as_mut().filter(|_| !self.fallback.has_begun())
            {
                enrolment.refused(&self.proxy.fleet.router, refusal);
            }
            let record = &mut self.recording.record;
            let (pool, scope) =
                self.fallback.next_pool(refusal, &self.proxy, &mut self.call, record)?;
            self.lease.transfer(pool, scope);
        }
    }

    fn give_up(&mut self, refusal: Refusal) -> (Answer, Option<HeaderValue>) {
        if let Some((answer, backend)) = self.retries.error_instead_of(refusal) {
            return (answer, Some(backend));
        }
        let error =
            refusal::explain(refusal, &self.call.route.name, &self.caller.snapshot.config.limits);
        let backend = self.last_attempt.as_ref().map(|(backend, _)| backend.name_header.clone());
        (Answer::Refused(error), backend)
    }

    /// `None` if it only found out more about the backend, and has asked to be placed anew.
    async fn attempt(
        &mut self,
        snapshot: &Snapshot,
        mut placement: Placement,
    ) -> Result<Option<Answer>, Box<AttemptError>> {
        let backend = snapshot.backend(placement.backend);
        self.retries.first_dispatch.get_or_insert_with(Instant::now);
        let mut loaded = Ok(());
        if self.attempt_on(backend, &placement).must_verify_context()
            && self.retries.may_load_model_on(backend.id)
        {
            loaded = Box::pin(self.attempt_on(backend, &placement).verify_context()).await;
            if loaded.is_ok() {
                self.lease.reconsider();
                return Ok(None);
            }
        }
        self.note_dispatch(snapshot, &mut placement);
        loaded?;

        let (attempt, sent_at) = (self.attempt_on(backend, &placement), Instant::now());
        let mut mask = Mask::begin(&self.proxy.shared_caches, &attempt);
        let may_hit = mask.as_ref().is_some_and(|mask| mask.may_hit_anothers_prefix);
        if may_hit {
            self.lease.ignore_prefill_time();
        }
        let answer = attempt.run().await;
        let took = sent_at.elapsed();
        mask = mask.and_then(|mask| mask.fit(&attempt, answer.as_ref().ok(), took));
        let answer = answer?;
        if !may_hit && self.proxy.prefill_rates.is_implausible(&attempt, &answer, took) {
            self.lease.ignore_prefill_time();
        }
        self.mask = mask.filter(|_| !self.recording.record.has_role(Role::Shadow));
        Ok(Some(answer))
    }

    fn attempt_on<'a>(
        &'a self,
        backend: &'a Arc<Backend>,
        placement: &'a Placement,
    ) -> Attempt<'a> {
        Attempt {
            fleet: &self.proxy.fleet,
            caller: &self.caller,
            call: &self.call,
            backend,
            placement,
            first_dispatch: self.retries.first_dispatch.unwrap_or_else(Instant::now),
            early_commit: &self.early_commit,
        }
    }

    /// Tells the record, the other replicas and any shadow that the request goes out now.
    fn note_dispatch(&mut self, snapshot: &Snapshot, placement: &mut Placement) {
        let (backend, waited) = (snapshot.backend(placement.backend), self.recording.elapsed());
        let (record, prediction) = (&mut self.recording.record, placement.prediction);
        record.backend = Some(backend.name.clone());
        record.server = Some(backend.identity);
        record.engine = Some(backend.engine());
        record.engine_state.context = placement.context.known();
        record.labels.clone_from(&backend.labels);
        record.attempts += 1;
        record.failover = self.retries.failover();
        record.dispatched_after = Some(waited);
        record.concurrency = Some(placement.concurrency);
        record.prompt_tokens = record.prompt_tokens.and(Some(estimate(prediction.prompt_tokens)));
        record.prediction =
            Some(Prediction { ttft: waited.saturating_add(prediction.ttft), ..prediction });
        self.last_attempt = Some((backend.clone(), self.call.route.name.clone()));
        self.lease.sending(placement, &self.call.route.name);
        if let Some(enrolment) = &mut self.enrolment {
            enrolment.sent_to(&backend.spec, record);
            self.proxy.shadows.send_copy(&self.proxy, &self.caller, &self.call, record, enrolment);
        }
        self.recording.explain(Routing {
            reason: Some(placement.reason),
            considered: std::mem::take(&mut placement.considered),
            waited,
            backend_names: snapshot.backend_names.clone(),
        });
    }

    fn into_response(mut self: Box<Self>, answer: Answer) -> Response<ReplyBody> {
        self.recording.record.status = Some(answer.status().as_u16());
        let mask = self.mask.clone();
        let response = match answer {
            Answer::Refused(error) => {
                self.fail(error.code);
                error.to_response_on(self.call.endpoint).map(|bytes| ReplyBody::owned(bytes, self))
            }
            Answer::EngineRefused(response) => {
                self.end(Outcome::ClientError);
                response.map(|bytes| ReplyBody::owned(bytes, self))
            }
            Answer::Whole(response) => response.map(|whole| self.into_whole(whole)),
            Answer::Streamed(response) => response.map(|source| self.into_stream(source)),
        };
        response.map(|body| Masked::over(body, mask))
    }

    /// The headers of a stream have gone out, so anything but a stream is now an error event.
    fn into_committed_stream(mut self: Box<Self>, answer: Answer) -> ReplyBody {
        let (endpoint, mask) = (self.call.endpoint, self.mask.clone());
        let error = match answer {
            Answer::Streamed(response) if matches!(response.body(), Source::Events(_)) => {
                return Masked::over(self.into_stream(response.into_body()), mask);
            }
            Answer::EngineRefused(response) => {
                self.end(Outcome::ClientError);
                return ReplyBody::owned(
                    EngineError::read(response.body()).to_event(endpoint, None),
                    self,
                );
            }
            Answer::Refused(error) => error,
            _ => ErrorCode::BackendError.because("the backend did not stream its reply"),
        };
        self.fail(error.code);
        ReplyBody::owned(error.to_event(endpoint, None), self)
    }

    fn into_whole(mut self: Box<Self>, whole: WholeReply) -> ReplyBody {
        self.end(Outcome::Ok);
        self.remember_response(whole.response_id.as_deref());
        self.recording.record.finish_reason = whole.finish_reason;
        self.measurements = Measurements::of_whole(&whole);
        ReplyBody::owned(self.proxy.parser.buffers.hold_reply(whole.body), self)
    }

    fn into_stream(mut self: Box<Self>, source: Source) -> ReplyBody {
        let is_events = matches!(source, Source::Events(_));
        if let Source::Events(relay) = &source {
            self.remember_response(relay.observer.response_id.as_deref());
            self.lease.first_token();
        }
        self.source = Some(source);
        self.note_progress();
        ReplyBody::Streamed { driver: self, is_events }
    }

    /// SDKs hang up as soon as they see `[DONE]`, so the request is a success from that moment.
    fn note_progress(&mut self) {
        let Some(source) = &self.source else { return };
        if let Source::Events(relay) = source {
            self.progress.set(relay.observer.chunks);
        }
        if source.is_complete() && self.recording.record.outcome != Outcome::Ok {
            self.end(Outcome::Ok);
            if self
                .caller
                .tenant
                .as_ref()
                .is_some_and(|tenant| tenant.spec.max_concurrency.is_some())
            {
                self.lease.closing();
            }
        }
    }

    fn remember_response(&self, id: Option<&str>) {
        let record = &self.recording.record;
        if let Some((id, server)) = id.zip(record.server).filter(|_| !record.has_role(Role::Shadow))
        {
            let (tenant, conversation) = (self.caller.id(), record.conversation);
            self.proxy
                .fleet
                .router
                .remember_response(id, StoredResponse { tenant, server, conversation });
        }
    }

    fn end(&mut self, outcome: Outcome) {
        self.lease.leave_shared_cap();
        self.recording.end(outcome);
    }

    fn fail(&mut self, code: ErrorCode) {
        self.lease.leave_shared_cap();
        self.recording.fail(code);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.recording.close();
        // The connection is closed before the slot is freed, so that the engine has stopped.
        if let Some(Source::Events(relay)) = self.source.take() {
            self.measurements = relay.into_measurements(self.proxy.fleet.router.clock().now());
        }
        let (arrived, record) = (self.recording.arrived, &mut self.recording.record);
        if self.early_commit.get().is_some() {
            record.status = Some(StatusCode::OK.as_u16());
        }
        let served = std::mem::take(&mut self.measurements).write_to(record, &self.call, arrived);
        if let Some(mask) = &self.mask {
            mask.add_delays_to(record, self.call.replies());
        }
        if let Some((backend, _)) = &self.last_attempt {
            record.engine_state = backend.take_state(record.engine_state.context);
        }
        let waits = self.lease.finish(match (self.broke, record.outcome) {
            (Some(failure), _) => Ending::Broken(failure),
            (_, Outcome::Ok) => Ending::Served(served),
            (_, Outcome::Cancelled) => Ending::Abandoned,
            _ => Ending::Unused,
        });
        (record.queued, record.tenant_queued) = (waits.queued, waits.for_tenant_cap);
        if let Some(enrolment) = &self.enrolment {
            enrolment.count(&self.proxy.experiments, &mut self.recording);
        }
    }
}

fn estimate(tokens: u32) -> TokenCount {
    TokenCount { tokens, estimated: true }
}
