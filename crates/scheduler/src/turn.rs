//! The order in which the `slo` policy plans the tenants' requests.

use crate::TenantId;
use crate::pool::Pool;

/// A turn quotes about this many pairs of request and backend, within these many requests.
const PLAN_QUOTES: usize = 192;
const PLAN_REQUESTS: (usize, usize) = (2, 32);
/// How many tenants get a turn of their own in one round.
const MAX_OWN_TURNS: usize = 8;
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

pub(crate) fn turns(pool: &Pool) -> impl Iterator<Item = Turn> {
    let queue = &pool.queue;
    let alone = |kind| move |tenant| Turn { tenants: vec![tenant], kind };
    let pressed = (queue.waiting_tenants() > 1).then(|| {
        let longest = queue.front().map_or(0, |(.., line)| (line.len() + 1) * LONGER_LINE);
        let is_calm = |it: &TenantId| {
            queue.line(*it).is_some_and(|line| line.len() <= longest && !pool.is_flooded_by(line))
        };
        let tenants = queue.near_the_front().take(window(pool)).filter(is_calm).collect();
        Turn { tenants, kind: Kind::Pressed }
    });
    let own = queue.in_order().take(MAX_OWN_TURNS).map(alone(Kind::Whole));
    pressed.into_iter().chain(queue.owed_a_turn().map(alone(Kind::Single))).chain(own)
}
