//! What goes into the scheduler and what comes out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tailwise_core::{Endpoint, Moment, OnOverload, Policy, Prediction, Slo};
use tailwise_prompt::{Count, Prompt};

use crate::{Health, TenantId};

/// A server, numbered from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendId(pub usize);

/// The backends behind one public model name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolId(pub(crate) usize);

/// One request. Older tickets are smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub queue_timeout: Duration,
    pub max_queue: usize,
    pub max_attempts: u32,
    pub max_prefix_blocks: usize,
    pub terms: Terms,
}

/// The parts of the `slo` rule. They can be left out only to measure what each is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub late_binding: bool,
    pub stalls: bool,
    pub price: bool,
    pub kv_room: bool,
    pub yielding: bool,
}

impl Terms {
    pub const ALL: Self =
        Self { late_binding: true, stalls: true, price: true, kv_room: true, yielding: true };
}

/// How one pool is run.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub policy: Policy,
    /// It sets the pool's time scale. Each request brings the targets that it is judged by.
    pub slo: Slo,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub slots: Slots,
    /// Running requests must never hold more tokens than this between them.
    pub kv_limit: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slots {
    #[default]
    Unknown,
    /// Configured or discovered: a hard cap.
    Known(u32),
    /// The engine's default, raised when it is seen to run more at once.
    Presumed(u32),
}

/// A model as one backend serves it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The backend's name for it.
    pub model: Arc<str>,
    pub context: Context,
    pub cache: CacheSize,
    /// The memory that running requests share, if running out of it makes them wait.
    pub kv_tokens: Option<u32>,
    /// The engine cuts a prompt that is too long instead of refusing it.
    pub truncates: bool,
    /// It sends nothing while the model writes a tool call.
    pub buffers_tool_calls: bool,
    /// It takes neither token ids nor a batch as a completion's prompt.
    pub text_prompts_only: bool,
    pub lacks: &'static [Endpoint],
    pub unloaded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Unknown,
    Known(u32),
    /// The engine's default, which may be wrong either way.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSize {
    Tokens(u32),
    /// The last prompt of each slot.
    PerSlot,
}

impl CacheSize {
    /// For a server that does not tell: about what a 24 GB card holds beside a small model.
    pub const PRESUMED: Self = Self::Tokens(262_144);
}

#[derive(Clone, Debug)]
pub struct Request {
    pub pool: PoolId,
    pub tenant: TenantId,
    pub slo: Slo,
    pub on_overload: OnOverload,
    /// When the gateway first saw it. Its deadlines count from here.
    pub arrived: Moment,
    pub endpoint: Endpoint,
    pub prompt: Arc<Prompt>,
    /// A ceiling, which a reply seldom reaches.
    pub max_output: Option<u32>,
    /// Its client would rather have the prompt cut than refused.
    pub allows_truncation: bool,
    /// Replies for each input.
    pub choices: u32,
    pub streams: bool,
    /// A hash of the name that the client gave its conversation.
    pub session: Option<u64>,
    pub progress: Progress,
    pub scope: Scope,
}

/// How much of its pool a request may use. The default is all of it.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub excluded: Option<Arc<[BackendId]>>,
    /// It goes on from what one of these holds, or has crashed them and must reach no other.
    pub only: Option<Arc<[BackendId]>>,
    /// It has somewhere else to go, so it is refused before it is sent to an ejected backend.
    pub has_fallback: bool,
    /// It starts at once or not at all, so it takes no place in the queue and no retry.
    pub is_copy: bool,
}

impl Request {
    pub(crate) fn replies(&self) -> f64 {
        f64::from(self.choices) * f64::from(self.prompt.inputs)
    }

    pub(crate) fn rejects(&self) -> bool {
        self.on_overload == OnOverload::Reject
    }

    /// A batch of embeddings is one piece of prefill; a batch of prompts is several streams.
    pub(crate) fn has_one_reply(&self) -> bool {
        self.choices == 1 && (self.prompt.inputs == 1 || !self.endpoint.generates())
    }
}

/// The chunks that a stream has produced. The relay writes it without the scheduler's lock.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<AtomicU32>);

impl Progress {
    pub fn set(&self, chunks: u32) {
        self.0.store(chunks, Ordering::Relaxed);
    }

    pub fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

pub type Decision = Result<Placement, Refusal>;

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub backend: BackendId,
    pub model: Arc<str>,
    /// Its TTFT counts from now.
    pub prediction: Prediction,
    /// Requests on the backend, this one included.
    pub concurrency: u32,
    /// What its prefill and each further token would take with the backend to itself. Zero until
    /// the backend has been measured.
    pub idle_prefill: Duration,
    pub idle_step: Duration,
    pub context: Context,
    /// Of its longest input, which is what must fit the context.
    pub count: Count,
    pub reason: Reason,
    /// The chosen backend first, then the next cheapest.
    pub considered: Vec<Considered>,
}

/// Why a backend won.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    LowestCost,
    /// It holds the conversation.
    Home,
    /// It cost about the same as the cheapest, and had less load.
    Tie,
    /// It had gone unused for so long that its speed was in doubt.
    Recheck,
    /// The request had no deadline left to meet, and it was the cheapest with room to spare.
    Leftover,
    /// A policy other than `slo` picked it.
    Policy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Considered {
    pub backend: BackendId,
    pub cached_tokens: u32,
    pub quote: Quote,
}

/// What a request would cost on one backend. Times are seconds from now; costs are SLO misses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quote {
    /// When its prefill could begin.
    pub start: f64,
    pub ttft: f64,
    /// Its own chance of missing any target.
    pub risk: f64,
    /// The misses that it would cause in running streams.
    pub harm: f64,
    /// For the backend's time.
    pub price: f64,
    /// The three above, and a little for latency.
    pub cost: f64,
    pub(crate) starts_now: bool,
    /// Its chance of a late first token, leaving out delays that are only suspected; under
    /// `reject`, of any miss that an idle fleet would avoid.
    pub(crate) late: f64,
    pub(crate) prefill: f64,
    pub(crate) occupancy: f64,
    pub(crate) work: f64,
    pub(crate) kv_need: f64,
    pub(crate) makes_way: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No backend that could serve it is up, or each has been tried.
    NoBackend,
    /// No backend of the pool takes token ids or batches.
    PromptForm,
    /// No backend of the pool has the endpoint.
    Endpoint,
    /// Its prompt is surely longer than the longest context.
    Context {
        context: u32,
    },
    QueueFull {
        retry_after: Duration,
    },
    QueueTimeout {
        retry_after: Duration,
    },
    /// It would miss the SLO, and it asked to be rejected on overload.
    Shed {
        retry_after: Duration,
    },
    /// Out of attempts or of retry budget.
    NoRetry,
    /// Its tenant has been removed.
    UnknownTenant,
    /// Its tenant runs `limit` requests, and its queue is full or it has `waited` too long there.
    TenantCap {
        limit: u32,
        waited: bool,
        retry_after: Duration,
    },
    /// Its tenant has no cap, and `limit` requests that wait for the pool.
    TenantQueueFull {
        limit: u32,
        retry_after: Duration,
    },
    RequestRate {
        limit: u32,
        retry_after: Duration,
    },
    /// It would have reserved `tokens`.
    TokenRate {
        limit: u32,
        tokens: u32,
        retry_after: Duration,
    },
    /// Its prompt alone has at least `prompt_tokens`, more than its tenant may use in a minute.
    OverTokenLimit {
        prompt_tokens: u32,
        limit: u32,
    },
}

impl Refusal {
    /// Another pool might not refuse it.
    pub fn is_of_the_pool(self) -> bool {
        matches!(self, Self::NoBackend | Self::PromptForm | Self::Endpoint | Self::Context { .. })
    }

    /// Of two pools' refusals, the one that came nearer to serving it. A request that some backend
    /// could have served is not the client's fault.
    pub fn or_more_telling(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |refusal| match *refusal {
            Self::Endpoint => (0, 0),
            Self::PromptForm => (1, 0),
            Self::Context { context } => (2, context),
            _ => (3, 0),
        })
    }
}

/// Why an attempt failed, or a stream broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// No connection could be made, so nothing was sent.
    Unreachable,
    /// A broken connection, a timeout or garbage.
    Fault,
    /// A server error, which the request may have caused.
    Erred,
    /// This request cannot go there, which says nothing of others.
    Declined,
    /// The engine is alive and has no room.
    Busy,
    /// The engine could not parse what the model wrote, which is no fault of the server's.
    BadOutput,
    /// The engine is well, and cannot serve requests of this kind.
    Lacks(Lack),
}

/// What a model on one backend may not have, and another backend may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    Endpoint(Endpoint),
    Tools,
    Media,
    /// Room for a prompt of over this many tokens.
    Context(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Served(Served),
    Broken(Failure),
    /// Its client left, which says nothing about the backend.
    Abandoned,
    /// No backend worked on it: it was refused, invalid or never sent.
    Unused,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Served {
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    /// From the first token to the last, unless a slow client stretched it.
    pub decode_time: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendStatus {
    pub health: Health,
    pub in_flight: u32,
    /// Requests that the engine or another gateway reports, and this one did not send.
    pub outside: u32,
    pub slots: Option<u32>,
    pub prefix_blocks: usize,
    /// It gets no new requests.
    pub draining: bool,
    /// While it warms up, how many requests it gets at once.
    pub warm_up_allowance: Option<u32>,
}
