//! The `slo` policy's queue: who is planned, who yields, and what becomes of those who do.

use tailwise_core::{Moment, OnOverload};

use super::dispatch::seconds;
use super::{Scheduler, State};
use crate::lane::Lane;
use crate::plan::{Choice, Pick, Waiter, choose, lay_out, quotes};
use crate::pool::Pool;
use crate::{PoolId, Reason, Refusal, Ticket};

/// A plan quotes about this many pairs of request and backend, within these many requests.
const PLAN_QUOTES: usize = 192;
const PLAN_REQUESTS: (usize, usize) = (2, 32);
/// A deferred request goes first after this many TTFT targets, or half of the queue's limit.
const DEFERRAL_TARGETS: f64 = 10.0;
/// How many times in a TTFT target a waiting request is looked at again.
const PLANS_PER_TARGET: f64 = 50.0;

/// A request this likely to be late, even if it went first, has nothing to wait for.
const LOST: f64 = 0.9;

enum Step {
    Start { pick: Pick, on_credit: bool },
    Refuse(Refusal),
}

/// One round of planning: it reads the scheduler, and lists what to do.
struct Round<'a> {
    scheduler: &'a Scheduler,
    now: Moment,
    pool: &'a Pool,
    lanes: Vec<Lane<'a>>,
    steps: Vec<(Ticket, Step)>,
    /// Seconds until there may be something to do.
    next_in: f64,
}

impl Scheduler {
    pub(super) fn admit_by_deadline(&mut self, now: Moment, id: PoolId, ticket: Ticket) {
        let waiter = match self.waiter(now, ticket) {
            Ok(waiter) => waiter,
            Err(refusal) => return self.refuse(ticket, refusal),
        };
        let pool = &self.pools[id.0];
        let mut lanes = self.lanes(now, pool);
        let caution = if pool.rules.on_overload == OnOverload::Reject { 2.5 } else { 0.0 };
        let soonest = waiter.candidates.iter().map(|it| lanes[it.replica].idle_ttft(it, caution));
        let spare = waiter.demand.ttft_left - soonest.fold(f64::INFINITY, f64::min);
        if pool.queue.len() == 0
            && spare > 0.0
            && let Some(Some(pick)) = lay_out(pool, &mut lanes, &[waiter], most_risk(pool)).pop()
            && pick.choice.quote.starts_now
        {
            return self.take(now, id, ticket, Step::Start { pick, on_credit: false });
        }
        // One that even an idle fleet would serve late has no deadline to lose, and is never shed.
        self.enqueue(now, ticket, (spare > 0.0).then(|| now + seconds(spare)));
        self.pump(now, id);
    }

    pub(super) fn steer(&mut self, now: Moment, id: PoolId) {
        while let Some(&(_, ticket)) =
            self.pools[id.0].queue.urgent.first().filter(|(latest, _)| *latest < now)
        {
            self.give_way(now, id, ticket);
        }
        let promoted = self.promote(now, id);
        let pool = &self.pools[id.0];
        let mut round = Round::new(self, now, pool);
        let opens_in = round.lanes.iter().map(Lane::opens_in).fold(f64::INFINITY, f64::min);
        let may_refuse = pool.rules.on_overload == OnOverload::Reject
            || round.lanes.iter().any(|lane| !lane.usable);
        if opens_in > 0.0 && !may_refuse {
            round.next_in = opens_in.min(pool.patience());
        } else {
            round.plan_urgent(&promoted);
            round.plan_deferred(&promoted);
        }
        // What leaves the queue makes room in the plan for those behind it.
        let wake_in =
            if round.steps.is_empty() { round.next_in.max(pool.lead() / 2.0) } else { 0.0 };
        for (ticket, step) in round.steps {
            self.take(now, id, ticket, step);
        }
        let queue = &mut self.pools[id.0].queue;
        queue.wake_at = (queue.len() > 0).then(|| now + seconds(wake_in));
    }

    /// The deferred requests that have waited long enough to go first. When they could not all be
    /// served anyway, that would only make every request late, so they get the reserved share
    /// instead, newest first as the oldest are about to expire.
    fn promote(&mut self, now: Moment, id: PoolId) -> Vec<Ticket> {
        let (pool, limit) = (&self.pools[id.0], self.settings.queue_timeout);
        let grace = limit - seconds(pool.patience() * DEFERRAL_TARGETS).min(limit / 2);
        let has_aged = |ticket: &Ticket| {
            let state = self.flights.get(ticket).map(|flight| flight.state);
            matches!(state, Some(State::Queued { until, .. }) if until.since(now) <= grace)
        };
        let aged: Vec<_> =
            pool.queue.in_turn.iter().copied().take(window(pool)).take_while(has_aged).collect();
        let timing_out = pool.queue.last_timeout.is_some_and(|at| now.since(at) < limit);
        if aged.is_empty() || !(timing_out || self.time_to_clear(pool) > grace / 2) {
            return aged;
        }
        let queue = &mut self.pools[id.0].queue;
        let still_waiting = queue.favoured.filter(|ticket| queue.in_turn.contains(ticket));
        queue.favoured =
            still_waiting.or(queue.in_turn.last().copied().filter(|_| queue.owes_a_turn()));
        queue.favoured.into_iter().collect()
    }

    /// It can no longer meet its deadline.
    fn give_way(&mut self, now: Moment, id: PoolId, ticket: Ticket) {
        match self.pools[id.0].rules.on_overload {
            OnOverload::Defer => {
                self.pools[id.0].queue.note_yield();
                self.enqueue(now, ticket, None);
            }
            OnOverload::Reject => self.take(now, id, ticket, self.shed(ticket)),
        }
    }

    fn shed(&self, ticket: Ticket) -> Step {
        Step::Refuse(Refusal::Shed { retry_after: self.retry_after(ticket) })
    }

    fn take(&mut self, now: Moment, id: PoolId, ticket: Ticket, step: Step) {
        let pool = &mut self.pools[id.0];
        match step {
            Step::Start { pick, on_credit } => {
                pool.queue.note_start(
                    pick.choice.candidate.uncached(),
                    on_credit,
                    10.0 * pool.mean.prompt_tokens,
                );
                self.start(now, ticket, pick);
            }
            Step::Refuse(refusal) => {
                if matches!(refusal, Refusal::Shed { .. }) {
                    pool.queue.note_yield();
                }
                self.refuse(ticket, refusal);
            }
        }
    }
}

impl<'a> Round<'a> {
    fn new(scheduler: &'a Scheduler, now: Moment, pool: &'a Pool) -> Self {
        let lanes = scheduler.lanes(now, pool);
        Self {
            scheduler,
            now,
            pool,
            lanes,
            steps: Vec::new(),
            next_in: pool.patience() / PLANS_PER_TARGET,
        }
    }

    /// `None` if it has just been refused, as when its last backend has gone.
    fn waiter(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiter = self.scheduler.waiter(self.now, ticket);
        waiter.map_err(|refusal| self.steps.push((ticket, Step::Refuse(refusal)))).ok()
    }

    /// The `promoted` deferred requests go first, then the rest by their deadlines.
    fn plan_urgent(&mut self, promoted: &[Ticket]) {
        let (pool, rejects) = (self.pool, self.pool.rules.on_overload == OnOverload::Reject);
        let mut waiters: Vec<_> = promoted
            .iter()
            .filter_map(|ticket| self.waiter(*ticket))
            .map(|it| it.due_in(pool.patience()))
            .collect();
        let promoted = waiters.len();
        let urgent = pool.queue.urgent.iter().take(window(pool));
        waiters.extend(urgent.filter_map(|(_, ticket)| self.waiter(*ticket)));
        waiters[promoted..].sort_by(|a, b| a.demand.ttft_left.total_cmp(&b.demand.ttft_left));

        // Nothing is deferred under `reject`, so the reserved share goes to the longest prompt.
        let least_prefill =
            |at: &usize| waiters[*at].candidates.iter().map(|it| it.uncached()).min();
        let longest = (promoted..waiters.len())
            .filter(|_| rejects && pool.queue.owes_a_turn())
            .max_by_key(least_prefill);
        for (at, waiter) in waiters.iter_mut().enumerate() {
            waiter.protected |= longest == Some(at) || !self.scheduler.settings.terms.yielding;
        }

        let unplanned = self.lanes.clone();
        let is_lost =
            |waiter: &Waiter| quotes(&unplanned, waiter).iter().all(|it| it.quote.late > LOST);
        let places = lay_out(pool, &mut self.lanes, &waiters, most_risk(pool));
        for (at, (waiter, place)) in waiters.iter().zip(places).enumerate() {
            match place
                .filter(|it| !rejects || at < promoted || it.choice.quote.late <= most_risk(pool))
            {
                Some(pick) if pick.choice.quote.starts_now => {
                    let on_credit = at < promoted || longest == Some(at);
                    self.steps.push((waiter.ticket, Step::Start { pick, on_credit }));
                }
                Some(pick) => {
                    self.next_in = self.next_in.min(pick.choice.quote.start - pool.lead() / 2.0)
                }
                // In a mere burst it keeps what chance it has until its latest start.
                None if rejects && (pool.queue.is_overloaded() || is_lost(waiter)) => {
                    self.steps.push((waiter.ticket, self.scheduler.shed(waiter.ticket)));
                }
                None if rejects => {}
                None if self.has_gap() => self.fill_gap(waiter, is_lost(waiter)),
                None => {}
            }
        }
    }

    fn plan_deferred(&mut self, promoted: &[Ticket]) {
        let pool = self.pool;
        for &ticket in
            pool.queue.in_turn.iter().filter(|it| !promoted.contains(it)).take(window(pool))
        {
            match self.waiter(ticket) {
                Some(waiter) if self.has_gap() => {
                    self.fill_gap(&waiter.due_in(f64::INFINITY), true)
                }
                Some(_) => return,
                None => {}
            }
        }
    }

    fn has_gap(&self) -> bool {
        self.lanes.iter().any(|lane| lane.opens_in() == 0.0 && !lane.promised)
    }

    /// A request that has yielded takes only what the others leave: its cheapest backend when
    /// that is free or, once it has nothing to lose, an idle one.
    fn fill_gap(&mut self, waiter: &Waiter, is_lost: bool) {
        let Some(mut pick) = choose(self.pool, quotes(&self.lanes, waiter)) else { return };
        if !pick.choice.quote.starts_now {
            let is_idle = |it: &&Choice| {
                is_lost && it.quote.starts_now && self.lanes[it.candidate.replica].is_idle()
            };
            let Some(on_idle) =
                choose(self.pool, pick.among.iter().filter(is_idle).copied().collect())
            else {
                return;
            };
            pick.choice = on_idle.choice;
        }
        self.lanes[pick.choice.candidate.replica].book(&pick.choice.candidate, &pick.choice.quote);
        pick.reason = Reason::Leftover;
        self.steps.push((waiter.ticket, Step::Start { pick, on_credit: false }));
    }
}

/// How many requests of each kind one round looks at.
fn window(pool: &Pool) -> usize {
    (PLAN_QUOTES / pool.replicas.len().max(1)).clamp(PLAN_REQUESTS.0, PLAN_REQUESTS.1)
}

/// The chance of a miss above which a request yields. One that is admitted under `reject` has
/// been promised the SLO.
fn most_risk(pool: &Pool) -> f64 {
    match pool.rules.on_overload {
        OnOverload::Defer => 0.5,
        OnOverload::Reject => 0.05,
    }
}
