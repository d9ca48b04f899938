//! Why each recent request went where it did.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use tailwise_core::Record;
use tailwise_scheduler::{Considered, Reason};
use utoipa::ToSchema;

const MAX_REQUESTS: usize = 2048;
/// How many [`Explanations::recent`] lists.
const MAX_LISTED: usize = 50;

#[derive(Default)]
pub(crate) struct Explanations(Mutex<Recent>);

#[derive(Default)]
struct Recent {
    entries: VecDeque<Entry>,
    /// How many came before the first of them.
    forgotten: u64,
}

/// A request's place among the explanations.
#[derive(Clone, Copy)]
pub(super) struct Slot(u64);

/// The decision is kept as the router gave it, since few are ever read.
#[derive(Clone)]
struct Entry {
    explanation: Explanation,
    routing: Option<Routing>,
}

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
#[derive(Clone, Default, Serialize, ToSchema)]
pub struct Explanation {
    id: Arc<str>,
    tenant: Option<Arc<str>>,
    model: Option<Arc<str>>,
    arm: Option<Arc<str>>,
    /// In seconds since 1970.
    arrived_at: u64,
    prompt_tokens: Option<u32>,
    attempts: u32,
    /// How many times its stream was continued on another backend.
    resumes: u32,
    queued_ms: f64,
    backend: Option<Arc<str>>,
    reason: Option<&'static str>,
    why: Option<&'static str>,
    /// The chosen backend first, then the next cheapest.
    candidates: Vec<Candidate>,
    outcome: Option<&'static str>,
    verdict: Option<&'static str>,
    error_code: Option<Arc<str>>,
    ttft_ms: Option<f64>,
    cached_tokens: Option<u32>,
    tpot_ms: Option<f64>,
    e2e_ms: Option<f64>,
    output_tokens: Option<u32>,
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

impl Explanations {
    /// `None` unless a request with this id was routed or has ended, and recently.
    pub fn find(&self, id: &str) -> Option<Explanation> {
        let recent = self.0.lock();
        let found = recent.entries.iter().rfind(|entry| *entry.explanation.id == *id)?.clone();
        drop(recent);
        Some(found.with_routing())
    }

    /// Those of the latest requests that have ended, the newest first.
    pub fn recent(&self) -> Vec<Explanation> {
        let recent = self.0.lock();
        let ended = recent.entries.iter().rev().filter(|entry| entry.explanation.outcome.is_some());
        let listed: Vec<_> = ended.take(MAX_LISTED).cloned().collect();
        drop(recent);
        listed.into_iter().map(Entry::with_routing).collect()
    }

    pub(super) fn routed(&self, slot: &mut Option<Slot>, record: &Record, routing: Routing) {
        self.update(slot, record, |entry| entry.routing = Some(routing));
    }

    pub(super) fn ended(&self, slot: &mut Option<Slot>, record: &Record) {
        let ms = |time: Duration| milliseconds(time.as_secs_f64());
        self.update(slot, record, |Entry { explanation, .. }| {
            explanation.outcome = Some(record.outcome.as_str());
            explanation.verdict = Some(record.verdict.as_str());
            explanation.error_code.clone_from(&record.error_code);
            explanation.ttft_ms = record.ttft.map(ms);
            explanation.cached_tokens = record.cached_tokens;
            explanation.tpot_ms = record.tpot.map(ms);
            explanation.e2e_ms = Some(ms(record.e2e));
            explanation.output_tokens = record.output_tokens.map(|count| count.tokens);
        });
    }

    fn update(&self, slot: &mut Option<Slot>, record: &Record, change: impl FnOnce(&mut Entry)) {
        let recent = &mut *self.0.lock();
        let Slot(number) = *slot.get_or_insert_with(|| recent.push(record));
        let place = number.checked_sub(recent.forgotten);
        if let Some(entry) = place.and_then(|place| recent.entries.get_mut(place as usize)) {
            entry.explanation.prompt_tokens = record.prompt_tokens.map(|count| count.tokens);
            entry.explanation.attempts = record.attempts;
            entry.explanation.resumes = record.resumes;
            entry.explanation.queued_ms = milliseconds(record.queued.as_secs_f64());
            change(entry);
        }
    }
}

impl Recent {
    fn push(&mut self, record: &Record) -> Slot {
        if self.entries.len() == MAX_REQUESTS {
            self.entries.pop_front();
            self.forgotten += 1;
        }
        let arrived_at = record.arrived_at.duration_since(SystemTime::UNIX_EPOCH);
        let explanation = Explanation {
            id: record.id.clone(),
            tenant: record.tenant.clone(),
            model: record.model.clone(),
            arm: record.arm.clone(),
            arrived_at: arrived_at.unwrap_or_default().as_secs(),
            ..Explanation::default()
        };
        self.entries.push_back(Entry { explanation, routing: None });
        Slot(self.forgotten + self.entries.len() as u64 - 1)
    }
}

impl Entry {
    fn with_routing(self) -> Explanation {
        let Some(Routing { reason, considered, waited, backend_names }) = self.routing else {
            return self.explanation;
        };
        let candidate = |Considered { backend, cached_tokens, estimate }: &Considered| Candidate {
            backend: backend_names.get(backend.0).cloned().unwrap_or_default(),
            predicted_ttft_ms: milliseconds(waited.as_secs_f64() + estimate.ttft),
            wait_ms: milliseconds(estimate.start),
            overlap_tokens: *cached_tokens,
            risk: estimate.risk,
            harm: estimate.interference,
            price: estimate.price,
            cost: estimate.cost,
        };
        let candidates: Vec<_> = considered.iter().map(candidate).collect();
        let (reason, why) = reason.map(describe).unzip();
        let refused =
            candidates.first().map(|_| "It was turned away: no backend had room in time.");
        Explanation {
            backend: reason.and(candidates.first()).map(|chosen| chosen.backend.clone()),
            reason,
            why: why.or(refused),
            candidates,
            ..self.explanation
        }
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
