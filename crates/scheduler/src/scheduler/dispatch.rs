//! Starting requests, and holding those that cannot start.

use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use tailwise_core::{Endpoint, Moment, Prediction};

use super::{Scheduler, State};
use crate::backend::Run;
use crate::eligibility::{eligible, most_context};
use crate::parallelism::Room;
use crate::policy::{self, Candidate};
use crate::{BackendId, Context, Health, Placement, PoolId, Refusal, Ticket};

/// How many requests that cannot start are looked past for one that can.
const MAX_PASSED_OVER: usize = 256;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

impl Scheduler {
    /// Every request already in the queue is blocked, so one that can start overtakes nobody.
    pub(super) fn admit(&mut self, now: Moment, ticket: Ticket) {
        if self.try_start(now, ticket) {
            return;
        }
        if self.expiries.len() >= self.settings.max_queue {
            let retry_after = self.retry_after(ticket);
            self.decisions.push_back((ticket, Err(Refusal::QueueFull { retry_after })));
        } else if let Some(flight) = self.flights.get_mut(&ticket) {
            let until = now + self.settings.queue_timeout;
            flight.state = State::Queued { until };
            self.expiries.insert((until, ticket));
            self.pools[flight.request.pool.0].queue.insert(ticket);
        }
    }

    pub(super) fn dequeue(&mut self, ticket: Ticket) {
        if let Some(flight) = self.flights.get_mut(&ticket)
            && let State::Queued { until } = flight.state
        {
            flight.state = State::Idle;
            self.expiries.remove(&(until, ticket));
            self.pools[flight.request.pool.0].queue.remove(&ticket);
        }
    }

    /// Offers a backend's room to its pools, the one that has waited longest first.
    pub(super) fn pump_backend(&mut self, now: Moment, backend: BackendId) {
        let oldest = |pool: &PoolId| Some((*self.pools[pool.0].queue.first()?, pool.0));
        let mut waiting: Vec<_> =
            self.backends[backend.0].pools.iter().filter_map(oldest).collect();
        waiting.sort_unstable();
        for (_, pool) in waiting {
            self.pump(now, PoolId(pool));
        }
    }

    pub(super) fn pump(&mut self, now: Moment, pool: PoolId) {
        self.pools[pool.0].saved.clear();
        let mut after = Unbounded;
        let mut passed_over = 0;
        while let Some(&ticket) = self.pools[pool.0].queue.range((after, Unbounded)).next() {
            after = Excluded(ticket);
            if !self.try_start(now, ticket) {
                passed_over += 1;
                if passed_over == MAX_PASSED_OVER || !self.has_room(now, pool) {
                    break;
                }
            }
        }
    }

    /// About how long the queue will take to clear.
    pub(super) fn retry_after(&self, ticket: Ticket) -> Duration {
        let Some(flight) = self.flights.get(&ticket) else { return Duration::ZERO };
        let pool = &self.pools[flight.request.pool.0];
        let running: u32 =
            pool.replicas.iter().map(|it| self.backends[it.backend.0].in_flight()).sum();
        let rounds = pool.queue.len() as u32 / running.max(1) + 1;
        pool.service_time.saturating_mul(rounds).min(LONGEST_RETRY_AFTER)
    }

    fn has_room(&self, now: Moment, pool: PoolId) -> bool {
        let pool = &self.pools[pool.0];
        pool.replicas.iter().filter(|it| !it.withdrawn && !pool.saved.contains(&it.backend)).any(
            |it| {
                let backend = &self.backends[it.backend.0];
                backend.breaker.health() != Health::Down && backend.room(now) != Room::Full
            },
        )
    }

    /// False if the request has to wait; otherwise it has been placed or refused.
    fn try_start(&mut self, now: Moment, ticket: Ticket) -> bool {
        let decision = match self.select(now, ticket) {
            Ok(Some(candidate)) => self.start(now, ticket, candidate).ok_or(Refusal::NoBackend),
            Ok(None) => return false,
            Err(refusal) => {
                self.dequeue(ticket);
                Err(refusal)
            }
        };
        self.decisions.push_back((ticket, decision));
        true
    }

    fn select(&mut self, now: Moment, ticket: Ticket) -> Result<Option<Candidate>, Refusal> {
        let flight = self.flights.get(&ticket).ok_or(Refusal::NoBackend)?;
        let (request, pool) = (&flight.request, &mut self.pools[flight.request.pool.0]);
        let mut open = eligible(now, pool, &self.backends, request, &flight.tried)?;
        let mut short_of_kv = Vec::new();
        open.retain(|it| {
            let id = pool.replicas[it.replica].backend;
            let backend = &self.backends[id.0];
            if backend.room(now) == Room::Full || pool.saved.contains(&id) {
                return false;
            }
            let fits = backend.has_kv_for(pool.kv_need(request, it.count));
            short_of_kv.extend((!fits).then_some(id));
            fits
        });
        let room = |replica: usize| self.backends[pool.replicas[replica].backend.0].room(now);
        let Some(best_room) = open.iter().map(|it| room(it.replica)).min() else {
            pool.saved.extend(short_of_kv);
            return Ok(None);
        };
        open.retain(|it| room(it.replica) == best_room);
        Ok(policy::choose(
            pool,
            request,
            &policy::assess(now, pool, &self.backends, request, &open),
        ))
    }

    fn start(&mut self, now: Moment, ticket: Ticket, chosen: Candidate) -> Option<Placement> {
        self.dequeue(ticket);
        let flight = self.flights.get_mut(&ticket)?;
        let (request, pool) = (&flight.request, &mut self.pools[flight.request.pool.0]);
        let id = pool.replicas[chosen.replica].backend;
        let backend = &mut self.backends[id.0];
        let has_slot = backend.parallelism.slots().is_none_or(|slots| chosen.load < slots);
        let run = Run {
            replica: chosen.replica,
            started: now,
            prompt_tokens: chosen.count.tokens,
            overlap: chosen.overlap,
            reserved_kv: pool.kv_need(request, chosen.count),
            prefill: pool.replicas[chosen.timed_as].speed.busy_time(chosen.uncached()),
            unhindered: has_slot && chosen.wait <= chosen.ttft / 10,
            neighbours: backend.in_flight(),
            streams: request.streams,
            first_token: None,
            progress: request.progress.clone(),
            sampled: (0, false),
        };
        backend.start(now, ticket, run);
        flight.state = State::Running(id);

        let is_stale = policy::is_stale(pool, chosen.replica);
        pool.dispatched(request, chosen.replica);
        let replica = &mut pool.replicas[chosen.replica];
        if is_stale {
            replica.speed.doubt();
        }
        if request.endpoint != Endpoint::Embeddings {
            let bounds = replica.bounds(backend, self.settings.max_prefix_blocks);
            replica.belief.insert(&request.prompt.blocks, chosen.count.tokens, bounds);
        }
        let is_presumed = matches!(replica.offer.context, Context::Presumed(_));
        Some(Placement {
            backend: id,
            model: replica.offer.model.clone(),
            prediction: Prediction {
                prompt_tokens: chosen.count.tokens,
                cached_tokens: chosen.overlap.tokens,
                ttft: chosen.ttft,
            },
            concurrency: backend.in_flight(),
            unverified_need: is_presumed.then(|| most_context(request, chosen.count)),
        })
    }
}
