//! The event loop: it plays the gateway between the scheduler and the engines.

mod agents;
mod arrivals;
mod gateways;
mod giving_way;
mod incidents;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tailwise_core::{Endpoint, EngineKind, Moment, Outcome, Priority, Verdict};
use tailwise_emulator::model::{Engine, Event, EventKind};
use tailwise_emulator::{InvalidProfile, Profile};
use tailwise_scheduler::{
    BackendId, Ending, Failure, Placement, PoolId, Progress, Refusal, Request, Scope, Served,
    Spill, TenantId,
};

use crate::scenario::discovered;
use crate::{Fate, Results, Scenario, Tenant, prompts};
use arrivals::{Arrival, Arrivals};
use gateways::{Gateways, Ticket};

/// From a decision to the engine, as over a local network.
const DISPATCH_DELAY: Duration = Duration::from_micros(200);
const LOAD_REPORT_PERIOD: Duration = Duration::from_secs(2);
/// Of a model that takes what spills, in prompt tokens, as providers charge.
const OUTPUT_PRICE: f64 = 4.0;
/// Engine ids from here up are outside traffic.
const OUTSIDE: u64 = 1 << 40;

pub(crate) struct World<'a> {
    scenario: &'a Scenario,
    tenants: &'a [Tenant],
    arrivals: Arrivals<'a>,
    tenant_loads: Vec<Load>,
    rng: fastrand::Rng,
    now: Moment,
    scheduler: Gateways,
    pool: PoolId,
    spill: Option<Spill>,
    backends_needed: Option<f64>,
    machines: Vec<Machine>,
    /// When engines next have something to do. An entry may be early, after a cancellation.
    steps: BTreeSet<(Moment, usize)>,
    fates: Vec<Fate>,
    live: Vec<Option<Live<'a>>>,
    by_ticket: HashMap<Ticket, usize>,
    departures: BTreeSet<(Moment, usize)>,
    next_load_report: Moment,
    stray_decisions: usize,
}

struct Machine {
    /// `None` while it is down.
    engine: Option<Engine>,
    outside_share: f64,
    load: Load,
}

/// Requests on engines.
#[derive(Clone, Copy, Default)]
struct Load {
    now: u32,
    peak: u32,
}

struct Live<'a> {
    arrival: Arrival<'a>,
    ticket: Ticket,
    streams: bool,
    progress: Progress,
    running_on: Option<usize>,
    /// When it reaches that engine.
    reaches_engine: Moment,
    first_token: Option<Moment>,
    tokens: u32,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario, tenants: &'a [Tenant]) -> Result<Self, InvalidProfile> {
        let (mut scheduler, pool) = Gateways::new(scenario);
        let mut spill = None;
        scheduler.each(|scheduler| {
            let pool = scenario.spill_ttft.map(|_| scheduler.add_pool(scenario.rules));
            spill = pool.map(|pool| Spill { pool, input_price: 1.0, output_price: OUTPUT_PRICE });
        });
        let mut rng = fastrand::Rng::with_seed(scenario.seed);
        let mut machines = Vec::new();
        for (index, profile) in scenario.fleet.iter().enumerate() {
            let context = profile.context.saturating_add(scenario.reply_room);
            let roomy = Profile { context, kv_tokens: profile.kv_tokens.max(context), ..*profile };
            let engine = Some(Engine::new(roomy, rng.u64(..))?);
            machines.push(Machine { engine, outside_share: 0.0, load: Load::default() });
            scheduler.each(|scheduler| {
                let (capacity, offer) = discovered(profile);
                scheduler.describe(Moment::ORIGIN, BackendId(index), capacity, vec![(pool, offer)]);
                scheduler.probe_passed(Moment::ORIGIN, BackendId(index));
            });
        }
        for (index, tenant) in tenants.iter().enumerate() {
            scheduler.each(|it| it.set_tenant(Moment::ORIGIN, tenant_id(index), tenant.rules));
        }
        Ok(Self {
            scenario,
            tenants,
            arrivals: Arrivals::new(scenario, tenants),
            tenant_loads: vec![Load::default(); tenants.len()],
            rng,
            now: Moment::ORIGIN,
            scheduler,
            pool,
            spill,
            backends_needed: None,
            machines,
            steps: BTreeSet::new(),
            fates: Vec::new(),
            live: Vec::new(),
            by_ticket: HashMap::new(),
            departures: BTreeSet::new(),
            next_load_report: Moment::ORIGIN,
            stray_decisions: 0,
        })
    }

    pub fn run(mut self) -> Results {
        let mut events = Vec::new();
        while self.arrivals.next_at().is_some() || !self.by_ticket.is_empty() {
            let arrival = self.arrivals.next_at();
            let steps = self.steps.first().map(|(at, _)| *at).into_iter();
            let departure = self.departures.first().copied();
            let tick = self.scheduler.next_tick();
            self.now = steps
                .chain(arrival)
                .chain(departure.map(|it| it.0))
                .fold(tick, Moment::min)
                .max(self.now);

            self.advance_engines(&mut events);
            events
                .drain(..)
                .filter(|event| event.id < OUTSIDE)
                .for_each(|event| self.observe(event));
            let due = arrival.filter(|at| *at <= self.now);
            if let Some(arrival) = due.and_then(|at| self.arrivals.take(at)) {
                self.arrive(arrival);
                if self.arrivals.next_at().is_none() {
                    self.backends_needed =
                        self.scheduler.first().backends_needed(self.now, self.pool);
                }
            }
            if let Some((_, index)) = departure.filter(|(at, _)| *at <= self.now) {
                self.departures.pop_first();
                self.obey();
                self.end(index, Outcome::Cancelled, Ending::Abandoned);
            }
            if tick <= self.now {
                self.report_loads();
                self.scheduler.tick(self.now);
            }
            self.obey();
        }
        let backends = || (0..self.machines.len()).map(BackendId);
        let leaks = self.scheduler.all().map(|scheduler| {
            let running = backends().map(|id| scheduler.status(self.now, id).in_flight as usize);
            let of_tenants = (0..self.tenants.len())
                .map(|at| scheduler.tenant_status(self.now, tenant_id(at)))
                .map(|status| status.in_flight as usize + status.queued);
            running.chain(of_tenants).sum::<usize>() + scheduler.queued(self.pool)
        });
        let slots = |id| self.scheduler.first().status(self.now, id).slots;
        Results {
            fates: self.fates,
            warm_up: self.scenario.warm_up,
            peak_in_flight: self.machines.iter().map(|it| it.load.peak).collect(),
            tenant_peaks: self.tenant_loads.iter().map(|load| load.peak).collect(),
            believed_slots: backends().map(slots).collect(),
            leaked: leaks.sum(),
            stray_decisions: self.stray_decisions,
            backends_needed: self.backends_needed,
            scheduling_time: self.scheduler.scheduling_time,
            preemptions: self
                .machines
                .iter()
                .filter_map(|it| it.engine.as_ref())
                .map(|it| it.load().totals.preemptions)
                .sum(),
        }
    }

    fn advance_engines(&mut self, events: &mut Vec<Event>) {
        while let Some(&(_, index)) = self.steps.first().filter(|(at, _)| *at <= self.now) {
            self.steps.pop_first();
            if let Some(engine) = &mut self.machines[index].engine {
                engine.advance(self.now, events);
                self.steps.extend(engine.next_deadline().map(|at| (at, index)));
            }
        }
    }

    fn arrive(&mut self, arrival: Arrival<'a>) {
        let index = self.fates.len();
        for (_, incident) in self.scenario.incidents.iter().filter(|(at, _)| *at == index) {
            self.suffer(*incident);
        }
        let Arrival { at, tenant: owner, ref call, block_tokens, session, .. } = arrival;
        let tenant = &self.tenants[owner];
        for (at, machine) in
            self.machines.iter_mut().enumerate().filter(|(_, it)| it.outside_share > 0.0)
        {
            if let Some(engine) =
                machine.engine.as_mut().filter(|_| self.rng.f64() < machine.outside_share)
            {
                let mut stranger = prompts::for_engine(OUTSIDE + index as u64, call, block_tokens);
                stranger.block_hashes.clear();
                let _ = engine.submit(self.now, stranger);
                self.steps.extend(engine.next_deadline().map(|due| (due, at)));
            }
        }
        let (streams, progress) = (
            self.rng.f64() < tenant.streaming.unwrap_or(self.scenario.streaming),
            Progress::default(),
        );
        let slo = tenant.slo.unwrap_or(self.scenario.rules.slo);
        let request = Request {
            pool: self.pool,
            tenant: tenant_id(owner),
            slo,
            on_overload: tenant.on_overload.unwrap_or(self.scenario.on_overload),
            priority: Priority::Interactive,
            queue_timeout: tenant.queue_timeout,
            arrived: self.now,
            endpoint: Endpoint::Chat,
            prompt: Arc::new(prompts::for_gateway(call, block_tokens)),
            max_output: None,
            allows_truncation: false,
            choices: 1,
            streams,
            session,
            scope: Scope { spill: self.spill.filter(|_| slo.has_target()), ..Scope::default() },
            progress: progress.clone(),
        };
        let ticket = self.scheduler.submit(self.now, request);
        self.by_ticket.insert(ticket, index);
        self.fates.push(Fate {
            tenant: owner,
            arrived: at.since(Moment::ORIGIN),
            prompt_tokens: call.input_tokens,
            output_tokens: call.output_tokens,
            cached_tokens: 0,
            backend: None,
            outcome: Outcome::Cancelled,
            verdict: Verdict::Excluded,
            held: Duration::ZERO,
            predicted_ttft: None,
            ttft: None,
            tpot: None,
            e2e: Duration::ZERO,
            streamed: streams,
            slo,
            backend_slowed: false,
            spilled: false,
            preemptions: 0,
        });
        self.live.push(Some(Live {
            arrival,
            ticket,
            streams,
            progress,
            running_on: None,
            reaches_engine: self.now,
            first_token: None,
            tokens: 0,
        }));
        if self.rng.f64() < self.scenario.cancelling {
            let longest_stay = self.scenario.rules.slo.ttft.unwrap_or(LOAD_REPORT_PERIOD);
            self.departures.insert((self.now + longest_stay.mul_f64(self.rng.f64()), index));
        }
    }

    fn obey(&mut self) {
        self.follow_decisions();
        while let Some(ticket) = self.scheduler.next_preemption() {
            self.preempt(ticket);
            self.follow_decisions();
        }
    }

    fn follow_decisions(&mut self) {
        while let Some((ticket, decision)) = self.scheduler.next_decision(self.now) {
            let waits =
                |at: &&usize| self.live[**at].as_ref().is_some_and(|it| it.running_on.is_none());
            let Some(&index) = self.by_ticket.get(&ticket).filter(waits) else {
                self.stray_decisions += 1;
                continue;
            };
            let outcome = match decision {
                Ok(placement) => {
                    self.send(index, ticket, &placement);
                    continue;
                }
                Err(Refusal::Spill) => {
                    self.spill(index);
                    continue;
                }
                Err(Refusal::NoBackend | Refusal::NoRetry) => Outcome::Error,
                Err(
                    Refusal::QueueFull { .. }
                    | Refusal::QueueTimeout { .. }
                    | Refusal::HoldTimeout
                    | Refusal::Shed { .. },
                ) => Outcome::Rejected,
                Err(_) => Outcome::ClientError,
            };
            self.end(index, outcome, Ending::Unused);
        }
    }

    fn send(&mut self, index: usize, ticket: Ticket, placement: &Placement) {
        let (fate, machine) = (&mut self.fates[index], &mut self.machines[placement.backend.0]);
        fate.backend = Some(placement.backend.0);
        fate.held = self.now.since(Moment::ORIGIN + fate.arrived);
        fate.predicted_ttft = Some(fate.held + placement.prediction.ttft);
        fate.backend_slowed =
            self.scheduler.first().learnt_about(placement.backend).any(|learnt| learnt.slowed);
        let Some(live) = &mut self.live[index] else { return };
        let Arrival { tenant: owner, ref call, block_tokens, .. } = live.arrival;
        let request = prompts::for_engine(index as u64, call, block_tokens);
        let delay = *self.scenario.delays.get(placement.backend.0).unwrap_or(&DISPATCH_DELAY);
        match machine.engine.as_mut().map(|engine| engine.submit(self.now + delay, request)) {
            None => self.scheduler.retry(self.now, ticket, Failure::Unreachable),
            Some(Err(tailwise_emulator::model::Refusal::QueueFull)) => {
                self.scheduler.retry(self.now, ticket, Failure::Busy)
            }
            Some(Err(_)) => self.end(index, Outcome::ClientError, Ending::Unused),
            Some(Ok(())) => {
                let due = machine.engine.as_ref().and_then(Engine::next_deadline);
                self.steps.extend(due.map(|at| (at, placement.backend.0)));
                for load in [&mut machine.load, &mut self.tenant_loads[owner]] {
                    load.now += 1;
                    load.peak = load.peak.max(load.now);
                }
                (live.running_on, live.reaches_engine) =
                    (Some(placement.backend.0), self.now + delay);
            }
        }
    }

    fn observe(&mut self, event: Event) {
        let index = event.id as usize;
        let (Some(live), fate) = (&mut self.live[index], &mut self.fates[index]) else { return };
        match event.kind {
            EventKind::Started { cached_tokens } => fate.cached_tokens = cached_tokens,
            EventKind::Token => {
                live.tokens += 1;
                live.first_token.get_or_insert(event.at);
                if live.streams {
                    live.progress.set(live.tokens);
                    if live.tokens == 1 {
                        self.scheduler.first_token(self.now, live.ticket);
                    }
                }
            }
            EventKind::Finished => {
                let decode_time = live.first_token.map(|first| event.at.since(first));
                fate.tpot = decode_time.and_then(|time| time.checked_div(live.tokens - 1));
                let is_ollama = |at: usize| self.scenario.fleet[at].engine == EngineKind::Ollama;
                let reports =
                    self.scenario.reports_cached_tokens && !live.running_on.is_some_and(is_ollama);
                let served = Served {
                    prompt_tokens: Some(fate.prompt_tokens),
                    cached_tokens: reports.then_some(fate.cached_tokens),
                    output_tokens: Some(live.tokens),
                    decode_time: decode_time.filter(|_| live.streams),
                };
                self.end(index, Outcome::Ok, Ending::Served(served));
            }
        }
    }

    fn end(&mut self, index: usize, outcome: Outcome, ending: Ending) {
        let Some(live) = self.live[index].take() else { return };
        if let Some(machine) = live.running_on.map(|at| &mut self.machines[at]) {
            machine.load.now -= 1;
            self.tenant_loads[self.fates[index].tenant].now -= 1;
            machine
                .engine
                .as_mut()
                .filter(|_| outcome != Outcome::Ok)
                .map(|engine| engine.cancel(index as u64));
        }
        self.arrivals.answered(self.now, &live.arrival, outcome);
        self.by_ticket.remove(&live.ticket);
        self.scheduler.finish(self.now, live.ticket, ending);
        let fate = &mut self.fates[index];
        let arrived = Moment::ORIGIN + fate.arrived;
        fate.outcome = outcome;
        fate.ttft = live.first_token.map(|at| at.since(arrived));
        fate.e2e = self.now.since(arrived);
        fate.verdict = fate.to_record(false).verdict;
    }

    fn report_loads(&mut self) {
        if self.now < self.next_load_report {
            return;
        }
        self.next_load_report = self.now + LOAD_REPORT_PERIOD;
        // The emulator already has the requests that are still on their way, and an engine has not.
        let mut on_the_way = vec![0; self.machines.len()];
        let lives = self.by_ticket.values().filter_map(|at| self.live[*at].as_ref());
        for backend in
            lives.filter(|it| it.reaches_engine > self.now).filter_map(|it| it.running_on)
        {
            on_the_way[backend] += 1;
        }
        for (index, (machine, profile)) in
            self.machines.iter().zip(&self.scenario.fleet).enumerate()
        {
            let tells = matches!(profile.engine, EngineKind::Vllm | EngineKind::LlamaCpp);
            if let Some(load) = machine.engine.as_ref().filter(|_| tells).map(Engine::load) {
                let waiting = load.waiting.saturating_sub(on_the_way[index]) as u32;
                let running = load.running as u32;
                let load = tailwise_scheduler::Load { running, waiting };
                self.scheduler.each(|it| it.load_reported(self.now, BackendId(index), load));
            }
        }
    }
}

fn tenant_id(index: usize) -> TenantId {
    TenantId(index as u64 + 1)
}
