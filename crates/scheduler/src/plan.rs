//! The `slo` policy: lays the most urgent requests out on the backends, and starts those whose
//! best place is free now. The rest are planned again at the next event.

use crate::candidate::{Candidate, spread};
use crate::lane::{Demand, LATENCY_WEIGHT, Lane};
use crate::pool::Pool;
use crate::{Quote, Reason, TenantId, Ticket};

/// How much slower, and likelier to miss, an idle home may be than the cheapest backend.
const IDLE_HOME_SLOWNESS: f64 = 1.2;
const IDLE_HOME_RISK: f64 = 0.01;
/// How many times one plan may make room for a request by dropping a costlier one.
const MAX_YIELDS: usize = 4;
/// How much more prefill that one must have, for the swap to be worth the churn.
const YIELD_RATIO: f64 = 1.5;
const DISPATCHES_TO_PROMISE: f64 = 100.0;
/// A backend passed over this many times gets a request, so that its speed is judged again.
pub(crate) const DISPATCHES_BEFORE_RECHECK: u64 = 100;

pub(crate) struct Waiter {
    pub ticket: Ticket,
    pub tenant: TenantId,
    pub demand: Demand,
    pub candidates: Vec<Candidate>,
    /// It cannot be made to yield.
    pub protected: bool,
    /// It would rather be refused than late.
    pub rejects: bool,
    pub most_risk: f64,
    /// It has been deferred for long enough.
    pub has_aged: bool,
}

impl Waiter {
    /// The chance of a miss above which it yields. One that is admitted under `reject` has been
    /// promised the SLO, but a new pool's predictions are too rough to turn it away on a small risk.
    pub fn most_risk(pool: &Pool, rejects: bool) -> f64 {
        let maturity = (pool.dispatches as f64 / DISPATCHES_TO_PROMISE).min(1.0);
        0.5 - if rejects { 0.45 * maturity * maturity } else { 0.0 }
    }

    /// Under `reject` every target is promised, as far as an idle fleet could meet it.
    pub fn weigh_promise(&mut self, lanes: &[Lane<'_>]) {
        if self.rejects {
            let risks =
                self.candidates.iter().map(|it| lanes[it.replica].idle_risk(it, self.demand));
            self.demand.unavoidable_risk = risks.fold(1.0, f64::min);
        }
    }

    /// Its first token on an idle fleet, with a margin if it is promised the SLO.
    pub fn soonest_when_idle(&self, lanes: &[Lane<'_>]) -> f64 {
        let caution = if self.rejects { 2.5 } else { 0.0 };
        let would_do = |it: &&Candidate| {
            !self.rejects
                || lanes[it.replica].idle_risk(it, self.demand)
                    <= self.demand.unavoidable_risk + self.most_risk
        };
        let times = self.candidates.iter().filter(would_do);
        times.map(|it| lanes[it.replica].idle_ttft(it, caution)).fold(f64::INFINITY, f64::min)
    }

    /// For one whose own deadline is lost.
    pub fn due_in(self, seconds: f64) -> Self {
        let demand = Demand {
            ttft_left: seconds,
            e2e_left: f64::INFINITY,
            unavoidable_risk: 1.0,
            ..self.demand
        };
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

impl Pick {
    /// If it cannot start now, the cheapest of the `acceptable` others that can.
    pub fn or_at_once(self, pool: &Pool, acceptable: impl Fn(&Choice) -> bool) -> Self {
        if self.choice.quote.starts_now {
            return self;
        }
        let ready = self.among.iter().filter(|it| it.quote.starts_now && acceptable(it));
        match choose(pool, ready.copied().collect()) {
            Some(Pick { choice, .. }) => Self { choice, reason: Reason::Leftover, ..self },
            None => self,
        }
    }

    /// Its chance of being late, with `more`, is over what the waiter accepts. A recheck is rare
    /// and must go ahead, or it would be due for ever.
    pub fn risks(&self, more: f64, waiter: &Waiter) -> bool {
        self.reason != Reason::Recheck && self.choice.quote.late + more > waiter.most_risk
    }
}

/// For each waiter, its place, or `None` if it yields. `lanes` are left as the plan fills them.
pub(crate) fn lay_out(
    pool: &Pool,
    lanes: &mut [Lane<'_>],
    waiters: &[Waiter],
) -> Vec<Option<Pick>> {
    let unplanned = if waiters.len() > 1 { lanes.to_vec() } else { Vec::new() };
    let mut yielded: Vec<usize> = Vec::new();
    let mut places: Vec<Option<Pick>> = Vec::with_capacity(waiters.len());
    while let Some(waiter) = waiters.get(places.len()) {
        let pick = (!yielded.contains(&places.len())).then(|| place(pool, lanes, waiter)).flatten();
        let would_miss = |it: &&Pick| !waiter.protected && it.risks(it.choice.quote.harm, waiter);
        let Some(choice) = pick.as_ref().filter(would_miss).map(|pick| pick.choice) else {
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

/// Its cheapest backend. One that has aged waits for that no longer, if another has room.
pub(crate) fn place(pool: &Pool, lanes: &[Lane<'_>], waiter: &Waiter) -> Option<Pick> {
    let pick = choose(pool, quotes(lanes, waiter))?;
    Some(if waiter.has_aged { pick.or_at_once(pool, |_| true) } else { pick })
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
    } else if let Some(home) = among.iter().find(|it| is_idle_home(it, best)) {
        (home, Reason::Home)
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

/// An agent's request for a summary shares no prefix with its conversation. The price of its home
/// is then high only from that conversation's own turns, and moving would strand their cache.
fn is_idle_home(Choice { candidate, quote }: &Choice, best: &Choice) -> bool {
    candidate.home_bonus > 0.0
        && candidate.overlap.blocks == 0
        && candidate.load == 0
        && quote.starts_now
        && quote.ttft <= best.quote.ttft * IDLE_HOME_SLOWNESS
        && quote.risk <= best.quote.risk + IDLE_HOME_RISK
}

/// A recheck that would probably miss is much rarer, and none loads a model.
fn needs_recheck(pool: &Pool, choice: &Choice) -> bool {
    let replica = &pool.replicas[choice.candidate.replica];
    let is_safe = choice.quote.risk < 0.02;
    let patience = DISPATCHES_BEFORE_RECHECK.max(pool.replicas.len() as u64 * 8);
    pool.dispatches - replica.last_used >= patience * if is_safe { 1 } else { 20 }
        // A quiet tenant is planned first, and must not bear all of them for that.
        && (is_safe || choice.quote.makes_way || pool.queue.waiting_tenants() <= 1)
        && choice.candidate.load == 0
        && choice.quote.starts_now
        && !replica.offer.unloaded
}
