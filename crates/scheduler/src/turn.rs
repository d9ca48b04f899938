//! The order in which the `slo` policy plans the tenants' requests.

use crate::TenantId;
use crate::pool::Pool;
use crate::queue::Line;

/// A turn quotes about this many pairs of request and backend, within these many requests.
const PLAN_QUOTES: usize = 192;
const PLAN_REQUESTS: (usize, usize) = (2, 32);
/// How many tenants get a turn of their own in one round.
const MAX_OWN_TURNS: usize = 8;
const MAX_FURTHER_BACK: usize = 256;
/// A line this many times as long as the least served tenant's is no mere burst.
const LONGER_LINE: usize = 4;

/// Requests that are planned together, on what the turns before have left.
pub(crate) struct Turn {
    pub tenants: Vec<TenantId>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// One request, for batch's share.
    Single,
    /// The requests whose deadlines are near, so that in a burst those decide and shares do not.
    Pressed,
    Whole,
}

/// How many requests, urgent or deferred, one turn looks at.
pub(crate) fn window(pool: &Pool) -> usize {
    (PLAN_QUOTES / pool.replicas.len().max(1)).clamp(PLAN_REQUESTS.0, PLAN_REQUESTS.1)
}

/// `dice` picks one more tenant from further back, in case no backend with room suits the first.
pub(crate) fn turns(pool: &Pool, dice: u64) -> impl Iterator<Item = Turn> {
    let queue = &pool.queue;
    let alone = |kind| move |tenant| Turn { tenants: vec![tenant], kind };
    let pressed = queue.front().filter(|_| queue.waiting_tenants() > 1).map(|(.., front)| {
        let is_like_front = |line: &Line| {
            line.share == front.share && line.len() <= (front.len() + 1) * LONGER_LINE
        };
        let is_calm = |it: &TenantId| queue.line(*it).is_some_and(|line| !pool.is_flooded_by(line));
        // Nobody passes a tenant that floods, as that would be at its cost for good.
        let near = queue.near_the_front().take(window(pool)).take_while(is_calm);
        let tenants = near.filter(|it| queue.line(*it).is_some_and(is_like_front)).collect();
        Turn { tenants, kind: Kind::Pressed }
    });
    let further = queue.waiting_tenants().saturating_sub(MAX_OWN_TURNS).min(MAX_FURTHER_BACK);
    let stray = (further > 0).then(|| MAX_OWN_TURNS + dice as usize % further);
    let stray = stray.into_iter().filter_map(|nth| queue.in_order().nth(nth));
    let own = queue.in_order().take(MAX_OWN_TURNS).chain(stray).map(alone(Kind::Whole));
    queue.owed_a_turn().map(alone(Kind::Single)).into_iter().chain(pressed).chain(own)
}
