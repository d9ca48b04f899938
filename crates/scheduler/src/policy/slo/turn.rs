//! The order in which a round plans the tenants' requests.

use tailwise_core::Moment;

use crate::fleet::Pool;
use crate::id::TenantId;
use crate::policy::PoolView;
use crate::queue::TenantQueue;

/// Requests that are planned together, on what the turns before them have left.
pub(super) struct Turn {
    pub tenants: Vec<TenantId>,
    pub kind: TurnKind,
}

/// In the order in which they come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TurnKind {
    /// One request of a batch tenant, which is owed its share.
    BatchShare,
    /// Several tenants' requests whose deadlines are near, so that in a burst deadlines decide and
    /// shares do not.
    NearDeadline,
    /// One tenant's requests, urgent and deferred.
    Own,
}

impl Turn {
    /// How many of its urgent requests, and of its deferred ones, the turn looks at.
    pub fn max_requests(&self, pool: &Pool) -> usize {
        if self.kind == TurnKind::BatchShare { 1 } else { window(pool) }
    }
}

/// How many requests are laid out together.
pub(super) fn window(pool: &Pool) -> usize {
    /// A turn makes about this many cost estimates, so its cost does not grow with the queue.
    const ESTIMATES: usize = 192;
    /// It takes two requests for one to yield to another, and a plan of over 32 is outdated before
    /// its last ones start.
    const MIN_REQUESTS: usize = 2;
    const MAX_REQUESTS: usize = 32;
    (ESTIMATES / pool.deployments.len().max(1)).clamp(MIN_REQUESTS, MAX_REQUESTS)
}

/// `random` picks one more tenant from further back, in case the backends with room suit none of
/// those at the front.
pub(super) fn turns(view: PoolView<'_>, random: u64) -> impl Iterator<Item = Turn> {
    /// These bound the cost of a round, however many tenants wait.
    const MAX_OWN_TURNS: usize = 8;
    const MAX_FURTHER_BACK: usize = 256;

    let queue = view.queue;
    let alone = |kind| move |tenant| Turn { tenants: vec![tenant], kind };
    let further_back = queue.waiting_tenants().saturating_sub(MAX_OWN_TURNS).min(MAX_FURTHER_BACK);
    let extra = (further_back > 0).then(|| MAX_OWN_TURNS + random as usize % further_back);
    let extra = extra.into_iter().filter_map(|nth| queue.in_order().nth(nth));
    let own = queue.in_order().take(MAX_OWN_TURNS).chain(extra).map(alone(TurnKind::Own));
    let batch_share =
        queue.batch_owed_a_turn().filter(|_| !is_in_burst(view)).map(alone(TurnKind::BatchShare));
    batch_share.into_iter().chain(near_deadline(view)).chain(own)
}

/// Whether a request is running out of time, and that is not the usual state of its tenant. Batch
/// work then waits for its share until the burst is over.
fn is_in_burst(PoolView { now, pool, queue, .. }: PoolView<'_>) -> bool {
    /// In TTFT targets.
    const TIME_LEFT: f64 = 0.5;
    let is_near = |(latest_start, _): (Moment, _)| {
        latest_start.seconds_after(now) < TIME_LEFT * pool.time_scale()
    };
    queue.most_urgent().is_some_and(is_near)
        && queue.front().is_some_and(|(_, front)| !front.is_overloaded())
}

/// A turn that several tenants share, so that a request near its deadline can go before those of
/// the least served tenant. Only tenants with a similar claim and backlog take part.
fn near_deadline(PoolView { pool, queue, .. }: PoolView<'_>) -> Option<Turn> {
    /// A tenant with this many times the front tenant's backlog is not just in a burst.
    const MAX_BACKLOG_RATIO: usize = 4;

    let (_, front) = queue.front().filter(|_| queue.waiting_tenants() > 1)?;
    let is_like_front = |own: &TenantQueue| {
        own.share == front.share && own.len() <= (front.len() + 1) * MAX_BACKLOG_RATIO
    };
    let tenants = queue
        .near_the_front()
        .take(window(pool))
        // Nobody passes a tenant that floods, since it would never make up the turn that it lost.
        .take_while(|tenant| queue.tenant(*tenant).is_some_and(|own| !queue.is_flooding(pool, own)))
        .filter(|tenant| queue.tenant(*tenant).is_some_and(is_like_front))
        .collect();
    Some(Turn { tenants, kind: TurnKind::NearDeadline })
}
