//! One tenant's requests that wait for one pool, and how they fare under overload.

use std::collections::BTreeSet;

use tailwise_core::Moment;

use crate::{Share, Ticket};

/// Under lasting overload, requests that would always yield get this share of the prefill.
const RESERVED_SHARE: f64 = 0.25;

#[derive(Debug, Default)]
pub(crate) struct Line {
    /// Those that can still meet their deadline, by the latest moment at which they could start.
    pub urgent: BTreeSet<(Moment, Ticket)>,
    /// The rest, oldest first. Under the plain policies, all of them.
    pub in_turn: BTreeSet<Ticket>,
    /// The deferred request that the reserved share is being spent on.
    pub favoured: Option<Ticket>,
    pub last_timeout: Option<Moment>,
    pub running: u32,
    pub last_start: Option<Moment>,
    pub share: Share,
    /// The tokens that it has been served, over its weight.
    pub(super) service: i128,
    /// The share of recent requests that yielded.
    yielding: f64,
    /// Prompt tokens owed to requests that would yield.
    credit: f64,
}

impl Line {
    pub fn len(&self) -> usize {
        self.urgent.len() + self.in_turn.len()
    }

    pub fn oldest(&self) -> Option<Ticket> {
        let most_urgent = self.urgent.first().map(|(_, ticket)| ticket);
        most_urgent.into_iter().chain(self.in_turn.first()).min().copied()
    }

    /// The deferred, from a place among them that `dice` picks.
    pub fn deferred_from_anywhere(&self, dice: u64) -> impl Iterator<Item = Ticket> + use<'_> {
        let ends = self.in_turn.first().zip(self.in_turn.last());
        let from = ends.map_or(0, |(first, last)| first.0 + dice % (last.0 - first.0 + 1));
        self.in_turn.range(Ticket(from)..).copied()
    }

    /// The one whose loss costs least.
    pub fn last(&self) -> Option<Ticket> {
        self.in_turn.last().or(self.urgent.last().map(|(_, ticket)| ticket)).copied()
    }

    pub fn note_yield(&mut self) {
        self.yielding += (1.0 - self.yielding) / 100.0;
    }

    /// `most_credit` keeps a quiet spell from saving up a flood.
    pub fn note_start(&mut self, uncached_tokens: u32, on_credit: bool, most_credit: f64) {
        self.yielding *= 0.99;
        let tokens = f64::from(uncached_tokens);
        self.credit = (self.credit + if on_credit { -tokens } else { tokens * RESERVED_SHARE })
            .clamp(-most_credit, most_credit);
    }

    /// Requests have been yielding for longer than a burst lasts.
    pub fn is_overloaded(&self) -> bool {
        self.yielding > 0.1
    }

    /// The reserved share is not used up.
    pub fn owes_a_turn(&self) -> bool {
        self.is_overloaded() && self.credit > 0.0
    }
}
