//! The requests that wait for one pool, and its tenants' shares of it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use tailwise_core::{Moment, Priority};
use tailwise_prompt::Prompt;

use super::Entry;
use super::class::Class;
use super::tenant_queue::TenantQueue;
use crate::fleet::{Backend, Charge, Pool, Usage};
use crate::id::{BackendId, TenantId, Ticket};
use crate::tenant::Share;

#[derive(Debug, Default)]
pub(crate) struct PoolQueue {
    /// Backends whose KV room is being saved for a waiting request, so that smaller requests cannot
    /// overtake it for ever.
    pub saved_backends: Vec<BackendId>,
    /// When to plan again if nothing else happens.
    pub replan_at: Option<Moment>,
    /// A large pool is not planned again before this.
    pub rests_until: Moment,
    /// Other gateways' requests that the last round would have started, each with since when.
    pub due_elsewhere: Vec<(Ticket, Moment)>,
    tenants: HashMap<TenantId, TenantQueue, FixedState>,
    /// Indexed by [`Priority`].
    classes: [Class; 2],
    /// The tenants that have waiting requests, by how many of those are this gateway's.
    by_length: BTreeSet<(usize, TenantId)>,
    /// The urgent requests of all tenants.
    urgent: BTreeSet<(Moment, Ticket)>,
    wakes: BTreeSet<(Moment, Ticket)>,
    len: usize,
    /// How many of the waiting requests are other gateways'.
    adopted: usize,
    /// How many of the waiting requests would rather be refused than served late.
    rejecting: usize,
    running: u32,
    /// The tokens by which batch tenants are short of their share.
    owed_to_batch: f64,
    /// How many interactive requests in a row have left others waiting when they started.
    contested_starts: u32,
    /// The last two light tenants to start a request, newest first. Two are kept, since one of them
    /// may be the tenant that now floods.
    last_light: [Option<(TenantId, Moment)>; 2],
    /// The last tenant to start a request that was not light.
    last_heavy: Option<(TenantId, Moment)>,
}

/// The queue's contents and order.
impl PoolQueue {
    /// Without the requests that wait at other gateways.
    pub fn own_len(&self) -> usize {
        self.len - self.adopted
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn tenant(&self, tenant: TenantId) -> Option<&TenantQueue> {
        self.tenants.get(&tenant)
    }

    pub fn tenant_mut(&mut self, tenant: TenantId) -> Option<&mut TenantQueue> {
        self.tenants.get_mut(&tenant)
    }

    pub fn waiting_tenants(&self) -> usize {
        self.by_length.len()
    }

    pub(super) fn longest(&self) -> Option<&TenantQueue> {
        self.by_length.last().and_then(|(_, tenant)| self.tenant(*tenant))
    }

    /// The request with the earliest latest start.
    pub fn most_urgent(&self) -> Option<(Moment, Ticket)> {
        self.urgent.first().copied()
    }

    /// Of the requests that wait for their shortlists, the next to be looked at, and when.
    pub fn next_wake(&self) -> Option<(Moment, Ticket)> {
        self.wakes.first().copied()
    }

    /// Whether any request waits for more than its shortlist.
    pub fn needs_plan(&self) -> bool {
        self.len > self.wakes.len()
    }

    /// Whether some waiting request would rather be refused than served late.
    pub fn has_rejecting(&self) -> bool {
        self.rejecting > 0
    }

    /// The tenants that wait: by priority, and then the least served first.
    pub fn in_order(&self) -> impl Iterator<Item = TenantId> {
        self.classes.iter().flat_map(|class| &class.waiting).map(|(_, tenant)| *tenant)
    }

    /// The interactive tenants' requests in the same order, each tenant's urgent ones first.
    pub fn interactive(&self) -> impl Iterator<Item = Ticket> {
        let tenants = &self.classes[Priority::Interactive as usize].waiting;
        let queues = tenants.iter().filter_map(|(_, tenant)| self.tenant(*tenant));
        queues.flat_map(|own| own.urgent.iter().map(|(_, it)| it).chain(&own.deferred)).copied()
    }

    /// How many of the waiting requests are batch work with no deadline.
    pub fn backlog(&self) -> usize {
        self.in_order().filter_map(|id| self.tenant(id)).map(|own| own.backlog.len()).sum()
    }

    pub fn open_sweep(&self, tenant: TenantId) -> Option<u64> {
        Some(self.tenant(tenant)?.backlog.open_sweep)
    }

    /// The first of [`Self::in_order`].
    pub fn front(&self) -> Option<(TenantId, &TenantQueue)> {
        let (_, tenant) = *self.classes.iter().find_map(|class| class.waiting.first())?;
        Some((tenant, self.tenant(tenant)?))
    }

    /// The leading tenants of [`Self::in_order`] that have been served about as much as the first.
    pub fn near_the_front(&self) -> impl Iterator<Item = TenantId> {
        let front = self.front().into_iter();
        front.flat_map(|(_, front)| self.classes[front.share.priority as usize].near(front))
    }

    /// The batch tenant that may start one request ahead of the interactive ones.
    pub fn batch_owed_a_turn(&self) -> Option<TenantId> {
        let [interactive, batch] = &self.classes;
        let is_owed = self.is_batch_owed() && !interactive.waiting.is_empty();
        batch.waiting.first().filter(|_| is_owed).map(|(_, tenant)| *tenant)
    }

    /// About how long a tenant's waiting requests will take to start, given its part of the pool.
    pub fn time_to_clear(&self, pool: &Pool, backends: &[Backend], own: &TenantQueue) -> Duration {
        let even_share = pool.in_flight(backends) / self.waiting_tenants().max(1) as u32;
        pool.service_time.saturating_mul(own.len() as u32 + 1) / even_share.max(own.running).max(1)
    }

    /// What a refusal tells the tenant's client to wait.
    pub fn retry_after(&self, pool: &Pool, backends: &[Backend], own: &TenantQueue) -> Duration {
        /// The estimate is too rough to keep a client away for longer.
        const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
        self.time_to_clear(pool, backends, own).min(MAX_RETRY_AFTER)
    }

    /// Gives the tenant a queue, or its queue a new share. Service does not carry across priorities.
    pub fn enrol(&mut self, tenant: TenantId, share: Share) {
        if self.tenant(tenant).is_none_or(|own| own.share != share) {
            self.change(tenant, |own, classes| {
                if own.share.priority != share.priority {
                    own.service = classes[share.priority as usize].least_service(own);
                }
                own.share = share;
            });
        }
    }

    pub(super) fn forget(&mut self, tenant: TenantId) {
        self.tenants.remove(&tenant);
    }

    pub(super) fn insert(&mut self, entry: Entry, prompt: &Arc<Prompt>) {
        self.len += 1;
        self.wakes.extend(entry.wakes_at.map(|at| (at, entry.ticket)));
        self.adopted += usize::from(entry.is_adopted);
        self.rejecting += usize::from(entry.rejects);
        if let Some(sweep) = entry.sweep {
            self.change(entry.tenant, |own, _| own.backlog.insert(entry.ticket, sweep, prompt));
        } else if let Some(latest_start) = entry.latest_start {
            self.urgent.insert((latest_start, entry.ticket));
            self.change(entry.tenant, |own, _| {
                own.adopted.extend(entry.is_adopted.then_some(entry.ticket));
                own.urgent.insert((latest_start, entry.ticket))
            });
        } else {
            self.change(entry.tenant, |own, _| own.deferred.insert(entry.ticket));
        }
    }

    pub(super) fn remove(&mut self, entry: Entry) {
        self.len -= 1;
        if let Some(at) = entry.wakes_at {
            self.wakes.remove(&(at, entry.ticket));
        }
        self.adopted -= usize::from(entry.is_adopted);
        self.rejecting -= usize::from(entry.rejects);
        if entry.sweep.is_some() {
            self.change(entry.tenant, |own, _| own.backlog.remove(entry.ticket));
        } else if let Some(latest_start) = entry.latest_start {
            self.urgent.remove(&(latest_start, entry.ticket));
            self.change(entry.tenant, |own, _| {
                own.adopted.remove(&entry.ticket);
                own.urgent.remove(&(latest_start, entry.ticket))
            });
        } else {
            self.change(entry.tenant, |own, _| own.deferred.remove(&entry.ticket));
        }
    }

    /// Keeps the indexes right across a change to one tenant's queue.
    fn change<T>(
        &mut self,
        tenant: TenantId,
        change: impl FnOnce(&mut TenantQueue, &mut [Class; 2]) -> T,
    ) -> T {
        let own = self.tenants.entry(tenant).or_default();
        let class = &mut self.classes[own.share.priority as usize];
        if own.len() > 0 {
            class.waiting.remove(&(own.service, tenant));
            self.by_length.remove(&(own.own_len(), tenant));
        } else {
            own.service = own.service.max(class.least_service(own));
        }
        let result = change(own, &mut self.classes);
        if own.len() > 0 {
            self.classes[own.share.priority as usize].waiting.insert((own.service, tenant));
            self.by_length.insert((own.own_len(), tenant));
        }
        result
    }
}

/// Charging tenants for what they are served.
impl PoolQueue {
    /// Charges a tenant for a request that starts, by the `tokens` that it is expected to take.
    pub fn started(&mut self, now: Moment, pool: &Pool, tenant: TenantId, tokens: f64) -> Charge {
        let is_deprioritized = self.is_deprioritized(now, pool, tenant);
        let is_owed = self.is_batch_owed();
        if self.is_light(pool, tenant) {
            let other = self.last_light.into_iter().flatten().find(|(other, _)| *other != tenant);
            self.last_light = [Some((tenant, now)), other];
        } else {
            self.last_heavy = Some((tenant, now));
        }
        self.running += 1;
        let priority = self.change(tenant, |own, classes| {
            classes[own.share.priority as usize].advance(own, pool.mean_tokens());
            own.service += own.service_for(tokens);
            own.running += 1;
            own.last_start = Some(now);
            own.share.priority
        });
        self.charge_class(priority, tokens, pool.mean_tokens());
        if self.classes[Priority::Interactive as usize].waiting.is_empty() {
            self.contested_starts = 0;
        } else if priority == Priority::Interactive {
            self.contested_starts = self.contested_starts.saturating_add(1);
        }
        let is_batch = priority == Priority::Batch;
        Charge { tokens, is_batch, is_spare: is_batch && !is_owed, is_deprioritized }
    }

    /// Corrects the charge to what the request really took.
    pub fn ended(&mut self, pool: &Pool, tenant: TenantId, usage: &Usage) {
        let surplus = usage.used - usage.charge.tokens;
        self.running -= 1;
        let priority = self.change(tenant, |own, _| {
            own.service += own.service_for(surplus);
            own.running -= 1;
            own.share.priority
        });
        // Room that nobody wanted was never part of the share of batch work.
        if !usage.charge.is_spare {
            self.charge_class(priority, surplus, pool.mean_tokens());
        }
    }

    fn is_batch_owed(&self) -> bool {
        /// A burst of up to this many interactive requests goes first, whatever is owed.
        const SHORT_BURST: u32 = 9;
        self.owed_to_batch > 0.0 && self.contested_starts >= SHORT_BURST
    }

    /// One priority runs up a debt to the other only while the other waits, and batch is never owed
    /// more than one mean request.
    fn charge_class(&mut self, served: Priority, tokens: f64, mean_tokens: f64) {
        /// While both priorities wait, batch gets this share of the tokens, so that it never starves.
        const BATCH_SHARE: f64 = 0.1;

        let [interactive_waits, batch_waits] =
            self.classes.each_ref().map(|class| !class.waiting.is_empty());
        let owed = self.owed_to_batch;
        let owed = match served {
            Priority::Interactive if batch_waits => owed + tokens * BATCH_SHARE,
            Priority::Interactive => (owed + tokens * BATCH_SHARE).min(0.0),
            Priority::Batch if interactive_waits => owed - tokens * (1.0 - BATCH_SHARE),
            Priority::Batch => owed.min(0.0),
        };
        self.owed_to_batch = owed.min(mean_tokens);
    }
}

/// Protecting light tenants from floods.
///
/// Going first in the queue is not enough for a light tenant: its request would still find every
/// backend full of another tenant's flood. A *light* tenant is interactive and does not flood.
impl PoolQueue {
    /// Whether a tenant sends more than can be served: its requests keep yielding, or its backlog
    /// would take the pool longer than a TTFT target.
    pub fn is_flooding(&self, pool: &Pool, own: &TenantQueue) -> bool {
        let backlog = own.len() as f64 * pool.service_time.as_secs_f64();
        own.is_overloaded() || backlog > pool.time_scale() * f64::from(self.running.max(1))
    }

    /// Whether the tenant must leave headroom on the backends, because it is not light and another
    /// tenant is. An interactive tenant that has had less than its share need not.
    pub fn is_deprioritized(&self, now: Moment, pool: &Pool, tenant: TenantId) -> bool {
        /// Headroom is kept for this many TTFT targets after a light tenant's last request. That is
        /// a minute at the default target, which covers a user's pause between turns.
        const HEADROOM_KEPT: f64 = 30.0;

        let needs_headroom = |&(other, started): &(TenantId, Moment)| {
            other != tenant
                && now.seconds_after(started) < pool.time_scale() * HEADROOM_KEPT
                && self.is_light(pool, other)
                && !self.runs_as_much(other, tenant)
        };
        self.last_light.iter().flatten().any(needs_headroom)
            && !self.is_light(pool, tenant)
            && !(self.is_interactive(tenant) && self.is_behind(tenant))
    }

    /// Whether the backend time that the tenant takes would otherwise go to a flood. That is so if
    /// it is light beside a tenant that is not, or has had less than its share.
    pub fn displaces_flood(&self, now: Moment, pool: &Pool, tenant: TenantId) -> bool {
        if self.is_light(pool, tenant) {
            self.last_heavy.is_some_and(|(other, started)| {
                other != tenant
                    && now.seconds_after(started) < pool.recent_window()
                    && !self.runs_as_much(tenant, other)
            })
        } else {
            self.is_behind(tenant)
        }
    }

    fn is_light(&self, pool: &Pool, tenant: TenantId) -> bool {
        self.tenant(tenant).is_none_or(|own| {
            own.share.priority == Priority::Interactive && !self.is_flooding(pool, own)
        })
    }

    /// Whether a light tenant runs about as much as a `heavy` one, for their weights. They then
    /// overload the pool together, and it is chance whose requests have yielded more.
    fn runs_as_much(&self, light: TenantId, heavy: TenantId) -> bool {
        /// Two tenants with the same traffic seldom differ by more than this share.
        const ALIKE: f64 = 0.6;
        let load = |own: &TenantQueue| f64::from(own.running) / own.share.weight;
        self.tenant(light).zip(self.tenant(heavy)).is_some_and(|(light, heavy)| {
            light.share.priority == heavy.share.priority && load(light) > ALIKE * load(heavy)
        })
    }

    fn is_interactive(&self, tenant: TenantId) -> bool {
        self.tenant(tenant).is_none_or(|own| own.share.priority == Priority::Interactive)
    }

    /// Whether the tenant has had clearly less than its share, and its priority is the one at the
    /// front of the queue.
    fn is_behind(&self, tenant: TenantId) -> bool {
        let Some((own, (_, front))) = self.tenant(tenant).zip(self.front()) else { return false };
        let priority = own.share.priority;
        priority == front.share.priority && self.classes[priority as usize].is_behind(own)
    }
}
