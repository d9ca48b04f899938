//! What the rules are given.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use tailwise_core::{EngineKind, EngineState, Labels, Outcome, Record};

use crate::Preemptions;

/// A shorter stream often arrives in one burst, so its times say nothing of the engine.
const LEAST_STREAM_TOKENS: u32 = 8;
/// In seconds. No engine decodes this fast: a proxy has buffered the stream, and let it go at once.
const LEAST_TPOT: f64 = 0.0005;
/// Engines cache whole blocks, of up to this many tokens.
const LONGEST_BLOCK_TOKENS: u32 = 256;

/// A model on a backend, with what is stated of it and what was seen of its requests.
#[derive(Clone, Debug)]
pub struct Subject {
    pub backend: Arc<str>,
    /// Only subjects of one model can be twins.
    pub model: Arc<str>,
    pub engine: EngineKind,
    pub labels: Option<Arc<Labels>>,
    /// The rules read its `slots`, `on_gpu`, `prefix_cache` and `weights`.
    pub state: EngineState,
    pub preemptions: Option<Preemptions>,
    /// In any order.
    pub requests: Vec<Observation>,
}

/// One request on its backend. Times are in seconds, from any origin that the backend's requests
/// share.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Observation {
    pub sent: f64,
    pub ended: f64,
    /// How long it waited for a backend before it was sent.
    pub queued: f64,
    pub stream: Option<Stream>,
    pub prompt_tokens: u32,
    /// As the engine counted them.
    pub cached_tokens: Option<u32>,
    /// The backend had been sent the start of this prompt before.
    pub repeats_prefix: bool,
    /// The requests on the backend by any other count, which may include other clients'. 0 if
    /// there is none.
    pub concurrency: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stream {
    pub first_token: f64,
    pub last_token: f64,
    pub tokens: u32,
}

impl Stream {
    pub(crate) fn span(&self) -> f64 {
        self.last_token - self.first_token
    }

    pub(crate) fn tpot(&self) -> f64 {
        self.span() / f64::from(self.tokens - 1)
    }
}

impl Observation {
    /// `None` if its times are not those of one backend.
    pub fn of(record: &Record) -> Option<Self> {
        let dispatched = record.dispatched_after?;
        let arrived = record.arrived_at.duration_since(UNIX_EPOCH).ok()?.as_secs_f64();
        let is_ok = record.outcome == Outcome::Ok;
        let stream = || {
            let first_token = arrived + record.ttft?.as_secs_f64();
            let tokens = record.output_tokens?.tokens;
            let span = record.tpot?.as_secs_f64() * f64::from(tokens.saturating_sub(1));
            Some(Stream { first_token, last_token: first_token + span, tokens })
        };
        // Neither a tenant's cap nor another backend's failure is this backend's doing.
        let failed_for = record.failover.as_ref().map(|failover| failover.time).unwrap_or_default();
        let queued = dispatched.saturating_sub(record.tenant_queued).saturating_sub(failed_for);
        Some(Self {
            sent: arrived + dispatched.as_secs_f64(),
            ended: arrived + record.e2e.as_secs_f64(),
            // Batch work waits for spare room, which says nothing of the backend's slots.
            queued: if record.batch { 0.0 } else { queued.as_secs_f64() },
            stream: stream().filter(|_| is_ok),
            prompt_tokens: record.prompt_tokens.map_or(0, |count| count.tokens),
            cached_tokens: record.cached_tokens.filter(|_| is_ok && record.endpoint.generates()),
            repeats_prefix: record
                .prediction
                .is_some_and(|predicted| predicted.cached_tokens >= LONGEST_BLOCK_TOKENS),
            concurrency: record.concurrency.max(record.engine_state.running).unwrap_or(0),
        })
    }
}

impl Subject {
    /// The streams that are long enough to be timed.
    pub(crate) fn streams(&self) -> impl Iterator<Item = (&Observation, Stream)> {
        let streams = self.requests.iter().filter_map(|request| Some((request, request.stream?)));
        streams.filter(|(_, it)| it.tokens >= LEAST_STREAM_TOKENS && it.tpot() >= LEAST_TPOT)
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str)
    }
}

/// How many of some requests ran at once, over time.
pub(crate) struct Occupancy {
    /// At each change: the time, the request-seconds before it, and the requests after it.
    steps: Vec<(f64, f64, f64)>,
}

impl Occupancy {
    pub fn of<'a>(requests: impl Iterator<Item = &'a Observation>) -> Self {
        Self::of_spans(requests.map(|request| (request.sent, request.ended)))
    }

    /// Counts a request only until its first token, or throughout if that was not seen.
    pub fn of_prefills<'a>(requests: impl Iterator<Item = &'a Observation>) -> Self {
        let first_token =
            |it: &Observation| it.stream.map_or(it.ended, |stream| stream.first_token);
        Self::of_spans(requests.map(|request| (request.sent, first_token(request))))
    }

    fn of_spans(spans: impl Iterator<Item = (f64, f64)>) -> Self {
        let mut changes: Vec<_> = spans.flat_map(|(from, to)| [(from, 1.0), (to, -1.0)]).collect();
        changes.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let step = |(then, area, running): &mut (f64, f64, f64), (time, change): (f64, f64)| {
            *area += *running * (time - *then);
            (*then, *running) = (time, *running + change);
            Some((time, *area, *running))
        };
        Self { steps: changes.into_iter().scan((0.0, 0.0, 0.0), step).collect() }
    }

    /// The mean between two times, rounded, and at least 1.
    pub fn level(&self, from: f64, to: f64) -> u32 {
        (self.mean(from, to).round() as u32).max(1)
    }

    pub fn mean(&self, from: f64, to: f64) -> f64 {
        let area_at = |time: f64| {
            let passed = &self.steps[..self.steps.partition_point(|step| step.0 <= time)];
            passed.last().map_or(0.0, |(then, area, running)| area + running * (time - then))
        };
        (area_at(to) - area_at(from)) / (to - from)
    }
}
