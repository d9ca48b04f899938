//! The backends behind one public model name, and the requests that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use lru::LruCache;
use tailwise_prompt::{Calibration, Count, Prompt};

use crate::candidate::Candidate;
use crate::flood::Floods;
use crate::lengths::Lengths;
use crate::queue::Queue;
use crate::replica::Replica;
use crate::speed::{Speed, Work};
use crate::{Request, Rules};

/// How many dispatches are looked back on to find popular prefixes and even out ties.
const RECENT_REQUESTS: usize = 32;
/// For how many dispatches after a stream the steps are kept short for the next.
const PACED_DISPATCHES: u64 = 500;
const DEFAULT_PATIENCE: f64 = 2.0;
const MAX_SESSIONS: usize = 65_536;
/// The KV room kept for a reply, unless its limit is lower or longer ones are usual.
const LEAST_REPLY_ALLOWANCE: f64 = 1024.0;

#[derive(Debug)]
pub(crate) struct Pool {
    pub rules: Rules,
    /// Its replies are thrown away, so it takes only copies.
    pub is_shadow: bool,
    pub replicas: Vec<Replica>,
    pub calibration: Calibration,
    pub queue: Queue,
    pub lengths: Lengths,
    pub mean: MeanRequest,
    pub dispatches: u64,
    /// A moving average of the time that a request spends on a backend.
    pub service_time: Duration,
    recent: VecDeque<(Arc<Prompt>, usize)>,
    sessions: LruCache<u64, usize, FixedState>,
    paced_until: u64,
    pub floods: Floods,
}

/// A moving average of the requests that were dispatched.
#[derive(Debug)]
pub(crate) struct MeanRequest {
    pub prefill: Work,
    pub prompt_tokens: f64,
}

impl Pool {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            is_shadow: false,
            replicas: Vec::new(),
            calibration: Calibration::default(),
            queue: Queue::default(),
            lengths: Lengths::default(),
            mean: MeanRequest { prefill: Work::prefill(0, 1000), prompt_tokens: 1000.0 },
            dispatches: 0,
            service_time: Duration::ZERO,
            recent: VecDeque::new(),
            sessions: LruCache::unbounded_with_hasher(FixedState::default()),
            paced_until: 0,
            floods: Floods::default(),
        }
    }

    /// The time scale of everything, in seconds: the TTFT target, or what stands in for it.
    pub fn patience(&self) -> f64 {
        let slo = &self.rules.slo;
        let target = slo.ttft.or(slo.e2e.map(|e2e| e2e / 4)).or(slo.tpot.map(|tpot| tpot * 20));
        target.map_or(DEFAULT_PATIENCE, |target| target.as_secs_f64())
    }

    /// Of prompt and reply.
    pub fn mean_tokens(&self) -> f64 {
        self.mean.prompt_tokens + self.lengths.mean
    }

    /// `None` while no request is judged by it.
    pub fn tpot(&self) -> Option<f64> {
        let is_in_use = self.dispatches < self.paced_until;
        self.rules.slo.tpot.filter(|_| is_in_use).map(|target| target.as_secs_f64())
    }

    /// A wait this short is not worth a trip through the queue.
    pub fn lead(&self) -> f64 {
        self.patience() * 0.005
    }

    /// How many seconds count as recent.
    pub fn memory(&self) -> f64 {
        self.patience() * 4.0
    }

    /// An unmeasured backend is taken to be as fast as the best, or it might never be tried.
    pub fn best_speed(&self) -> Option<&Speed> {
        let measured =
            self.replicas.iter().map(|replica| &replica.speed).filter(|speed| speed.is_measured());
        let work = Work::REQUEST + self.mean.prefill;
        measured.min_by(|a, b| a.seconds(work).total_cmp(&b.seconds(work)))
    }

    pub fn dispatched(&mut self, request: &Request, chosen: &Candidate) {
        let replica = chosen.replica;
        self.dispatches += 1;
        if request.streams {
            self.paced_until = self.dispatches + PACED_DISPATCHES;
        }
        let weight = f64::from(!request.endpoint.is_opaque()) / self.dispatches.min(100) as f64;
        self.mean.prefill =
            self.mean.prefill.scaled(1.0 - weight) + chosen.prefill().scaled(weight);
        self.mean.prompt_tokens +=
            (f64::from(chosen.count.tokens) - self.mean.prompt_tokens) * weight;
        self.replicas[replica].last_used = self.dispatches;
        self.recent.push_front((request.prompt.clone(), replica));
        self.recent.truncate(RECENT_REQUESTS);
        if let Some(session) = request.session {
            self.sessions.put(session, replica);
            if self.sessions.len() > MAX_SESSIONS {
                self.sessions.pop_lru();
            }
        }
    }

    pub fn served(&mut self, took: Duration, output_tokens: u32) {
        let first = self.service_time.is_zero();
        self.service_time = if first { took } else { (self.service_time * 15 + took) / 16 };
        self.lengths.learn(output_tokens);
    }

    pub fn session_home(&self, request: &Request) -> Option<usize> {
        self.sessions.peek(&request.session?).copied()
    }

    pub fn recent_dispatches_to(&self, replica: usize) -> usize {
        self.recent.iter().filter(|(_, went_to)| *went_to == replica).count()
    }

    /// How many recent prompts begin with the same `blocks` blocks, and how many were looked at.
    pub fn recent_sharers(&self, prompt: &Prompt, blocks: usize) -> (usize, usize) {
        let hash_at = |prompt: &Prompt| Some(prompt.blocks.get(blocks.checked_sub(1)?)?.hash);
        let Some(hash) = hash_at(prompt) else { return (0, self.recent.len()) };
        let sharers = self.recent.iter().filter(|(other, _)| hash_at(other) == Some(hash));
        (sharers.count(), self.recent.len())
    }

    /// The KV tokens to set aside for a request.
    pub fn kv_need(&self, request: &Request, count: Count) -> u32 {
        let allowance = (self.lengths.long() * 1.5).max(LEAST_REPLY_ALLOWANCE) as u32;
        let reply = match request.endpoint.generates() {
            true => request.max_output.unwrap_or(allowance).min(allowance),
            false => 0,
        };
        let replies = reply.saturating_mul(request.choices).saturating_mul(request.prompt.inputs);
        count.tokens.saturating_add(count.margin).saturating_add(replies)
    }
}
