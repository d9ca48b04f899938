//! The one owner of a request's places, with its tenant and on a backend, and of its record.

mod decide;
mod settle;

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use http::HeaderValue;
use tailwise_core::{Endpoint, Failover, Moment, Outcome, Prediction, Record, Slo, TokenCount};
use tailwise_prompt::Calibration;
use tailwise_protocol::{ErrorCode, StreamObserver, Usage};
use tailwise_scheduler::{
    Considered, Decision, Ending, Failure, Placement, PoolId, Progress, Refusal, Request,
    Scheduler, Scope, TenantId, Ticket,
};

use crate::backend::Backend;
use crate::cluster::Member;
use crate::experiment::Enrolment;
use crate::explain::{Routing, Slot};
use crate::intake::Call;
use crate::live::Live;
use crate::private_cache::Mask;
use crate::tenants::Tenant;
use crate::traces::Trace;
use crate::{Gateway, RequestId};

/// It holds the ticket from before the request is queued, so a cancel cannot race a grant.
/// Dropping it, on any path, frees whatever the ticket holds and writes the record.
pub(crate) struct Guard {
    pub gateway: Arc<Gateway>,
    pub live: Arc<Live>,
    pub tenant: Option<Arc<Tenant>>,
    pub record: Record,
    pub enrolment: Option<Enrolment>,
    pub usage: Usage,
    /// Too rough to record, but without it the reply would be learnt as prefill.
    pub rough_output_tokens: Option<u32>,
    pub progress: Progress,
    /// Set, to the backend's name, when a stream's headers must go out without its first token.
    pub early_commit: Arc<OnceLock<HeaderValue>>,
    /// The stream that the client is getting.
    pub stream: Option<StreamObserver>,
    /// A client that was slow to read has stretched the stream's times.
    pub held_back: bool,
    /// Set if the reply must not show cache hits.
    pub mask: Option<Mask>,
    arrived: Moment,
    ended: Option<Moment>,
    queued_since: Option<Moment>,
    ticket: Option<Ticket>,
    pub backend: Option<Arc<Backend>>,
    pub trace: Option<Trace>,
    /// Its part in a cluster.
    member: Option<Box<Member>>,
    explanation: Option<Slot>,
    /// Why its stream broke.
    broke: Option<Failure>,
    /// The most prompt tokens and output tokens that are believed.
    most_usage: (u32, u32),
    /// How many replies the engine writes side by side.
    replies: u32,
    max_output: Option<u32>,
    /// The attempts that have failed, and how long the longest of them took.
    failed: Option<(Failover, Duration)>,
}

impl Guard {
    pub fn new(
        gateway: Arc<Gateway>,
        live: Arc<Live>,
        tenant: Option<Arc<Tenant>>,
        id: &RequestId,
        endpoint: Endpoint,
    ) -> Box<Self> {
        gateway.active.fetch_add(1, Ordering::Relaxed);
        let slo = slo_for(live.config.routing.slo, tenant.as_deref(), endpoint);
        let record = Record::new(id.0.clone(), SystemTime::now(), endpoint, slo);
        Box::new(Self {
            record: Record { tenant: tenant.as_ref().map(|it| it.spec.name.clone()), ..record },
            live,
            tenant,
            enrolment: None,
            usage: Usage::default(),
            rough_output_tokens: None,
            progress: Progress::default(),
            early_commit: Arc::default(),
            stream: None,
            held_back: false,
            mask: None,
            arrived: gateway.dispatcher.now(),
            ended: None,
            queued_since: None,
            ticket: None,
            backend: None,
            trace: None,
            member: None,
            explanation: None,
            broke: None,
            most_usage: (0, 0),
            replies: 1,
            max_output: None,
            failed: None,
            gateway,
        })
    }

    pub fn tenant_id(&self) -> TenantId {
        self.tenant.as_ref().map_or(TenantId::NONE, |tenant| tenant.id)
    }

    /// Notes what is asked, and assigns it an arm if there is an experiment.
    pub fn describe(&mut self, call: &Call, session: Option<u64>) {
        let tenant = self.tenant_id();
        let record = &mut self.record;
        record.model = Some(call.route.name.clone());
        record.slo = slo_for(call.route.routing.slo, self.tenant.as_deref(), call.endpoint);
        record.streamed = call.stream;
        record.conversation =
            session.or(record.conversation).or(call.prompt.opening.map(|hash| hash ^ tenant.0));
        if call.endpoint != Endpoint::CountTokens {
            record.prefix_hashes.clone_from(&call.prompt.replay_hashes);
            self.enrolment = Enrolment::of(&self.gateway, call, session, record);
        }
    }

    pub async fn submit(
        &mut self,
        call: &Call,
        session: Option<u64>,
        has_fallback: bool,
    ) -> Decision {
        let spec = self.tenant.as_ref().map(|tenant| &tenant.spec);
        let tenant = self.tenant_id();
        self.record.prompt_tokens =
            (!call.endpoint.is_opaque()).then(|| estimate(Calibration::rough_count(&call.prompt)));
        self.replies = call.choices.saturating_mul(call.prompt.inputs).max(1);
        self.max_output = call.max_output();
        let (pool, scope) = match (call.only.as_ref().and_then(|it| it.first()), &self.enrolment) {
            (Some(id), _) => {
                let pool = call.route.pool_of(self.gateway.live().backend(*id));
                (pool, Scope { only: call.only.clone(), ..Scope::default() })
            }
            (None, Some(enrolment)) => enrolment.home(),
            (None, None) => (call.route.pool(), Scope { has_fallback, ..Scope::default() }),
        };
        let request = Request {
            pool,
            tenant,
            slo: self.record.slo,
            on_overload: spec
                .and_then(|it| it.on_overload)
                .unwrap_or(call.route.routing.on_overload),
            arrived: self.arrived,
            endpoint: call.endpoint,
            prompt: call.prompt.clone(),
            max_output: call.max_output(),
            allows_truncation: call.allows_truncation,
            choices: call.choices,
            streams: call.stream,
            session,
            progress: self.progress.clone(),
            scope,
        };
        self.member = self.gateway.replicas.as_ref().map(|it| Member::new(it, &request));
        let (dispatcher, member) = (&self.gateway.dispatcher, &mut self.member);
        let asked = dispatcher.ask(|scheduler, now| {
            let ticket = scheduler.submit(now, request);
            if let Some(member) = member {
                member.untold_charge = Some(scheduler.reserved_tokens(ticket));
            }
            ticket
        });
        self.decide(asked).await
    }

    pub async fn transfer(&mut self, pool: PoolId, scope: Scope) -> Decision {
        let ticket = self.ticket.ok_or(Refusal::NoBackend)?;
        let transfer = |scheduler: &mut Scheduler, now| {
            scheduler.transfer(now, ticket, pool, scope);
            ticket
        };
        self.decide(self.gateway.dispatcher.ask(transfer)).await
    }

    /// Gives the backend up, with a failure or just to be placed anew.
    pub async fn resubmit(&mut self, failure: Option<Failure>) -> Decision {
        let ticket = self.ticket.ok_or(Refusal::NoBackend)?;
        self.member.iter_mut().for_each(|member| member.leave_backend(Ending::Unused));
        let asked = self.gateway.dispatcher.ask(|scheduler, now| {
            match failure {
                Some(failure) => scheduler.retry(now, ticket, failure),
                None => scheduler.reconsider(now, ticket),
            }
            ticket
        });
        self.decide(asked).await
    }

    pub fn sending(
        &mut self,
        fleet: &Live,
        call: &Call,
        placement: &Placement,
        considered: Vec<Considered>,
    ) {
        let backend = fleet.backend(placement.backend);
        let waited = self.gateway.dispatcher.now().since(self.arrived);
        let record = &mut self.record;
        self.backend = Some(backend.clone());
        self.most_usage = call.most_usage(placement.context.known());
        record.backend = Some(backend.name.clone());
        record.server = Some(backend.identity);
        record.engine = Some(backend.engine());
        record.engine_state.context = placement.context.known();
        record.labels.clone_from(&backend.labels);
        record.attempts += 1;
        record.failover = self.failed.as_ref().map(|(failover, _)| failover.clone());
        record.dispatched_after = Some(waited);
        record.concurrency = Some(placement.concurrency);
        record.prompt_tokens =
            record.prompt_tokens.and(Some(estimate(placement.prediction.prompt_tokens)));
        let ttft = waited.saturating_add(placement.prediction.ttft);
        record.prediction = Some(Prediction { ttft, ..placement.prediction });
        if let Some(enrolment) = &self.enrolment {
            enrolment.sent_to(&backend.spec, record);
        }
        if let Some(member) = &mut self.member {
            member.started(record, backend);
        }
        let routing = Routing {
            reason: Some(placement.reason),
            considered,
            waited,
            names: fleet.names.clone(),
        };
        self.gateway.explanations.routed(&mut self.explanation, record, routing);
    }

    /// It enters the record once there is another attempt.
    pub fn attempt_failed(&mut self, backend: &Backend, took: Duration) {
        let this = Failover { backend: backend.name.clone(), engine: backend.engine(), time: took };
        let (failover, longest) = match self.failed.take() {
            None => (this, took),
            Some((earlier, longest)) => {
                let time = earlier.time + took;
                (
                    Failover { time, ..if took > longest { this } else { earlier } },
                    longest.max(took),
                )
            }
        };
        self.failed = Some((failover, longest));
    }

    /// The stream is complete, and its last bytes are about to go out.
    pub fn closing(&self) {
        let is_capped = self.tenant.as_ref().is_some_and(|it| it.spec.max_concurrency.is_some());
        if let Some(ticket) = self.ticket.filter(|_| is_capped) {
            self.gateway.dispatcher.with(|scheduler, _| scheduler.closing(ticket));
        }
    }

    pub fn ignore_wait(&self) {
        if let Some(ticket) = self.ticket {
            self.gateway.dispatcher.with(|scheduler, _| scheduler.ignore_wait(ticket));
        }
    }

    pub fn first_token(&self) {
        self.member.iter().for_each(|member| member.first_token());
        if let Some(ticket) = self.ticket {
            self.gateway.dispatcher.with(|scheduler, now| scheduler.first_token(now, ticket));
        }
    }

    pub fn end(&mut self, outcome: Outcome) {
        self.record.outcome = outcome;
        // Its client's next request may go to another replica.
        self.member.iter_mut().for_each(|member| member.leave_tenant());
        self.ended = Some(self.gateway.dispatcher.now());
    }

    pub fn fail(&mut self, code: ErrorCode) {
        self.record.error_code = Some(code.as_str().into());
        self.end(match code {
            ErrorCode::Overloaded
            | ErrorCode::ConcurrencyLimitExceeded
            | ErrorCode::RateLimitExceeded => Outcome::Rejected,
            _ if code.status().is_client_error() => Outcome::ClientError,
            _ => Outcome::Error,
        });
    }

    /// The stream broke after its first token.
    pub fn break_off(&mut self, failure: Failure, code: ErrorCode, cause: &str) {
        let backend = self.record.backend.as_deref();
        tracing::warn!(request = &*self.record.id, backend, cause, "stream failed");
        self.broke = Some(failure);
        self.fail(code);
    }
}

/// The targets are for tokens, so they say nothing of the time that audio or an image may take.
fn slo_for(of_model: Slo, tenant: Option<&Tenant>, endpoint: Endpoint) -> Slo {
    let slo = tenant.map_or(of_model, |tenant| tenant.spec.slo.over(of_model));
    if endpoint.is_opaque() { Slo { ttft: None, tpot: None, e2e: None, ..slo } } else { slo }
}

fn estimate(tokens: u32) -> TokenCount {
    TokenCount { tokens, estimated: true }
}
