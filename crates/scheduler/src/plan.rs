//! The `slo` policy: lays the most urgent requests out on the backends, and starts those whose
//! best place is free now. The rest are planned again at the next event.

use crate::candidate::{Candidate, spread};
use crate::lane::{Demand, LATENCY_WEIGHT, Lane};
use crate::pool::Pool;
use crate::{Quote, Reason, Ticket};

/// How many times one plan may make room for a request by dropping a costlier one.
const MAX_YIELDS: usize = 4;
/// How much more prefill that one must have, for the swap to be worth the churn.
const YIELD_RATIO: f64 = 1.5;
/// A backend passed over this many times gets a request, so that its speed is judged again.
pub(crate) const DISPATCHES_BEFORE_RECHECK: u64 = 100;

pub(crate) struct Waiter {
    pub ticket: Ticket,
    pub demand: Demand,
    pub candidates: Vec<Candidate>,
    /// It cannot be made to yield.
    pub protected: bool,
}

impl Waiter {
    /// For one whose own deadline is lost.
    pub fn due_in(self, seconds: f64) -> Self {
        let demand = Demand { ttft_left: seconds, e2e_left: f64::INFINITY, ..self.demand };
        Self { demand, protected: true, ..self }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub candidate: Candidate,
    pub quote: Quote,
}

/// A choice, why it won, and all that were weighed.
pub(crate) struct Pick {
    pub choice: Choice,
    pub reason: Reason,
    pub among: Vec<Choice>,
}

/// For each waiter, its place, or `None` if it yields. `lanes` are left as the plan fills them.
pub(crate) fn lay_out(
    pool: &Pool,
    lanes: &mut [Lane<'_>],
    waiters: &[Waiter],
    most_risk: f64,
) -> Vec<Option<Pick>> {
    let unplanned = if waiters.len() > 1 { lanes.to_vec() } else { Vec::new() };
    let mut yielded: Vec<usize> = Vec::new();
    let mut places: Vec<Option<Pick>> = Vec::with_capacity(waiters.len());
    while let Some(waiter) = waiters.get(places.len()) {
        let pick = (!yielded.contains(&places.len()))
            .then(|| choose(pool, quotes(lanes, waiter)))
            .flatten();
        let would_miss =
            |it: &Choice| it.quote.late + it.quote.harm > most_risk && !waiter.protected;
        let Some(choice) = pick.as_ref().map(|pick| pick.choice).filter(would_miss) else {
            if let Some(Pick { choice, .. }) = &pick {
                lanes[choice.candidate.replica].book(&choice.candidate, &choice.quote);
            }
            places.push(pick);
            continue;
        };
        // Moore and Hodgson's rule: when a deadline cannot be met, the costliest so far yields.
        let burden = |it: &Choice| f64::from(it.candidate.uncached());
        let placed = places.iter().enumerate().filter(|(at, _)| !waiters[*at].protected);
        let burdens = placed.filter_map(|(at, place)| Some((at, burden(&place.as_ref()?.choice))));
        let costliest = burdens.max_by(|a, b| a.1.total_cmp(&b.1));
        match costliest
            .filter(|(_, most)| *most > YIELD_RATIO * burden(&choice) && yielded.len() < MAX_YIELDS)
        {
            Some((at, _)) => {
                yielded.push(at);
                places.clear();
                lanes.copy_from_slice(&unplanned);
            }
            None => places.push(None),
        }
    }
    places
}

pub(crate) fn quotes(lanes: &[Lane<'_>], waiter: &Waiter) -> Vec<Choice> {
    let quote = |candidate: &Candidate| Choice {
        candidate: *candidate,
        quote: lanes[candidate.replica].quote(candidate, waiter.demand),
    };
    waiter.candidates.iter().map(quote).collect()
}

pub(crate) fn choose(pool: &Pool, among: Vec<Choice>) -> Option<Pick> {
    let best = among.iter().min_by(|a, b| a.quote.cost.total_cmp(&b.quote.cost))?;
    // Costs this close differ by noise, and following them would pile requests on one backend.
    let tie = LATENCY_WEIGHT * (best.quote.ttft / pool.patience() / 5.0).clamp(0.01, 0.03);
    let tied =
        among.iter().filter(|it| it.quote.starts_now && it.quote.cost <= best.quote.cost + tie);
    let (choice, reason) = if best.candidate.home_bonus > 0.0 {
        (best, Reason::Home)
    } else if let Some(stale) = among.iter().find(|it| needs_recheck(pool, it)) {
        (stale, Reason::Recheck)
    } else {
        match spread(pool, tied, |it| &it.candidate) {
            Some(tied) if tied.candidate.replica != best.candidate.replica => (tied, Reason::Tie),
            _ => (best, Reason::LowestCost),
        }
    };
    Some(Pick { choice: *choice, reason, among })
}

/// A recheck that would probably miss is much rarer, and none loads a model.
fn needs_recheck(pool: &Pool, choice: &Choice) -> bool {
    let replica = &pool.replicas[choice.candidate.replica];
    let patience = DISPATCHES_BEFORE_RECHECK.max(pool.replicas.len() as u64 * 8)
        * if choice.quote.risk < 0.02 { 1 } else { 20 };
    pool.dispatches - replica.last_used >= patience
        && choice.candidate.load == 0
        && choice.quote.starts_now
        && !replica.offer.unloaded
}
