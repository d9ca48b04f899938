//! Why each recent request went where it did.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tailwise_core::{Outcome, Record, Role, Verdict};
use tailwise_scheduler::{Considered, Reason};

use crate::Gateway;

const MAX_REQUESTS: usize = 2048;
const LISTED: usize = 50;

/// The most recent requests, and how many came before them.
#[derive(Default)]
pub(crate) struct Explanations(Mutex<(VecDeque<Explanation>, u64)>);

/// A request's place among the explanations.
#[derive(Clone, Copy)]
pub(crate) struct Slot(u64);

#[derive(Clone)]
struct Explanation {
    id: Arc<str>,
    tenant: Option<Arc<str>>,
    model: Option<Arc<str>>,
    arm: Option<Arc<str>>,
    arrived_at: SystemTime,
    prompt_tokens: Option<u32>,
    attempts: u32,
    queued: Duration,
    routing: Option<Routing>,
    end: Option<End>,
}

/// The last decision about a request.
#[derive(Clone, Default)]
pub(crate) struct Routing {
    /// `None` if it was turned away.
    pub reason: Option<Reason>,
    pub considered: Vec<Considered>,
    /// From its arrival to the decision.
    pub waited: Duration,
    /// The backends' names at the time.
    pub names: Arc<[Arc<str>]>,
}

#[derive(Clone)]
struct End {
    outcome: Outcome,
    verdict: Verdict,
    error_code: Option<Arc<str>>,
    ttft: Option<Duration>,
    tpot: Option<Duration>,
    e2e: Duration,
    output_tokens: Option<u32>,
    cached_tokens: Option<u32>,
}

impl Explanations {
    pub fn routed(&self, slot: &mut Option<Slot>, record: &Record, routing: Routing) {
        if !record.has_role(Role::Shadow) {
            self.update(slot, record, |explanation| explanation.routing = Some(routing));
        }
    }

    pub fn ended(&self, slot: &mut Option<Slot>, record: &Record) {
        let Record { outcome, verdict, ttft, tpot, e2e, cached_tokens, .. } = *record;
        let (error_code, output_tokens) =
            (record.error_code.clone(), record.output_tokens.map(|count| count.tokens));
        let end =
            End { outcome, verdict, error_code, ttft, tpot, e2e, output_tokens, cached_tokens };
        self.update(slot, record, |explanation| explanation.end = Some(end));
    }

    fn update(
        &self,
        slot: &mut Option<Slot>,
        record: &Record,
        change: impl FnOnce(&mut Explanation),
    ) {
        let (recent, forgotten) = &mut *self.0.lock();
        let Slot(number) = *slot.get_or_insert_with(|| {
            if recent.len() == MAX_REQUESTS {
                recent.pop_front();
                *forgotten += 1;
            }
            recent.push_back(Explanation {
                id: record.id.clone(),
                tenant: record.tenant.clone(),
                model: record.model.clone(),
                arm: record.arm.clone(),
                arrived_at: record.arrived_at,
                prompt_tokens: None,
                attempts: 0,
                queued: Duration::ZERO,
                routing: None,
                end: None,
            });
            Slot(*forgotten + recent.len() as u64 - 1)
        });
        if let Some(explanation) =
            number.checked_sub(*forgotten).and_then(|at| recent.get_mut(at as usize))
        {
            explanation.prompt_tokens = record.prompt_tokens.map(|count| count.tokens);
            explanation.attempts = record.attempts;
            explanation.queued = record.queued;
            change(explanation);
        }
    }
}

impl Gateway {
    /// `None` unless a request with this id was routed or has ended, and recently.
    pub fn explain(&self, id: &str) -> Option<Value> {
        let found = self.explanations.0.lock().0.iter().rfind(|it| *it.id == *id)?.clone();
        Some(found.into_json())
    }

    /// The explanations of the latest requests that have ended, the newest first.
    pub fn recent_requests(&self) -> Vec<Value> {
        let all = self.explanations.0.lock();
        let recent: Vec<_> =
            all.0.iter().rev().filter(|it| it.end.is_some()).take(LISTED).cloned().collect();
        drop(all);
        recent.into_iter().map(Explanation::into_json).collect()
    }
}

impl Explanation {
    fn into_json(self) -> Value {
        let milliseconds = |seconds: f64| (seconds * 1e6).round() / 1e3;
        let Routing { reason, considered, waited, names } = self.routing.unwrap_or_default();
        let reason = reason.map(describe);
        let refused =
            considered.first().map(|_| "It was turned away: no backend had room in time.");
        let name = |it: &Considered| names.get(it.backend.0).map(Arc::as_ref);
        let candidate = |it: &Considered| {
            json!({
                "backend": name(it),
                "predicted_ttft_ms": milliseconds(waited.as_secs_f64() + it.estimate.ttft),
                "wait_ms": milliseconds(it.estimate.start),
                "overlap_tokens": it.cached_tokens,
                "risk": it.estimate.risk,
                "harm": it.estimate.interference,
                "price": it.estimate.price,
                "cost": it.estimate.cost,
            })
        };
        let end = self.end.as_ref();
        json!({
            "id": &*self.id,
            "tenant": self.tenant.as_deref(),
            "model": self.model.as_deref(),
            "arm": self.arm.as_deref(),
            "arrived_at": self.arrived_at.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_secs()),
            "prompt_tokens": self.prompt_tokens,
            "attempts": self.attempts,
            "queued_ms": milliseconds(self.queued.as_secs_f64()),
            "backend": considered.first().filter(|_| reason.is_some()).and_then(name),
            "reason": reason.map(|(code, _)| code),
            "why": reason.map(|(_, sentence)| sentence).or(refused),
            "candidates": considered.iter().map(candidate).collect::<Vec<_>>(),
            "outcome": end.map(|end| end.outcome.as_str()),
            "verdict": end.map(|end| end.verdict.as_str()),
            "error_code": end.and_then(|end| end.error_code.as_deref()),
            "ttft_ms": end.and_then(|end| Some(milliseconds(end.ttft?.as_secs_f64()))),
            "cached_tokens": end.and_then(|end| end.cached_tokens),
            "tpot_ms": end.and_then(|end| Some(milliseconds(end.tpot?.as_secs_f64()))),
            "e2e_ms": end.map(|end| milliseconds(end.e2e.as_secs_f64())),
            "output_tokens": end.and_then(|end| end.output_tokens),
        })
    }
}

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
