//! The requests that wait for one pool, in a line for each tenant, and whose turn it is.

mod class;
mod line;

use std::collections::{BTreeSet, HashMap};

use foldhash::fast::FixedState;
use tailwise_core::{Moment, Priority};

use crate::{BackendId, Share, TenantId, Ticket};
use class::Class;
pub(crate) use line::Line;

/// While both classes wait, batch gets this share of the tokens.
const BATCH_SHARE: f64 = 0.1;

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// Backends whose KV room is being saved for a request that waits, so that smaller ones
    /// cannot overtake it for ever.
    pub saved: Vec<BackendId>,
    /// When to plan again if nothing else happens.
    pub wake_at: Option<Moment>,
    lines: HashMap<TenantId, Line, FixedState>,
    /// By [`Priority`].
    classes: [Class; 2],
    by_length: BTreeSet<(usize, TenantId)>,
    /// The urgent requests of every line.
    urgent: BTreeSet<(Moment, Ticket)>,
    len: usize,
    rejecting: usize,
    running: u32,
    owed_to_batch: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub ticket: Ticket,
    pub tenant: TenantId,
    /// `None` once it waits its turn, with no deadline to meet.
    pub latest_start: Option<Moment>,
    pub rejects: bool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn line(&self, tenant: TenantId) -> Option<&Line> {
        self.lines.get(&tenant)
    }

    /// Not for its requests, which [`Self::insert`] and [`Self::remove`] keep indexed.
    pub fn line_mut(&mut self, tenant: TenantId) -> Option<&mut Line> {
        self.lines.get_mut(&tenant)
    }

    pub fn waiting_tenants(&self) -> usize {
        self.by_length.len()
    }

    pub fn longest_line(&self) -> Option<&Line> {
        self.line(self.by_length.last()?.1)
    }

    pub fn most_urgent(&self) -> Option<(Moment, Ticket)> {
        self.urgent.first().copied()
    }

    /// Some request would rather be refused than late.
    pub fn has_rejecting(&self) -> bool {
        self.rejecting > 0
    }

    pub fn running(&self) -> u32 {
        self.running
    }

    /// The least served line of the first class that waits.
    pub fn front(&self) -> Option<(TenantId, Priority, &Line)> {
        let (_, tenant) = *self.classes.iter().find_map(|class| class.waiting.first())?;
        self.line(tenant).map(|line| (tenant, line.share.priority, line))
    }

    /// It has had clearly less than its share, and no class waits ahead of its own.
    pub fn is_behind(&self, tenant: TenantId) -> bool {
        let Some((line, (_, first, _))) = self.line(tenant).zip(self.front()) else { return false };
        line.share.priority == first && self.classes[first as usize].is_behind(line)
    }

    /// The batch tenant that may start one request ahead of the interactive ones.
    pub fn owed_a_turn(&self) -> Option<TenantId> {
        let [interactive, batch] = &self.classes;
        let is_owed = self.owed_to_batch > 0.0 && !interactive.waiting.is_empty();
        batch.waiting.first().filter(|_| is_owed).map(|(_, tenant)| *tenant)
    }

    /// The tenants that wait: by priority, and then the least served first.
    pub fn in_order(&self) -> impl Iterator<Item = TenantId> {
        self.classes.iter().flat_map(|class| &class.waiting).map(|(_, tenant)| *tenant)
    }

    /// The first of [`Self::in_order`]: those that have been served about as much as each other.
    pub fn near_the_front(&self) -> impl Iterator<Item = TenantId> {
        self.front()
            .into_iter()
            .flat_map(|(_, class, line)| self.classes[class as usize].near(line))
    }

    /// Gives the tenant a line, or its line a new share. Service does not carry across classes.
    pub fn enrol(&mut self, tenant: TenantId, share: Share) {
        if self.line(tenant).is_none_or(|line| line.share != share) {
            self.change(tenant, |line, classes| {
                if line.share.priority != share.priority {
                    line.service = classes[share.priority as usize].least_service(line);
                }
                line.share = share;
            });
        }
    }

    /// It has nothing here any more.
    pub fn forget(&mut self, tenant: TenantId) {
        self.lines.remove(&tenant);
    }

    pub fn insert(&mut self, place: Place) {
        self.len += 1;
        self.rejecting += usize::from(place.rejects);
        self.urgent.extend(place.latest_start.map(|latest| (latest, place.ticket)));
        self.change(place.tenant, |line, _| match place.latest_start {
            Some(latest) => _ = line.urgent.insert((latest, place.ticket)),
            None => _ = line.in_turn.insert(place.ticket),
        });
    }

    pub fn remove(&mut self, place: Place) {
        self.len -= 1;
        self.rejecting -= usize::from(place.rejects);
        if let Some(latest) = place.latest_start {
            self.urgent.remove(&(latest, place.ticket));
        }
        self.change(place.tenant, |line, _| match place.latest_start {
            Some(latest) => _ = line.urgent.remove(&(latest, place.ticket)),
            None => _ = line.in_turn.remove(&place.ticket),
        });
    }

    /// Charges the tenant for a request that starts, by the tokens that it is expected to take.
    pub fn started(&mut self, now: Moment, tenant: TenantId, tokens: f64, mean_tokens: f64) {
        self.running += 1;
        let mut priority = Priority::Interactive;
        self.change(tenant, |line, classes| {
            priority = line.share.priority;
            classes[priority as usize].advance(line, mean_tokens);
            line.service += class::service(tokens, line);
            line.running += 1;
            line.last_start = Some(now);
        });
        self.count_between_classes(priority, tokens, mean_tokens);
    }

    /// `surplus` is what the request really took, less what was charged.
    pub fn ended(&mut self, tenant: TenantId, surplus: f64, mean_tokens: f64) {
        self.running -= 1;
        let mut priority = Priority::Interactive;
        self.change(tenant, |line, _| {
            priority = line.share.priority;
            line.service += class::service(surplus, line);
            line.running -= 1;
        });
        self.count_between_classes(priority, surplus, mean_tokens);
    }

    /// A class runs up a debt only while the other waits.
    fn count_between_classes(&mut self, served: Priority, tokens: f64, mean_tokens: f64) {
        let [interactive_waits, batch_waits] =
            self.classes.each_ref().map(|class| !class.waiting.is_empty());
        let owed = &mut self.owed_to_batch;
        *owed = match served {
            Priority::Interactive if batch_waits => *owed + tokens * BATCH_SHARE,
            Priority::Interactive => (*owed + tokens * BATCH_SHARE).min(0.0),
            Priority::Batch if interactive_waits => *owed - tokens * (1.0 - BATCH_SHARE),
            Priority::Batch => owed.min(0.0),
        }
        .min(mean_tokens);
    }

    /// Keeps the indexes right across a change to one line.
    fn change(&mut self, tenant: TenantId, change: impl FnOnce(&mut Line, &mut [Class; 2])) {
        let line = self.lines.entry(tenant).or_default();
        let class = &mut self.classes[line.share.priority as usize];
        if line.len() > 0 {
            class.waiting.remove(&(line.service, tenant));
            self.by_length.remove(&(line.len(), tenant));
        } else {
            line.service = line.service.max(class.least_service(line));
        }
        change(line, &mut self.classes);
        if line.len() > 0 {
            self.classes[line.share.priority as usize].waiting.insert((line.service, tenant));
            self.by_length.insert((line.len(), tenant));
        }
    }
}
