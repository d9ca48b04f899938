use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::{Endpoint, EngineKind, FinishReason, Gaps, Outcome, Role, Slo, Verdict};

/// What the operator says of a backend, such as its GPU.
pub type Labels = BTreeMap<String, String>;

/// Everything that is kept about one request. It holds no prompt, reply or key, and what was not
/// observed is `None`.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// The `x-request-id`. A client may choose it, so it need not be unique.
    pub id: Arc<str>,
    pub arrived_at: SystemTime,
    /// A hash of `x-session-id`, or else of the tenant and the messages up to the first user message.
    pub conversation: Option<u64>,
    pub tenant: Option<Arc<str>>,
    /// The id of the key that it showed, which is no secret.
    pub key: Option<Arc<str>>,
    /// The end user, if the client named one.
    pub user: Option<Arc<str>>,
    /// The public name. `None` if the request named no model that is served.
    pub model: Option<Arc<str>>,
    /// The model that the request named, if it spilled to `model`.
    pub spilled_from: Option<Arc<str>>,
    /// Where the last attempt went.
    pub backend: Option<Arc<str>>,
    /// A hash of that backend's URL, which stays the same when it is renamed.
    pub server: Option<u64>,
    pub engine: Option<EngineKind>,
    /// That backend's labels at the time, if it had any.
    pub labels: Option<Arc<Labels>>,
    /// The one that it was assigned to, wherever it was served.
    pub arm: Option<Arc<str>>,
    pub trial: Option<Trial>,
    pub endpoint: Endpoint,
    pub streamed: bool,
    /// It is batch work, which has no targets and may wait for hours, so no latency figure counts it.
    pub batch: bool,
    /// Whether the last attempt was translated to a chat completion.
    pub translated: bool,

    pub outcome: Outcome,
    /// The HTTP status, if the reply's headers were sent.
    pub status: Option<u16>,
    /// The gateway's own error code.
    pub error_code: Option<Arc<str>>,
    pub finish_reason: Option<FinishReason>,
    /// How many times it was sent to a backend, not counting those in which it was preempted.
    pub attempts: u32,
    /// How many times its stream was continued on another backend. Its times are then not one
    /// backend's, so it has no `dispatched_after`, `prediction` or `concurrency`.
    pub resumes: u32,
    pub failover: Option<Failover>,
    pub quality: Quality,

    /// Time spent waiting in the gateway's queue.
    pub queued: Duration,
    /// The part of it in which its own tenant was at its cap.
    pub tenant_queued: Duration,
    /// What it waited behind, if it was queued.
    pub ahead: Option<Ahead>,
    /// Whether its backend had to load the model first.
    pub model_load: bool,
    /// From arrival to the last attempt's start; the rest of `e2e` is time on `backend`.
    pub dispatched_after: Option<Duration>,
    /// From arrival to the first chunk with text, reasoning or a tool call.
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
    pub gaps: Gaps,
    /// From arrival to the end, whatever the outcome.
    pub e2e: Duration,

    pub prompt_tokens: Option<TokenCount>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<TokenCount>,
    /// The output length that sets its [deadline](Slo::deadline), if `output_tokens` does not.
    pub deadline_tokens: Option<u32>,
    pub prediction: Option<Prediction>,
    /// Requests on the backend at dispatch, this one included.
    pub concurrency: Option<u32>,
    pub engine_state: EngineState,

    /// What its tokens cost at its model's price, at the time.
    pub cost: Option<f64>,
    /// Its backend's, at the time.
    pub cost_per_hour: Option<f64>,
    /// Its time on backends, with each moment split among the requests that ran in it.
    pub gpu_time: Option<Duration>,

    /// The targets that applied.
    pub slo: Slo,
    pub verdict: Verdict,
    /// One chained hash for each [`Record::PREFIX_BLOCK_BYTES`] of the canonical prompt; the last
    /// block may be shorter. The journal keys these, and `conversation`, before it stores them.
    pub prefix_hashes: Vec<u64>,
}

/// A request's part in an experiment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trial {
    pub experiment: Arc<str>,
    pub epoch: u32,
    pub role: Role,
    /// A random number that a request shares with its shadow copy. In an experiment with no shadow,
    /// a hash of the name that its client gave the conversation, which is the same on every replica.
    pub pair: Option<u64>,
}

/// The attempts that backends failed before the last one began.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failover {
    /// The one that took longest to fail.
    pub backend: Arc<str>,
    pub engine: EngineKind,
    /// The time that all of them took.
    pub time: Duration,
}

/// Signs of a wrong answer that hold no text. One that was not looked for is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quality {
    /// The reply had no text, reasoning or tool call.
    pub empty: Option<bool>,
    /// A tool call or a JSON reply did not parse, or did not fit its schema.
    pub malformed: Option<bool>,
    /// The reply ended by repeating itself.
    pub looped: Option<bool>,
    /// The canonical prompt's length, against which backends' prompt counts are compared.
    pub prompt_bytes: Option<u32>,
    /// On a shadow's copy, how far its reply agreed with the original's, from 0 to 1.
    pub agreement: Option<f64>,
}

/// The requests that a queued one waited behind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ahead {
    pub requests: u32,
    /// The tenant that had the most of them, and how many it had.
    pub tenant: Option<Arc<str>>,
    pub of_tenant: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount {
    pub tokens: u32,
    /// The gateway's own count, because the engine reported none.
    pub estimated: bool,
}

/// What was known of the backend when the request ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineState {
    /// Configured or discovered, like `kv_tokens`.
    pub slots: Option<u32>,
    pub kv_tokens: Option<u32>,
    /// Of the request's model.
    pub context: Option<u32>,
    /// From 0 to 1, at the engine's last report.
    pub kv_usage: Option<f64>,
    /// The engine's preemptions, of any request, since this backend's previous record.
    pub preemptions: Option<u32>,
    /// The requests that it ran at its last report, whoever sent them.
    pub running: Option<u32>,
    /// The share of the request's model that was in GPU memory.
    pub on_gpu: Option<f64>,
    /// Whether the engine said that its prefix cache is on.
    pub prefix_cache: Option<bool>,
    /// A hash of the size and format of the model's weights.
    pub weights: Option<u64>,
}

/// What the scheduler expected of the backend that it chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prediction {
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    /// From arrival, like [`Record::ttft`].
    pub ttft: Duration,
}

impl Record {
    /// About 512 tokens of English.
    pub const PREFIX_BLOCK_BYTES: usize = 2048;

    pub fn has_role(&self, role: Role) -> bool {
        self.trial.as_ref().is_some_and(|trial| trial.role == role)
    }

    /// The model that it is demand for, even if it spilled to another.
    pub fn asked_for(&self) -> Option<&Arc<str>> {
        self.spilled_from.as_ref().or(self.model.as_ref())
    }

    /// Whether its times count in latency figures.
    pub fn counts_for_latency(&self) -> bool {
        self.outcome == Outcome::Ok && !self.batch
    }

    /// A request that has just arrived. Its outcome starts as cancelled, which is right if the
    /// record is dropped before anything sets another.
    pub fn new(id: Arc<str>, arrived_at: SystemTime, endpoint: Endpoint, slo: Slo) -> Self {
        Self {
            id,
            arrived_at,
            conversation: None,
            tenant: None,
            key: None,
            user: None,
            model: None,
            spilled_from: None,
            backend: None,
            server: None,
            engine: None,
            labels: None,
            arm: None,
            trial: None,
            endpoint,
            streamed: false,
            batch: false,
            translated: false,
            outcome: Outcome::Cancelled,
            status: None,
            error_code: None,
            finish_reason: None,
            attempts: 0,
            resumes: 0,
            failover: None,
            quality: Quality::default(),
            queued: Duration::ZERO,
            tenant_queued: Duration::ZERO,
            ahead: None,
            model_load: false,
            dispatched_after: None,
            ttft: None,
            tpot: None,
            gaps: Gaps::default(),
            e2e: Duration::ZERO,
            prompt_tokens: None,
            cached_tokens: None,
            output_tokens: None,
            deadline_tokens: None,
            prediction: None,
            concurrency: None,
            engine_state: EngineState::default(),
            cost: None,
            cost_per_hour: None,
            gpu_time: None,
            slo,
            verdict: Verdict::Excluded,
            prefix_hashes: Vec::new(),
        }
    }

    /// `None` if its first token was not seen, or had no target.
    pub fn started_late(&self) -> Option<bool> {
        Some(self.ttft? > self.ttft_target()?)
    }

    pub fn ttft_target(&self) -> Option<Duration> {
        self.slo.ttft_target(self.prompt_tokens.map_or(0, |count| count.tokens))
    }

    /// Whether its tokens count as used. A refused request's prompt was measured too, but no
    /// engine is known to have read it.
    pub fn used_tokens(&self) -> bool {
        self.outcome == Outcome::Ok || self.output_tokens.is_some_and(|count| count.tokens > 0)
    }

    /// Removes `wait` from the latencies, as if the request had arrived that much later, and judges
    /// it against the SLO again.
    pub fn leave_out_wait(&mut self, wait: Duration) {
        let wait = wait.min(self.e2e);
        self.arrived_at = self.arrived_at.checked_add(wait).unwrap_or(self.arrived_at);
        let times = [self.ttft.as_mut(), self.dispatched_after.as_mut(), Some(&mut self.e2e)];
        for time in times.into_iter().flatten() {
            *time = time.saturating_sub(wait);
        }
        self.verdict = self.slo.judge(self);
    }

    /// The failover, if the request would not have missed the SLO without it. A stream that was
    /// resumed is taken to have missed it by that.
    pub fn missed_by_failover(&self) -> Option<&Failover> {
        self.failover.as_ref().filter(|failover| {
            let mut direct = self.clone();
            direct.leave_out_wait(failover.time);
            self.verdict == Verdict::Missed
                && (self.resumes > 0 || direct.verdict != Verdict::Missed)
        })
    }
}
