//! A request as the scheduler sees it, and the ways in which it can end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tailwise_core::{Endpoint, Moment, OnOverload, Priority, Slo};
use tailwise_prompt::{Count, Prompt};

use crate::id::{BackendId, PoolId, TenantId};
use crate::settings::Settings;

#[derive(Clone, Debug)]
pub struct Request {
    pub pool: PoolId,
    pub tenant: TenantId,
    pub slo: Slo,
    pub on_overload: OnOverload,
    /// It can lower its tenant's priority, and not raise it.
    pub priority: Priority,
    /// In place of [`Settings::queue_timeout`].
    pub queue_timeout: Option<Duration>,
    /// When the gateway first saw the request. Its deadlines count from here.
    pub arrived: Moment,
    pub endpoint: Endpoint,
    pub prompt: Arc<Prompt>,
    /// The client's limit on output tokens, which a reply seldom reaches.
    pub max_output: Option<u32>,
    /// The client would rather have a long prompt cut than refused.
    pub allows_truncation: bool,
    /// How many replies it asks for to each input.
    pub choices: u32,
    pub streams: bool,
    /// A hash of the name that the client gave its conversation.
    pub session: Option<u64>,
    pub progress: Progress,
    pub scope: Scope,
}

impl Request {
    pub(crate) fn replies(&self) -> f64 {
        f64::from(self.choices) * f64::from(self.prompt.inputs)
    }

    /// Whether it would rather be refused than served late.
    pub(crate) fn rejects(&self) -> bool {
        (self.on_overload == OnOverload::Reject || self.scope.is_spilled) && !self.spills()
    }

    /// Whether it would rather go to another model than be served late.
    pub(crate) fn spills(&self) -> bool {
        self.scope.spill.is_some()
    }

    pub(crate) fn has_deadline(&self) -> bool {
        self.slo.ttft.or(self.slo.e2e).is_some()
    }

    /// The tenant whose queue it waits in.
    pub(crate) fn queues_as(&self) -> TenantId {
        if self.priority == Priority::Batch { self.tenant.for_batch() } else { self.tenant }
    }

    pub(crate) fn queue_timeout(&self, settings: &Settings) -> Duration {
        self.queue_timeout.unwrap_or(settings.queue_timeout)
    }

    /// A hold takes at most half of its own time limit, and all of that if nobody waits for it.
    pub(crate) fn max_hold(&self, settings: &Settings) -> Duration {
        match self.queue_timeout {
            Some(limit) if self.slo.has_target() => settings.max_hold.min(limit / 2),
            Some(limit) => limit / 2,
            None => settings.max_hold,
        }
    }

    /// Whether the engine runs it as one sequence. A batch of embeddings is a single prefill, but
    /// a batch of prompts is several streams.
    pub(crate) fn has_one_reply(&self) -> bool {
        self.choices == 1 && (self.prompt.inputs == 1 || !self.endpoint.generates())
    }

    /// Its TPOT target in seconds. Only a single stream can be timed against one.
    pub(crate) fn tpot_target(&self) -> Option<f64> {
        let is_timed = self.streams && self.has_one_reply();
        self.slo.tpot.filter(|_| is_timed).map(|target| target.as_secs_f64())
    }

    /// For a reply that does not stream: the seconds that each token adds to its deadline.
    pub(crate) fn time_per_token(&self) -> Option<f64> {
        let is_whole = !self.streams && self.endpoint.generates();
        self.slo.tpot.filter(|_| is_whole).map(|target| target.as_secs_f64())
    }

    /// The part of the prompt's `count` that is its longest input, which must fit the context.
    pub(crate) fn longest_input(&self, count: Count) -> Count {
        let share = f64::from(self.prompt.longest_input);
        let part = |tokens: u32| (f64::from(tokens) * share).round() as u32;
        Count { tokens: part(count.tokens), margin: part(count.margin) }
    }
}

/// Which of its pool's backends a request may use. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub excluded: Option<Arc<[BackendId]>>,
    /// It may use no others: it continues a response that one of these stores, or it is
    /// quarantined to those that it has crashed.
    pub only: Option<Arc<[BackendId]>>,
    /// Another pool can take it, so it is refused here rather than sent to an ejected backend.
    pub has_fallback: bool,
    /// It is a shadow copy, which starts at once or not at all. It never queues and is not retried.
    pub is_copy: bool,
    /// Where it would rather go than miss the SLO here.
    pub spill: Option<Spill>,
    /// It has spilled from another pool, and would rather go back than be late here too.
    pub is_spilled: bool,
}

/// The pool that takes a request which spills, and its prices for a token.
#[derive(Clone, Copy, Debug)]
pub struct Spill {
    pub pool: PoolId,
    pub input_price: f64,
    pub output_price: f64,
}

impl Scope {
    pub(crate) fn allows(&self, backend: BackendId) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(&backend))
            && !self.excluded.as_ref().is_some_and(|excluded| excluded.contains(&backend))
    }
}

/// How many chunks a stream has produced. The relay writes it without taking the scheduler's lock.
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

/// How a request, or one attempt at it, ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Served(Served),
    Broken(Failure),
    /// The client left.
    Abandoned,
    /// No backend worked on it: it was refused, invalid or never sent.
    Unused,
}

/// What is known of a reply that was served whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Served {
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    /// From the first token to the last. `None` if a slow client stretched it.
    pub decode_time: Option<Duration>,
}

/// Why an attempt failed, or a stream broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// No connection could be made, so nothing was sent.
    Unreachable,
    /// The connection broke or timed out, or the reply was malformed.
    Fault,
    /// The engine answered with a server error, which the request itself may have caused.
    Erred,
    /// The backend cannot take this request, which says nothing about other requests.
    Declined,
    /// The engine is up and has no room.
    Busy,
    /// The engine could not parse what the model wrote, which is no fault of the server's.
    BadOutput,
    /// The engine is healthy, and cannot serve requests of this kind.
    Lacks(Lack),
}

/// A capability that one deployment may lack and another may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    Endpoint(Endpoint),
    Tools,
    Media,
    /// Room for a prompt of more than this many tokens.
    Context(u32),
}
