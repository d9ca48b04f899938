//! Moving requests into and out of the queue, and onto a backend.

use std::time::Duration;

use tailwise_core::{Endpoint, Moment, Policy, Prediction};

use super::{Scheduler, State};
use crate::candidate::candidates;
use crate::eligibility::{eligible, most_context};
use crate::lane::{Demand, Lane};
use crate::ledger::{Run, Seen};
use crate::plan::{Choice, DISPATCHES_BEFORE_RECHECK, Pick, Waiter};
use crate::pool::Pool;
use crate::{BackendId, Considered, Context, Placement, PoolId, Refusal, Request, Ticket};

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Streams are kept a little inside their TPOT target, for the stalls that are not foreseen.
const PACE_MARGIN: f64 = 0.95;
/// How many backends an explanation lists.
const MAX_CONSIDERED: usize = 16;

impl Scheduler {
    pub(super) fn admit(&mut self, now: Moment, ticket: Ticket) {
        let Some(pool) = self.flights.get(&ticket).map(|flight| flight.request.pool) else {
            return;
        };
        match self.pools[pool.0].rules.policy {
            Policy::Slo => self.admit_by_deadline(now, pool, ticket),
            _ => self.admit_in_turn(now, pool, ticket),
        }
        let is_queued =
            self.flights.get(&ticket).is_some_and(|it| matches!(it.state, State::Queued { .. }));
        if is_queued && self.expiries.len() > self.settings.max_queue {
            self.refuse(ticket, Refusal::QueueFull { retry_after: self.retry_after(ticket) });
        }
    }

    /// Queues it, or moves it within the queue, where it keeps its time limit.
    pub(super) fn enqueue(&mut self, now: Moment, ticket: Ticket, latest_start: Option<Moment>) {
        let until = self.dequeue(ticket).unwrap_or(now + self.settings.queue_timeout);
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        flight.state = State::Queued { until, latest_start };
        self.expiries.insert((until, ticket));
        let queue = &mut self.pools[flight.request.pool.0].queue;
        match latest_start {
            Some(latest) => queue.urgent.insert((latest, ticket)),
            None => queue.in_turn.insert(ticket),
        };
    }

    /// Returns when it would have given up, if it was queued.
    pub(super) fn dequeue(&mut self, ticket: Ticket) -> Option<Moment> {
        let flight = self.flights.get_mut(&ticket)?;
        let State::Queued { until, latest_start } = flight.state else { return None };
        flight.state = State::Idle;
        self.expiries.remove(&(until, ticket));
        let queue = &mut self.pools[flight.request.pool.0].queue;
        match latest_start {
            Some(latest) => queue.urgent.remove(&(latest, ticket)),
            None => queue.in_turn.remove(&ticket),
        };
        Some(until)
    }

    pub(super) fn refuse(&mut self, ticket: Ticket, refusal: Refusal) {
        self.dequeue(ticket);
        self.decisions.push_back((ticket, Err(refusal)));
    }

    /// Offers a backend's room to its pools, the one that has waited longest first.
    pub(super) fn pump_backend(&mut self, now: Moment, backend: BackendId) {
        let oldest = |pool: &PoolId| Some((self.pools[pool.0].queue.oldest()?, pool.0));
        let mut waiting: Vec<_> =
            self.backends[backend.0].pools.iter().filter_map(oldest).collect();
        waiting.sort_unstable();
        for (_, pool) in waiting {
            self.pump(now, PoolId(pool));
        }
    }

    pub(super) fn pump(&mut self, now: Moment, pool: PoolId) {
        let queue = &mut self.pools[pool.0].queue;
        queue.saved.clear();
        queue.wake_at = None;
        match self.pools[pool.0].rules.policy {
            _ if self.pools[pool.0].queue.len() == 0 => {}
            Policy::Slo => self.steer(now, pool),
            _ => self.start_in_turn(now, pool),
        }
    }

    /// About how long the queue will take to clear.
    pub(super) fn retry_after(&self, ticket: Ticket) -> Duration {
        let Some(flight) = self.flights.get(&ticket) else { return Duration::ZERO };
        self.time_to_clear(&self.pools[flight.request.pool.0]).min(LONGEST_RETRY_AFTER)
    }

    pub(super) fn time_to_clear(&self, pool: &Pool) -> Duration {
        let running: u32 =
            pool.replicas.iter().map(|it| self.backends[it.backend.0].in_flight()).sum();
        pool.service_time.saturating_mul(pool.queue.len() as u32 + 1) / running.max(1)
    }

    pub(super) fn lanes<'a>(&self, now: Moment, pool: &'a Pool) -> Vec<Lane<'a>> {
        let mut best_speed = None;
        let lane = |(index, replica): (usize, &'a crate::replica::Replica)| {
            let speed = match replica.speed.is_measured() {
                true => &replica.speed,
                false => {
                    best_speed.get_or_insert_with(|| pool.best_speed()).unwrap_or(&replica.speed)
                }
            };
            Lane::new(
                now,
                pool,
                index,
                &self.backends[replica.backend.0],
                speed,
                self.settings.terms,
            )
        };
        pool.replicas.iter().enumerate().map(lane).collect()
    }

    pub(super) fn waiter(&self, now: Moment, ticket: Ticket) -> Result<Waiter, Refusal> {
        let flight = self.flights.get(&ticket).ok_or(Refusal::NoBackend)?;
        let (request, pool) = (&flight.request, &self.pools[flight.request.pool.0]);
        let eligible = eligible(now, pool, &self.backends, request, &flight.tried)?;
        let candidates = candidates(now, pool, &self.backends, request, &eligible);
        let demand =
            demand(now, pool, request, eligible.first().map_or(0, |first| first.count.tokens));
        Ok(Waiter { ticket, demand, candidates, protected: false })
    }

    pub(super) fn start(&mut self, now: Moment, ticket: Ticket, pick: Pick) {
        self.dequeue(ticket);
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        let (request, pool) = (&flight.request, &mut self.pools[flight.request.pool.0]);
        let (Choice { candidate: chosen, quote }, reason) = (pick.choice, pick.reason);
        let considered = considered(pool, pick);
        let (memory, tpot) = (pool.memory(), pool.tpot());
        let is_stale =
            pool.dispatches - pool.replicas[chosen.replica].last_used >= DISPATCHES_BEFORE_RECHECK;
        pool.dispatched(request, &chosen);
        let replica = &mut pool.replicas[chosen.replica];
        let backend = &mut self.backends[replica.backend.0];
        let has_slot = backend.parallelism.slots().is_none_or(|slots| backend.load(now) < slots);
        let run = Run {
            pool: request.pool,
            replica: chosen.replica,
            started: now,
            prompt_tokens: chosen.count.tokens,
            overlap: chosen.overlap,
            reserved_kv: chosen.reserved_kv,
            occupancy: quote.occupancy,
            expected: quote.ttft,
            unhindered: has_slot && !replica.offer.unloaded,
            streams: request.streams,
            progress: request.progress.clone(),
            pace: tpot
                .filter(|_| is_paced(request))
                .map(|target| target * PACE_MARGIN * replica.speed.tokens_per_chunk),
            seen: Seen::default(),
        };
        backend.start(now, ticket, run);
        flight.state = State::Running(replica.backend);
        if replica.speed.is_measured() {
            replica.usage.add(now, memory, quote.prefill, quote.work);
        }
        if is_stale {
            replica.speed.doubt();
        }
        if request.endpoint != Endpoint::Embeddings {
            let bounds = replica.bounds(backend, self.settings.max_prefix_blocks);
            replica.belief.pin(&request.prompt.blocks, chosen.count.tokens, bounds);
        }
        let is_presumed = matches!(replica.offer.context, Context::Presumed(_));
        let placement = Placement {
            backend: replica.backend,
            model: replica.offer.model.clone(),
            prediction: Prediction {
                prompt_tokens: chosen.count.tokens,
                cached_tokens: chosen.overlap.tokens,
                ttft: seconds(quote.ttft),
            },
            concurrency: backend.in_flight(),
            unverified_need: is_presumed.then(|| most_context(request, chosen.count)),
            reason,
            considered,
        };
        self.decisions.push_back((ticket, Ok(placement)));
    }
}

/// The chosen backend, then the cheapest others.
fn considered(pool: &Pool, Pick { choice, mut among, .. }: Pick) -> Vec<Considered> {
    among.retain(|other| other.candidate.replica != choice.candidate.replica);
    let by_cost = |a: &Choice, b: &Choice| a.quote.cost.total_cmp(&b.quote.cost);
    if among.len() >= MAX_CONSIDERED {
        among.select_nth_unstable_by(MAX_CONSIDERED - 1, by_cost);
        among.truncate(MAX_CONSIDERED - 1);
    }
    among.sort_unstable_by(by_cost);
    let entry = |Choice { candidate, quote }| Considered {
        backend: pool.replicas[candidate.replica].backend,
        cached_tokens: candidate.overlap.tokens,
        quote,
    };
    [choice].into_iter().chain(among).map(entry).collect()
}

/// Zero for a negative number, and at most a day.
pub(super) fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(86_400.0)).unwrap_or_default()
}

fn is_paced(request: &Request) -> bool {
    request.streams && request.has_one_reply()
}

fn demand(now: Moment, pool: &Pool, request: &Request, prompt_tokens: u32) -> Demand {
    let slo = &pool.rules.slo;
    let left = |target: Option<Duration>| {
        target.map_or(f64::INFINITY, |it| (request.arrived + it).seconds_after(now))
    };
    let output_tokens = match request.endpoint {
        Endpoint::Embeddings => 0.0,
        _ => request
            .max_output
            .map_or(pool.lengths.mean, |limit| pool.lengths.mean.min(limit.into())),
    };
    Demand {
        ttft_left: left(slo.ttft_target(prompt_tokens)).min(left(slo.e2e)),
        e2e_left: left(slo.e2e),
        output_tokens,
        paced: is_paced(request),
    }
}
