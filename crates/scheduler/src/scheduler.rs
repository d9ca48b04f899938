//! A request's events, from submit to finish.

mod admission;
mod blame;
mod counting;
mod dispatch;
mod fleet;
mod learnt;
mod peers;
mod plain;
mod round;
mod shortlist;
mod steer;
mod waiting;

pub use learnt::{Knowledge, Learnt};
pub use peers::Denial;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use foldhash::fast::FixedState;
use tailwise_core::Moment;

use crate::backend::Backend;
use crate::budget::RetryBudget;
use crate::eligibility::Tried;
use crate::ledger::Run;
use crate::pool::Pool;
use crate::queue::Place;
use crate::replica::Lesson;
use crate::speed::Work;
use crate::tenant::Account;
use crate::{
    BackendId, Decision, Ending, Failure, Health, Lack, PoolId, Refusal, Request, Scope, Settings,
    TenantId, Ticket,
};
use admission::Claim;

/// Streams are sampled this many times in a TTFT target, within these bounds.
const SAMPLES_PER_TARGET: f64 = 15.0;
const SAMPLE_SECONDS: (f64, f64) = (0.005, 0.25);

#[derive(Debug)]
pub struct Scheduler {
    settings: Settings,
    backends: Vec<Backend>,
    pools: Vec<Pool>,
    tenants: HashMap<TenantId, Account, FixedState>,
    flights: HashMap<Ticket, Flight, FixedState>,
    /// The requests that wait for a backend, by when they give up.
    expiries: BTreeSet<(Moment, Ticket)>,
    /// The same for those that wait for one of their tenant's places.
    cap_expiries: BTreeSet<(Moment, Ticket)>,
    /// A change of several steps is under way, and nothing is decided until it is whole.
    reconfiguring: bool,
    decisions: VecDeque<(Ticket, Decision)>,
    retry_budget: RetryBudget,
    next_ticket: u64,
    next_sample: Moment,
}

#[derive(Debug)]
struct Flight {
    request: Request,
    state: State,
    claim: Claim,
    tried: Vec<Tried>,
    /// Those that gave it a server error, until it is known whose fault that was.
    erred: Vec<BackendId>,
    faults: u32,
    /// It is another gateway's.
    is_adopted: bool,
    /// When it would have given up in the queue, which still holds if its placement is denied.
    queued_until: Option<Moment>,
}

impl Flight {
    fn new(request: Request) -> Self {
        let (state, claim) = (State::Idle, Claim::default());
        Self {
            request,
            state,
            claim,
            tried: Vec::new(),
            erred: Vec::new(),
            faults: 0,
            is_adopted: false,
            queued_until: None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Holding nothing: between other states, or refused.
    Idle,
    /// Waiting for one of its tenant's places.
    Capped {
        until: Moment,
    },
    Queued {
        until: Moment,
        place: Place,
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
            tenants: [(TenantId::NONE, Account::default())].into_iter().collect(),
            flights: HashMap::default(),
            expiries: BTreeSet::new(),
            cap_expiries: BTreeSet::new(),
            reconfiguring: false,
            decisions: VecDeque::new(),
            retry_budget: RetryBudget::default(),
            next_ticket: 0,
            next_sample: Moment::ORIGIN,
        }
    }

    /// Drain this after every call that takes the time.
    pub fn next_decision(&mut self) -> Option<(Ticket, Decision)> {
        self.decisions.pop_front()
    }

    pub fn submit(&mut self, now: Moment, request: Request) -> Ticket {
        self.retry_budget.earn();
        let ticket = self.enter(Flight::new(request));
        self.arrive(now, ticket);
        ticket
    }

    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        self.settle_blame(now, ticket, true);
        let Some(Flight { state: State::Running(id), request, .. }) = self.flights.get(&ticket)
        else {
            return;
        };
        let (id, backend) = (*id, &mut self.backends[id.0]);
        backend.first_token(now, ticket);
        if let Some(run) = backend.ledger.run_mut(ticket).filter(|_| request.has_one_reply()) {
            self.pools[run.pool.0].replicas[run.replica].learn_first_token(now, run);
            if let Some((earlier, meanwhile)) = backend.ledger.time_a_stream(ticket) {
                self.pools[earlier.pool.0].replicas[earlier.replica]
                    .learn_from_running(earlier, meanwhile);
            }
        }
        self.pump_backend(now, id);
    }

    /// The engine may have more of this prompt cached than its tenant has sent, so the wait for
    /// its first token says nothing of speed.
    pub fn ignore_wait(&mut self, ticket: Ticket) {
        if let Some(Flight { state: State::Running(id), .. }) = self.flights.get(&ticket)
            && let Some(run) = self.backends[id.0].ledger.run_mut(ticket)
        {
            run.unhindered = false;
        }
    }

    /// An attempt failed before its first token. A new decision follows.
    pub fn retry(&mut self, now: Moment, ticket: Ticket, failure: Failure) {
        let Some(backend) = self.release(now, ticket, Ending::Broken(failure)) else { return };
        let Some(flight) = self.flights.get_mut(&ticket) else { return };
        let has_answered = !matches!(failure, Failure::Fault | Failure::Unreachable);
        let only_in = has_answered.then_some(flight.request.pool);
        let lack = if let Failure::Lacks(lack) = failure { Some(lack) } else { None };
        flight.tried.push(Tried { backend, only_in, lack });
        flight.erred.extend((failure == Failure::Erred).then_some(backend));
        // The other failures cost the fleet no work, and each rules out a backend.
        let took_work =
            matches!(failure, Failure::Fault | Failure::Erred | Failure::Busy | Failure::BadOutput);
        flight.faults += u32::from(took_work);
        let may_repeat =
            flight.faults < self.settings.max_attempts && !flight.request.scope.is_copy;
        // The budget guards a fleet that fails as a whole. One dead backend may hold more than it.
        let is_up = |id: BackendId| self.backends[id.0].breaker.health() == Health::Up;
        let mut fleet = self.pools[flight.request.pool.0].replicas.iter();
        let is_rescue = flight.faults == 1
            && !is_up(backend)
            && fleet.any(|it| !it.withdrawn && is_up(it.backend));
        if !took_work || (may_repeat && (is_rescue || self.retry_budget.spend())) {
            self.admit(now, ticket);
        } else {
            self.decisions.push_back((ticket, Err(Refusal::NoRetry)));
        }
        self.pump_backend(now, backend);
    }

    /// Decides again for a request that was placed and not sent, as the facts have changed.
    pub fn reconsider(&mut self, now: Moment, ticket: Ticket) {
        if let Some(backend) = self.release(now, ticket, Ending::Unused) {
            self.admit(now, ticket);
            self.pump_backend(now, backend);
        }
    }

    /// Offers a request that its pool has refused to another. A new decision follows.
    pub fn transfer(&mut self, now: Moment, ticket: Ticket, pool: PoolId, scope: Scope) {
        let Some(Flight { request, state: State::Idle, .. }) = self.flights.get_mut(&ticket) else {
            return self.decisions.push_back((ticket, Err(Refusal::NoBackend)));
        };
        (request.pool, request.scope) = (pool, scope);
        if let Some(account) = self.tenants.get(&request.tenant) {
            self.pools[pool.0].queue.enrol(request.tenant, account.rules.share);
        }
        self.admit(now, ticket);
    }

    /// Returns the tokens that its attempts have used.
    pub fn finish(&mut self, now: Moment, ticket: Ticket, ending: Ending) -> f64 {
        self.leave_cap(ticket);
        self.settle_blame(now, ticket, matches!(ending, Ending::Served(_)));
        let freed = self.release(now, ticket, ending);
        let Some(flight) = self.flights.remove(&ticket) else { return 0.0 };
        match freed {
            Some(backend) => self.pump_backend(now, backend),
            // It may have been the one that room was saved for.
            None if !self.pools[flight.request.pool.0].queue.saved.is_empty() => {
                self.pump(now, flight.request.pool)
            }
            None => {}
        }
        self.depart(now, &flight);
        flight.claim.used_tokens
    }

    /// When [`Self::tick`] is next due. Any other call may bring it forward.
    pub fn next_tick(&self) -> Moment {
        let expiry = self.expiries.first().map(|(until, _)| *until);
        let plans =
            self.pools.iter().filter(|_| expiry.is_some()).filter_map(|pool| pool.queue.wake_at);
        let cap_expiry = self.cap_expiries.first().map(|(until, _)| *until);
        plans.chain(expiry).chain(cap_expiry).fold(self.next_sample, Moment::min)
    }

    pub fn tick(&mut self, now: Moment) {
        self.expire_capped(now);
        self.expire_queued(now);
        let is_sample_due = now >= self.next_sample;
        if is_sample_due {
            let patiences = || self.pools.iter().map(Pool::patience);
            let period = patiences().fold(f64::INFINITY, f64::min) / SAMPLES_PER_TARGET;
            self.next_sample =
                now + Duration::from_secs_f64(period.clamp(SAMPLE_SECONDS.0, SAMPLE_SECONDS.1));
            let horizon = patiences().fold(0.0, f64::max);
            self.backends.iter_mut().for_each(|backend| backend.sample(now, horizon));
        }
        for pool in 0..self.pools.len() {
            if is_sample_due || self.pools[pool].queue.wake_at.is_some_and(|at| at <= now) {
                self.pump(now, PoolId(pool));
            }
        }
    }

    fn enter(&mut self, flight: Flight) -> Ticket {
        let ticket = Ticket(self.next_ticket);
        self.next_ticket += 1;
        self.flights.insert(ticket, flight);
        ticket
    }

    /// Gives back whatever the request holds, and names the backend if that was a slot.
    fn release(&mut self, now: Moment, ticket: Ticket, ending: Ending) -> Option<BackendId> {
        self.dequeue(ticket);
        let flight = self.flights.get_mut(&ticket)?;
        let State::Running(id) = std::mem::replace(&mut flight.state, State::Idle) else {
            return None;
        };
        flight.queued_until = None;
        let (request, backend) = (&flight.request, &mut self.backends[id.0]);
        let (run, meanwhile) = backend.ledger.end(now, ticket)?;
        backend.adopted -= u32::from(flight.is_adopted);
        let pool = &mut self.pools[request.pool.0];
        let mut reply_tokens = run.progress.get();
        if let Ending::Served(served) = ending {
            reply_tokens = served.output_tokens.unwrap_or(0);
            learn(pool, backend, request, &Lesson { now, run: &run, served, meanwhile });
        }
        let may_be_silent =
            pool.replicas[run.replica].offer.buffers_tool_calls && request.prompt.has_tools();
        if ending == Ending::Abandoned && !may_be_silent && was_hanging(now, pool, backend, &run) {
            backend.breaker.faulted(now);
        }
        let estimate = || pool.calibration.count_for_tenant(&request.prompt).min(run.prompt_tokens);
        let used = tokens_used(&run, ending, estimate);
        flight.claim.used_tokens += used;
        pool.queue.ended(request.tenant, used - run.charged, pool.mean_tokens());
        let replica = &mut pool.replicas[run.replica];
        if request.endpoint.generates() {
            let bounds = replica.bounds(backend, self.settings.max_prefix_blocks);
            replica.belief.unpin(&request.prompt.blocks, reply_tokens, bounds);
        }
        if let Ending::Broken(_) | Ending::Unused = ending {
            replica.belief.remove(&request.prompt.blocks[run.overlap.blocks..]);
        }
        if let Ending::Broken(failure) = ending {
            match failure {
                Failure::Fault => backend.breaker.faulted(now),
                Failure::Erred => backend.erred(now),
                Failure::Lacks(lack @ Lack::Endpoint(_)) => replica.lacks.note(now, lack),
                Failure::Declined | Failure::BadOutput | Failure::Lacks(_) => {}
                Failure::Busy => backend.said_busy(now),
                Failure::Unreachable => self.mark_down(id),
            }
        }
        Some(id)
    }
}

/// A backend that failed before any token has done nothing for the tenant.
fn tokens_used(run: &Run, ending: Ending, estimate: impl Fn() -> u32) -> f64 {
    let (prompt, output) = match (ending, run.progress.get()) {
        (Ending::Served(served), chunks) => {
            (served.prompt_tokens.unwrap_or_else(estimate), served.output_tokens.unwrap_or(chunks))
        }
        (Ending::Broken(_) | Ending::Unused, 0) => (0, 0),
        (_, chunks) => (estimate(), chunks),
    };
    f64::from(prompt) + f64::from(output)
}

/// Its client gave up long after a token was due, and the backend had sent none to anyone.
/// Clients' timeouts are usually shorter than the gateway's, so this is how a hang shows.
fn was_hanging(now: Moment, pool: &Pool, backend: &Backend, run: &Run) -> bool {
    let unseen_tokens = if run.streams { 0.0 } else { pool.lengths.mean };
    let decode = Work::decode(unseen_tokens, 1.0, run.prompt_tokens.into());
    let due = run.expected + pool.replicas[run.replica].speed.seconds(decode);
    run.unhindered
        && backend.last_output <= run.started
        && now.seconds_after(run.started) > (4.0 * due).max(pool.patience() / 2.0)
}

fn learn(pool: &mut Pool, backend: &mut Backend, request: &Request, lesson: &Lesson<'_>) {
    if request.endpoint.is_opaque() {
        return backend.served(lesson.now, lesson.run);
    }
    pool.served(lesson.now.since(lesson.run.started), lesson.served.output_tokens.unwrap_or(0));
    let replica = &mut pool.replicas[lesson.run.replica];
    if let Some(running) = lesson.run.seen.queued_behind.filter(|_| !lesson.was_held_back()) {
        backend.parallelism.saw_queueing(lesson.now, running);
    }
    if backend.parallelism.is_presumed() {
        backend.parallelism.saw_at_once(1 + replica.ran_beside(lesson, backend));
    }
    backend.served(lesson.now, lesson.run);
    replica.offer.unloaded = false;
    // Engines differ in how they count and run several replies to one request.
    if request.has_one_reply() {
        replica.learn(lesson);
    }
    let is_all_seen = request.choices == 1 && !request.allows_truncation;
    if let Some(reported) = lesson.served.prompt_tokens.filter(|_| is_all_seen) {
        replica.learn_count(&mut pool.calibration, request, reported);
    }
}
