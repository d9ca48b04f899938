//! The scheduler's answer to a request: a placement or a refusal.

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::Prediction;
use tailwise_prompt::Count;

use crate::id::BackendId;

pub type Decision = Result<Placement, Refusal>;

/// Where to send a request, now.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub backend: BackendId,
    /// The backend's name for the model.
    pub model: Arc<str>,
    /// Its TTFT counts from the decision, not from the request's arrival.
    pub prediction: Prediction,
    /// Requests on the backend, this one included.
    pub concurrency: u32,
    /// The time to the first token if the backend ran nothing else. Zero until it is measured.
    pub idle_prefill: Duration,
    /// The same for each further token.
    pub idle_step: Duration,
    /// How long its prefill holds up the backend's other replies. Zero until that is measured.
    pub interference: Duration,
    /// The backend's prefill in tokens a second, once many timings have settled it.
    pub prefill_rate: Option<f64>,
    pub context: Context,
    /// The backend has to load the model first.
    pub loads_model: bool,
    /// The tokens of the request's longest input, which is what must fit the context.
    pub count: Count,
    pub reason: Reason,
    /// The chosen backend first, then the cheapest others.
    pub considered: Vec<Considered>,
}

/// A deployment's context length, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Unknown,
    Known(u32),
    /// The engine's default, which may be too high or too low.
    Presumed(u32),
}

impl Context {
    pub fn known(self) -> Option<u32> {
        match self {
            Self::Known(tokens) => Some(tokens),
            Self::Unknown | Self::Presumed(_) => None,
        }
    }
}

/// Why a backend was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    LowestCost,
    /// The request's conversation has affinity to it.
    Affinity,
    /// It cost about the same as the cheapest, and had less load.
    Tie,
    /// It had gone unused for so long that its speed had to be measured again.
    Recheck,
    /// The request had no deadline left to meet, and this was the cheapest with room to spare.
    Leftover,
    /// A policy other than `slo` picked it.
    Policy,
}

/// A backend that was weighed for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Considered {
    pub backend: BackendId,
    pub cached_tokens: u32,
    pub estimate: CostEstimate,
}

/// What a request would cost on one backend. Times are in seconds from now, and costs in expected
/// SLO misses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostEstimate {
    /// When its prefill could begin.
    pub start: f64,
    pub ttft: f64,
    /// Its own chance of missing any target.
    pub risk: f64,
    /// The misses that its prefill would cause in running streams.
    pub interference: f64,
    /// The charge for the backend's time.
    pub price: f64,
    /// The sum of the three above, plus a small charge for latency.
    pub cost: f64,
    /// The backend has room, and the start is near enough to send the request.
    pub(crate) starts_now: bool,
    /// The risk by which it yields: that of a late first token, leaving out delays that are only
    /// suspected. Under `reject`, also that of any later miss that an idle fleet would avoid.
    pub(crate) late_risk: f64,
    /// For how long it keeps other prefills from starting: its own, and the decode steps between.
    pub(crate) occupancy: f64,
    /// The KV memory that it is expected to add, in tokens.
    pub(crate) kv_tokens: f64,
    pub(crate) is_deprioritized: bool,
}

/// What a request waits for, while there is no decision about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    TenantCap,
    /// A place for its conversation in the working set.
    Held,
    Backend,
}

/// Why a request is not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No backend that could serve it is up, or each has been tried.
    NoBackend,
    /// Its prompt is token ids or a batch, which no backend of the pool takes.
    PromptForm,
    /// No backend of the pool has the endpoint.
    Endpoint,
    /// Its prompt is certainly longer than `context`, the pool's longest.
    Context { context: u32 },
    /// The gateway's queue is at its limit.
    QueueFull { retry_after: Duration },
    /// It has waited for a backend as long as it may.
    QueueTimeout { retry_after: Duration },
    /// Its conversation has been held as long as it may. Sent again at once, it keeps its position.
    HoldTimeout,
    /// It would miss the SLO, and it asked to be rejected on overload.
    Shed { retry_after: Duration },
    /// It would miss the SLO here, and should go where its [`Scope::spill`](crate::Scope) says.
    Spill,
    /// It is out of attempts, or the gateway is out of retry budget.
    NoRetry,
    /// Its tenant has been removed.
    UnknownTenant,
    /// Its tenant runs `limit` requests, and the tenant's queue is full or it has `waited` too long.
    TenantCap { limit: u32, waited: bool, retry_after: Duration },
    /// Its tenant has no concurrency cap, and already has `limit` requests that wait for the pool.
    TenantQueueFull { limit: u32, retry_after: Duration },
    /// Its tenant has used its `limit` of requests a minute.
    RequestRate { limit: u32, retry_after: Duration },
    /// Its `tokens` would take its tenant over its `limit` of tokens a minute.
    TokenRate { limit: u32, tokens: u32, retry_after: Duration },
    /// Its prompt alone has at least `prompt_tokens`, more than its tenant may use in a minute.
    OverTokenLimit { prompt_tokens: u32, limit: u32 },
}

impl Refusal {
    /// Whether the cause lies in the pool, so that another pool might serve the request.
    pub fn is_of_the_pool(self) -> bool {
        matches!(self, Self::NoBackend | Self::PromptForm | Self::Endpoint | Self::Context { .. })
    }

    /// Of two refusals of one request, the one that came nearer to serving it. The client should
    /// not be told that its request is wrong if some backend could have served it.
    pub fn or_more_informative(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |refusal| match *refusal {
            Self::Endpoint => (0, 0),
            Self::PromptForm => (1, 0),
            Self::Context { context } => (2, context),
            _ => (3, 0),
        })
    }
}

/// Why a placement is taken back: a limit that is shared with other gateways was reached. An
/// `allowance` is how many requests this gateway may run for now.
#[derive(Clone, Copy, Debug)]
pub enum Denial {
    TenantFull { allowance: u32 },
    BackendFull { allowance: u32 },
    Refused(Refusal),
}
