//! Pins every answer that the scheduler gives to seeded, random events: several pools, other
//! gateways, reloads and every kind of failure. A refactoring can then show that it changed nothing.
//!
//! After a deliberate change, the failure prints the command that renews `decisions.txt`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tailwise_core::{Endpoint, Moment, OnOverload, Policy, Priority, Slo};
use tailwise_prompt::Prompt;
use tailwise_scheduler::*;
use xxhash_rust::xxh3::Xxh3;

use crate::fleet::{SETTINGS, model};

const SEEDS: u64 = 24;
const STEPS: u32 = 4000;
const STEP: Duration = Duration::from_millis(10);
const TENANTS: u64 = 12;
const FAILURES: [Failure; 9] = [
    Failure::Unreachable,
    Failure::Fault,
    Failure::Erred,
    Failure::Erred,
    Failure::Declined,
    Failure::Busy,
    Failure::BadOutput,
    Failure::Lacks(Lack::Endpoint(Endpoint::Chat)),
    Failure::Lacks(Lack::Context(2000)),
];

struct Job {
    request: Request,
    is_adopted: bool,
    /// `None` while it waits for a decision.
    attempt: Option<Running>,
}

struct Running {
    first_token_at: Moment,
    tokens: u32,
    cached_tokens: u32,
}

struct Driver {
    rng: Rng,
    scheduler: Scheduler,
    now: Moment,
    pools: Vec<PoolId>,
    backends: usize,
    jobs: BTreeMap<Ticket, Job>,
    digest: Xxh3,
}

impl Driver {
    fn new(seed: u64) -> Self {
        let backends = [1, 3, 5, 2, 4, 36][seed as usize % 6];
        let queue_timeout = Duration::from_secs(3 + seed % 5);
        let max_queue = [100, 20, 100, 0, 100][seed as usize % 5];
        let mut driver = Self {
            rng: Rng::with_seed(seed),
            scheduler: Scheduler::new(Settings { queue_timeout, max_queue, ..SETTINGS }, backends),
            now: Moment::ORIGIN,
            pools: Vec::new(),
            backends,
            jobs: BTreeMap::new(),
            digest: Xxh3::new(),
        };
        for _ in 0..3 {
            let rules = driver.rules();
            driver.pools.push(driver.scheduler.add_pool(rules));
        }
        for id in (0..backends).map(BackendId) {
            driver.describe(id);
            driver.scheduler.probe_passed(driver.now, id);
        }
        for tenant in (1..TENANTS).map(TenantId) {
            driver.set_tenant(tenant);
        }
        driver
    }

    /// Takes values without names, so that renaming a field changes no digest.
    fn note(&mut self, values: impl Debug) {
        self.digest.update(format!("{values:?}").as_bytes());
    }

    fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    fn any<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())].clone()
    }

    fn backend(&mut self) -> BackendId {
        BackendId(self.rng.usize(..self.backends))
    }

    fn pool(&mut self) -> PoolId {
        let index = self.any(&[0, 0, 0, 0, 1, 2]);
        self.pools[index]
    }

    fn rules(&mut self) -> Rules {
        let policy = if self.one_in(3) { self.any(Policy::ALL) } else { Policy::Slo };
        let ttft = self.any(&[None, Some(300), Some(1000)]).map(Duration::from_millis);
        let tpot = self.any(&[None, Some(15), Some(40)]).map(Duration::from_millis);
        let e2e = self.one_in(3).then_some(Duration::from_secs(2));
        Rules { policy, slo: Slo { ttft, tpot, e2e, ..Slo::default() } }
    }

    fn describe(&mut self, id: BackendId) {
        let slots =
            self.any(&[Slots::Unknown, Slots::Known(2), Slots::Known(9), Slots::Presumed(1)]);
        let capacity =
            Capacity { slots, kv_limit: self.one_in(4).then_some(9000), ..Capacity::default() };
        let mut models = Vec::new();
        for pool in self.pools.clone() {
            let served = ServedModel {
                context: self.any(&[
                    Context::Unknown,
                    Context::Known(3500),
                    Context::Presumed(2048),
                ]),
                cache: self.any(&[
                    CacheSize::Tokens(20_000),
                    CacheSize::Tokens(0),
                    CacheSize::PerSlot,
                ]),
                kv_tokens: self.rng.bool().then_some(20_000),
                truncates: self.one_in(4),
                text_prompts_only: self.one_in(4),
                lacks: if self.one_in(4) { &[Endpoint::Embeddings] } else { &[] },
                unloaded: self.one_in(8),
                ..model()
            };
            models.extend((!self.one_in(12)).then_some((pool, served)));
        }
        self.scheduler.describe(self.now, id, capacity, models);
    }

    fn set_tenant(&mut self, id: TenantId) {
        let priority = if self.one_in(4) { Priority::Batch } else { Priority::Interactive };
        let rules = TenantRules {
            max_concurrency: self.one_in(3).then(|| self.rng.u32(1..6)),
            max_queue: self.one_in(3).then(|| self.rng.u32(..6)),
            requests_per_minute: self.one_in(6).then_some(20),
            tokens_per_minute: self.one_in(6).then(|| self.rng.u32(2000..90_000)),
            share: Share { weight: self.any(&[1.0, 1.0, 3.0]), priority },
        };
        self.scheduler.set_tenant(self.now, id, rules);
    }

    fn request(&mut self) -> Request {
        use Endpoint::{Chat, Completions, Embeddings, Speech};
        let (tokens, conversation) = (self.rng.u32(20..4000), self.rng.u64(1..40));
        let hash =
            |block: u64| if block < 4 { conversation % 3 } else { conversation } << 16 | block;
        let mut prompt = Prompt::from_hashes(tokens, 64, (0..u64::from(tokens) / 64).map(hash));
        prompt.preamble_blocks = self.any(&[0, 4]);
        let (ttft, e2e) =
            (self.any(&[300, 1000]), self.one_in(4).then_some(Duration::from_secs(2)));
        let tpot = self.any(&[None, Some(15), Some(40)]).map(Duration::from_millis);
        Request {
            pool: self.pool(),
            tenant: TenantId(if self.rng.bool() { 1 } else { self.rng.u64(..=TENANTS) }),
            slo: Slo { ttft: Some(Duration::from_millis(ttft)), tpot, e2e, ..Slo::default() },
            on_overload: if self.one_in(4) { OnOverload::Reject } else { OnOverload::Defer },
            priority: Priority::Interactive,
            queue_timeout: None,
            arrived: self.now,
            endpoint: if self.one_in(6) {
                self.any(&[Completions, Embeddings, Speech])
            } else {
                Chat
            },
            prompt: Arc::new(prompt),
            max_output: self.any(&[None, Some(40), Some(2000)]),
            allows_truncation: self.one_in(10),
            choices: if self.one_in(20) { 2 } else { 1 },
            streams: !self.one_in(4),
            session: self.one_in(3).then_some(conversation),
            progress: Progress::default(),
            scope: Scope {
                excluded: self.one_in(20).then(|| [self.backend()].into()),
                only: self.one_in(20).then(|| [self.backend()].into()),
                has_fallback: self.one_in(10),
                is_copy: self.one_in(30),
                ..Scope::default()
            },
        }
    }

    fn arrive(&mut self) {
        let request = self.request();
        if !self.one_in(12) {
            let ticket = self.scheduler.submit(self.now, request.clone());
            self.jobs.insert(ticket, Job { request, is_adopted: false, attempt: None });
            return;
        }
        let (backend, charge) = (self.backend(), self.rng.bool().then_some(900.0));
        if let Some(ticket) = self.scheduler.adopt(self.now, request.clone(), backend, charge) {
            let attempt =
                Running { first_token_at: self.now + 9 * STEP, tokens: 0, cached_tokens: 0 };
            self.jobs.insert(ticket, Job { request, is_adopted: true, attempt: Some(attempt) });
        }
    }

    fn obey(&mut self) {
        while let Some((ticket, decision)) = self.scheduler.next_decision() {
            let waited = self.scheduler.capped_for(self.now, ticket);
            self.note((
                self.now.since(Moment::ORIGIN),
                waited,
                self.scheduler.reserved_tokens(ticket),
            ));
            match decision {
                Ok(placement) => self.send(ticket, &placement),
                Err(refusal) => self.turn_away(ticket, refusal),
            }
        }
    }

    fn note_costs(&mut self, considered: &[Considered]) {
        for Considered { backend, cached_tokens, estimate } in considered {
            let terms = [
                estimate.start,
                estimate.ttft,
                estimate.risk,
                estimate.interference,
                estimate.price,
                estimate.cost,
            ];
            // The last bits of `exp` and `ln` differ between platforms.
            self.note((backend.0, cached_tokens, terms.map(|term| term as f32)));
        }
    }

    fn send(&mut self, ticket: Ticket, placement: &Placement) {
        let Placement { backend, prediction, concurrency, count, .. } = *placement;
        self.note((backend.0, placement.reason as u8, prediction.ttft, prediction.prompt_tokens));
        self.note((concurrency, count.tokens, placement.idle_prefill, placement.idle_step));
        self.note_costs(&placement.considered);
        let (now, allowance) = (self.now, self.rng.u32(..3));
        match self.rng.u32(..100) {
            0 => self.scheduler.deny(now, ticket, Denial::TenantFull { allowance }),
            1 => self.scheduler.deny(now, ticket, Denial::BackendFull { allowance }),
            2 => self.scheduler.deny(now, ticket, Denial::Refused(Refusal::NoRetry)),
            3 => self.scheduler.reconsider(now, ticket),
            lot => {
                if lot == 4 {
                    self.scheduler.ignore_wait(ticket);
                }
                let cached_tokens = if lot < 15 { 0 } else { prediction.cached_tokens };
                let uncached = prediction.prompt_tokens - cached_tokens;
                let micros = 10_000 + uncached * (20 + 15 * (backend.0 as u32 % 3));
                let slowness = if lot % 25 == 5 { 12 } else { 1 };
                let first_token_at = now + Duration::from_micros((micros * slowness).into());
                self.jobs.get_mut(&ticket).unwrap().attempt =
                    Some(Running { first_token_at, tokens: 0, cached_tokens });
            }
        }
    }

    fn turn_away(&mut self, ticket: Ticket, refusal: Refusal) {
        self.note(refusal);
        self.note_costs(&self.scheduler.considered_for(self.now, ticket));
        if refusal.is_of_the_pool() && self.rng.bool() {
            let pool = self.pool();
            self.scheduler.transfer(self.now, ticket, pool, Scope::default());
        } else {
            self.finish(ticket, Ending::Unused);
        }
    }

    fn finish(&mut self, ticket: Ticket, ending: Ending) {
        self.jobs.remove(&ticket);
        let used_tokens = self.scheduler.finish(self.now, ticket, ending);
        self.note(used_tokens);
    }

    fn advance(&mut self, ticket: Ticket) {
        let (now, failure, lot) = (self.now, self.any(&FAILURES), self.rng.u32(..1000));
        let Some(job) = self.jobs.get_mut(&ticket) else { return };
        if lot == 0 {
            return self.finish(ticket, Ending::Abandoned);
        }
        let Some(attempt) = job.attempt.as_mut().filter(|attempt| attempt.first_token_at <= now)
        else {
            return;
        };
        if attempt.tokens == 0 && lot < 60 && !job.is_adopted {
            job.attempt = None;
            return self.scheduler.retry(now, ticket, failure);
        }
        attempt.tokens += 1;
        if job.request.streams {
            job.request.progress.set(attempt.tokens);
            if attempt.tokens == 1 {
                self.scheduler.first_token(now, ticket);
            }
        }
        let served = Served {
            prompt_tokens: (lot % 4 > 0).then_some(job.request.prompt.token_ids),
            cached_tokens: (lot % 2 > 0).then_some(attempt.cached_tokens),
            output_tokens: Some(attempt.tokens),
            decode_time: job.request.streams.then(|| now.since(attempt.first_token_at)),
        };
        match lot {
            1 => self.finish(ticket, Ending::Broken(failure)),
            2..5 => self.scheduler.closing(ticket),
            970.. => self.finish(ticket, Ending::Served(served)),
            _ => {}
        }
    }

    /// What probes, other gateways and the operator report.
    fn control(&mut self) {
        let (now, id, pool) = (self.now, self.backend(), self.pool());
        let (tenant, number) = (TenantId(self.rng.u64(1..TENANTS)), self.rng.u32(..6));
        match self.rng.u32(..60) {
            0 => self.scheduler.probe_failed(now, id),
            1..4 => self.scheduler.probe_timed_out(now, id),
            4..7 => self.scheduler.set_draining(now, id, number == 0),
            7 => self.scheduler.put_back(now, id),
            8 => self.describe(id),
            9 => self.scheduler.pause(now, id, 50 * STEP),
            10..12 => self.set_tenant(tenant),
            12 => self.scheduler.remove_tenant(tenant),
            13 => self.scheduler.set_identity(id, number.into()),
            14 => self.scheduler.cannot_count(now, pool, id),
            15 => {
                let (rules, request, last) = (self.rules(), self.request(), self.pools[2]);
                let ticket = self.scheduler.reconfigure(now, |scheduler| {
                    scheduler.set_rules(pool, rules);
                    scheduler.set_shadow(last, number == 0);
                    scheduler.submit(now, request.clone())
                });
                self.jobs.insert(ticket, Job { request, is_adopted: false, attempt: None });
            }
            16 if number == 0 => {
                let added = self.scheduler.add_backend([id].into_iter());
                let learnt = self.scheduler.learnt_about(BackendId(0)).next();
                self.backends = self.backends.max(added.0 + 1);
                self.describe(added);
                let restored =
                    learnt.map(|old| self.scheduler.restore(added, pool, &old.knowledge));
                self.note(restored);
            }
            17..24 => self.scheduler.load_reported(
                now,
                id,
                Load { running: number - number / 3, waiting: number / 3 },
            ),
            24..40 => {
                let backend_waits = self.scheduler.allow_backend(now, id, number);
                let tenant_waits = self.scheduler.allow_tenant(now, tenant, number);
                let may_count = self.scheduler.admit_count(now, tenant);
                self.note((backend_waits, tenant_waits, may_count));
            }
            _ => self.scheduler.probe_passed(now, id),
        }
        self.note_status(id, pool, tenant);
    }

    fn note_status(&mut self, id: BackendId, pool: PoolId, tenant: TenantId) {
        let (now, scheduler) = (self.now, &self.scheduler);
        let (backend, tenant) = (scheduler.status(now, id), scheduler.tenant_status(now, tenant));
        let counters: Vec<_> = scheduler.counters(now, pool).iter().map(|(id, _)| id.0).collect();
        let learnt: Vec<_> = scheduler.learnt_about(id).collect();
        let is_served = (scheduler.is_served(pool), scheduler.is_in_service(pool));
        self.note((scheduler.queued(pool), is_served, counters, backend.health as u8));
        self.note((backend.in_flight, backend.outside, backend.slots, backend.prefix_blocks));
        self.note((backend.warm_up_allowance, tenant.in_flight, tenant.queued));
        self.note([tenant.requests, tenant.tokens].map(|left| left.map(|left| left.remaining)));
        for Learnt { knowledge: known, slowdown, cache_tokens, .. } in learnt {
            let figures =
                [known.error, known.step_tokens, known.tokens_per_chunk, known.mean_reply];
            let figures = figures.into_iter().chain(known.seconds).chain([slowdown]);
            let figures: Vec<_> = figures.map(|figure| figure as f32).collect();
            self.note((known.samples, known.slots, cache_tokens, figures));
        }
    }

    /// Calm stretches alternate with overload.
    fn run(mut self) -> u64 {
        for step in 0..STEPS {
            self.now = self.now + STEP;
            if self.scheduler.next_tick() <= self.now {
                self.scheduler.tick(self.now);
                self.obey();
            }
            if self.one_in(if step / 800 % 2 == 0 { 12 } else { 2 }) {
                self.arrive();
                self.obey();
            }
            if self.one_in(8) {
                self.control();
                self.obey();
            }
            for ticket in self.jobs.keys().copied().collect::<Vec<_>>() {
                self.advance(ticket);
                self.obey();
            }
            self.note(self.scheduler.next_tick().since(Moment::ORIGIN));
        }
        self.digest.digest()
    }
}

#[test]
fn the_same_events_give_the_stored_decisions() {
    let line = |seed| format!("{:016x} seed {seed}\n", Driver::new(seed).run());
    let digests: String = (0..SEEDS).map(line).collect();
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scheduler/decisions.txt");
    let renewed = concat!(env!("CARGO_TARGET_TMPDIR"), "/scheduler-decisions.txt");
    std::fs::write(renewed, &digests).unwrap();
    let expected = std::fs::read_to_string(stored).unwrap();
    let changed: Vec<_> = digests.lines().filter(|line| !expected.contains(line)).collect();
    assert!(digests == expected, "{changed:#?}\nIf that is intended: cp {renewed} {stored}");
}
