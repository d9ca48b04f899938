//! The scheduler's interface: it passes each event to the part that owns the data, and carries out
//! what the policy decides.

mod admission;
mod attempts;
mod preemption;
mod replicas;
mod shared_queue;
mod spill;
mod tenants;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Endpoint, Moment, Policy};
use tailwise_prompt::Prompt;

use crate::admission::WorkingSet;
use crate::decision::{Considered, Decision, Placement, Refusal, Wait};
use crate::fleet::{BackendStatus, Capacity, Fleet, Health, Knowledge, Learnt, Load, ServedModel};
use crate::id::{BackendId, PoolId, TenantId, Ticket};
use crate::job::{Job, Jobs, State};
use crate::model::duration;
use crate::policy::plain::{self, Blocked};
use crate::policy::slo::{self, Arrival};
use crate::policy::swap::{self, FleetView, Turn};
use crate::policy::{PoolView, Selection, Step};
use crate::queue::Queues;
use crate::request::{Ending, Lack, Request};
use crate::settings::{Rules, Settings};
use crate::tenant::Tenants;

/// Decides which backend serves each request, and when.
///
/// A request passes its tenant's limits, may wait in its pool's queue, and then runs on a backend:
///
/// 1. [`submit`](Self::submit) it, and wait for its ticket to come out of
///    [`next_decision`](Self::next_decision).
/// 2. Send it where the decision says, and report its [`first_token`](Self::first_token). If the
///    attempt fails before that, ask for a [`retry`](Self::retry) and wait for a new decision.
/// 3. [`finish`](Self::finish) it. That is needed, and right, in every state, also after a refusal.
///
/// Any call that takes the time may decide about any request, so drain `next_decision` and
/// [`next_preemption`](Self::next_preemption) after each, and call [`tick`](Self::tick) when [`next_tick`](Self::next_tick) says.
#[derive(Debug)]
pub struct Scheduler {
    settings: Settings,
    fleet: Fleet,
    tenants: Tenants,
    queues: Queues,
    /// One for each pool.
    working_sets: Vec<WorkingSet>,
    jobs: Jobs,
    decisions: VecDeque<(Ticket, Decision)>,
    preemptions: VecDeque<Ticket>,
    /// A change of several steps is under way, and no request is routed until it is whole.
    is_reconfiguring: bool,
    tickets_issued: u64,
    next_sample: Moment,
}

/// The life of a request.
impl Scheduler {
    /// The backends start down, with no models.
    pub fn new(settings: Settings, backends: usize) -> Self {
        Self {
            settings,
            fleet: Fleet::new(backends),
            tenants: Tenants::default(),
            queues: Queues::default(),
            working_sets: Vec::new(),
            jobs: Jobs::default(),
            decisions: VecDeque::new(),
            preemptions: VecDeque::new(),
            is_reconfiguring: false,
            tickets_issued: 0,
            next_sample: Moment::ORIGIN,
        }
    }

    /// Takes in a request. A decision follows, at once or after it has waited.
    pub fn submit(&mut self, now: Moment, request: Request) -> Ticket {
        self.fleet.retry_budget.earn(request.tenant);
        let ticket = self.issue_ticket();
        let Job { request, claim, .. } =
            self.jobs.entry(ticket).or_insert(Job::new(ticket, request));
        let pool = self.fleet.pool(request.pool);
        let expected_tokens =
            || pool.expected_tokens(request, pool.calibration.count_for_tenant(&request.prompt));
        let give_up_at = now + request.queue_timeout(&self.settings);
        match self.tenants.arrive(now, claim, request, expected_tokens, give_up_at) {
            Ok(()) => {
                self.queues[request.pool]
                    .enrol(request.queues_as(), self.tenants.share_for(request));
                self.note_arrival(now, ticket);
                if !self.follow_spilled_conversation(now, ticket) {
                    self.open_turn(now, ticket);
                    self.hold_if_needed(now, ticket);
                }
                if self.jobs.get(&ticket).is_some_and(|job| job.claim.has_slot()) {
                    self.route(now, ticket);
                }
            }
            Err(refusal) => self.refuse(ticket, refusal),
        }
        ticket
    }

    pub fn next_decision(&mut self) -> Option<(Ticket, Decision)> {
        self.decisions.pop_front()
    }

    /// The client is getting its reply's last bytes, and [`Self::finish`] follows shortly. Its next
    /// request may come sooner, and then waits for this tenant slot instead of being refused.
    pub fn closing(&mut self, ticket: Ticket) {
        if let Some(job) = self.jobs.get_mut(&ticket) {
            self.tenants.mark_closing(&mut job.claim);
        }
    }

    /// Gives back all that a request holds, and returns the tokens that its attempts have used.
    pub fn finish(&mut self, now: Moment, ticket: Ticket, ending: Ending) -> f64 {
        let Some(job) = self.jobs.get_mut(&ticket) else { return 0.0 };
        self.tenants.stop_waiting(&mut job.claim);
        let (backend, was_served) = (job.backend(), matches!(ending, Ending::Served(_)));
        self.fleet.assign_blame(now, &mut job.attempts, backend, was_served);
        let waited_elsewhere = job.is_adopted && job.entry().is_some();
        let freed = self.release(now, ticket, ending);
        let Some(Job { request, claim, conversation, .. }) = self.jobs.remove(&ticket) else {
            return 0.0;
        };
        if let Some((pool, id)) = conversation {
            self.working_sets[pool.0].close_turn(now, ticket, id);
        }
        if let Some(backend) = freed {
            self.serve_backend(now, backend);
        } else if waited_elsewhere || !self.queues[request.pool].saved_backends.is_empty() {
            // Room may have been saved for it.
            self.serve_pool(now, request.pool);
        }
        self.tenants.depart(now, &claim);
        if claim.has_slot() {
            self.admit_waiting(now, request.tenant);
        }
        self.forget_tenant_if_gone(request.tenant);
        claim.used_tokens
    }

    /// When [`Self::tick`] is next due. Any other call may bring that forward.
    pub fn next_tick(&self) -> Moment {
        let tenant_expiry = self.tenants.next_expiry().map(|(expires, _)| expires);
        self.queues.next_due().into_iter().chain(tenant_expiry).fold(self.next_sample, Moment::min)
    }

    /// Refuses the requests that have waited too long, reads the streams' progress, and plans again.
    pub fn tick(&mut self, now: Moment) {
        let has_expired = |(expires, _): &(Moment, Ticket)| *expires <= now;
        while let Some((_, ticket)) = self.tenants.next_expiry().filter(has_expired)
            && let Some(job) = self.jobs.get_mut(&ticket)
        {
            let refusal = self.tenants.expire(now, &mut job.claim);
            self.refuse(ticket, refusal);
        }
        while let Some((_, ticket)) = self.queues.next_expiry().filter(has_expired)
            && let Some(entry) = self.jobs.get(&ticket).and_then(Job::entry)
        {
            let refusal = self.queues.time_out(now, &self.fleet, entry);
            self.refuse(ticket, refusal);
        }
        let is_sample_due = now >= self.next_sample;
        if is_sample_due {
            self.next_sample = now + self.fleet.sample(now);
        }
        for pool in self.fleet.pool_ids() {
            self.wake_waiters(now, pool);
            if is_sample_due {
                self.review_working_set(now, pool);
            }
            if is_sample_due || self.queues[pool].replan_at.is_some_and(|due| due <= now) {
                self.serve_pool(now, pool);
            }
        }
    }

    /// How long a request has waited, or did wait, for one of its tenant's slots.
    pub fn capped_for(&self, now: Moment, ticket: Ticket) -> Duration {
        self.jobs.get(&ticket).map_or(Duration::ZERO, |job| job.claim.waited(now))
    }

    /// A request's time on backends, with each moment split among the requests that ran in it. An
    /// earlier attempt counts only if the client got some of its reply.
    pub fn gpu_time(&self, now: Moment, ticket: Ticket) -> Duration {
        let Some(job) = self.jobs.get(&ticket) else { return Duration::ZERO };
        let running =
            job.backend().map(|id| self.fleet.backend(id).ledger.shared_seconds(now, ticket));
        Duration::try_from_secs_f64(job.gpu_seconds + running.unwrap_or(0.0)).unwrap_or_default()
    }

    /// What a request has reserved of its tenant's tokens a minute.
    pub fn reserved_tokens(&self, ticket: Ticket) -> f64 {
        self.jobs.get(&ticket).map_or(0.0, |job| job.claim.reserved_tokens)
    }

    /// What a request would cost now on each backend, the best first. It explains a refusal.
    pub fn considered_for(&self, now: Moment, ticket: Ticket) -> Vec<Considered> {
        let explain = |job: &Job| slo::explain(self.view(now, job.request.pool), ticket);
        self.jobs.get(&ticket).and_then(explain).unwrap_or_default()
    }
}

/// Routing: the steps that every event is made of.
impl Scheduler {
    /// Starts, queues or refuses a request that holds a tenant slot.
    fn route(&mut self, now: Moment, ticket: Ticket) {
        let Some(pool) = self.jobs.get(&ticket).map(|job| job.request.pool) else { return };
        self.take_turns(now, pool);
        self.stay_if_delayed_before(now, ticket);
        let Some(job @ Job { request, .. }) = self.jobs.get(&ticket) else { return };
        if job.must_spill {
            self.refuse(ticket, Refusal::Spill);
        } else if request.scope.is_spilled && !self.plans_for_spills(pool) {
            if !self.try_start(now, pool, ticket) {
                self.refuse(ticket, Refusal::NoBackend);
            }
        } else if request.scope.is_copy {
            if !self.try_start(now, pool, ticket) {
                self.refuse(ticket, Refusal::QueueFull { retry_after: Duration::ZERO });
            }
        } else if self.is_reconfiguring {
            let deadline =
                request.slo.ttft.or(request.slo.e2e).map(|target| request.arrived + target);
            self.enqueue(now, ticket, deadline.filter(|deadline| *deadline > now));
        } else if self.fleet.pool(pool).rules.policy != Policy::Slo {
            // Every request in the queue is blocked, so one that can start overtakes nobody.
            if !self.try_start(now, pool, ticket) {
                self.enqueue(now, ticket, None);
            }
        } else if job.is_backfill(&self.queues) {
            self.enqueue(now, ticket, None);
            self.serve_pool(now, pool);
        } else if request.endpoint.is_opaque() {
            // Its cost is unknown, so it has no deadline to be planned by.
            if !self.queues[pool].is_empty() || !self.try_start(now, pool, ticket) {
                self.enqueue(now, ticket, None);
                self.serve_pool(now, pool);
            }
        } else {
            self.follow(now, pool, ticket, slo::on_arrival(self.view(now, pool), ticket));
        }
        self.enforce_queue_limits(now, ticket);
    }

    fn follow(&mut self, now: Moment, pool: PoolId, ticket: Ticket, arrival: Arrival) {
        match arrival {
            Arrival::Now(step) => self.take_step(now, ticket, step),
            Arrival::Queue { latest_start, wakes_at } => {
                let latest_start =
                    latest_start.map(|at| self.leave_time_to_spill(ticket, at).max(now));
                self.enqueue_until(now, ticket, latest_start, wakes_at);
                self.serve_pool(now, pool);
            }
        }
    }

    /// Looks again at the requests that wait for their shortlists. One that is no longer safe there
    /// is left to the plan.
    fn wake_waiters(&mut self, now: Moment, pool: PoolId) {
        // They need no plan, so nothing else notices that a turn has passed to their model, or from it.
        if self.queues[pool].next_wake().is_some_and(|(at, _)| at <= now) {
            self.take_turns(now, pool);
        }
        while let Some((_, ticket)) = self.queues[pool].next_wake().filter(|(at, _)| *at <= now)
            && let Some(job) = self.jobs.get(&ticket)
        {
            let latest_start = job.entry().and_then(|entry| entry.latest_start);
            let arrival = slo::try_few(self.view(now, pool), job);
            self.follow(
                now,
                pool,
                ticket,
                arrival.unwrap_or(Arrival::Queue { latest_start, wakes_at: None }),
            );
        }
    }

    /// Refuses one request if `ticket` has just taken a queue over its limit.
    fn enforce_queue_limits(&mut self, now: Moment, ticket: Ticket) {
        let Some(job) = self.jobs.get(&ticket) else { return };
        let Some(entry) = job.entry() else { return };
        let tenant_limit = self.tenants.rules(job.request.tenant).max_pool_queue();
        let held = self.tenants.held(job.request.tenant);
        let room = self.settings.max_queue.saturating_sub(self.held_in_all());
        let overflow = self.queues.overflow(&self.fleet, entry, tenant_limit, held, room);
        let Some(overflow) = overflow else { return };
        // With no queue to hold it in, any free slot is better than a refusal.
        let may_start_anywhere = overflow.is_limit_zero && !entry.rejects;
        if !(may_start_anywhere && self.try_start(now, entry.pool, ticket)) {
            self.refuse(overflow.ticket, overflow.refusal);
        }
    }

    /// Routes those of a tenant's waiting requests that there are now slots for.
    fn admit_waiting(&mut self, now: Moment, tenant: TenantId) {
        while let Some(ticket) = self.tenants.next_to_admit(tenant)
            && let Some(job) = self.jobs.get_mut(&ticket)
        {
            self.tenants.admit(now, &mut job.claim);
            self.route(now, ticket);
        }
    }

    /// Something has changed on a backend, so the pools that wait for it try again.
    fn serve_backend(&mut self, now: Moment, backend: BackendId) {
        for pool in self.queues.pools_in_turn(self.fleet.backend(backend)) {
            self.serve_pool(now, pool);
        }
    }

    /// Starts those of a pool's waiting requests that its policy wants started now.
    fn serve_pool(&mut self, now: Moment, pool: PoolId) {
        let queue = &mut self.queues[pool];
        queue.saved_backends.clear();
        queue.replan_at = None;
        if self.is_reconfiguring || !queue.needs_plan() {
            return;
        }
        if now < queue.rests_until {
            queue.replan_at = Some(queue.rests_until);
            return;
        }
        self.take_turns(now, pool);
        match self.fleet.pool(pool).rules.policy {
            Policy::Slo => self.serve_by_plan(now, pool),
            Policy::Prefix | Policy::LeastRequests | Policy::RoundRobin => {
                self.serve_in_order(now, pool)
            }
        }
    }

    fn serve_by_plan(&mut self, now: Moment, pool: PoolId) {
        while let Some((ticket, step)) = slo::next_overdue(self.view(now, pool)) {
            self.take_step(now, ticket, step);
        }
        if self.queues[pool].own_len() == 0 {
            return self.preempt_for(now, pool);
        }
        let mut round = slo::plan_round(self.view(now, pool));
        self.leave_to_peers(now, pool, &mut round);
        for (tenant, ticket) in round.favoured {
            if let Some(own) = self.queues[pool].tenant_mut(tenant) {
                own.favoured = Some(ticket);
            }
        }
        // In a large pool, events come faster than all of its backends could be planned for each.
        let has_more_to_start = !round.steps.is_empty() && self.queues[pool].next_wake().is_none();
        if !has_more_to_start && self.fleet.pool(pool).is_large() {
            self.queues[pool].rests_until = now + duration(self.fleet.pool(pool).negligible_wait());
        }
        for (ticket, step) in round.steps {
            self.take_step(now, ticket, step);
        }
        self.preempt_for(now, pool);
        let queue = &mut self.queues[pool];
        queue.replan_at = (!queue.is_empty()).then_some(round.replan_at);
    }

    /// Closes the pool's deployments whose backends are another model's to use, and opens the rest.
    fn take_turns(&mut self, now: Moment, pool: PoolId) {
        if !self.fleet.pool(pool).may_swap {
            return;
        }
        for index in 0..self.fleet.pool(pool).deployments.len() {
            let Self { settings, fleet, queues, jobs, .. } = &*self;
            let turn = swap::turn(FleetView { now, settings, fleet, queues, jobs }, pool, index);
            let deployment = &mut self.fleet.pool_mut(pool).deployments[index];
            deployment.swap_wait = if let Turn::After(wait) = turn { Some(wait) } else { None };
            if let (Turn::Renewed, backend) = (turn, deployment.backend) {
                self.fleet.backend_mut(backend).residency.turn_began = now;
            }
        }
    }

    fn note_arrival(&mut self, now: Moment, ticket: Ticket) {
        let Some(Job { request, .. }) = self.jobs.get(&ticket) else { return };
        if !self.is_batch(request) && !request.endpoint.is_opaque() {
            let pool = self.fleet.pool_mut(request.pool);
            let output_tokens = pool.expected_output(request) * request.replies();
            pool.arrivals.add(now, pool.calibration.count(&request.prompt).tokens, output_tokens);
        }
    }

    fn serve_in_order(&mut self, now: Moment, pool: PoolId) {
        let mut pass = plain::Pass::default();
        while let Some(ticket) = pass.next(self.view(now, pool)) {
            if !self.try_start(now, pool, ticket) && !pass.skip(self.view(now, pool), ticket) {
                break;
            }
        }
    }

    /// Starts a request on any backend with room, or refuses it. False if it has to wait.
    fn try_start(&mut self, now: Moment, pool: PoolId, ticket: Ticket) -> bool {
        match plain::select(self.view(now, pool), ticket) {
            Ok(selection) => self.start(now, ticket, selection),
            Err(Blocked::Refused(refusal)) => self.refuse(ticket, refusal),
            Err(Blocked::Full { short_of_kv }) => {
                self.queues[pool].saved_backends.extend(short_of_kv);
                return false;
            }
        }
        true
    }

    /// Carries out a decision of the `slo` policy.
    fn take_step(&mut self, now: Moment, ticket: Ticket, step: Step) {
        if self.drop_if_adopted(now, ticket) {
            return;
        }
        let Some(Job { request, .. }) = self.jobs.get(&ticket) else { return };
        if let Some(own) = self.queues[request.pool].tenant_mut(request.queues_as()) {
            match step {
                Step::Start { credit, .. } => {
                    own.note_start(credit, self.fleet.pool(request.pool).mean_prompt_tokens);
                }
                Step::Defer | Step::Refuse(Refusal::Shed { .. } | Refusal::Spill) => {
                    own.note_yield()
                }
                Step::Refuse(_) => {}
            }
        }
        match step {
            Step::Start { selection, .. } => self.start(now, ticket, selection),
            Step::Refuse(refusal) => {
                if refusal == Refusal::Spill {
                    self.note_spill(now, ticket);
                }
                self.refuse(ticket, refusal);
            }
            Step::Defer => self.enqueue(now, ticket, None),
        }
    }

    fn enqueue(&mut self, now: Moment, ticket: Ticket, latest_start: Option<Moment>) {
        self.enqueue_until(now, ticket, latest_start, None);
    }

    fn enqueue_until(
        &mut self,
        now: Moment,
        ticket: Ticket,
        latest_start: Option<Moment>,
        wakes_at: Option<Moment>,
    ) {
        if let Some(job) = self.jobs.get_mut(&ticket) {
            let expires = now + job.request.queue_timeout(&self.settings);
            job.enqueue(&mut self.queues, latest_start, wakes_at, expires);
        }
    }

    fn refuse(&mut self, ticket: Ticket, refusal: Refusal) {
        if let Some(job) = self.jobs.get_mut(&ticket) {
            job.dequeue(&mut self.queues);
        }
        self.decisions.push_back((ticket, Err(refusal)));
    }

    fn start(&mut self, now: Moment, ticket: Ticket, selection: Selection) {
        if let Some(placement) = self.occupy(now, ticket, selection) {
            self.decisions.push_back((ticket, Ok(placement)));
        }
    }

    /// Moves a request from the queue to a backend, and charges its tenant's share.
    fn occupy(&mut self, now: Moment, ticket: Ticket, selection: Selection) -> Option<Placement> {
        let job = self.jobs.get_mut(&ticket)?;
        job.queued_until = job.dequeue(&mut self.queues).or(job.queued_until);
        let (request, pool) = (&job.request, self.fleet.pool(job.request.pool));
        let assignment = selection.into_assignment(pool, job.is_adopted);
        if let Some(id) = job.conversation_here() {
            self.working_sets[request.pool.0].started(now, id, assignment.candidate.deployment);
        }
        let tokens = pool.expected_tokens(request, assignment.candidate.count.tokens);
        let charge = self.queues[request.pool].started(now, pool, request.queues_as(), tokens);
        let placement = self.fleet.start(now, ticket, request, assignment, charge, &self.settings);
        job.state = State::Running(placement.backend);
        Some(placement)
    }

    /// Takes a request out of the queue or off its backend. Returns that backend, if it ran.
    fn release(&mut self, now: Moment, ticket: Ticket, ending: Ending) -> Option<BackendId> {
        let job = self.jobs.get_mut(&ticket)?;
        job.dequeue(&mut self.queues);
        let (backend, request) = (job.backend()?, &job.request);
        (job.state, job.queued_until) = (State::Unrouted, None);
        let usage = self.fleet.end(now, ticket, backend, request, ending, &self.settings)?;
        self.queues[request.pool].ended(self.fleet.pool(request.pool), request.queues_as(), &usage);
        job.claim.used_tokens += usage.used;
        Some(backend)
    }

    fn forget_tenant_if_gone(&mut self, tenant: TenantId) {
        if self.tenants.forget_if_gone(tenant) {
            self.queues.forget(tenant);
        }
    }

    fn issue_ticket(&mut self) -> Ticket {
        let ticket = Ticket(self.tickets_issued);
        self.tickets_issued += 1;
        ticket
    }

    fn view(&self, now: Moment, pool: PoolId) -> PoolView<'_> {
        PoolView {
            now,
            settings: &self.settings,
            pool: self.fleet.pool(pool),
            queue: &self.queues[pool],
            working_set: &self.working_sets[pool.0],
            backends: self.fleet.backends(),
            jobs: &self.jobs,
        }
    }
}

/// Configuration.
impl Scheduler {
    /// Makes several changes as one: no request is placed or refused on a part of them.
    pub fn reconfigure<T>(&mut self, now: Moment, change: impl FnOnce(&mut Self) -> T) -> T {
        self.is_reconfiguring = true;
        let result = change(self);
        self.is_reconfiguring = false;
        for pool in self.fleet.pool_ids() {
            // The plain policies serve only requests that wait without a deadline.
            while self.fleet.pool(pool).rules.policy != Policy::Slo
                && let Some((_, ticket)) = self.queues[pool].most_urgent()
            {
                if !self.drop_if_adopted(now, ticket) {
                    self.enqueue(now, ticket, None);
                }
            }
            self.serve_pool(now, pool);
        }
        result
    }

    /// Requests that already wait keep their time limits.
    pub fn set_settings(&mut self, settings: Settings) {
        self.settings = settings;
    }

    pub fn add_pool(&mut self, rules: Rules) -> PoolId {
        self.queues.add_pool();
        self.working_sets.push(WorkingSet::default());
        self.fleet.add_pool(rules)
    }

    /// Call it only inside [`Self::reconfigure`].
    pub fn set_rules(&mut self, pool: PoolId, rules: Rules) {
        self.fleet.pool_mut(pool).rules = rules;
    }

    /// Makes a pool take only shadow copies, and refuse the requests that wait for it. Call it only
    /// inside [`Self::reconfigure`].
    pub fn set_shadow(&mut self, pool: PoolId, is_shadow: bool) {
        self.fleet.pool_mut(pool).is_shadow = is_shadow;
    }

    /// Adds a backend that is down and has no models. It reuses the id of one of the `retired` that
    /// runs nothing, so that backends which come and go take no more memory.
    pub fn add_backend(&mut self, retired: impl Iterator<Item = BackendId>) -> BackendId {
        self.fleet.add_backend(retired)
    }

    /// A backend that was retired returns, with its running requests and its learnt speeds.
    pub fn put_back(&mut self, now: Moment, id: BackendId) {
        self.fleet.backend_mut(id).put_back(now);
    }

    /// A backend that drains finishes what it has, and gets no more.
    pub fn set_draining(&mut self, now: Moment, id: BackendId, draining: bool) {
        self.fleet.backend_mut(id).set_draining(now, draining);
        self.serve_backend(now, id);
    }

    /// Starts a deployment from what an earlier process learnt. Returns false if it has already been
    /// measured, or if `known` makes no sense.
    pub fn restore(&mut self, id: BackendId, pool: PoolId, known: &Knowledge) -> bool {
        self.fleet.restore(id, pool, known)
    }
}

/// What backends say of themselves.
impl Scheduler {
    /// Replaces a backend's capacity and served models. Its ledger and what was learnt stay.
    pub fn describe(
        &mut self,
        now: Moment,
        id: BackendId,
        capacity: Capacity,
        models: Vec<(PoolId, ServedModel)>,
    ) {
        self.fleet.describe(now, id, capacity, models);
        self.serve_backend(now, id);
    }

    pub fn probe_passed(&mut self, now: Moment, id: BackendId) {
        self.fleet.backend_mut(id).probe_passed(now, self.tickets_issued > 0);
        self.serve_backend(now, id);
    }

    pub fn probe_timed_out(&mut self, now: Moment, id: BackendId) {
        self.fleet.backend_mut(id).probe_timed_out();
        self.serve_backend(now, id);
    }

    /// The backend refused the connection, or said that it is not ready.
    pub fn probe_failed(&mut self, now: Moment, id: BackendId) {
        self.fleet.mark_down(id);
        self.serve_backend(now, id);
    }

    pub fn load_reported(&mut self, now: Moment, id: BackendId, load: Load) {
        self.fleet.load_reported(now, id, load);
    }

    /// The engine has finished `count` requests since it started, whoever sent them.
    pub fn finished_reported(&mut self, id: BackendId, count: u32) {
        self.fleet.backend_mut(id).outside_share.reported(count);
    }

    /// The backend sent `Retry-After`. For that `time` it gets only what no other can take.
    pub fn pause(&mut self, now: Moment, id: BackendId, time: Duration) {
        self.fleet.backend_mut(id).pause(now, time);
    }
}

/// Requests that only count a prompt's tokens. They take no slot, and so get no ticket.
impl Scheduler {
    /// Takes one of the tenant's requests a minute.
    pub fn admit_count(&mut self, now: Moment, tenant: TenantId) -> Result<(), Refusal> {
        self.tenants.take_request(now, tenant)
    }

    /// The backends that can count without loading the model, least loaded first, each with its name
    /// for the model.
    pub fn counters(&self, now: Moment, pool: PoolId) -> Vec<(BackendId, Arc<str>)> {
        self.fleet.counters(now, pool)
    }

    /// Leaves a backend out of [`Self::counters`] for a while.
    pub fn cannot_count(&mut self, now: Moment, pool: PoolId, id: BackendId) {
        self.fleet.note_lack(now, pool, id, Lack::Endpoint(Endpoint::CountTokens));
    }

    /// The scheduler's own count, for when no backend can give one.
    pub fn estimate_tokens(&self, pool: PoolId, prompt: &Prompt) -> u32 {
        self.fleet.pool(pool).calibration.count_for_tenant(prompt)
    }
}

/// Status.
impl Scheduler {
    pub fn health(&self, id: BackendId) -> Health {
        self.fleet.backend(id).health()
    }

    pub fn status(&self, now: Moment, id: BackendId) -> BackendStatus {
        self.fleet.status(now, id)
    }

    /// One for each model that the backend serves and has been measured on.
    pub fn learnt_about(&self, id: BackendId) -> impl Iterator<Item = Learnt> {
        self.fleet.learnt_about(id)
    }

    pub fn wait_of(&self, ticket: Ticket) -> Option<Wait> {
        let job = self.jobs.get(&ticket)?;
        if self.is_held(ticket) {
            Some(Wait::Held)
        } else if job.claim.is_waiting() {
            Some(Wait::TenantCap)
        } else {
            job.entry().and(Some(Wait::Backend))
        }
    }

    /// How many requests wait for one of the pool's backends.
    pub fn queued(&self, pool: PoolId) -> usize {
        self.queues[pool].own_len() + self.held(pool)
    }

    /// How many of them are batch work.
    pub fn backlog(&self, pool: PoolId) -> usize {
        self.queues[pool].backlog()
    }

    /// How many backends like its present ones the pool's recent interactive requests need.
    pub fn backends_needed(&self, now: Moment, pool: PoolId) -> Option<f64> {
        self.fleet.pool(pool).backends_needed(now, self.fleet.backends())
    }

    /// Whether any backend lists the pool's model, even one that is down.
    pub fn is_served(&self, pool: PoolId) -> bool {
        self.fleet.pool(pool).listed().next().is_some()
    }

    /// Whether any of the pool's backends is neither down nor draining.
    pub fn is_in_service(&self, pool: PoolId) -> bool {
        self.fleet.is_in_service(pool)
    }
}
