//! What a pool has spilled lately, so that a conversation stays on one side while a peak lasts.

use std::collections::HashSet;

use foldhash::fast::FixedState;
use tailwise_core::Moment;

use crate::request::Request;

#[derive(Debug, Default)]
pub(crate) struct Spills {
    /// The conversations that have spilled during this peak, each by its name or by the hash of its
    /// first prompt that did.
    conversations: HashSet<u64, FixedState>,
    peak_ends: Moment,
    /// The requests that have spilled since the pool last started one.
    in_a_row: u32,
    /// The share of the recent requests that would have missed, and how many it is taken over.
    share: f64,
    requests: f64,
}

impl Spills {
    /// Notes a request that spills because it would miss. `time_scale` is the pool's.
    pub fn note(&mut self, now: Moment, request: &Request, time_scale: f64) {
        /// A peak is over after this many TTFT targets without such a request: a minute by default.
        const CALM_TARGETS: f64 = 30.0;
        /// Bounds the set to about a megabyte. When it is full, every conversation is decided anew.
        const MAX_CONVERSATIONS: usize = 65_536;

        if now >= self.peak_ends || self.conversations.len() >= MAX_CONVERSATIONS {
            self.conversations.clear();
        }
        let last_block = request.prompt.blocks.last().map(|block| block.hash ^ request.tenant.0);
        self.conversations.extend(request.session.or(last_block));
        self.peak_ends = now + crate::model::duration(time_scale * CALM_TARGETS);
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.count(1.0);
    }

    pub fn is_peak(&self, now: Moment) -> bool {
        /// Under this share, requests spill by chance, and not because the pool is full.
        const PEAK_SHARE: f64 = 0.03;
        now < self.peak_ends && self.share > PEAK_SHARE
    }

    /// Whether the request continues a conversation that has spilled, and the peak is not over.
    pub fn includes(&self, now: Moment, request: &Request) -> bool {
        let has_spilled = |hash: u64| self.conversations.contains(&hash);
        // Without the last block, as the same prompt again is no further turn.
        let mut earlier = request.prompt.blocks.iter().rev().skip(1);
        self.is_peak(now)
            && request.session.map_or_else(
                || earlier.any(|block| has_spilled(block.hash ^ request.tenant.0)),
                has_spilled,
            )
    }

    /// A pool that was judged too slow for everything would otherwise never be measured again.
    pub fn is_recheck_due(&self) -> bool {
        /// If the pool really is too slow, its rechecks are under 1% of the requests.
        const SPILLS_BETWEEN_RECHECKS: u32 = 100;
        self.in_a_row >= SPILLS_BETWEEN_RECHECKS
    }

    pub(super) fn dispatched(&mut self) {
        self.in_a_row = 0;
        self.count(0.0);
    }

    fn count(&mut self, spilled: f64) {
        /// In requests: so many that one short burst is no peak.
        const WINDOW: f64 = 200.0;
        self.requests = (self.requests + 1.0).min(WINDOW);
        self.share += (spilled - self.share) / self.requests;
    }
}
