//! The backends, what runs on them, and the pools that they form.
//!
//! Slots, KV room and health belong to a [`Backend`], which all of its models share. Speed and the
//! prefix index belong to a [`Deployment`].

mod backend;
mod candidate;
mod demand;
mod deployment;
mod eligibility;
mod health;
mod lacks;
mod learnt;
mod ledger;
mod outside;
mod pool;
mod residency;
mod retry;
mod spills;
mod stall;
mod warm_up;

use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Moment, Prediction};

use crate::decision::{Considered, CostEstimate, Placement, Reason};
use crate::id::{BackendId, PoolId, Ticket};
use crate::model::{Completion, Speed, Timing, duration};
use crate::request::{Ending, Failure, Lack, Request};
use crate::settings::{Rules, Settings};
pub(crate) use backend::Backend;
pub use backend::{BackendStatus, Capacity, Load};
pub(crate) use candidate::{Candidate, break_tie, candidates};
pub(crate) use deployment::Deployment;
pub use deployment::ServedModel;
pub(crate) use eligibility::{Eligible, eligible_among};
pub use health::Health;
pub use learnt::{Knowledge, Learnt};
use ledger::Run;
pub(crate) use ledger::{MAX_WATCHED, Preemptible, tighter};
pub(crate) use pool::Pool;
pub use residency::ModelLimit;
pub use retry::Alternatives;
pub(crate) use retry::Attempts;
use retry::RetryBudget;
use stall::Waiting;

/// A policy's choice for one request.
pub(crate) struct Assignment {
    pub candidate: Candidate,
    pub estimate: CostEstimate,
    pub reason: Reason,
    pub considered: Vec<Considered>,
    /// It is another gateway's choice.
    pub is_adopted: bool,
}

/// How the queue counts a request that starts. The ledger keeps this with the run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charge {
    /// The tokens that its tenant's share was charged in advance.
    pub tokens: f64,
    pub is_batch: bool,
    /// It is batch work, and not of the share that batch work gets whoever else waits.
    pub is_spare: bool,
    /// Its tenant must leave headroom for others, and its misses count for less than theirs.
    pub is_deprioritized: bool,
}

/// The tokens that an attempt really used, and those that it was charged in advance.
pub(crate) struct Usage {
    pub used: f64,
    pub charge: Charge,
}

#[derive(Debug)]
pub(crate) struct Fleet {
    backends: Vec<Backend>,
    pools: Vec<Pool>,
    pub retry_budget: RetryBudget,
    /// How many runs give way, on all backends together.
    pub backfilling: usize,
}

/// The fleet's make-up, and what is read from it.
impl Fleet {
    pub fn new(backends: usize) -> Self {
        let backends = (0..backends).map(|_| Backend::default()).collect();
        Self { backends, pools: Vec::new(), retry_budget: RetryBudget::default(), backfilling: 0 }
    }

    pub fn backend(&self, id: BackendId) -> &Backend {
        &self.backends[id.0]
    }

    pub fn backend_mut(&mut self, id: BackendId) -> &mut Backend {
        &mut self.backends[id.0]
    }

    pub fn pool(&self, id: PoolId) -> &Pool {
        &self.pools[id.0]
    }

    pub fn pool_mut(&mut self, id: PoolId) -> &mut Pool {
        &mut self.pools[id.0]
    }

    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    pub fn pool_ids(&self) -> impl Iterator<Item = PoolId> + use<> {
        (0..self.pools.len()).map(PoolId)
    }

    pub fn add_pool(&mut self, rules: Rules) -> PoolId {
        self.pools.push(Pool::new(rules));
        PoolId(self.pools.len() - 1)
    }

    pub fn add_backend(&mut self, mut retired: impl Iterator<Item = BackendId>) -> BackendId {
        let Some(id) = retired.find(|id| self.backend(*id).in_flight() == 0) else {
            self.backends.push(Backend::default());
            return BackendId(self.backends.len() - 1);
        };
        // Pools name their deployments by index, so the old ones are emptied and not removed.
        self.change_deployments(id, |deployment| {
            *deployment = Deployment::new(id, deployment.model.clone());
            deployment.withdrawn = true;
        });
        let pools = std::mem::take(self.backend_mut(id)).pools;
        self.backend_mut(id).pools = pools;
        id
    }

    pub fn describe(
        &mut self,
        now: Moment,
        id: BackendId,
        capacity: Capacity,
        models: Vec<(PoolId, ServedModel)>,
    ) {
        let loaded = self.loaded_on(id);
        self.change_deployments(id, |deployment| deployment.withdrawn = true);
        let backend = &mut self.backends[id.0];
        backend.set_capacity(capacity);
        for (pool_id, model) in models {
            let pool = &mut self.pools[pool_id.0];
            pool.may_swap |= capacity.model_limit != ModelLimit::None;
            if let Some(deployment) = pool.deployment_on_mut(id) {
                deployment.update(model);
            } else {
                pool.add(Deployment::new(id, model));
                backend.pools.push(pool_id);
            }
        }
        self.learn_model_limit(now, id, &loaded);
    }

    /// The backend is known to be gone, and may come back as a new process.
    pub fn mark_down(&mut self, id: BackendId) {
        if self.backend_mut(id).went_down() {
            self.change_deployments(id, Deployment::restarted);
        }
    }

    pub fn load_reported(&mut self, now: Moment, id: BackendId, load: Load) {
        /// Under this share of the KV memory, no request waits for it.
        const ROOMY_SHARE: f64 = 0.8;
        let ledger = &self.backend(id).ledger;
        let has_kv_room =
            self.deployments_on(id).all(|(_, it)| it.kv_free(ledger, ROOMY_SHARE) > 0.0);
        self.backend_mut(id).load_reported(now, load, has_kv_room);
    }

    pub fn status(&self, now: Moment, id: BackendId) -> BackendStatus {
        let blocks = self.deployments_on(id).map(|(_, deployment)| deployment.index.blocks());
        self.backend(id).status(now, blocks.sum())
    }

    pub fn learnt_about(&self, id: BackendId) -> impl Iterator<Item = Learnt> {
        self.deployments_on(id)
            .filter(|(_, deployment)| !deployment.withdrawn && deployment.speed().is_measured())
            .map(move |(pool, deployment)| {
                Learnt::of(pool, self.pool(pool), self.backend(id), deployment)
            })
    }

    pub fn restore(&mut self, id: BackendId, pool: PoolId, known: &Knowledge) -> bool {
        known.restore(&mut self.pools[pool.0], id, &mut self.backends[id.0])
    }

    pub fn is_in_service(&self, pool: PoolId) -> bool {
        self.pool(pool).listed().any(|deployment| self.backend(deployment.backend).is_in_service())
    }

    /// Whether only providers' APIs serve the pool.
    pub fn is_hosted(&self, pool: PoolId) -> bool {
        self.pool(pool).listed().all(|deployment| self.backend(deployment.backend).is_hosted)
    }

    pub fn counters(&self, now: Moment, pool: PoolId) -> Vec<(BackendId, Arc<str>)> {
        let mut counters = Vec::new();
        for deployment in self.pool(pool).listed() {
            let backend = self.backend(deployment.backend);
            if backend.is_in_service() && backend.is_up() && deployment.can_count(now) {
                counters.push((deployment.backend, deployment.model.model.clone()));
            }
        }
        counters.sort_by_key(|(id, _)| self.backend(*id).load(now));
        counters
    }

    pub fn note_lack(&mut self, now: Moment, pool: PoolId, id: BackendId, lack: Lack) {
        if let Some(deployment) = self.pool_mut(pool).deployment_on_mut(id) {
            deployment.lacks.note(now, lack);
        }
    }

    pub fn deployments_on(&self, id: BackendId) -> impl Iterator<Item = (PoolId, &Deployment)> {
        let pools = self.backend(id).pools.iter();
        pools.filter_map(move |&pool| Some((pool, self.pool(pool).deployment_on(id)?)))
    }

    fn change_deployments(&mut self, id: BackendId, change: impl Fn(&mut Deployment)) {
        for pool in &self.backends[id.0].pools {
            if let Some(deployment) = self.pools[pool.0].deployment_on_mut(id) {
                change(deployment);
            }
        }
    }
}

/// The life of an attempt.
impl Fleet {
    /// Enters a request in its backend's ledger and its deployment's prefix index.
    pub fn start(
        &mut self,
        now: Moment,
        ticket: Ticket,
        request: &Request,
        Assignment { candidate, estimate, reason, considered, is_adopted }: Assignment,
        charge: Charge,
        settings: &Settings,
    ) -> Placement {
        /// Streams are paced to this share of their TPOT target, which leaves slack for stalls that
        /// are not foreseen.
        const PACE_MARGIN: f64 = 0.95;

        if self.pool(request.pool).deployments[candidate.deployment].model.unloaded {
            self.begin_load(now, request.pool, candidate.deployment);
        }
        let pool = &mut self.pools[request.pool.0];
        let backend = &mut self.backends[pool.deployments[candidate.deployment].backend.0];
        pool.dispatched(
            now,
            request,
            &candidate,
            backend,
            charge.is_batch && !request.has_deadline(),
        );
        let unseen_tokens = if request.streams { 0.0 } else { pool.expected_output(request) };
        let deployment = &mut pool.deployments[candidate.deployment];
        let (prompt_tokens, cached_tokens) = (candidate.count.tokens, candidate.overlap.tokens);
        let (tpot, tokens_per_chunk) = (request.tpot_target(), deployment.speed().tokens_per_chunk);
        let has_slot = backend.has_free_slot(now);
        let is_predictable = !deployment.model.unloaded && !request.endpoint.is_opaque();
        // A provider bills what it has begun, and another gateway's request is not this one's to end.
        let gives_way =
            charge.is_spare && !request.has_deadline() && !backend.is_hosted && !is_adopted;
        let first_token_due = request.slo.ttft_target(prompt_tokens).map(|it| request.arrived + it);
        let run = Run {
            pool: request.pool,
            deployment: candidate.deployment,
            streams: request.streams,
            is_adopted,
            progress: request.progress.clone(),
            sampled_chunks: 0,
            reserved_kv: candidate.reserved_kv,
            unseen_tokens: unseen_tokens as u32,
            occupancy: estimate.occupancy,
            expected_ttft: estimate.ttft,
            tpot,
            pace: tpot.map(|target| target * PACE_MARGIN * tokens_per_chunk),
            deadline: first_token_due.zip(request.time_per_token()),
            charge,
            gives_way,
            is_preempted: false,
            times_load: deployment.model.unloaded && backend.in_flight() == 0,
            timing: Timing {
                started: now,
                prompt_tokens,
                expected_cached: cached_tokens,
                is_representative: has_slot && is_predictable,
                ..Timing::default()
            },
            waiting: Waiting::new(now, has_slot, is_predictable),
            queued_behind: None,
            marks: Default::default(),
        };
        backend.start(now, ticket, run);
        self.backfilling += usize::from(gives_way);
        if request.endpoint.generates() {
            let bounds = deployment.index_bounds(backend, settings.max_prefix_blocks);
            deployment.index.pin(&request.prompt.blocks, prompt_tokens, bounds);
            deployment.running_tokens += u64::from(prompt_tokens);
        }
        let performance = &deployment.performance;
        let speed = Some(&performance.speed).filter(|speed| speed.is_measured());
        let idle_ttft = |speed: &Speed| speed.idle_ttft(cached_tokens, candidate.uncached());
        Placement {
            backend: deployment.backend,
            model: deployment.model.model.clone(),
            prediction: Prediction { prompt_tokens, cached_tokens, ttft: duration(estimate.ttft) },
            concurrency: backend.in_flight(),
            idle_prefill: duration(speed.map_or(0.0, idle_ttft)),
            idle_step: duration(speed.map_or(0.0, |speed| speed.idle_step(prompt_tokens))),
            interference: duration(performance.interference(cached_tokens, candidate.uncached())),
            prefill_rate: performance.settled_prefill_rate(),
            context: deployment.model.context,
            loads_model: deployment.model.unloaded,
            count: request.longest_input(candidate.count),
            reason,
            considered,
        }
    }

    pub fn first_token(&mut self, now: Moment, ticket: Ticket, id: BackendId, request: &Request) {
        let backend = &mut self.backends[id.0];
        backend.first_token(now, ticket);
        if let Some(run) = backend.ledger.run(ticket) {
            let deployment = &mut self.pools[run.pool.0].deployments[run.deployment];
            deployment.answered(now, run, 0, &mut backend.residency);
        }
        let Some(run) = backend.ledger.run_mut(ticket).filter(|_| request.has_one_reply()) else {
            return;
        };
        let deployment = &mut self.pools[run.pool.0].deployments[run.deployment];
        deployment.performance.learn_first_token(now, &mut run.timing);
        if let Some((earlier, period)) = backend.ledger.time_running_stream(ticket) {
            let deployment = &mut self.pools[earlier.pool.0].deployments[earlier.deployment];
            deployment.performance.learn_running(earlier.progress.get(), period);
        }
    }

    /// Reads every stream's progress, and returns the time until that is next due.
    pub fn sample(&mut self, now: Moment) -> Duration {
        /// Often enough in the shortest TTFT target to see a stream stall well within it.
        const SAMPLES_PER_TARGET: f64 = 15.0;
        /// Bounds on the period, in seconds: on the CPU that it takes, and on how stale slack gets.
        const MIN_PERIOD: f64 = 0.005;
        const MAX_PERIOD: f64 = 0.25;

        let time_scales = || self.pools.iter().map(Pool::time_scale);
        let shortest = time_scales().fold(f64::INFINITY, f64::min);
        let longest = time_scales().fold(0.0, f64::max);
        for backend in &mut self.backends {
            backend.sample(now, longest);
        }
        Duration::from_secs_f64((shortest / SAMPLES_PER_TARGET).clamp(MIN_PERIOD, MAX_PERIOD))
    }

    /// Takes a request out of the ledger, and learns what its ending shows.
    pub fn end(
        &mut self,
        now: Moment,
        ticket: Ticket,
        id: BackendId,
        request: &Request,
        ending: Ending,
        settings: &Settings,
    ) -> Option<Usage> {
        let (backend, pool) = (&mut self.backends[id.0], &mut self.pools[request.pool.0]);
        let (run, decode) = backend.ledger.end(now, ticket)?;
        self.backfilling -= usize::from(run.gives_way);
        backend.adopted -= u32::from(run.is_adopted);
        backend.outside_share.ended(request.replies());
        if pool.deployments[run.deployment].model.is_swappable {
            backend.residency.last_end = now;
        }
        let chunks = run.progress.get();
        let mut reply_tokens = chunks;
        if let Ending::Served(served) = ending {
            reply_tokens = served.output_tokens.unwrap_or(0);
            if run.timing.first_token.is_none() {
                let deployment = &mut pool.deployments[run.deployment];
                deployment.answered(now, &run, reply_tokens, &mut backend.residency);
            }
            if !request.endpoint.is_opaque() {
                let completion =
                    Completion { ended: now, timing: &run.timing, served, chunks, decode };
                backend.learn_parallelism(
                    &run,
                    &completion,
                    pool.deployments[run.deployment].speed(),
                );
                pool.learn(request, run.deployment, &completion);
            }
            backend.served(now, &run);
        } else if ending == Ending::Abandoned && was_hanging(now, pool, backend, request, &run) {
            backend.breaker.faulted(now);
        }
        let usage = Usage { used: tokens_used(pool, request, &run, ending), charge: run.charge };

        let deployment = &mut pool.deployments[run.deployment];
        if request.endpoint.generates() {
            let bounds = deployment.index_bounds(backend, settings.max_prefix_blocks);
            let was_computed = chunks > 0
                || run.is_preempted
                || !matches!(ending, Ending::Broken(_) | Ending::Unused);
            if was_computed {
                deployment.index.unpin(&request.prompt.blocks, reply_tokens, bounds);
            } else {
                deployment.index.take_back(&request.prompt.blocks);
            }
            deployment.running_tokens -= u64::from(run.timing.prompt_tokens);
        }
        if let Ending::Broken(failure) = ending {
            match failure {
                Failure::Unreachable => self.mark_down(id),
                Failure::Fault => backend.breaker.faulted(now),
                Failure::Erred => backend.erred(now),
                Failure::Busy => backend.said_busy(now),
                Failure::Lacks(lack @ Lack::Endpoint(_)) => deployment.lacks.note(now, lack),
                Failure::Lacks(_) | Failure::Declined | Failure::BadOutput => {}
            }
        }
        Some(usage)
    }

    /// Records that an attempt on `id` failed before its first token, and returns whether the
    /// request gets another.
    pub fn may_retry(
        &mut self,
        request: &Request,
        attempts: &mut Attempts,
        id: BackendId,
        failure: Failure,
        settings: &Settings,
    ) -> bool {
        attempts.record(id, request.pool, failure);
        // Such a failure rules its backend out, so these retries end by themselves.
        if !retry::cost_work(failure) {
            return true;
        }
        if attempts.costly >= settings.max_attempts || request.scope.is_copy {
            return false;
        }
        // The budget guards a fleet that fails as a whole. One dead backend may have held more
        // requests than the budget, so moving them to a healthy one is free.
        let is_up = |deployment: &Deployment| self.backend(deployment.backend).is_up();
        let is_failover = attempts.costly == 1
            && !self.backend(id).is_up()
            && self.pool(request.pool).listed().any(is_up);
        is_failover || self.retry_budget.spend(request.tenant)
    }

    /// Judges a request's failed attempts, once it is known whether it was served in the end.
    /// `current` is the backend that it runs on, if any.
    ///
    /// Engines also answer 5xx to requests that they cannot parse, so a 5xx counts against a backend
    /// only once another has served the same request.
    pub fn assign_blame(
        &mut self,
        now: Moment,
        attempts: &mut Attempts,
        current: Option<BackendId>,
        was_served: bool,
    ) {
        // A lack is read from an error's text, which may quote the request. So it is remembered
        // only if another backend could serve that request.
        if was_served {
            for failed in &mut attempts.failed {
                if let Some((pool, lack)) = failed.only_in.zip(failed.lack.take()) {
                    self.note_lack(now, pool, failed.backend, lack);
                }
            }
        }
        let erred = std::mem::take(&mut attempts.erred);
        for (nth, id) in erred.iter().enumerate() {
            let backend = self.backend_mut(*id);
            backend.error_judged();
            // One backend may have been asked for both a model and its fallback.
            if erred[..nth].contains(id) || (was_served && current == Some(*id)) {
                continue;
            }
            if was_served {
                backend.breaker.faulted(now);
            } else if erred.iter().all(|other| other == id) {
                backend.breaker.erred_alone(now);
            }
        }
    }
}

/// What an attempt counts for in its tenant's limits. One that failed before any token is free.
fn tokens_used(pool: &Pool, request: &Request, run: &Run, ending: Ending) -> f64 {
    let estimate =
        || pool.calibration.count_for_tenant(&request.prompt).min(run.timing.prompt_tokens);
    let (prompt, output) = match (ending, run.progress.get()) {
        (Ending::Served(served), chunks) => {
            (served.prompt_tokens.unwrap_or_else(estimate), served.output_tokens.unwrap_or(chunks))
        }
        (Ending::Broken(_) | Ending::Unused, 0) => (0, 0),
        (_, chunks) => (estimate(), chunks),
    };
    f64::from(prompt) + f64::from(output)
}

/// Whether a client gave up long after output was due, while the backend sent none to anyone.
/// Clients' timeouts are usually shorter than the gateway's, so this is how a hang shows.
fn was_hanging(now: Moment, pool: &Pool, backend: &Backend, request: &Request, run: &Run) -> bool {
    /// The client waited this many times the prediction, which no ordinary error explains.
    const OVERDUE_FACTOR: f64 = 4.0;
    /// It also waited this share of the TTFT target, so that a quick cancellation is no evidence.
    const MIN_WAIT: f64 = 0.5;

    let (deployment, timing) = (&pool.deployments[run.deployment], &run.timing);
    let may_be_silent = deployment.model.buffers_tool_calls && request.prompt.has_tools();
    let unseen_tokens = if run.streams { 0.0 } else { pool.lengths.mean };
    let due =
        run.expected_ttft + deployment.speed().idle_decode(unseen_tokens, timing.prompt_tokens);
    !may_be_silent
        && !run.is_adopted
        && timing.is_representative
        && backend.is_silent_since(timing.started)
        && now.seconds_after(timing.started)
            > (OVERDUE_FACTOR * due).max(pool.time_scale() * MIN_WAIT)
}
