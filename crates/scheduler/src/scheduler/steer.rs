//! The `slo` policy's queue: when it is planned, and what becomes of those who yield.

use std::time::Duration;

use tailwise_core::Moment;

use super::dispatch::seconds;
use super::round::{Round, Step};
use super::{Flight, Scheduler, State};
use crate::plan::lay_out;
use crate::pool::Pool;
use crate::queue::Line;
use crate::turn::{Kind, Turn, turns, window};
use crate::{PoolId, Refusal, TenantId, Ticket};

/// A deferred request goes first after this many TTFT targets, or half of the queue's limit.
const DEFERRAL_TARGETS: f64 = 10.0;

impl Scheduler {
    pub(super) fn admit_by_deadline(&mut self, now: Moment, id: PoolId, ticket: Ticket) {
        if let Some(pick) = self.shortlisted(now, ticket) {
            return self.take(now, id, ticket, Step::Start { pick, on_credit: false });
        }
        let mut waiter = match self.waiter(now, ticket) {
            Ok(waiter) => waiter,
            Err(refusal) => return self.refuse(ticket, refusal),
        };
        let pool = &self.pools[id.0];
        let mut lanes = self.lanes(now, pool);
        waiter.weigh_promise(&lanes);
        let spare = waiter.demand.ttft_left - waiter.soonest_when_idle(&lanes);
        if pool.queue.len() == 0
            && spare > 0.0
            && let Some(Some(pick)) = lay_out(pool, &mut lanes, &[waiter]).pop()
            && pick.choice.quote.starts_now
        {
            return self.take(now, id, ticket, Step::Start { pick, on_credit: false });
        }
        // One that even an idle fleet would serve late has no deadline to lose, and is never shed.
        self.enqueue(now, ticket, (spare > 0.0).then(|| now + seconds(spare)));
        self.pump(now, id);
    }

    pub(super) fn steer(&mut self, now: Moment, id: PoolId) {
        while let Some((_, ticket)) =
            self.pools[id.0].queue.most_urgent().filter(|(latest, _)| *latest < now)
        {
            self.give_way(now, id, ticket);
        }
        let pool = &self.pools[id.0];
        let mut round = Round::new(self, now, pool);
        let mut favoured = Vec::new();
        if round.is_worth_planning() {
            let mut turns = turns(pool, round.dice()).peekable();
            while let Some(turn) = turns.next() {
                let promoted = self.promoted(now, id, &turn, &mut favoured);
                if !round.plan(&turn, &promoted, turns.peek().is_some()) {
                    break;
                }
            }
        }
        let (steps, wake_in) = round.finish();
        for (tenant, ticket) in favoured {
            if let Some(line) = self.pools[id.0].queue.line_mut(tenant) {
                line.favoured = Some(ticket);
            }
        }
        for (ticket, step) in steps {
            self.take(now, id, ticket, step);
        }
        let queue = &mut self.pools[id.0].queue;
        queue.wake_at = (queue.len() > 0).then(|| now + seconds(wake_in));
    }

    /// The deferred requests that have waited long enough to go first. When a tenant's could not
    /// all be served anyway, that would only make every request late, so they get the reserved
    /// share instead: newest first as the oldest are about to expire, and noted in `favoured`.
    fn promoted(
        &self,
        now: Moment,
        id: PoolId,
        turn: &Turn,
        favoured: &mut Vec<(TenantId, Ticket)>,
    ) -> Vec<Ticket> {
        let (pool, limit) = (&self.pools[id.0], self.settings.queue_timeout);
        let has_aged = |ticket: &&Ticket| self.has_aged(now, **ticket);
        let is_hopeless = |line: &Line| {
            line.last_timeout.is_some_and(|at| now.since(at) < limit)
                || self.time_to_clear(pool, line) > self.grace(pool) / 2
        };
        let mut promoted = Vec::new();
        for &tenant in &turn.tenants {
            let Some(line) = pool.queue.line(tenant) else { continue };
            let mut aged = line.in_turn.iter().take(window(pool)).filter(has_aged).peekable();
            if aged.peek().is_some() && is_hopeless(line) {
                let still_waiting = line.favoured.filter(|ticket| line.in_turn.contains(ticket));
                let ticket =
                    still_waiting.or(line.in_turn.last().copied().filter(|_| line.owes_a_turn()));
                favoured.extend(ticket.map(|ticket| (tenant, ticket)));
                promoted.extend(ticket);
            } else {
                promoted.extend(aged);
            }
        }
        promoted.truncate(if turn.kind == Kind::Single { 1 } else { window(pool) });
        promoted
    }

    pub(super) fn has_aged(&self, now: Moment, ticket: Ticket) -> bool {
        let Some(Flight { request, state: State::Queued { until, place }, .. }) =
            self.flights.get(&ticket)
        else {
            return false;
        };
        place.latest_start.is_none() && until.since(now) <= self.grace(&self.pools[request.pool.0])
    }

    /// How long a request may still wait once it has aged.
    fn grace(&self, pool: &Pool) -> Duration {
        let limit = self.settings.queue_timeout;
        limit - seconds(pool.patience() * DEFERRAL_TARGETS).min(limit / 2)
    }

    /// It can no longer meet its deadline.
    fn give_way(&mut self, now: Moment, id: PoolId, ticket: Ticket) {
        if self.flights.get(&ticket).is_some_and(|flight| flight.request.rejects()) {
            self.take(now, id, ticket, self.shed(ticket));
        } else {
            self.line_mut(ticket).into_iter().for_each(Line::note_yield);
            self.enqueue(now, ticket, None);
        }
    }

    pub(super) fn shed(&self, ticket: Ticket) -> Step {
        Step::Refuse(Refusal::Shed { retry_after: self.retry_after(ticket) })
    }

    fn take(&mut self, now: Moment, id: PoolId, ticket: Ticket, step: Step) {
        let most_credit = 10.0 * self.pools[id.0].mean.prompt_tokens;
        let Some(line) = self.line_mut(ticket) else { return };
        match step {
            Step::Start { pick, on_credit } => {
                line.note_start(pick.choice.candidate.uncached(), on_credit, most_credit);
                self.start(now, ticket, pick);
            }
            Step::Refuse(refusal) => {
                if matches!(refusal, Refusal::Shed { .. }) {
                    line.note_yield();
                }
                self.refuse(ticket, refusal);
            }
        }
    }
}
