//! The steps that every event is made of: a request is routed, queued, started and released.

use std::time::Duration;

use tailwise_core::{Moment, Policy};

use super::Scheduler;
use crate::decision::{Placement, Refusal};
use crate::id::{BackendId, PoolId, TenantId, Ticket};
use crate::job::{Job, State};
use crate::model::duration;
use crate::policy::plain::{self, Blocked};
use crate::policy::slo::{self, Arrival};
use crate::policy::swap::{self, FleetView, Turn};
use crate::policy::{PoolView, Selection, Step};
use crate::request::Ending;

impl Scheduler {
    /// Starts, queues or refuses a request that holds a tenant slot.
    pub(super) fn route(&mut self, now: Moment, ticket: Ticket) {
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
    pub(super) fn wake_waiters(&mut self, now: Moment, pool: PoolId) {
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
    pub(super) fn admit_waiting(&mut self, now: Moment, tenant: TenantId) {
        while let Some(ticket) = self.tenants.next_to_admit(tenant)
            && let Some(job) = self.jobs.get_mut(&ticket)
        {
            self.tenants.admit(now, &mut job.claim);
            self.route(now, ticket);
        }
    }

    /// Something has changed on a backend, so the pools that wait for it try again.
    pub(super) fn serve_backend(&mut self, now: Moment, backend: BackendId) {
        for pool in self.queues.pools_in_turn(self.fleet.backend(backend)) {
            self.serve_pool(now, pool);
        }
    }

    /// Starts those of a pool's waiting requests that its policy wants started now.
    pub(super) fn serve_pool(&mut self, now: Moment, pool: PoolId) {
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

    pub(super) fn note_arrival(&mut self, now: Moment, ticket: Ticket) {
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

    pub(super) fn enqueue(&mut self, now: Moment, ticket: Ticket, latest_start: Option<Moment>) {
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

    pub(super) fn refuse(&mut self, ticket: Ticket, refusal: Refusal) {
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
    pub(super) fn occupy(
        &mut self,
        now: Moment,
        ticket: Ticket,
        selection: Selection,
    ) -> Option<Placement> {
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
    pub(super) fn release(
        &mut self,
        now: Moment,
        ticket: Ticket,
        ending: Ending,
    ) -> Option<BackendId> {
        let job = self.jobs.get_mut(&ticket)?;
        job.dequeue(&mut self.queues);
        let (backend, request) = (job.backend()?, &job.request);
        (job.state, job.queued_until) = (State::Unrouted, None);
        let usage = self.fleet.end(now, ticket, backend, request, ending, &self.settings)?;
        self.queues[request.pool].ended(self.fleet.pool(request.pool), request.queues_as(), &usage);
        job.claim.used_tokens += usage.used;
        Some(backend)
    }

    pub(super) fn forget_tenant_if_gone(&mut self, tenant: TenantId) {
        if self.tenants.forget_if_gone(tenant) {
            self.queues.forget(tenant);
        }
    }

    pub(super) fn issue_ticket(&mut self) -> Ticket {
        let ticket = Ticket(self.tickets_issued);
        self.tickets_issued += 1;
        ticket
    }

    pub(super) fn view(&self, now: Moment, pool: PoolId) -> PoolView<'_> {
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
