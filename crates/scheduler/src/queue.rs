//! The requests that wait for one pool, and how the pool fares under overload.

use std::collections::BTreeSet;

use tailwise_core::Moment;

use crate::{BackendId, Ticket};

/// Under lasting overload, requests that would always yield get this share of the prefill.
const RESERVED_SHARE: f64 = 0.25;

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// Those that can still meet their deadline, by the latest moment at which they could start.
    pub urgent: BTreeSet<(Moment, Ticket)>,
    /// The rest, oldest first. Under the plain policies, all of them.
    pub in_turn: BTreeSet<Ticket>,
    /// Backends whose KV room is being saved for a request that waits, so that smaller ones
    /// cannot overtake it for ever.
    pub saved: Vec<BackendId>,
    /// When to plan again if nothing else happens.
    pub wake_at: Option<Moment>,
    /// The deferred request that the reserved share is being spent on.
    pub favoured: Option<Ticket>,
    pub last_timeout: Option<Moment>,
    /// The share of recent requests that yielded.
    yielding: f64,
    /// Prompt tokens owed to requests that would yield.
    credit: f64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.urgent.len() + self.in_turn.len()
    }

    pub fn oldest(&self) -> Option<Ticket> {
        self.urgent
            .first()
            .map(|(_, ticket)| *ticket)
            .into_iter()
            .chain(self.in_turn.first().copied())
            .min()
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
