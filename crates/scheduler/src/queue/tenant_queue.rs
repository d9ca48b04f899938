//! One tenant's requests that wait for one pool, and how they fare under overload.

use std::collections::BTreeSet;

use tailwise_core::Moment;

use super::backlog::Backlog;
use crate::id::Ticket;
use crate::tenant::Share;

/// The share of requests that yield is averaged over this many, which is more than a burst has.
const YIELD_WINDOW: f64 = 100.0;

#[derive(Debug, Default)]
pub(crate) struct TenantQueue {
    /// The requests that can still meet their deadline, by the latest moment at which to start.
    pub(super) urgent: BTreeSet<(Moment, Ticket)>,
    /// Those that cannot, oldest first. Under the plain policies, no request is urgent.
    pub(super) deferred: BTreeSet<Ticket>,
    /// Batch work that has no deadline.
    pub backlog: Backlog,
    /// Those of the urgent requests that wait at other gateways.
    pub(super) adopted: BTreeSet<Ticket>,
    pub share: Share,
    /// The tokens that the tenant has been served, over its weight.
    pub(super) service: i128,
    pub(super) running: u32,
    pub(super) last_start: Option<Moment>,
    pub last_timeout: Option<Moment>,
    /// The deferred request that the reserved share is being spent on.
    pub favoured: Option<Ticket>,
    /// The share of its recent requests that yielded.
    yield_rate: f64,
    /// What is left of the reserved share, in prompt tokens.
    credit: f64,
}

impl TenantQueue {
    pub fn len(&self) -> usize {
        self.urgent.len() + self.deferred.len() + self.backlog.len()
    }

    /// Without the requests that wait at other gateways.
    pub(super) fn own_len(&self) -> usize {
        self.len() - self.adopted.len()
    }

    pub fn urgent(&self) -> &BTreeSet<(Moment, Ticket)> {
        &self.urgent
    }

    pub fn deferred(&self) -> &BTreeSet<Ticket> {
        &self.deferred
    }

    /// The deferred requests, from a point among them that `random` picks.
    pub fn deferred_from_random(&self, random: u64) -> impl Iterator<Item = Ticket> + use<'_> {
        let ends = self.deferred.first().zip(self.deferred.last());
        let from = ends.map_or(0, |(first, last)| first.0 + random % (last.0 - first.0 + 1));
        self.deferred.range(Ticket(from)..).copied()
    }

    /// The oldest of the requests that are first among the urgent, the deferred and the backlog.
    pub fn oldest(&self) -> Option<Ticket> {
        let most_urgent = self.urgent.first().map(|(_, ticket)| ticket);
        let firsts = [most_urgent, self.deferred.first(), self.backlog.by_age().next()];
        firsts.into_iter().flatten().min().copied()
    }

    /// The request that would be served last, and so is the first to be dropped.
    pub(super) fn last(&self) -> Option<Ticket> {
        let mut urgent = self.urgent.iter().map(|(_, ticket)| ticket);
        self.backlog
            .by_age()
            .next_back()
            .or(self.deferred.last())
            .or_else(|| urgent.rfind(|it| !self.adopted.contains(it)))
            .copied()
    }

    /// What `tokens` add to the tenant's service.
    pub(super) fn service_for(&self, tokens: f64) -> i128 {
        /// Service is a fixed-point number, so that it adds up exactly and can be a sort key.
        const UNITS_PER_TOKEN: f64 = (1 << 20) as f64;
        (tokens * UNITS_PER_TOKEN / self.share.weight) as i128
    }

    pub fn note_yield(&mut self) {
        self.yield_rate += (1.0 - self.yield_rate) / YIELD_WINDOW;
    }

    /// A request starts. `credit` is the prompt tokens that it adds to the reserved share, or takes
    /// from it if negative.
    pub fn note_start(&mut self, credit: f64, mean_prompt_tokens: f64) {
        /// In mean prompts, either way. Otherwise a quiet spell would save up enough for a flood.
        const MAX_CREDIT: f64 = 10.0;
        let most = MAX_CREDIT * mean_prompt_tokens;
        self.yield_rate *= 1.0 - 1.0 / YIELD_WINDOW;
        self.credit = (self.credit + credit).clamp(-most, most);
    }

    /// Whether its requests have been yielding for longer than a burst lasts.
    pub fn is_overloaded(&self) -> bool {
        /// Reaching this share takes about a dozen yields in a row, or lasting overload.
        const MIN_YIELD_RATE: f64 = 0.1;
        self.yield_rate > MIN_YIELD_RATE
    }

    /// Whether it is overloaded, and has some of the reserved share to spend.
    pub fn has_credit(&self) -> bool {
        self.is_overloaded() && self.credit > 0.0
    }
}
