//! One request as the admin API shows it: why it went where it did, and where its time went.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tailwise_core::{Record, Verdict};
use tailwise_scheduler::{Considered, Reason, Wait};
use utoipa::ToSchema;

use super::running::Progress;
use super::waterfall::{Phase, phases};
use super::why_slow::{Cause, Miss};

/// The last decision about a request.
#[derive(Clone)]
pub(crate) struct Routing {
    /// `None` if it was turned away.
    pub reason: Option<Reason>,
    pub considered: Vec<Considered>,
    /// From its arrival to the decision.
    pub waited: Duration,
    /// By id, as they were at the time.
    pub backend_names: Arc<[Arc<str>]>,
}

/// Why a request went where it did, and how it ended. What is not known yet is null.
#[derive(Clone, Serialize, ToSchema)]
pub struct Explanation {
    id: Arc<str>,
    state: State,
    tenant: Option<Arc<str>>,
    /// The id of its key.
    key: Option<Arc<str>>,
    user: Option<Arc<str>>,
    model: Option<Arc<str>>,
    /// The model that it named, if it spilled to `model`.
    spilled_from: Option<Arc<str>>,
    /// Batch work waits for spare room, and has no targets.
    batch: bool,
    arm: Option<Arc<str>>,
    endpoint: &'static str,
    streamed: bool,
    /// In seconds since 1970.
    arrived_at: u64,
    /// The same in milliseconds, which tells two requests with one id apart.
    arrived_at_ms: u64,
    prompt_tokens: Option<u32>,
    attempts: u32,
    /// How many times its stream was continued on another backend.
    resumes: u32,
    queued_ms: f64,
    ahead: Option<Ahead>,
    backend: Option<Arc<str>>,
    /// Null, like `why`, for all but the last 2,048 requests.
    reason: Option<&'static str>,
    why: Option<&'static str>,
    /// The chosen backend first, then the next cheapest.
    candidates: Vec<Candidate>,
    outcome: Option<&'static str>,
    verdict: Option<&'static str>,
    status: Option<u16>,
    error_code: Option<Arc<str>>,
    ttft_ms: Option<f64>,
    cached_tokens: Option<u32>,
    tpot_ms: Option<f64>,
    e2e_ms: Option<f64>,
    /// Until its end, or until now.
    elapsed_ms: f64,
    output_tokens: Option<u32>,
    ttft_target_ms: Option<f64>,
    tpot_target_ms: Option<f64>,
    e2e_target_ms: Option<f64>,
    /// In order. They add up to `elapsed_ms`.
    waterfall: Vec<Stretch>,
    /// Null, like `why_slow`, unless it has missed a target.
    cause: Option<Cause>,
    why_slow: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = RequestState)]
enum State {
    AtTenantCap,
    /// Until its conversation has room in the KV memory.
    Held,
    Queued,
    Running,
    Ended,
}

/// The requests for its model that had come before it, and ran or waited while it was queued.
#[derive(Clone, Serialize, ToSchema)]
struct Ahead {
    requests: u32,
    /// The tenant that had the most of them, and how many it had.
    tenant: Option<Arc<str>>,
    of_tenant: u32,
}

#[derive(Clone, Serialize, ToSchema)]
struct Stretch {
    phase: Phase,
    ms: f64,
}

/// What the request was expected to cost on one backend. Costs are in SLO misses.
#[derive(Clone, Serialize, ToSchema)]
struct Candidate {
    backend: Arc<str>,
    predicted_ttft_ms: f64,
    wait_ms: f64,
    overlap_tokens: u32,
    /// Its own chance of a miss.
    risk: f64,
    /// The misses that it would cause in running streams.
    harm: f64,
    /// For the backend's time.
    price: f64,
    cost: f64,
}

impl Explanation {
    pub(super) fn of_ended(record: &Record, routing: Option<Routing>) -> Self {
        Self::new(record, routing, State::Ended)
    }

    pub(super) fn of_running(Progress { record, routing, wait, .. }: Progress) -> Self {
        let state = match wait {
            Some(Wait::TenantCap) => State::AtTenantCap,
            Some(Wait::Held) => State::Held,
            Some(Wait::Backend) => State::Queued,
            None => State::Running,
        };
        Self::new(&record, routing, state)
    }

    fn new(record: &Record, routing: Option<Routing>, state: State) -> Self {
        let (ms, has_ended) =
            (|time: Duration| milliseconds(time.as_secs_f64()), state == State::Ended);
        let arrived = record.arrived_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let (reason, why) =
            routing.as_ref().and_then(|routing| routing.reason).map(describe).unzip();
        let candidates = routing.map(Routing::candidates).unwrap_or_default();
        let refused =
            candidates.first().map(|_| "It was turned away: no backend had room in time.");
        let miss = Miss::of(record);
        Self {
            id: record.id.clone(),
            state,
            tenant: record.tenant.clone(),
            key: record.key.clone(),
            user: record.user.clone(),
            model: record.model.clone(),
            spilled_from: record.spilled_from.clone(),
            batch: record.batch,
            arm: record.arm.clone(),
            endpoint: record.endpoint.as_str(),
            streamed: record.streamed,
            arrived_at: arrived.as_secs(),
            arrived_at_ms: arrived.as_millis() as u64,
            prompt_tokens: record.prompt_tokens.map(|count| count.tokens),
            attempts: record.attempts,
            resumes: record.resumes,
            queued_ms: ms(record.queued),
            ahead: record.ahead.clone().map(
                |tailwise_core::Ahead { requests, tenant, of_tenant }| Ahead {
                    requests,
                    tenant,
                    of_tenant,
                },
            ),
            backend: record.backend.clone(),
            reason,
            why: why.or(refused),
            candidates,
            outcome: has_ended.then_some(record.outcome.as_str()),
            verdict: has_ended.then_some(record.verdict).map(Verdict::as_str),
            status: record.status,
            error_code: record.error_code.clone(),
            ttft_ms: record.ttft.map(ms),
            cached_tokens: record.cached_tokens,
            tpot_ms: record.tpot.map(ms),
            e2e_ms: has_ended.then_some(ms(record.e2e)),
            elapsed_ms: ms(record.e2e),
            output_tokens: record.output_tokens.map(|count| count.tokens),
            ttft_target_ms: record.ttft_target().map(ms),
            tpot_target_ms: record.slo.tpot.map(ms),
            e2e_target_ms: record.slo.e2e.map(ms),
            waterfall: phases(record)
                .into_iter()
                .map(|(phase, time)| Stretch { phase, ms: ms(time) })
                .collect(),
            cause: miss.as_ref().map(|miss| miss.cause),
            why_slow: miss.map(|miss| miss.sentence(has_ended)),
        }
    }
}

impl Routing {
    fn candidates(self) -> Vec<Candidate> {
        let candidate = |Considered { backend, cached_tokens, estimate }: &Considered| Candidate {
            backend: self.backend_names.get(backend.0).cloned().unwrap_or_default(),
            predicted_ttft_ms: milliseconds(self.waited.as_secs_f64() + estimate.ttft),
            wait_ms: milliseconds(estimate.start),
            overlap_tokens: *cached_tokens,
            risk: estimate.risk,
            harm: estimate.interference,
            price: estimate.price,
            cost: estimate.cost,
        };
        self.considered.iter().map(candidate).collect()
    }
}

/// To the microsecond.
fn milliseconds(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e3
}

/// The reason's name in the admin API, and a sentence for people.
fn describe(reason: Reason) -> (&'static str, &'static str) {
    match reason {
        Reason::LowestCost => ("lowest_cost", "It had the lowest cost in expected SLO misses."),
        Reason::Affinity => ("home", "It holds this conversation, and had the lowest cost."),
        Reason::Tie => (
            "tie",
            "It cost about the same as the cheapest, and had less load or less recent traffic.",
        ),
        Reason::Recheck => {
            ("recheck", "It had gone unused for so long that its speed had to be measured again.")
        }
        Reason::Leftover => (
            "leftover",
            "The request could not meet its deadline anywhere, and took room that no other needed.",
        ),
        Reason::Policy => {
            ("policy", "The model's policy picked it; the costs are for information.")
        }
    }
}
