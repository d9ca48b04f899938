//! The backends behind one public model name, and the requests that wait for them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use lru::LruCache;
use tailwise_core::{Endpoint, Policy, Slo};
use tailwise_prompt::{Calibration, Count, Prompt};

use crate::replica::Replica;
use crate::{BackendId, Request, Ticket};

/// How many dispatches are looked back on to find popular prefixes and even out ties.
const RECENT_REQUESTS: usize = 32;
const MAX_SESSIONS: usize = 65_536;
/// The KV room kept for a reply of unstated length, unless longer ones have been seen.
const LEAST_REPLY_ALLOWANCE: f64 = 1024.0;

#[derive(Debug)]
pub(crate) struct Pool {
    pub policy: Policy,
    pub slo: Slo,
    pub replicas: Vec<Replica>,
    pub calibration: Calibration,
    pub queue: BTreeSet<Ticket>,
    /// Backends whose KV room is being saved for a request that waits, so that smaller ones
    /// cannot overtake it for ever.
    pub saved: Vec<BackendId>,
    pub dispatches: u64,
    /// A moving average of the time that a request spends on a backend.
    pub service_time: Duration,
    recent: VecDeque<(Arc<Prompt>, usize)>,
    sessions: LruCache<u64, usize, FixedState>,
    longest_reply: f64,
}

impl Pool {
    pub fn new(policy: Policy, slo: Slo) -> Self {
        Self {
            policy,
            slo,
            replicas: Vec::new(),
            calibration: Calibration::default(),
            queue: BTreeSet::new(),
            saved: Vec::new(),
            dispatches: 0,
            service_time: Duration::ZERO,
            recent: VecDeque::new(),
            sessions: LruCache::unbounded_with_hasher(FixedState::default()),
            longest_reply: 0.0,
        }
    }

    pub fn dispatched(&mut self, request: &Request, replica: usize) {
        self.dispatches += 1;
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
        self.longest_reply = (self.longest_reply * 0.999).max(output_tokens.into());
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
        let reply = match request.max_output {
            _ if request.endpoint == Endpoint::Embeddings => 0,
            Some(limit) => limit,
            None => (self.longest_reply * 1.5).max(LEAST_REPLY_ALLOWANCE) as u32,
        };
        let replies = reply.saturating_mul(request.choices).saturating_mul(request.prompt.inputs);
        count.tokens.saturating_add(count.margin).saturating_add(replies)
    }
}
