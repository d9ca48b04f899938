//! The requests that wait for a backend, and whose turn it is.
//!
//! Each pool has a [`PoolQueue`], in which each tenant has a [`TenantQueue`]. Interactive tenants go
//! before batch ones, and tenants of one priority are served in proportion to their weights.

mod backlog;
mod class;
mod pool_queue;
mod tenant_queue;

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Moment, Priority};
use tailwise_prompt::Prompt;

use crate::decision::Refusal;
use crate::fleet::{Backend, Fleet};
use crate::id::{PoolId, TenantId, Ticket};
use crate::tenant::Share;
pub(crate) use pool_queue::PoolQueue;
pub(crate) use tenant_queue::TenantQueue;

/// Where a request waits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub ticket: Ticket,
    pub pool: PoolId,
    pub tenant: TenantId,
    /// The last moment at which it could start and be on time. `None` if it has no deadline to
    /// meet, and just waits its turn.
    pub latest_start: Option<Moment>,
    /// Set if it waits for a backend of its shortlist: when it is next looked at.
    pub wakes_at: Option<Moment>,
    /// Set if it waits in its tenant's backlog of batch work.
    pub sweep: Option<u64>,
    /// When it gives up.
    pub expires: Moment,
    /// It would rather be refused, or spill, than be served late.
    pub rejects: bool,
    /// It waits at another gateway, and is here only to be planned for.
    pub is_adopted: bool,
}

/// A request that must go, because a queue is over its limit.
pub(crate) struct Overflow {
    pub ticket: Ticket,
    pub refusal: Refusal,
    pub is_limit_zero: bool,
}

/// The queues of all pools, indexed by [`PoolId`].
#[derive(Debug, Default)]
pub(crate) struct Queues {
    pools: Vec<PoolQueue>,
    /// Each of this gateway's own waiting requests, by when it gives up.
    expiries: BTreeSet<(Moment, Ticket)>,
}

impl Queues {
    pub fn add_pool(&mut self) {
        self.pools.push(PoolQueue::default());
    }

    /// Gives a tenant its new share wherever it has a queue.
    pub fn set_share(&mut self, tenant: TenantId, share: Share) {
        for queue in self.pools.iter_mut().filter(|queue| queue.tenant(tenant).is_some()) {
            queue.enrol(tenant, share);
        }
    }

    /// The tenant has been removed, and has no requests left.
    pub fn forget(&mut self, tenant: TenantId) {
        for queue in &mut self.pools {
            queue.forget(tenant);
            queue.forget(tenant.for_batch());
        }
    }

    pub fn insert(&mut self, entry: Entry, prompt: &Arc<Prompt>) {
        if !entry.is_adopted {
            self.expiries.insert((entry.expires, entry.ticket));
        }
        self[entry.pool].insert(entry, prompt);
    }

    pub fn remove(&mut self, entry: Entry) {
        self.expiries.remove(&(entry.expires, entry.ticket));
        self[entry.pool].remove(entry);
    }

    /// The waiting request that gives up first, and when.
    pub fn next_expiry(&self) -> Option<(Moment, Ticket)> {
        self.expiries.first().copied()
    }

    /// When a request next gives up, or a pool's queue is next to be planned.
    pub fn next_due(&self) -> Option<Moment> {
        let (expiry, _) = self.next_expiry()?;
        Some(
            self.pools
                .iter()
                .flat_map(|queue| [queue.replan_at, queue.next_wake().map(|(at, _)| at)])
                .flatten()
                .fold(expiry, Moment::min),
        )
    }

    pub fn has_waiters_for(&self, backend: &Backend) -> bool {
        backend.pools.iter().any(|pool| self[*pool].own_len() > 0)
    }

    /// The pools that wait for a backend, in the order in which they get its room: by priority, then
    /// that of the tenant that was served longest ago, then that of the oldest request.
    pub fn pools_in_turn(&self, backend: &Backend) -> impl Iterator<Item = PoolId> + use<> {
        /// Batch goes first after this many interactive starts, so it gets one request in ten.
        const STARTS_BEFORE_BATCH: u32 = 9;

        let is_batch_first = backend.starts_since_batch() >= STARTS_BEFORE_BATCH;
        let rank = |pool: &PoolId| {
            let (tenant, front) = self[*pool].front()?;
            let goes_second = (front.share.priority == Priority::Batch) != is_batch_first;
            let own_queues = backend.pools.iter().filter_map(|other| self[*other].tenant(tenant));
            let last_served = own_queues.filter_map(|queue| queue.last_start).max();
            Some((goes_second, last_served, front.oldest(), pool.0))
        };
        let mut ranks: Vec<_> = backend.pools.iter().filter_map(rank).collect();
        ranks.sort_unstable();
        ranks.into_iter().map(|(.., pool)| PoolId(pool))
    }

    /// Checks the limits now that `entry` has been queued: its tenant's, then the gateway's. When
    /// the gateway is full, the longest tenant queue loses a request. Otherwise one tenant's flood
    /// would shut the others out.
    pub fn overflow(
        &self,
        fleet: &Fleet,
        entry: Entry,
        tenant_limit: Option<u32>,
        held_of_tenant: u32,
        gateway_limit: usize,
    ) -> Option<Overflow> {
        let own = self[entry.pool].tenant(entry.tenant)?;
        let retry_after = |pool: PoolId, queue: &TenantQueue| {
            self[pool].retry_after(fleet.pool(pool), fleet.backends(), queue)
        };
        if let Some(limit) =
            tenant_limit.filter(|limit| own.own_len() + held_of_tenant as usize > *limit as usize)
        {
            let refusal =
                Refusal::TenantQueueFull { limit, retry_after: retry_after(entry.pool, own) };
            return Some(Overflow { ticket: entry.ticket, refusal, is_limit_zero: limit == 0 });
        }
        if self.expiries.len() <= gateway_limit {
            return None;
        }
        let (pool, queue, ticket) = fleet
            .pool_ids()
            .filter_map(|pool| Some((pool, self[pool].longest()?)))
            .max_by_key(|(_, queue)| queue.own_len())
            .filter(|(_, queue)| queue.own_len() > own.own_len())
            .and_then(|(pool, queue)| Some((pool, queue, queue.last()?)))
            .unwrap_or((entry.pool, own, entry.ticket));
        let refusal = Refusal::QueueFull { retry_after: retry_after(pool, queue) };
        Some(Overflow { ticket, refusal, is_limit_zero: gateway_limit == 0 })
    }

    /// Notes that a request has waited as long as it may, and returns its refusal.
    pub fn time_out(&mut self, now: Moment, fleet: &Fleet, entry: Entry) -> Refusal {
        let queue = &mut self[entry.pool];
        if let Some(own) = queue.tenant_mut(entry.tenant) {
            own.last_timeout = Some(now);
        }
        let retry_after = |own| queue.retry_after(fleet.pool(entry.pool), fleet.backends(), own);
        Refusal::QueueTimeout {
            retry_after: queue.tenant(entry.tenant).map_or(Duration::ZERO, retry_after),
        }
    }
}

impl Index<PoolId> for Queues {
    type Output = PoolQueue;

    fn index(&self, pool: PoolId) -> &PoolQueue {
        &self.pools[pool.0]
    }
}

impl IndexMut<PoolId> for Queues {
    fn index_mut(&mut self, pool: PoolId) -> &mut PoolQueue {
        &mut self.pools[pool.0]
    }
}
