//! One round of the `slo` policy's planning: it reads the scheduler, and lists what to do.

use tailwise_core::Moment;

use super::Scheduler;
use super::dispatch::seconds;
use crate::lane::Lane;
use crate::plan::{Choice, Pick, Waiter, lay_out, place, quotes};
use crate::pool::Pool;
use crate::queue::Line;
use crate::turn::{Kind, Turn, window};
use crate::{Reason, Refusal, Ticket};

/// A deadline is near once this share of the TTFT target is all that is left to start in.
const PRESSING: f64 = 0.8;
/// How many times in a TTFT target a waiting request is looked at again.
const PLANS_PER_TARGET: f64 = 50.0;
/// A request this likely to be late, even if it went first, has nothing to wait for.
const LOST: f64 = 0.9;

pub(super) enum Step {
    Start { pick: Pick, on_credit: bool },
    Refuse(Refusal),
}

pub(super) struct Round<'a> {
    scheduler: &'a Scheduler,
    now: Moment,
    pool: &'a Pool,
    lanes: Vec<Lane<'a>>,
    steps: Vec<(Ticket, Step)>,
    /// A tenant may have two turns, and none of its requests is planned in both.
    planned: Vec<Ticket>,
    /// For each lane, whether a planned request is eligible for it.
    wanted: Vec<bool>,
    kind: Kind,
    /// Other tenants come after those being planned.
    is_contested: bool,
    /// Seconds until there may be something to do.
    next_in: f64,
}

impl<'a> Round<'a> {
    pub fn new(scheduler: &'a Scheduler, now: Moment, pool: &'a Pool) -> Self {
        Self {
            scheduler,
            now,
            pool,
            lanes: scheduler.lanes(now, pool),
            steps: Vec::new(),
            planned: Vec::new(),
            wanted: vec![false; pool.replicas.len()],
            kind: Kind::Whole,
            is_contested: false,
            next_in: pool.patience() / PLANS_PER_TARGET,
        }
    }

    /// Differs from round to round, and is the same in every run of a simulation.
    pub fn dice(&self) -> u64 {
        (self.now.since(Moment::ORIGIN).as_nanos() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16
    }

    /// False if nothing could start or be refused; the round then sleeps until something could.
    pub fn is_worth_planning(&mut self) -> bool {
        let opens_in = self.lanes.iter().map(Lane::opens_in).fold(f64::INFINITY, f64::min);
        let may_refuse = self.pool.queue.has_rejecting() || self.lanes.iter().any(|it| !it.usable);
        if opens_in > 0.0 && !may_refuse {
            self.next_in = opens_in.min(self.pool.patience());
        }
        opens_in == 0.0 || may_refuse
    }

    /// Returns whether any room is left for the next turn.
    pub fn plan(&mut self, turn: &Turn, promoted: &[Ticket], is_contested: bool) -> bool {
        (self.kind, self.is_contested) = (turn.kind, is_contested);
        let lines: Vec<_> =
            turn.tenants.iter().filter_map(|it| self.pool.queue.line(*it)).collect();
        let most = if turn.kind == Kind::Single { 1 } else { window(self.pool) };
        let mut urgent: Vec<_> = lines.iter().flat_map(|it| it.urgent.iter().take(most)).collect();
        urgent.sort();
        let near = self.now + seconds(self.pool.patience() * PRESSING);
        urgent.retain(|(latest, _)| match turn.kind {
            Kind::Single => promoted.is_empty(),
            Kind::Pressed => *latest < near,
            Kind::Whole => true,
        });
        let planned = self.plan_urgent(promoted, urgent.iter().map(|(_, it)| *it).take(most));

        let line = match (turn.kind, &lines[..]) {
            (Kind::Whole, [line]) => line,
            (Kind::Single, [line]) if planned == 0 => line,
            _ => return self.has_gap(),
        };
        for ticket in line.in_turn.iter().filter(|it| !promoted.contains(it)).take(most) {
            match self.waiter(*ticket) {
                Some(waiter) if self.has_gap() => {
                    self.fill_gap(&waiter.due_in(f64::INFINITY), true)
                }
                Some(_) => break,
                None => {}
            }
        }
        if turn.kind == Kind::Whole {
            self.place_strays(line, most);
        }
        self.has_gap()
    }

    /// A backend may have room that no planned request is eligible for, as when they need a longer
    /// context. It is offered to the newest requests, and to a stretch of the deferred that differs
    /// each round.
    fn place_strays(&mut self, line: &Line, most: usize) {
        let is_open = |(lane, wanted): (&Lane<'_>, &bool)| lane.is_open() && lane.usable && !wanted;
        if line.len() <= most || !self.lanes.iter().zip(&self.wanted).any(is_open) {
            return;
        }
        let wanted = self.wanted.clone();
        let urgent = line.urgent.iter().rev().map(|(_, ticket)| (*ticket, false)).take(most);
        let deferred =
            line.deferred_from_anywhere(self.dice()).map(|ticket| (ticket, true)).take(most);
        for (ticket, is_deferred) in urgent.chain(deferred) {
            let Some(mut waiter) = self.waiter(ticket) else { continue };
            if is_deferred {
                waiter = waiter.due_in(f64::INFINITY);
            }
            let pick = place(self.pool, &self.lanes, &waiter).filter(|it| {
                let Choice { candidate, quote } = it.choice;
                quote.starts_now && !wanted[candidate.replica] && !it.risks(0.0, &waiter)
            });
            if let Some(pick) = pick {
                self.book(ticket, pick);
            }
        }
        self.wanted = wanted;
    }

    /// The steps, and the seconds until the next round. What leaves the queue makes room in the
    /// plan for those behind it, so then that is at once.
    pub fn finish(self) -> (Vec<(Ticket, Step)>, f64) {
        let wake_in = self.next_in.max(self.pool.lead() / 2.0);
        let wake_in = if self.steps.is_empty() { wake_in } else { 0.0 };
        (self.steps, wake_in)
    }

    /// `None` if it has been planned, or has just been refused, as when its last backend has gone.
    fn waiter(&mut self, ticket: Ticket) -> Option<Waiter> {
        if self.planned.contains(&ticket) {
            return None;
        }
        self.planned.push(ticket);
        let mut waiter = self.scheduler.waiter(self.now, ticket);
        if let Ok(waiter) = &mut waiter {
            waiter.weigh_promise(&self.lanes);
            waiter.demand.makes_way &= self.kind != Kind::Single;
            waiter.candidates.iter().for_each(|it| self.wanted[it.replica] = true);
        }
        waiter.map_err(|refusal| self.steps.push((ticket, Step::Refuse(refusal)))).ok()
    }

    /// The `promoted` deferred requests go first, then the rest by their deadlines. Returns how
    /// many there were.
    fn plan_urgent(&mut self, promoted: &[Ticket], urgent: impl Iterator<Item = Ticket>) -> usize {
        let pool = self.pool;
        let mut waiters: Vec<_> = promoted
            .iter()
            .filter_map(|ticket| self.waiter(*ticket))
            .map(|it| it.due_in(pool.patience()))
            .collect();
        let promoted = waiters.len();
        waiters.extend(urgent.filter_map(|ticket| self.waiter(ticket)));
        waiters[promoted..].sort_by(|a, b| a.demand.ttft_left.total_cmp(&b.demand.ttft_left));

        // Nothing is deferred under `reject`, so the reserved share goes to the longest prompt.
        let line_is = |waiter: &Waiter, test: fn(&Line) -> bool| {
            pool.queue.line(waiter.tenant).is_some_and(test)
        };
        let least_prefill =
            |at: &usize| waiters[*at].candidates.iter().map(|it| it.uncached()).min();
        let longest = (promoted..waiters.len())
            .filter(|at| waiters[*at].rejects && line_is(&waiters[*at], Line::owes_a_turn))
            .max_by_key(least_prefill);
        for (at, waiter) in waiters.iter_mut().enumerate() {
            waiter.protected |= longest == Some(at) || !self.scheduler.settings.terms.yielding;
        }

        let unplanned = self.lanes.clone();
        let is_lost =
            |waiter: &Waiter| quotes(&unplanned, waiter).iter().all(|it| it.quote.late > LOST);
        let places = lay_out(pool, &mut self.lanes, &waiters);
        for (at, (waiter, place)) in waiters.iter().zip(places).enumerate() {
            match place.filter(|it| !waiter.rejects || at < promoted || !it.risks(0.0, waiter)) {
                Some(pick) if pick.choice.quote.starts_now => {
                    let on_credit = at < promoted || longest == Some(at);
                    self.steps.push((waiter.ticket, Step::Start { pick, on_credit }));
                }
                Some(pick) => self.wake_for(&pick.choice),
                // A refusal by an idle fleet would teach it nothing, and so would be repeated.
                None if waiter.rejects && !self.lanes.iter().all(Lane::is_idle) => {
                    // In a mere burst it keeps what chance it has until its latest start.
                    let is_shed = line_is(waiter, Line::is_overloaded) || is_lost(waiter);
                    let shed = || (waiter.ticket, self.scheduler.shed(waiter.ticket));
                    self.steps.extend(is_shed.then(shed));
                }
                None if self.has_gap() => self.fill_gap(waiter, is_lost(waiter)),
                None => {}
            }
        }
        waiters.len()
    }

    fn wake_for(&mut self, choice: &Choice) {
        self.next_in = self.next_in.min(choice.quote.start - self.pool.lead() / 2.0);
    }

    fn has_gap(&self) -> bool {
        self.lanes.iter().any(Lane::is_open)
    }

    /// A request that has yielded takes only what its own turn leaves: its cheapest backend when
    /// that is free or, once it has nothing to lose, an idle one or any fair one that a later turn
    /// would take. Later turns may not have the backend that it waits for.
    fn fill_gap(&mut self, waiter: &Waiter, is_lost: bool) {
        let Some(pick) = place(self.pool, &self.lanes, waiter) else { return };
        let soon_enough = pick.choice.quote.ttft + self.pool.patience();
        let pick = pick.or_at_once(self.pool, |it| {
            let is_fair = self.is_contested && it.quote.ttft <= soon_enough;
            is_lost && (is_fair || self.lanes[it.candidate.replica].is_idle())
        });
        if pick.choice.quote.starts_now || self.is_contested {
            let reason =
                if pick.reason == Reason::Recheck { pick.reason } else { Reason::Leftover };
            self.book(waiter.ticket, Pick { reason, ..pick });
        }
    }

    fn book(&mut self, ticket: Ticket, pick: Pick) {
        self.lanes[pick.choice.candidate.replica].book(&pick.choice.candidate, &pick.choice.quote);
        if pick.choice.quote.starts_now {
            self.steps.push((ticket, Step::Start { pick, on_credit: false }));
        } else {
            self.wake_for(&pick.choice);
        }
    }
}
