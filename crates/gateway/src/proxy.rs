//! The path of a request, from its headers to its last byte.

mod answer;
mod attempt;
mod body;
mod commit;
mod count_tokens;
mod driver;
mod fallback;
mod headers;
mod measurements;
mod pipe;
mod prefill_rates;
mod private_cache;
mod quarantine;
mod refusal;
mod relay;
mod retry;
mod shadow;
mod stall;
mod stored_response;
mod translations;

use std::sync::Arc;
use std::time::SystemTime;

use http::{HeaderMap, Request, Response};
use hyper::body::Incoming;
use tailwise_core::{Endpoint, Record};
use tailwise_protocol::{ApiError, ErrorCode};
use tokio::sync::OwnedSemaphorePermit;

use crate::experiment::{Enrolment, Experiments};
use crate::fleet::Fleet;
use crate::observe::{Recording, Telemetry, Trace};
use crate::request::{Backpressure, Call, ParseError, Parser, RequestId, discard_body, priority};
use crate::snapshot::Snapshot;
use crate::tenants::{Caller, Registry};
pub(crate) use body::ReplyBody;
use count_tokens::TokenCounter;
use driver::Driver;
use prefill_rates::PrefillRates;
use private_cache::SharedCaches;
use quarantine::Quarantine;
use shadow::Shadows;
use translations::Translations;

pub(crate) struct Proxy {
    pub fleet: Arc<Fleet>,
    pub telemetry: Arc<Telemetry>,
    pub experiments: Arc<Experiments>,
    pub registry: Arc<Registry>,
    pub backpressure: Backpressure,
    pub parser: Parser,
    pub shadows: Shadows,
    counter: TokenCounter,
    quarantine: Quarantine,
    shared_caches: SharedCaches,
    prefill_rates: PrefillRates,
    translations: Translations,
}

impl Proxy {
    /// The recording begins before the future is polled, since hyper never polls it if the client
    /// has already left.
    pub fn serve(
        self: Arc<Self>,
        mut caller: Caller,
        endpoint: Endpoint,
        request: Request<Incoming>,
    ) -> impl Future<Output = Response<ReplyBody>> {
        let understood = priority(request.headers()).map(|asked| caller.priority = asked);
        let mut recording = self.begin_recording(&caller, endpoint, request.headers());
        async move {
            // A request that arrived before the drain began is served, however slow its body.
            let accepted = understood.and(self.check_not_draining());
            let mut place = None;
            if accepted.is_ok() && caller.is_batch() && endpoint != Endpoint::CountTokens {
                match Box::pin(self.wait_unread(&caller, &request, &mut recording)).await {
                    Ok(permit) => place = permit,
                    Err(error) => {
                        let (head, body) = request.into_parts();
                        discard_body(&head.headers, body);
                        return answer::refused(&error, recording);
                    }
                }
            }
            // 1. Read the body, scan it, find its model, and count and hash its prompt.
            let call = match self.read(&caller, request, accepted, &mut recording).await {
                Ok(call) => call,
                Err(error) => return answer::not_understood(error, recording),
            };
            if endpoint == Endpoint::CountTokens {
                return Box::pin(self.counter.serve(&self, &caller, &call, recording)).await;
            }
            // 2. Assign its arm, if its model has an experiment.
            let may_enrol = caller.may_spill() || !call.route.has_provider(&caller.snapshot);
            let enrolment = may_enrol
                .then(|| Enrolment::assign(&self.experiments, &call, &mut recording.record))
                .flatten();
            // 3. Ask the router for a lease. From here the driver owns the request.
            let driver = Driver::admit(self, caller, call, recording, enrolment, place);
            // 4. Try backends until one answers. The reply's body then polls the same driver, and
            //    dropping the body frees the lease and writes the record.
            driver.respond().await
        }
    }

    pub fn new(
        fleet: Arc<Fleet>,
        telemetry: Arc<Telemetry>,
        experiments: Arc<Experiments>,
        registry: Arc<Registry>,
        parsing_threads: usize,
    ) -> Self {
        Self {
            backpressure: Backpressure::default(),
            parser: Parser::new(fleet.clone(), parsing_threads),
            fleet,
            telemetry,
            experiments,
            registry,
            shadows: Shadows::default(),
            counter: TokenCounter::default(),
            quarantine: Quarantine::default(),
            shared_caches: SharedCaches::default(),
            prefill_rates: PrefillRates::default(),
            translations: Translations::default(),
        }
    }

    pub fn check_not_draining(&self) -> Result<(), ApiError> {
        if self.telemetry.in_flight.is_draining() {
            return Err(refusal::shutting_down());
        }
        Ok(())
    }

    pub fn check_some_backend_is_up(&self) -> Result<(), ApiError> {
        let routes = self.fleet.catalog.listed();
        let mut pools = routes.iter().flat_map(|route| self.experiments.serving_pools(route));
        if pools.any(|pool| self.fleet.router.status().is_in_service(pool)) {
            return Ok(());
        }
        Err(ErrorCode::NoBackend.because("no backend with a model is up"))
    }

    /// Drops what it remembers of the servers and tenants that a new snapshot lacks.
    pub fn forget_former_backends(&self, snapshot: &Snapshot) {
        let is_known = |identity: u64| {
            snapshot.all_backends.iter().any(|backend| backend.identity == identity)
        };
        self.shared_caches.retain(is_known);
        self.prefill_rates.retain(is_known);
        self.parser.shares.forget_unused();
        self.backpressure.forget_unused();
    }

    fn begin_recording(
        &self,
        caller: &Caller,
        endpoint: Endpoint,
        headers: &HeaderMap,
    ) -> Box<Recording> {
        let config = &caller.snapshot.config;
        let id = RequestId::stamped_on(headers).text();
        let slo = caller.slo(config.routing.slo, endpoint);
        let mut record = Record::new(id, SystemTime::now(), endpoint, slo);
        record.tenant = caller.tenant.as_ref().map(|tenant| tenant.spec.name.clone());
        record.key.clone_from(&caller.key);
        record.batch = caller.is_batch();
        let mut recording =
            Recording::begin(self.telemetry.clone(), self.fleet.router.clock(), record);
        recording.trace = config.tracing.as_ref().map(|settings| Trace::of(headers, settings));
        (recording.tenant, recording.is_logged) = (caller.id(), config.log.requests);
        recording
    }

    async fn wait_unread(
        &self,
        caller: &Caller,
        request: &Request<Incoming>,
        recording: &mut Recording,
    ) -> Result<Option<OwnedSemaphorePermit>, ApiError> {
        let place = tokio::select! {
            place = self.backpressure.admit(caller, request) => place,
            () = self.telemetry.in_flight.until_batch_is_cut_off() => Err(refusal::shutting_down()),
        };
        recording.record.queued = recording.elapsed();
        place
    }

    async fn read(
        &self,
        caller: &Caller,
        request: Request<Incoming>,
        accepted: Result<(), ApiError>,
        recording: &mut Recording,
    ) -> Result<Call, ParseError> {
        let record = &mut recording.record;
        let received = self.parser.receive(caller, record.endpoint, request).await;
        if !matches!(received, Err(ParseError::BodyBroken)) {
            accepted?;
        }
        let mut call = self.parser.parse(caller, received?).await.or_else(|error| {
            // While no backend is up, none has listed its models.
            if error.code == ErrorCode::ModelNotFound {
                self.check_some_backend_is_up()?;
            }
            Err(error)
        })?;
        call.only = self.quarantine.backends_for(&call.body);
        call.is_resumable &= call.only.is_none();
        let continued = stored_response::follow(&self.fleet, caller, &mut call).await?;
        call.describe(caller, continued, record);
        // Counting tokens costs nothing.
        if let Some(tenant) =
            caller.tenant.as_ref().filter(|_| call.endpoint != Endpoint::CountTokens)
        {
            self.registry.check_budget(tenant, &call.route.name, call.route.price.is_some())?;
        }
        if let Some(trace) = &recording.trace {
            trace.pass_on(&mut call.headers);
        }
        Ok(call)
    }
}
