//! The attempt driver, which owns a request from its admission to its last byte.

mod charge;
mod progress;
mod resume;
mod spill;
mod stream;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use tailwise_core::{Outcome, Prediction, Role, TokenCount};
use tailwise_prompt::Calibration;
use tailwise_protocol::{EngineError, ErrorCode, SequenceNumber, WholeReply};
use tailwise_router::{Lease, StoredResponse};
use tailwise_scheduler::{
    Decision, Ending, Failure, Health, Placement, PoolId, Progress, Refusal, Request, Scope, Served,
};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Interval};

use super::answer::{Answer, Source};
use super::attempt::{Attempt, AttemptError};
use super::body::{ReplyBody, keep_alive_for};
use super::commit::Commit;
use super::fallback::Fallback;
use super::measurements::{Delivered, Measurements, Span};
use super::private_cache::{Mask, Masked};
use super::retry::{Next, Retries};
use super::stall::StallCheck;
use super::stored_response::{self, NOT_STORED};
use super::{Proxy, headers, refusal};
use crate::experiment::Enrolment;
use crate::observe::{Recording, Routing};
use crate::request::Call;
use crate::snapshot::{Backend, Snapshot};
use crate::tenants::{Caller, Meter};
use spill::Spill;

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
    spill: Option<Box<Spill>>,
    /// A batch request's place among those that have been read, until it first has a backend.
    place: Option<OwnedSemaphorePermit>,
    /// How long it waited for that place.
    unread: Duration,
    /// Its first pool in full, while it tries only the backends that can store its response.
    whole_pool: Option<Box<(PoolId, Scope)>>,
    retries: Retries,
    /// The chunks so far, which the router reads without being called.
    progress: Progress,
    commit: Arc<Commit>,
    last_attempt: Option<Dispatch>,
    /// That attempt was a chat completion, in place of what the client sent.
    is_translated: AtomicBool,
    /// The reply that is being passed on.
    source: Option<Source>,
    /// When it next looks for a reason to break that reply off.
    checks: Option<Interval>,
    /// Set if the reply must not show cache hits.
    mask: Option<Mask>,
    measurements: Measurements,
    /// Why its reply broke off.
    broke: Option<Failure>,
    /// Set once its stream has broken, and is to be resumed.
    delivered: Option<Box<Delivered>>,
    /// Set if it has a tenant.
    meter: Option<Arc<Meter>>,
}

/// Where an attempt went, and for which public model.
#[derive(Clone)]
struct Dispatch {
    backend: Arc<Backend>,
    model: Arc<str>,
    began: Instant,
}

impl Driver {
    pub(super) fn admit(
        proxy: Arc<Proxy>,
        caller: Caller,
        call: Call,
        mut recording: Box<Recording>,
        enrolment: Option<Enrolment>,
        place: Option<OwnedSemaphorePermit>,
    ) -> Box<Self> {
        if !call.endpoint.is_opaque() {
            recording.record.prompt_tokens = Some(estimate(Calibration::rough_count(&call.prompt)));
        }
        let is_copy = enrolment.as_ref().is_some_and(Enrolment::is_copy);
        let fallback = Fallback::of(&proxy.fleet, &caller, &call, is_copy);
        let (pool, mut scope) = match (call.only.as_ref().and_then(|ids| ids.first()), &enrolment) {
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
        let spill = Spill::of(&proxy, &caller, &call, pool, &mut scope);
        let (scope, whole_pool) =
            match stored_response::first_scope(&proxy, &call, &recording.record, &scope) {
                Some(first) => (first, Some((pool, scope).into())),
                None => (scope, None),
            };
        let progress = Progress::default();
        let own_choice = caller.tenant.as_ref().and_then(|tenant| tenant.spec.on_overload);
        let lease = proxy.fleet.router.admit(Request {
            pool,
            tenant: caller.id(),
            slo: recording.record.slo,
            on_overload: own_choice.unwrap_or(call.route.routing.on_overload),
            priority: caller.priority,
            queue_timeout: caller.own_queue_timeout(),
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
        let meter = caller.tenant.clone().map(|tenant| Meter::new(proxy.registry.clone(), tenant));
        Box::new(Self {
            proxy,
            caller,
            call,
            lease,
            unread: recording.record.queued,
            recording,
            enrolment,
            fallback,
            spill,
            place,
            whole_pool,
            retries: Retries::default(),
            progress,
            commit: Arc::default(),
            last_attempt: None,
            is_translated: AtomicBool::new(false),
            source: None,
            checks: None,
            mask: None,
            measurements: Measurements::default(),
            broke: None,
            delivered: None,
            meter,
        })
    }

    /// Resolves when there are headers for the client: with the first token, or sooner if a stream
    /// has been silent for so long that it must be kept alive.
    pub(super) async fn respond(mut self: Box<Self>) -> Response<ReplyBody> {
        let arm = self.recording.record.arm.as_deref().and_then(|name| name.try_into().ok());
        let (commit, keep_alive) =
            (self.commit.clone(), self.caller.snapshot.config.limits.keep_alive);
        let filler = keep_alive_for(self.call.endpoint, self.call.takes_unknown_events);
        let mut trying = Box::pin(async move {
            let answered = self.try_backends(None).await;
            (self, answered)
        });
        let tried = tokio::select! {
            biased;
            tried = &mut trying => Ok(tried),
            backend = commit.until_due() => Err(backend),
        };
        let (mut response, backend) = match tried {
            Ok((driver, (answer, backend))) => (driver.into_response(answer), backend),
            Err(backend) => {
                let body = Box::pin(async move {
                    let (driver, (answer, _)) = trying.await;
                    driver.into_committed_stream(answer)
                });
                let mut response =
                    Response::new(ReplyBody::awaited(body, Duration::ZERO, keep_alive, filler));
                headers::mark_as_stream(response.headers_mut());
                (response, backend)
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
        let (answer, _) = self.try_backends(None).await;
        let mut reply = self.into_response(answer).into_body();
        while reply.frame().await.is_some() {}
    }

    /// Returns the answer for the client, and the backend that it is from or that was tried last.
    /// `placed` is where it goes first, if the router has already said.
    async fn try_backends(
        &mut self,
        placed: Option<Box<Placement>>,
    ) -> (Answer, Option<HeaderValue>) {
        let telemetry = self.proxy.telemetry.clone();
        let (answer, backend) = tokio::select! {
            biased;
            answered = self.attempt_until_answered(placed) => answered,
            () = telemetry.in_flight.until_cut_off() => {
                (Answer::Refused(refusal::shutting_down()), None)
            }
        };
        // The record names the last backend, and so must name the model that it was asked for.
        if let Some(last) = &self.last_attempt {
            self.recording.record.model = Some(last.model.clone());
        }
        self.retries.forget_errors();
        if !matches!(answer, Answer::Streamed(_)) {
            self.call.release_body();
        }
        (answer, backend)
    }

    async fn attempt_until_answered(
        &mut self,
        mut placed: Option<Box<Placement>>,
    ) -> (Answer, Option<HeaderValue>) {
        loop {
            let decision = match placed.take() {
                Some(placement) => Ok(*placement),
                None => self.placement().await,
            };
            let placement = match decision {
                Ok(placement) => placement,
                Err(refusal) => break self.give_up(refusal),
            };
            if let Err(error) = self.check_key().and(self.check_budget().await) {
                break (Answer::Refused(error), None);
            }
            // The backend may be newer than the request's own snapshot.
            let snapshot = self.proxy.fleet.snapshot();
            let (backend, began) = (snapshot.backend(placement.backend), Instant::now());
            let is_forbidden =
                backend.is_hosted() && !self.caller.may_go_to_provider(&self.call.route.name);
            if is_forbidden || self.skips_rank(&snapshot, backend) {
                self.lease.retry(Failure::Declined);
                continue;
            }
            let error = match self.attempt(&snapshot, placement).await {
                // The model that it named may well take what the other refuses.
                Ok(Some(Answer::EngineRefused(refusal))) if self.spilled_from().is_some() => {
                    let (request, status) = (&*self.recording.record.id, refusal.status().as_u16());
                    tracing::warn!(
                        request,
                        backend = &*backend.name,
                        status,
                        "a spilled request was refused, and goes back"
                    );
                    self.lease.retry(Failure::Declined);
                    continue;
                }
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
        }
    }

    /// Whether it is a rank of a server that has failed the request, and there is anywhere else to go.
    fn skips_rank(&self, snapshot: &Snapshot, backend: &Backend) -> bool {
        let is_another_server = |other: &Arc<Backend>| {
            !self.retries.is_ruled_out(other)
                && self.call.route.is_served_by(other)
                && self.proxy.fleet.router.status().health(other.id) == Health::Up
        };
        self.retries.is_ruled_out(backend)
            && (self.fallback.is_possible() || snapshot.backends().any(is_another_server))
    }

    /// Waits for the router, and asks pool after pool while there is another to fall back on.
    async fn placement(&mut self) -> Decision {
        loop {
            self.show_wait();
            let decision = self.decision().await;
            self.recording.record.queued = self.unread + self.lease.queued();
            self.place = None;
            let Err(refusal) = decision else { return decision };
            if let Some((pool, scope)) = self.spill_or_return(refusal) {
                self.lease.transfer(pool, scope);
                continue;
            }
            if let Refusal::Shed { .. } | Refusal::QueueTimeout { .. } = refusal {
                self.recording.explain(Routing {
                    reason: None,
                    considered: self.lease.considered(),
                    waited: self.recording.elapsed(),
                    backend_names: self.proxy.fleet.snapshot().backend_names.clone(),
                });
            }
            if let Some(whole_pool) = self.whole_pool.take_if(|_| refusal.is_of_the_pool()) {
                let (pool, scope) = *whole_pool;
                self.lease.transfer(pool, scope);
                continue;
            } else if !(self.fallback.is_possible() && refusal.is_of_the_pool()) {
                return decision;
            }
            // An arm whose stream broke has failed the request, even if it is down by now.
            let is_first_refusal = !self.fallback.has_begun() && self.delivered.is_none();
            if let Some(enrolment) = self.enrolment.as_mut().filter(|_| is_first_refusal) {
                enrolment.refused(&self.proxy.fleet.router, refusal);
            }
            let record = &mut self.recording.record;
            let (pool, scope) =
                self.fallback.next_pool(refusal, &self.proxy, &mut self.call, record)?;
            self.lease.transfer(pool, scope);
        }
    }

    /// A stream that is held needs keep-alives. One that only queues gets none, so that its refusal
    /// can still have a status.
    async fn decision(&mut self) -> Decision {
        let held = self.lease.until_held(self.caller.snapshot.config.limits.keep_alive);
        let mut decision = pin!(self.lease.decision());
        if self.caller.is_batch() && self.delivered.is_none() {
            return tokio::select! {
                biased;
                decision = decision => decision,
                () = Box::pin(self.proxy.telemetry.in_flight.until_batch_is_cut_off()) => Err(Refusal::NoRetry),
            };
        }
        tokio::select! {
            biased;
            decision = &mut decision => return decision,
            () = held, if self.call.stream => self.commit.start_clock(Duration::ZERO),
        }
        decision.await
    }

    fn give_up(&mut self, refusal: Refusal) -> (Answer, Option<HeaderValue>) {
        if let Some((answer, backend)) = self.retries.error_instead_of(refusal) {
            return (answer, Some(backend));
        } else if self.caller.is_batch() && self.proxy.telemetry.in_flight.is_draining() {
            return (Answer::Refused(refusal::shutting_down()), None);
        }
        let error = refusal::explain(refusal, &self.call.route.name, &self.caller);
        self.proxy.telemetry.refusals.note(self.caller.id(), &error);
        let backend = self.last_attempt.as_ref().map(|last| last.backend.name_header.clone());
        (Answer::Refused(error), backend)
    }

    /// `None` if it has asked to be placed anew: it was preempted, or only found out more about the
    /// backend.
    async fn attempt(
        &mut self,
        snapshot: &Snapshot,
        mut placement: Placement,
    ) -> Result<Option<Answer>, Box<AttemptError>> {
        let backend = snapshot.backend(placement.backend);
        if self.call.stream {
            self.commit.name_backend(&backend.name_header);
            self.commit.start_clock(self.caller.snapshot.config.limits.keep_alive);
        }
        self.note_model_load(&placement);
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
        let mut mask = Mask::begin(&self.proxy.shared_caches, &attempt, &self.meter);
        let may_hit = mask.as_ref().is_some_and(|mask| mask.may_hit_anothers_prefix);
        if may_hit {
            self.lease.ignore_prefill_time();
        }
        let tried = tokio::select! {
            biased;
            tried = attempt.run() => tried.map(Some),
            () = self.lease.until_preempted() => Ok(None),
            waited = self.until_spill_is_overdue() => Err(attempt.gave_no_token(waited)),
        };
        let (answer, took) = (tried.as_ref().ok().and_then(Option::as_ref), sent_at.elapsed());
        mask = mask.and_then(|mask| mask.fit(&attempt, answer, took));
        let Some(answer) = tried? else {
            self.proxy.telemetry.metrics().preempted(&backend.name);
            self.recording.record.attempts -= 1;
            self.lease.requeue();
            return Ok(None);
        };
        if !may_hit && self.proxy.prefill_rates.is_implausible(&attempt, &answer, took) {
            self.lease.ignore_prefill_time();
        }
        self.mask = mask.filter(|_| !self.recording.record.has_role(Role::Shadow));
        // The record of a broken stream stays with its backend until another has taken it over.
        if self.call.seam.is_some() {
            self.note_backend(snapshot, &mut placement, sent_at);
        }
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
            stall_check: self.stall_check(),
            is_translated: &self.is_translated,
        }
    }

    fn stall_check(&self) -> StallCheck<'_> {
        let Self { proxy, lease, fallback, call, recording, .. } = self;
        StallCheck { proxy, lease, fallback, call, record: &recording.record }
    }

    /// Tells the record, the other replicas and any shadow that the request goes out now.
    fn note_dispatch(&mut self, snapshot: &Snapshot, placement: &mut Placement) {
        self.recording.record.attempts += 1;
        self.lease.sending(placement, &self.call.route.name);
        if self.call.seam.is_some() {
            return;
        }
        self.note_backend(snapshot, placement, Instant::now());
        if let Some(enrolment) = &mut self.enrolment {
            let record = &mut self.recording.record;
            self.proxy.shadows.send_copy(&self.proxy, &self.caller, &self.call, record, enrolment);
        }
    }

    fn note_backend(&mut self, snapshot: &Snapshot, placement: &mut Placement, began: Instant) {
        let (backend, waited) = (snapshot.backend(placement.backend), self.recording.elapsed());
        self.recording.record.spilled_from = self.spilled_from().cloned();
        let (record, prediction) = (&mut self.recording.record, placement.prediction);
        record.backend = Some(backend.name.clone());
        record.server = Some(backend.server_identity);
        record.engine = Some(backend.engine());
        record.engine_state = backend.state_of(&placement.model);
        record.engine_state.context = placement.context.known();
        record.labels.clone_from(&backend.labels);
        record.cost_per_hour = backend.spec.cost_per_hour;
        record.failover = self.retries.failover();
        record.dispatched_after = Some(waited);
        record.concurrency = Some(placement.concurrency);
        record.prompt_tokens = record.prompt_tokens.and(Some(estimate(prediction.prompt_tokens)));
        record.prediction =
            Some(Prediction { ttft: waited.saturating_add(prediction.ttft), ..prediction });
        let model = self.call.route.name.clone();
        self.last_attempt = Some(Dispatch { backend: backend.clone(), model, began });
        if let Some(enrolment) = &self.enrolment {
            enrolment.sent_to(&backend.spec, record);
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
        let numbered = |events| SequenceNumber::default().add_to(endpoint, events);
        let error = match answer {
            Answer::Streamed(response) if matches!(response.body(), Source::Events(_)) => {
                return Masked::over(self.into_stream(response.into_body()), mask);
            }
            Answer::EngineRefused(response) => {
                self.end(Outcome::ClientError);
                return ReplyBody::owned(
                    numbered(EngineError::read(response.body()).to_event(endpoint, None)),
                    self,
                );
            }
            Answer::Refused(error) => error,
            _ => ErrorCode::BackendError.because("the backend did not stream its reply"),
        };
        self.fail(error.code);
        ReplyBody::owned(numbered(error.to_event(endpoint, None)), self)
    }

    fn into_whole(mut self: Box<Self>, whole: WholeReply) -> ReplyBody {
        self.end(Outcome::Ok);
        self.remember_response(whole.response_id.as_deref());
        self.recording.record.finish_reason = whole.finish_reason;
        self.measurements = Measurements::of_whole(&whole);
        self.charge_so_far();
        ReplyBody::owned(whole.body, self)
    }

    /// Writes what was measured of the reply to its record, which must have its outcome. Returns
    /// what the last backend served, and when.
    fn write_measurements(&mut self) -> (Served, Option<Span>) {
        if let Some(Source::Events(relay)) = self.source.take() {
            self.measurements = relay.into_measurements(self.proxy.fleet.router.clock().now());
        }
        let (arrived, record) = (self.recording.arrived, &mut self.recording.record);
        let span = self.measurements.span();
        let served = std::mem::take(&mut self.measurements).write_to(record, &self.call, arrived);
        if let Some(mask) = &self.mask {
            mask.add_delays_to(record, self.call.replies());
        }
        if let Some(delivered) = &self.delivered {
            delivered.add_to(record, span);
        }
        (served, span)
    }

    fn remember_response(&self, id: Option<&str>) {
        let record = &self.recording.record;
        let is_translated = self.is_translated.load(Ordering::Relaxed);
        let server = if is_translated { Some(NOT_STORED) } else { record.server };
        if let Some((id, server)) = id.zip(server).filter(|_| !record.has_role(Role::Shadow)) {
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
        let (served, _) = self.write_measurements();
        self.charge_record();
        let record = &mut self.recording.record;
        record.translated = *self.is_translated.get_mut();
        if self.commit.is_early() {
            record.status = Some(StatusCode::OK.as_u16());
        }
        if let Some(last) = &self.last_attempt {
            record.engine_state = last.backend.take_state(record.engine_state);
            // A hosted API runs on its provider's GPUs.
            let is_hosted = record.engine == Some(tailwise_core::EngineKind::Hosted);
            record.gpu_time = Some(if is_hosted { Duration::ZERO } else { self.lease.gpu_time() });
        }
        let waits = self.lease.finish(match (self.broke, record.outcome) {
            (Some(failure), _) => Ending::Broken(failure),
            // The backend that was to resume it has not been asked to.
            _ if self.call.is_at_limit() => Ending::Unused,
            (_, Outcome::Ok) => Ending::Served(served),
            (_, Outcome::Cancelled) => Ending::Abandoned,
            _ => Ending::Unused,
        });
        (record.queued, record.tenant_queued) = (self.unread + waits.queued, waits.for_tenant_cap);
        if let Some(enrolment) = &self.enrolment {
            enrolment.count(&self.proxy.experiments, &mut self.recording);
        }
    }
}

fn estimate(tokens: u32) -> TokenCount {
    TokenCount { tokens, estimated: true }
}
