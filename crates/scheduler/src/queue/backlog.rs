//! One tenant's batch work, in an order that puts prompts with a common prefix together.
//!
//! It is served in sweeps, as a disk's elevator does. Once a sweep has begun, new requests join the
//! next one, so none is overtaken for long.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tailwise_prompt::Prompt;

use crate::id::Ticket;

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    in_order: BTreeSet<Place>,
    by_age: BTreeMap<Ticket, Place>,
    /// The sweep that new requests join.
    pub(super) open_sweep: u64,
}

#[derive(Clone, Debug)]
struct Place {
    sweep: u64,
    prompt: Arc<Prompt>,
    ticket: Ticket,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.by_age.len()
    }

    pub fn in_order(&self) -> impl Iterator<Item = Ticket> {
        self.in_order.iter().map(|place| place.ticket)
    }

    pub(super) fn by_age(&self) -> impl DoubleEndedIterator<Item = &Ticket> {
        self.by_age.keys()
    }

    pub(super) fn insert(&mut self, ticket: Ticket, sweep: u64, prompt: &Arc<Prompt>) {
        let place = Place { sweep, prompt: prompt.clone(), ticket };
        self.in_order.insert(place.clone());
        self.by_age.insert(ticket, place);
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        if let Some(place) = self.by_age.remove(&ticket) {
            self.open_sweep = self.open_sweep.max(place.sweep + 1);
            self.in_order.remove(&place);
        }
    }
}

impl Ord for Place {
    fn cmp(&self, other: &Self) -> Ordering {
        let [own, others] =
            [self, other].map(|place| place.prompt.blocks.iter().map(|block| block.hash));
        let by_prefix = || own.cmp(others);
        self.sweep.cmp(&other.sweep).then_with(by_prefix).then(self.ticket.cmp(&other.ticket))
    }
}

impl PartialOrd for Place {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        self.ticket == other.ticket
    }
}

impl Eq for Place {}
