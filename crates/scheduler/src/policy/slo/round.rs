//! One round of planning a pool's queue.
//!
//! Only the requests whose planned place is free now are started. The rest are planned afresh in the
//! next round, so they take whichever backend really frees up first.

use tailwise_core::Moment;

use super::backend_plan::{BackendPlan, backend_plans};
use super::backfill::Place;
use super::plan::{is_too_risky, lay_out, place};
use super::turn::{Turn, TurnKind, turns};
use super::waiter::Waiter;
use super::{backfill, overload, select};
use crate::decision::{Reason, Refusal};
use crate::id::{TenantId, Ticket};
use crate::model::duration;
use crate::policy::{Choice, PoolView, Selection, Step};
use crate::queue::TenantQueue;

/// What a round has decided.
pub(crate) struct Outcome {
    pub steps: Vec<(Ticket, Step)>,
    /// The deferred requests that their tenants' reserved shares are now being spent on.
    pub favoured: Vec<(TenantId, Ticket)>,
    /// When to plan again if requests still wait, and nothing else happens.
    pub replan_at: Moment,
}

pub(crate) fn plan_round(view: PoolView<'_>) -> Outcome {
    let mut round = Round::new(view);
    if round.is_worth_planning() {
        let mut turns = turns(view, round.random()).peekable();
        while let Some(turn) = turns.next() {
            round.plan_turn(&turn, turns.peek().is_some());
            if !round.has_open_backend() {
                break;
            }
        }
    }
    round.finish()
}

struct Round<'a> {
    view: PoolView<'a>,
    /// One for each of the pool's deployments.
    plans: Vec<BackendPlan<'a>>,
    /// For each deployment, whether it is a candidate for any request that has been planned.
    wanted: Vec<bool>,
    /// A tenant may have two turns, and none of its requests is planned in both.
    planned: Vec<Ticket>,
    /// Of the turn under way.
    kind: TurnKind,
    /// Another turn follows the one under way.
    is_contested: bool,
    steps: Vec<(Ticket, Step)>,
    favoured: Vec<(TenantId, Ticket)>,
    /// Seconds until there may be something more to do.
    replan_in: f64,
}

impl<'a> Round<'a> {
    fn new(view: PoolView<'a>) -> Self {
        /// A waiting request is looked at this often in a TTFT target, since streams earn slack
        /// without any event. It then loses at most 2% of its time to the wait for a round.
        const ROUNDS_PER_TARGET: f64 = 50.0;
        Self {
            view,
            plans: backend_plans(view),
            wanted: vec![false; view.pool.deployments.len()],
            planned: Vec::new(),
            kind: TurnKind::Own,
            is_contested: false,
            steps: Vec::new(),
            favoured: Vec::new(),
            replan_in: view.pool.time_scale() / ROUNDS_PER_TARGET,
        }
    }

    /// A hash of the time, so it differs from round to round but not between runs of a simulation.
    fn random(&self) -> u64 {
        /// Fibonacci hashing: 2^64 over the golden ratio. The product's low bits are poorly mixed.
        const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
        const LOW_BITS: u32 = 16;
        (self.view.now.since(Moment::ORIGIN).as_nanos() as u64).wrapping_mul(MULTIPLIER) >> LOW_BITS
    }

    /// False if nothing could start or be refused. The next round is then put off until something
    /// could start.
    fn is_worth_planning(&mut self) -> bool {
        let opens_in = self.plans.iter().map(BackendPlan::opens_in).fold(f64::INFINITY, f64::min);
        let may_refuse =
            self.view.queue.has_rejecting() || self.plans.iter().any(|plan| !plan.is_healthy);
        if opens_in > 0.0 && !may_refuse {
            self.replan_in = opens_in.min(self.view.pool.time_scale());
        }
        opens_in == 0.0 || may_refuse
    }

    fn has_open_backend(&self) -> bool {
        self.plans.iter().any(BackendPlan::is_open)
    }

    /// Plans the promoted and urgent requests, and gives what room is left to the deferred ones.
    fn plan_turn(&mut self, turn: &Turn, is_contested: bool) {
        /// A deadline is near once the time left to start in is under this share of the TTFT target.
        /// It is high, since a request that is late to be planned has few backends left.
        const NEAR: f64 = 0.8;

        (self.kind, self.is_contested) = (turn.kind, is_contested);
        let PoolView { now, pool, queue, .. } = self.view;
        let promoted = overload::promoted(self.view, turn, &mut self.favoured);
        let most = turn.max_requests(pool);
        let queues = || turn.tenants.iter().filter_map(|tenant| queue.tenant(*tenant));
        let mut urgent: Vec<_> = queues().flat_map(|own| own.urgent().iter().take(most)).collect();
        urgent.sort();
        let near = now + duration(pool.time_scale() * NEAR);
        urgent.retain(|(latest_start, _)| match turn.kind {
            TurnKind::BatchShare => promoted.is_empty(),
            TurnKind::NearDeadline => *latest_start < near,
            TurnKind::Own => true,
        });
        let planned =
            self.plan_urgent(&promoted, urgent.iter().map(|(_, ticket)| *ticket).take(most));

        let Some(own) = queues().next() else { return };
        match turn.kind {
            TurnKind::BatchShare if planned == 0 && own.deferred().is_empty() => {
                self.plan_backlog(own, most)
            }
            TurnKind::BatchShare if planned == 0 => self.plan_deferred(own, &promoted, most),
            TurnKind::BatchShare | TurnKind::NearDeadline => {}
            TurnKind::Own => {
                self.plan_deferred(own, &promoted, most);
                self.fill_unwanted_backends(own, most);
                self.plan_backlog(own, most);
            }
        }
    }

    /// The `promoted` requests go first, then the `urgent` ones by their deadlines. Returns how many
    /// were laid out.
    fn plan_urgent(&mut self, promoted: &[Ticket], urgent: impl Iterator<Item = Ticket>) -> usize {
        let view = self.view;
        let mut waiters: Vec<_> = promoted
            .iter()
            .filter_map(|ticket| self.take_up(*ticket))
            .map(|waiter| waiter.due_in(view.pool.time_scale()))
            .collect();
        let promoted = waiters.len();
        waiters.extend(urgent.filter_map(|ticket| self.take_up(ticket)));
        waiters[promoted..]
            .sort_by(|one, other| one.demand.ttft_left.total_cmp(&other.demand.ttft_left));
        let longest =
            overload::longest_on_credit(view, &waiters[promoted..]).map(|nth| promoted + nth);
        for (nth, waiter) in waiters.iter_mut().enumerate() {
            waiter.is_protected |= longest == Some(nth) || !view.tuning().yielding;
        }

        let unbooked = self.plans.clone();
        let selections = lay_out(view, &mut self.plans, &waiters);
        for (nth, (waiter, selection)) in waiters.iter().zip(selections).enumerate() {
            let is_promoted = nth < promoted;
            // A request that may not be made to yield keeps its place in the plan. Under `reject`
            // it is still not started if it would be late, and neither is one that can spill.
            let may_start = |selection: &Selection| {
                !(waiter.rejects || waiter.spill_price.is_some())
                    || is_promoted
                    || !is_too_risky(selection, 0.0, waiter)
            };
            match selection.filter(may_start) {
                Some(selection) => self.start_or_wait(
                    waiter.ticket,
                    selection,
                    is_promoted || longest == Some(nth),
                ),
                None => self.handle_yield(waiter, &unbooked),
            }
        }
        waiters.len()
    }

    /// A request has no place in this round's plan. `unbooked` are the plans from before its turn.
    fn handle_yield(&mut self, waiter: &Waiter, unbooked: &[BackendPlan<'_>]) {
        /// A request that is this likely to be late, even if it went first, has nothing to wait for.
        const HOPELESS_RISK: f64 = 0.9;
        let is_hopeless = || {
            waiter.choices(unbooked).iter().all(|choice| choice.estimate.late_risk > HOPELESS_RISK)
        };

        if waiter.spill_price.is_some() {
            // Batch work is about to make way for it, if that is what keeps it waiting.
            if !backfill::would_make_way(self.view, waiter) {
                self.steps.push((waiter.ticket, Step::Refuse(Refusal::Spill)));
            }
        // An idle fleet sheds nothing. It would learn nothing from that, and so would shed for ever.
        } else if waiter.rejects && !self.plans.iter().all(BackendPlan::is_idle) {
            // In a short burst, the request keeps what chance it has until its latest start.
            let own = self.view.queue.tenant(waiter.tenant);
            if (own.is_some_and(TenantQueue::is_overloaded) || is_hopeless())
                && !backfill::would_make_way(self.view, waiter)
            {
                self.steps.push((waiter.ticket, overload::shed(self.view, waiter.tenant)));
            }
        } else if self.has_open_backend() {
            self.place_in_leftover_room(waiter, is_hopeless());
        }
    }

    fn plan_deferred(&mut self, own: &TenantQueue, promoted: &[Ticket], most: usize) {
        for ticket in own.deferred().iter().filter(|ticket| !promoted.contains(ticket)).take(most) {
            let Some(waiter) = self.take_up(*ticket) else { continue };
            if !self.has_open_backend() {
                break;
            }
            self.place_in_leftover_room(&waiter.due_in(f64::INFINITY), true);
        }
    }

    /// The first request that has to wait books its backend, or smaller ones would always pass it.
    fn plan_backlog(&mut self, own: &TenantQueue, most: usize) {
        /// After so many that cannot start, those behind them seldom could.
        const MAX_PASSED: usize = 4;

        if self.kind != TurnKind::BatchShare && backfill::must_pause(self.view) {
            return;
        }
        let mut passed = 0;
        for ticket in own.backlog.in_order().take(most) {
            if passed == MAX_PASSED || !self.has_open_backend() {
                break;
            }
            let Some(waiter) = self.take_up(ticket) else { continue };
            let Some(Place::On(selection)) = backfill::place(self.view, &self.plans, &waiter)
            else {
                continue;
            };
            let must_wait = !selection.choice.estimate.starts_now;
            if !must_wait || passed == 0 {
                self.book(ticket, selection);
            }
            passed += usize::from(must_wait);
        }
    }

    /// Places a request that has yielded. It starts on its cheapest backend if that is free now. If
    /// its deadline has passed (`is_hopeless`), it also accepts another backend that is idle, or one
    /// that is nearly as quick and would otherwise go to a request behind it. If it cannot start, it
    /// books the backend that it waits for, so that requests behind it do not take that.
    fn place_in_leftover_room(&mut self, waiter: &Waiter, is_hopeless: bool) {
        let Some(selection) = place(self.view, &self.plans, waiter) else { return };
        let max_ttft = selection.choice.estimate.ttft + self.view.pool.time_scale();
        let selection = select::or_at_once(self.view, selection, |choice| {
            let is_worth_taking = self.is_contested && choice.estimate.ttft <= max_ttft;
            is_hopeless && (is_worth_taking || self.plans[choice.candidate.deployment].is_idle())
        });
        if selection.choice.estimate.starts_now || self.is_contested {
            let reason = if selection.reason == Reason::Recheck {
                Reason::Recheck
            } else {
                Reason::Leftover
            };
            self.book(waiter.ticket, Selection { reason, ..selection });
        }
    }

    /// A backend may have room that none of the planned requests can use, as when they all need a
    /// longer context. That room is offered to requests beyond the plan: the least urgent ones, and
    /// a stretch of the deferred ones that differs each round.
    fn fill_unwanted_backends(&mut self, own: &TenantQueue, most: usize) {
        let is_spare = |(plan, is_wanted): (&BackendPlan<'_>, &bool)| {
            plan.is_open() && plan.is_healthy && !is_wanted
        };
        if own.len() <= most || !self.plans.iter().zip(&self.wanted).any(is_spare) {
            return;
        }
        let wanted = self.wanted.clone();
        let urgent = own.urgent().iter().rev().map(|(_, ticket)| (*ticket, false)).take(most);
        let deferred =
            own.deferred_from_random(self.random()).map(|ticket| (ticket, true)).take(most);
        for (ticket, is_deferred) in urgent.chain(deferred) {
            let Some(waiter) = self.take_up(ticket) else { continue };
            let waiter = if is_deferred { waiter.due_in(f64::INFINITY) } else { waiter };
            if let Some(selection) = place(self.view, &self.plans, &waiter)
                && selection.choice.estimate.starts_now
                && !wanted[selection.choice.candidate.deployment]
                && !is_too_risky(&selection, 0.0, &waiter)
            {
                self.book(ticket, selection);
            }
        }
        self.wanted = wanted;
    }

    /// Prepares a request for planning. `None` if it has already been planned in this round, or is
    /// now refused, as when its last backend has gone.
    fn take_up(&mut self, ticket: Ticket) -> Option<Waiter> {
        if self.planned.contains(&ticket) {
            return None;
        }
        self.planned.push(ticket);
        let mut waiter =
            match self.view.job(ticket).and_then(|job| Waiter::new(self.view, ticket, job)) {
                Ok(waiter) => waiter,
                Err(refusal) => {
                    self.steps.push((ticket, Step::Refuse(refusal)));
                    return None;
                }
            };
        waiter.find_unavoidable_risk(&self.plans);
        // Batch requests usually leave some capacity free for interactive ones. In the turn that is
        // reserved for them they may use it, or under load they would never find room.
        waiter.demand.is_deprioritized &= self.kind != TurnKind::BatchShare;
        for candidate in &waiter.candidates {
            self.wanted[candidate.deployment] = true;
        }
        Some(waiter)
    }

    fn book(&mut self, ticket: Ticket, selection: Selection) {
        let Choice { candidate, estimate } = &selection.choice;
        self.plans[candidate.deployment].book(candidate, estimate);
        self.start_or_wait(ticket, selection, false);
    }

    /// Starts a request that has been booked, or asks for a round when it could start.
    fn start_or_wait(&mut self, ticket: Ticket, selection: Selection, on_credit: bool) {
        let estimate = &selection.choice.estimate;
        if estimate.starts_now {
            self.steps.push((ticket, overload::start(self.view, selection, on_credit)));
        } else {
            self.replan_in = self.replan_in.min(estimate.start - self.timer_slack());
        }
    }

    /// A round is due this many seconds before a planned start: halfway into the time in which the
    /// request may be sent. Rounds that start nothing are at least as far apart.
    fn timer_slack(&self) -> f64 {
        self.view.pool.negligible_wait() / 2.0
    }

    fn finish(self) -> Outcome {
        // A request that leaves the queue makes room in the plan for those behind it.
        let replan_in =
            if self.steps.is_empty() { self.replan_in.max(self.timer_slack()) } else { 0.0 };
        Outcome {
            steps: self.steps,
            favoured: self.favoured,
            replan_at: self.view.now + duration(replan_in),
        }
    }
}
