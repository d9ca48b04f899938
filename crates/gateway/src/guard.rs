//! The one owner of a request's places, with its tenant and on a backend, and of its record.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use http::HeaderValue;
use tailwise_core::{Endpoint, Moment, Outcome, Prediction, Record, TokenCount};
use tailwise_prompt::Calibration;
use tailwise_protocol::{ErrorCode, StreamObserver, Usage};
use tailwise_scheduler::{
    Decision, Ending, Failure, Placement, Progress, Refusal, Request, Scheduler, Served, TenantId,
    Ticket,
};

use crate::backend::Backend;
use crate::dispatcher::Asked;
use crate::explain::{Routing, Slot};
use crate::intake::Call;
use crate::live::Live;
use crate::tenants::Tenant;
use crate::{Gateway, RequestId, log};

/// It holds the ticket from before the request is queued, so a cancel cannot race a grant.
/// Dropping it, on any path, frees whatever the ticket holds and writes the record.
pub(crate) struct Guard {
    pub gateway: Arc<Gateway>,
    pub live: Arc<Live>,
    pub tenant: Option<Arc<Tenant>>,
    pub record: Record,
    pub usage: Usage,
    pub progress: Progress,
    /// Set, to the backend's name, when a stream's headers must go out without its first token.
    pub early_commit: Arc<OnceLock<HeaderValue>>,
    /// The stream that the client is getting.
    pub stream: Option<StreamObserver>,
    /// A client that was slow to read has stretched the stream's times.
    pub held_back: bool,
    arrived: Moment,
    ended: Option<Moment>,
    queued_since: Option<Moment>,
    ticket: Option<Ticket>,
    backend: Option<Arc<Backend>>,
    explanation: Option<Slot>,
    broke: bool,
    has_one_reply: bool,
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
        let record =
            Record::new(id.0.clone(), SystemTime::now(), endpoint, live.config.routing.slo);
        Box::new(Self {
            record: Record { tenant: tenant.as_ref().map(|it| it.spec.name.clone()), ..record },
            live,
            tenant,
            usage: Usage::default(),
            progress: Progress::default(),
            early_commit: Arc::default(),
            stream: None,
            held_back: false,
            arrived: gateway.dispatcher.now(),
            ended: None,
            queued_since: None,
            ticket: None,
            backend: None,
            explanation: None,
            broke: false,
            has_one_reply: true,
            gateway,
        })
    }

    pub async fn submit(&mut self, call: &Call, session: Option<u64>) -> Decision {
        let (record, routing) = (&mut self.record, &call.route.routing);
        let spec = self.tenant.as_ref().map(|tenant| &tenant.spec);
        let tenant = self.tenant.as_ref().map_or(TenantId::NONE, |tenant| tenant.id);
        record.model = Some(call.route.name.clone());
        record.slo = spec.map_or(routing.slo, |spec| spec.slo.over(routing.slo));
        record.streamed = call.stream;
        record.conversation = session.or(call.prompt.opening.map(|hash| hash ^ tenant.0));
        record.prefix_hashes.clone_from(&call.prompt.replay_hashes);
        record.prompt_tokens = Some(estimate(Calibration::rough_count(&call.prompt)));
        self.has_one_reply = call.choices == 1 && call.prompt.inputs == 1;
        let request = Request {
            pool: call.route.pool,
            tenant,
            slo: record.slo,
            on_overload: spec.and_then(|spec| spec.on_overload).unwrap_or(routing.on_overload),
            arrived: self.arrived,
            endpoint: call.endpoint,
            prompt: call.prompt.clone(),
            max_output: call.max_output,
            choices: call.choices,
            streams: call.stream,
            session: session.map(|hash| hash ^ tenant.0),
            progress: self.progress.clone(),
        };
        self.decide(|scheduler, now| scheduler.submit(now, request)).await
    }

    /// Gives the backend up, with a failure or just to be placed anew.
    pub async fn resubmit(&mut self, failure: Option<Failure>) -> Decision {
        let ticket = self.ticket.ok_or(Refusal::NoBackend)?;
        self.decide(|scheduler, now| {
            match failure {
                Some(failure) => scheduler.retry(now, ticket, failure),
                None => scheduler.reconsider(now, ticket),
            }
            ticket
        })
        .await
    }

    pub fn sending(&mut self, fleet: &Live, placement: &mut Placement) {
        let backend = fleet.backend(placement.backend);
        let waited = self.gateway.dispatcher.now().since(self.arrived);
        let record = &mut self.record;
        self.backend = Some(backend.clone());
        record.backend = Some(backend.name.clone());
        record.engine = Some(backend.engine());
        record.labels.clone_from(&backend.labels);
        record.attempts += 1;
        record.dispatched_after = Some(waited);
        record.concurrency = Some(placement.concurrency);
        record.prompt_tokens = Some(estimate(placement.prediction.prompt_tokens));
        let ttft = waited.saturating_add(placement.prediction.ttft);
        record.prediction = Some(Prediction { ttft, ..placement.prediction });
        let considered = std::mem::take(&mut placement.considered);
        let routing = Routing {
            reason: Some(placement.reason),
            considered,
            waited,
            names: fleet.names.clone(),
        };
        self.gateway.explanations.routed(&mut self.explanation, record, routing);
    }

    /// The stream is complete, and its last bytes are about to go out.
    pub fn closing(&self) {
        let is_capped = self.tenant.as_ref().is_some_and(|it| it.spec.max_concurrency.is_some());
        if let Some(ticket) = self.ticket.filter(|_| is_capped) {
            self.gateway.dispatcher.with(|scheduler, _| scheduler.closing(ticket));
        }
    }

    pub fn first_token(&self) {
        if let Some(ticket) = self.ticket {
            self.gateway.dispatcher.with(|scheduler, now| scheduler.first_token(now, ticket));
        }
    }

    pub fn end(&mut self, outcome: Outcome) {
        self.record.outcome = outcome;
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
    pub fn break_off(&mut self, code: ErrorCode) {
        self.broke = true;
        self.fail(code);
    }

    async fn decide(&mut self, event: impl FnOnce(&mut Scheduler, Moment) -> Ticket) -> Decision {
        let (ticket, asked) = self.gateway.dispatcher.ask(event);
        self.ticket = Some(ticket);
        let decision = match asked {
            Asked::Decided(decision) => decision,
            Asked::Queued(decision) => {
                self.queued_since = Some(self.gateway.dispatcher.now());
                let decision = decision.await.unwrap_or(Err(Refusal::NoBackend));
                self.leave_queue();
                decision
            }
        };
        if let Err(Refusal::Shed { .. } | Refusal::QueueTimeout { .. }) = decision {
            self.explain_refusal(ticket);
        }
        decision
    }

    fn explain_refusal(&mut self, ticket: Ticket) {
        let routing = self.gateway.dispatcher.with(|scheduler, now| Routing {
            reason: None,
            considered: scheduler.considered_for(now, ticket),
            waited: now.since(self.arrived),
            names: self.gateway.live.load().names.clone(),
        });
        self.gateway.explanations.routed(&mut self.explanation, &self.record, routing);
    }

    fn leave_queue(&mut self) {
        if let Some(since) = self.queued_since.take() {
            self.record.queued += self.gateway.dispatcher.now().since(since);
        }
    }

    /// Moves what was observed into the record, and returns what the scheduler may learn from.
    fn complete_record(&mut self) -> Served {
        self.leave_queue();
        if self.ended.is_none() && self.gateway.cutting_off.load(Ordering::Relaxed) {
            self.fail(ErrorCode::NoBackend);
        }
        let record = &mut self.record;
        record.e2e =
            self.ended.unwrap_or_else(|| self.gateway.dispatcher.now()).since(self.arrived);
        if self.early_commit.get().is_some() {
            record.status = Some(200);
        }
        let usage = self.stream.as_ref().map_or(self.usage, |stream| stream.usage);
        let reported = |tokens| TokenCount { tokens, estimated: false };
        record.prompt_tokens = usage.prompt.map(reported).or(record.prompt_tokens);
        record.cached_tokens = usage.cached;
        record.output_tokens = usage.output.map(reported);
        let mut decode_time = None;
        if let Some(stream) = self.stream.take() {
            let output = *record.output_tokens.get_or_insert(estimate(stream.chunks));
            decode_time = stream.decode_time().filter(|_| self.has_one_reply);
            record.tpot =
                decode_time.and_then(|time| time.checked_div(output.tokens.saturating_sub(1)));
            record.ttft = stream.first_token.map(|at| at.since(self.arrived));
            record.finish_reason = stream.finish_reason;
            record.gaps = stream.gaps;
        }
        record.engine_state = self.backend.as_ref().map(|it| it.take_state()).unwrap_or_default();
        record.verdict = record.slo.judge(record);
        Served {
            prompt_tokens: usage.prompt,
            cached_tokens: usage.cached,
            output_tokens: record.output_tokens.map(|count| count.tokens),
            decode_time: decode_time.filter(|_| !self.held_back),
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let served = self.complete_record();
        let ending = match self.record.outcome {
            _ if self.broke => Ending::Broken(Failure::Fault),
            Outcome::Ok => Ending::Served(served),
            Outcome::Cancelled => Ending::Abandoned,
            _ => Ending::Unused,
        };
        if let Some(ticket) = self.ticket {
            let capped_for = self.gateway.dispatcher.finish(ticket, ending);
            self.record.tenant_queued = capped_for.min(self.record.queued);
        }
        let Record { id, arrived_at, endpoint, slo, .. } = &self.record;
        let spent = Record::new(id.clone(), *arrived_at, *endpoint, *slo);
        let record = std::mem::replace(&mut self.record, spent);
        self.gateway.explanations.ended(&mut self.explanation, &record);
        self.gateway.metrics.observe(&record);
        if let Some(tenant) = &self.tenant {
            tenant.usage.count(&record);
        }
        if self.live.config.log.requests {
            log::request_ended(&record);
        }
        self.gateway.journal.append(record);
        self.gateway.active.fetch_sub(1, Ordering::Release);
    }
}

fn estimate(tokens: u32) -> TokenCount {
    TokenCount { tokens, estimated: true }
}
