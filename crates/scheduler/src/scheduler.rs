//! A request's events, from submit to finish.

mod dispatch;
mod fleet;

use std::collections::{BTreeSet, VecDeque};

use foldhash::fast::FixedState;
use tailwise_core::{Endpoint, Moment};

use crate::backend::{Backend, Run};
use crate::budget::RetryBudget;
use crate::pool::Pool;
use crate::{BackendId, Decision, Ending, Failure, Refusal, Request, Served, Settings, Ticket};

#[derive(Debug)]
pub struct Scheduler {
    settings: Settings,
    backends: Vec<Backend>,
    pools: Vec<Pool>,
    flights: std::collections::HashMap<Ticket, Flight, FixedState>,
    /// Every waiting request, by when it gives up.
    expiries: BTreeSet<(Moment, Ticket)>,
    decisions: VecDeque<(Ticket, Decision)>,
    retry_budget: RetryBudget,
    next_ticket: u64,
}

#[derive(Debug)]
struct Flight {
    request: Request,
    state: State,
    tried: Vec<BackendId>,
    faults: u32,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Holding nothing: between other states, or refused.
    Idle,
    Queued {
        until: Moment,
    },
    Running(BackendId),
}

impl Scheduler {
    /// The backends start down, with no models.
    pub fn new(settings: Settings, backends: usize) -> Self {
        Self {
            settings,
            backends: (0..backends).map(|_| Backend::default()).collect(),
            pools: Vec::new(),
            flights: Default::default(),
            expiries: BTreeSet::new(),
            decisions: VecDeque::new(),
            retry_budget: RetryBudget::default(),
            next_ticket: 0,
        }
    }

    /// Drain this after every call that takes the time.
    pub fn next_decision(&mut self) -> Option<(Ticket, Decision)> {
        self.decisions.pop_front()
    }

    pub fn submit(&mut self, now: Moment, request: Request) -> Ticket {
        let ticket = Ticket(self.next_ticket);
        self.next_ticket += 1;
        self.retry_budget.earn();
        self.flights
            .insert(ticket, Flight { request, state: State::Idle, tried: Vec::new(), faults: 0 });
        self.admit(now, ticket);
        ticket
    }

    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        if let Some(Flight { state: State::Running(backend), .. }) = self.flights.get(&ticket) {
            self.backends[backend.0].first_token(now, ticket);
        }
    }

    /// An attempt failed before its first token. A new decision follows.
    pub fn retry(&mut self, now: Moment, ticket: Ticket, failure: Failure) {
        let Some(backend) = self.release(now, ticket, Ending::Broken(failure)) else { return };
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        flight.tried.push(backend);
        // The other failures cost the fleet no work, and each rules out a backend.
        let took_work = matches!(failure, Failure::Fault | Failure::Busy);
        flight.faults += u32::from(took_work);
        if !took_work || (flight.faults < self.settings.max_attempts && self.retry_budget.spend()) {
            self.admit(now, ticket);
        } else {
            self.decisions.push_back((ticket, Err(Refusal::NoRetry)));
        }
        self.pump_backend(now, backend);
    }

    /// Decides again for a request that was placed and not sent, as the facts have changed.
    pub fn reconsider(&mut self, now: Moment, ticket: Ticket) {
        if let Some(backend) = self.release(now, ticket, Ending::Abandoned) {
            self.admit(now, ticket);
            self.pump_backend(now, backend);
        }
    }

    pub fn finish(&mut self, now: Moment, ticket: Ticket, ending: Ending) {
        let freed = self.release(now, ticket, ending);
        let Some(flight) = self.flights.remove(&ticket) else { return };
        match freed {
            Some(backend) => self.pump_backend(now, backend),
            // It may have been the one that room was saved for.
            None if !self.pools[flight.request.pool.0].saved.is_empty() => {
                self.pump(now, flight.request.pool)
            }
            None => {}
        }
    }

    /// Call every few tens of milliseconds.
    pub fn tick(&mut self, now: Moment) {
        while let Some(&(_, ticket)) = self.expiries.first().filter(|(until, _)| *until <= now) {
            let retry_after = self.retry_after(ticket);
            self.dequeue(ticket);
            self.decisions.push_back((ticket, Err(Refusal::QueueTimeout { retry_after })));
        }
        self.backends.iter_mut().for_each(|backend| backend.sample(now));
        for pool in 0..self.pools.len() {
            self.pump(now, crate::PoolId(pool));
        }
    }

    /// Gives back whatever the request holds, and names the backend if that was a slot.
    fn release(&mut self, now: Moment, ticket: Ticket, ending: Ending) -> Option<BackendId> {
        self.dequeue(ticket);
        let flight = self.flights.get_mut(&ticket)?;
        let State::Running(id) = std::mem::replace(&mut flight.state, State::Idle) else {
            return None;
        };
        let (request, backend) = (&flight.request, &mut self.backends[id.0]);
        let run = backend.end(now, ticket)?;
        let pool = &mut self.pools[request.pool.0];
        match ending {
            Ending::Served(served) => {
                learn(now, pool, backend, request, &run, served, self.settings)
            }
            Ending::Abandoned => {}
            Ending::Broken(failure) => {
                let replica = &mut pool.replicas[run.replica];
                replica.belief.remove(&request.prompt.blocks[run.overlap.blocks..]);
                match failure {
                    Failure::Fault => backend.breaker.faulted(now),
                    Failure::Busy => backend.said_busy(now),
                    Failure::Unsupported => replica.refused(now, request.endpoint),
                    Failure::Unreachable => self.mark_down(id),
                }
            }
        }
        Some(id)
    }
}

fn learn(
    now: Moment,
    pool: &mut Pool,
    backend: &mut Backend,
    request: &Request,
    run: &Run,
    served: Served,
    settings: Settings,
) {
    let output_tokens = served.output_tokens.unwrap_or(0);
    pool.served(now.since(run.started), output_tokens);
    let replica = &mut pool.replicas[run.replica];
    if backend.parallelism.is_presumed() {
        backend.parallelism.saw_at_once(1 + replica.ran_beside(now, run, served, backend));
    }
    backend.served(now);
    replica.offer.unloaded = false;
    // Engines differ in how they count and run several replies to one request.
    if request.choices == 1 {
        replica.learn_speed(now, run, served, backend.in_flight());
        if let Some(reported) = served.prompt_tokens {
            replica.learn_count(&mut pool.calibration, request, reported);
        }
    }
    if request.endpoint != Endpoint::Embeddings {
        let bounds = replica.bounds(backend, settings.max_prefix_blocks);
        replica.belief.add_reply(&request.prompt.blocks, output_tokens, bounds);
    }
}
