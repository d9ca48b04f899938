//! The scheduler's interface: it passes each event to the part that owns the data, and carries out
//! what the policy decides.

mod admission;
mod attempts;
mod preemption;
mod replicas;
mod routing;
mod shared_queue;
mod spill;
mod tenants;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Endpoint, Moment, Policy};
use tailwise_prompt::Prompt;

use crate::admission::WorkingSet;
use crate::decision::{Considered, Decision, Refusal, Wait};
use crate::fleet::{BackendStatus, Capacity, Fleet, Health, Knowledge, Learnt, Load, ServedModel};
use crate::id::{BackendId, PoolId, TenantId, Ticket};
use crate::job::{Job, Jobs};
use crate::policy::slo;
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
