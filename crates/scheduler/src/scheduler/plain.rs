//! The policies other than `slo`: each tenant's requests in order, wherever there is a slot.

use std::collections::BTreeSet;

use tailwise_core::{Moment, Policy};

use super::Scheduler;
use crate::candidate::{Candidate, spread};
use crate::parallelism::Room;
use crate::plan::{Pick, quotes};
use crate::pool::Pool;
use crate::queue::Queue;
use crate::{PoolId, Reason, Ticket};

/// How many requests that cannot start are looked past for one that can.
const MAX_PASSED_OVER: usize = 64;

impl Scheduler {
    /// Every request already in the queue is blocked, so one that can start overtakes nobody.
    pub(super) fn admit_in_turn(&mut self, now: Moment, pool: PoolId, ticket: Ticket) {
        if !self.try_start(now, pool, ticket) {
            self.enqueue(now, ticket, None);
        }
    }

    pub(super) fn start_in_turn(&mut self, now: Moment, pool: PoolId) {
        let mut passed_over = BTreeSet::new();
        while let Some(ticket) = next_in_turn(&self.pools[pool.0].queue, &passed_over) {
            if !self.try_start(now, pool, ticket) {
                passed_over.insert(ticket);
                if passed_over.len() == MAX_PASSED_OVER || !self.has_room(now, &self.pools[pool.0])
                {
                    break;
                }
            }
        }
    }

    fn has_room(&self, now: Moment, pool: &Pool) -> bool {
        let usable = pool
            .replicas
            .iter()
            .filter(|it| !it.withdrawn && !pool.queue.saved.contains(&it.backend));
        let mut backends = usable.map(|it| &self.backends[it.backend.0]);
        backends.any(|backend| backend.may_be_tried() && backend.room(now) != Room::Full)
    }

    /// False if the request has to wait; otherwise it has been placed or refused.
    pub(super) fn try_start(&mut self, now: Moment, id: PoolId, ticket: Ticket) -> bool {
        let mut waiter = match self.waiter(now, ticket) {
            Ok(waiter) => waiter,
            Err(refusal) => {
                self.refuse(ticket, refusal);
                return true;
            }
        };
        let pool = &self.pools[id.0];
        let backend_of = |it: &Candidate| pool.replicas[it.replica].backend;
        let room = |it: &Candidate| self.backends[backend_of(it).0].room(now);
        let mut short_of_kv = Vec::new();
        waiter.candidates.retain(|it| {
            let is_open = room(it) != Room::Full && !pool.queue.saved.contains(&backend_of(it));
            let fits = it.reserved_kv <= self.backends[backend_of(it).0].kv_left();
            short_of_kv.extend((is_open && !fits).then(|| backend_of(it)));
            is_open && fits
        });
        let rank = |it: &Candidate| (room(it), pool.replicas[it.replica].offer.unloaded);
        let best = waiter.candidates.iter().map(rank).min();
        waiter.candidates.retain(|it| Some(rank(it)) == best);
        let is_opaque = self.flights.get(&ticket).is_some_and(|it| it.request.endpoint.is_opaque());
        let policy = if is_opaque { Policy::LeastRequests } else { pool.rules.policy };
        let Some(&candidate) = pick(pool, policy, &waiter.candidates) else {
            self.pools[id.0].queue.saved.extend(short_of_kv);
            return false;
        };
        let among = quotes(&self.lanes(now, pool), &waiter);
        let Some(&choice) = among.iter().find(|it| it.candidate.replica == candidate.replica)
        else {
            return false;
        };
        self.start(now, ticket, Pick { choice, reason: Reason::Policy, among });
        true
    }
}

fn next_in_turn(queue: &Queue, passed_over: &BTreeSet<Ticket>) -> Option<Ticket> {
    let lines =
        queue.owed_a_turn().into_iter().chain(queue.in_order()).filter_map(|it| queue.line(it));
    lines.flat_map(|line| &line.in_turn).find(|ticket| !passed_over.contains(ticket)).copied()
}

fn pick<'a>(pool: &Pool, policy: Policy, candidates: &'a [Candidate]) -> Option<&'a Candidate> {
    let last_used = |candidate: &Candidate| pool.replicas[candidate.replica].last_used;
    match policy {
        Policy::RoundRobin => candidates.iter().min_by_key(|it| last_used(it)),
        Policy::LeastRequests => candidates.iter().min_by_key(|it| (it.load, last_used(it))),
        Policy::Prefix | Policy::Slo => {
            let home = candidates.iter().find(|it| it.home_bonus > 0.0);
            home.or_else(|| spread(pool, candidates.iter(), |it| it))
        }
    }
}
