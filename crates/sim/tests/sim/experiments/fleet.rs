//! An experiment on the real scheduler and emulated engines, in virtual time. Each arm is a pool,
//! as in the gateway.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use tailwise_core::{
    Endpoint, Moment, OnOverload, Outcome, Policy, Priority, Record, Role, Slo, TokenCount, Trial,
};
use tailwise_emulator::Profile;
use tailwise_emulator::model::{self, BLOCK_TOKENS, Engine, Event, EventKind};
use tailwise_prompt::Prompt;
use tailwise_scheduler::{
    BackendId, Ending, Placement, PoolId, Progress, Request, Rules, Scheduler, Scope, Served,
    TenantId, Ticket,
};
use tailwise_sim::{Scenario, discovered};
use tailwise_store::state::{Epoch, EpochArm, InService};

use super::traffic::{exponential, lognormal};

/// Tight enough that a busy backend misses it.
const SLO: Slo = Slo {
    ttft: Some(Duration::from_millis(250)),
    ttft_per_1k_tokens: Duration::ZERO,
    tpot: Some(Duration::from_millis(20)),
    e2e: None,
    percentile: 99.0,
};

#[derive(Clone, Debug)]
pub struct Case {
    pub profile: &'static str,
    /// The control first.
    pub arms: [Arm; 2],
    pub load: Load,
    pub requests: usize,
    /// The second arm is a shadow, with this `max_concurrency`.
    pub max_copies: Option<usize>,
    /// The last backend is drained while the requests with these numbers arrive.
    pub drained: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Arm {
    pub backends: usize,
    pub share: f64,
    /// Times the usual time for everything, and times the usual length of a reply.
    pub slowness: f64,
    pub verbosity: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum Load {
    /// Conversations a second, whatever the replies take.
    Open(f64),
    /// Each client starts a conversation when its last has ended.
    Closed(usize),
    /// Each client has one conversation, which never ends.
    Sessions(usize),
}

struct Conversation {
    hash: u64,
    arm: usize,
    turns_left: u32,
    prompt_tokens: u32,
}

struct Flight {
    conversation: usize,
    ticket: Ticket,
    arrived: Moment,
    progress: Progress,
    /// The length of its reply on an arm of verbosity 1.
    output_tokens: f64,
    record: Record,
}

struct Run<'a> {
    case: &'a Case,
    rng: Rng,
    now: Moment,
    scheduler: Scheduler,
    pools: Vec<PoolId>,
    /// Each with its arm.
    engines: Vec<(usize, Engine)>,
    conversations: Vec<Conversation>,
    /// When each conversation's next turn arrives.
    due: BinaryHeap<Reverse<(Moment, usize)>>,
    flights: HashMap<u64, Flight>,
    ids: HashMap<Ticket, u64>,
    arrivals: usize,
    copies: usize,
    epoch: Epoch,
    records: Vec<Record>,
}

impl Case {
    /// The records are in the order in which they end.
    pub fn run(&self, seed: u64) -> (Epoch, Vec<Record>) {
        let mut run = Run::new(self, seed);
        let mut events = Vec::new();
        while run.arrivals < self.requests || !run.flights.is_empty() {
            let arrival = run.due.peek().map(|due| due.0).filter(|_| run.arrivals < self.requests);
            let steps = run.engines.iter().filter_map(|(_, engine)| engine.next_deadline());
            let tick = run.scheduler.next_tick();
            run.now = steps.chain(arrival.map(|due| due.0)).fold(tick, Moment::min).max(run.now);
            run.engines.iter_mut().for_each(|(_, engine)| engine.advance(run.now, &mut events));
            events.drain(..).for_each(|event| run.observe(event));
            if arrival.is_some_and(|(at, _)| at <= run.now) {
                run.arrive();
            }
            if tick <= run.now {
                run.scheduler.tick(run.now);
            }
            run.follow_decisions();
        }
        (run.epoch, run.records)
    }
}

impl<'a> Run<'a> {
    fn new(case: &'a Case, seed: u64) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Moment::ORIGIN);
        let profile: Profile = case.profile.parse().unwrap();
        let backends = case.arms.iter().map(|arm| arm.backends).sum();
        let mut scheduler = Scheduler::new(Scenario::new(Vec::new()).settings, backends);
        let (mut pools, mut engines, mut epoch) = (Vec::new(), Vec::new(), Epoch::default());
        for (at, arm) in case.arms.iter().enumerate() {
            pools.push(scheduler.add_pool(Rules { policy: Policy::Slo, slo: SLO }));
            let ids = engines.len()..engines.len() + arm.backends;
            for id in ids.clone().map(BackendId) {
                let mut engine = Engine::new(profile, rng.u64(..)).unwrap();
                engine.set_slowdown(arm.slowness);
                engines.push((at, engine));
                let (capacity, offer) = discovered(&profile);
                scheduler.describe(now, id, capacity, vec![(pools[at], offer)]);
                scheduler.probe_passed(now, id);
            }
            epoch.arms.push(EpochArm {
                name: at.to_string(),
                backends: ids.map(|id| id.to_string()).collect(),
                share: arm.share,
                shadow: at > 0 && case.max_copies.is_some(),
                ..EpochArm::default()
            });
        }
        let mut run = Self {
            case,
            rng,
            now,
            scheduler,
            pools,
            engines,
            conversations: Vec::new(),
            due: BinaryHeap::new(),
            flights: HashMap::new(),
            ids: HashMap::new(),
            arrivals: 0,
            copies: 0,
            epoch,
            records: Vec::new(),
        };
        run.set_drained(false);
        match case.load {
            Load::Open(rate) => {
                let mut at = now;
                for _ in 0..case.requests {
                    at = at + Duration::from_secs_f64(exponential(&mut run.rng, 1.0 / rate));
                    run.begin_conversation(at);
                }
            }
            Load::Closed(clients) | Load::Sessions(clients) => {
                (0..clients).for_each(|_| run.begin_conversation(now));
            }
        }
        run
    }

    fn begin_conversation(&mut self, at: Moment) {
        let is_endless = matches!(self.case.load, Load::Sessions(_));
        self.due.push(Reverse((at, self.conversations.len())));
        self.conversations.push(Conversation {
            hash: self.rng.u64(..),
            arm: usize::from(self.rng.f64() >= self.case.arms[0].share),
            turns_left: if is_endless { u32::MAX } else { self.rng.u32(1..=3) },
            prompt_tokens: (300.0 * lognormal(&mut self.rng, 0.5)) as u32,
        });
    }

    fn set_drained(&mut self, is_drained: bool) {
        self.scheduler.set_draining(self.now, BackendId(self.engines.len() - 1), is_drained);
        let mut backends = self.case.arms.map(|arm| arm.backends as u32).to_vec();
        backends[1] -= u32::from(is_drained);
        let at_ms = self.elapsed().as_millis() as u64;
        self.epoch.note_in_service(InService { at_ms, backends });
    }

    fn arrive(&mut self) {
        let Reverse((_, conversation)) = self.due.pop().unwrap();
        let drained = &self.case.drained;
        if !drained.is_empty() && [drained.start, drained.end].contains(&self.arrivals) {
            self.set_drained(drained.contains(&self.arrivals));
        }
        self.arrivals += 1;
        let Conversation { hash, arm, prompt_tokens, .. } = self.conversations[conversation];
        let (id, arrived_at) = (2 * self.arrivals as u64, SystemTime::UNIX_EPOCH + self.elapsed());
        let is_copied = (hash as f64 / u64::MAX as f64) < self.case.arms[1].share;
        let pair = (self.case.max_copies.is_some() && is_copied).then_some(id);
        let record = Record {
            conversation: Some(hash),
            arm: Some(arm.to_string().into()),
            trial: Some(Trial { experiment: "x".into(), epoch: 0, role: Role::Member, pair }),
            streamed: true,
            prompt_tokens: Some(TokenCount { tokens: prompt_tokens, estimated: false }),
            ..Record::new("".into(), arrived_at, Endpoint::Chat, SLO)
        };
        let output_tokens = 12.0 * lognormal(&mut self.rng, 0.5);
        self.submit(id, conversation, arm, output_tokens, record);
    }

    fn submit(&mut self, id: u64, conversation: usize, arm: usize, tokens: f64, record: Record) {
        let (prompt_tokens, progress) = (record.prompt_tokens.unwrap().tokens, Progress::default());
        let request = Request {
            pool: self.pools[arm],
            tenant: TenantId::NONE,
            slo: SLO,
            on_overload: OnOverload::Defer,
            priority: Priority::Interactive,
            queue_timeout: None,
            arrived: self.now,
            endpoint: Endpoint::Chat,
            prompt: Arc::new(Prompt::from_hashes(prompt_tokens, 64, block_hashes(&record, 64))),
            max_output: None,
            allows_truncation: false,
            choices: 1,
            streams: true,
            session: None,
            progress: progress.clone(),
            scope: Scope { is_copy: record.has_role(Role::Shadow), ..Scope::default() },
        };
        let (ticket, arrived) = (self.scheduler.submit(self.now, request), self.now);
        self.ids.insert(ticket, id);
        let flight =
            Flight { conversation, ticket, arrived, progress, output_tokens: tokens, record };
        self.flights.insert(id, flight);
    }

    fn follow_decisions(&mut self) {
        while let Some((ticket, decision)) = self.scheduler.next_decision() {
            let id = self.ids[&ticket];
            let trial = self.flights.get_mut(&id).unwrap().record.trial.as_mut().unwrap();
            match decision {
                Ok(placement) => self.send(id, &placement),
                Err(refusal) if refusal.is_of_the_pool() && trial.role == Role::Member => {
                    trial.role = Role::Diverted;
                    self.scheduler.transfer(self.now, ticket, self.pools[0], Scope::default());
                }
                Err(_) => self.end(id, Outcome::Rejected, Ending::Unused),
            }
        }
    }

    fn send(&mut self, id: u64, placement: &Placement) {
        let flight = self.flights.get_mut(&id).unwrap();
        let (record, (arm, engine)) = (&mut flight.record, &mut self.engines[placement.backend.0]);
        let unsent = record.clone();
        record.queued = self.now.since(flight.arrived);
        (record.dispatched_after, record.attempts) = (Some(record.queued), 1);
        record.backend = Some(placement.backend.0.to_string().into());
        record.concurrency = Some(placement.concurrency);
        record.engine_state.slots = self.scheduler.status(self.now, placement.backend).slots;
        let request = model::Request {
            id,
            prompt_tokens: record.prompt_tokens.unwrap().tokens,
            output_tokens: (flight.output_tokens * self.case.arms[*arm].verbosity).round() as u32
                + 2,
            block_hashes: block_hashes(record, BLOCK_TOKENS).collect(),
        };
        engine.submit(self.now, request).unwrap();

        let trial = unsent.trial.clone().unwrap();
        let is_due = trial.role == Role::Member && trial.pair.is_some();
        if is_due && Some(self.copies) < self.case.max_copies {
            self.copies += 1;
            let (conversation, tokens) = (flight.conversation, flight.output_tokens);
            let copy = Record {
                arm: Some("1".into()),
                trial: Some(Trial { role: Role::Shadow, ..trial }),
                arrived_at: SystemTime::UNIX_EPOCH + self.elapsed(),
                ..unsent
            };
            self.submit(id + 1, conversation, 1, tokens, copy);
        }
    }

    fn observe(&mut self, event: Event) {
        let Flight { record, progress, arrived, ticket, .. } =
            self.flights.get_mut(&event.id).unwrap();
        let waited = event.at.since(*arrived);
        match event.kind {
            EventKind::Started { cached_tokens } => record.cached_tokens = Some(cached_tokens),
            EventKind::Token => {
                progress.set(progress.get() + 1);
                if record.ttft.is_none() {
                    record.ttft = Some(waited);
                    self.scheduler.first_token(self.now, *ticket);
                }
            }
            EventKind::Finished => {
                let (tokens, decode_time) = (progress.get(), waited - record.ttft.unwrap());
                record.tpot = Some(decode_time / (tokens - 1));
                record.output_tokens = Some(TokenCount { tokens, estimated: false });
                let served = Served {
                    prompt_tokens: record.prompt_tokens.map(|count| count.tokens),
                    cached_tokens: record.cached_tokens,
                    output_tokens: Some(tokens),
                    decode_time: Some(decode_time),
                };
                self.end(event.id, Outcome::Ok, Ending::Served(served));
            }
        }
    }

    fn end(&mut self, id: u64, outcome: Outcome, ending: Ending) {
        let Flight { conversation: at, ticket, arrived, mut record, .. } =
            self.flights.remove(&id).unwrap();
        self.scheduler.finish(self.now, ticket, ending);
        (record.outcome, record.e2e) = (outcome, self.now.since(arrived));
        record.verdict = SLO.judge(&record);
        if record.has_role(Role::Shadow) {
            self.copies -= 1;
            // A copy that found no room has no record.
            return self.records.extend((outcome == Outcome::Ok).then_some(record));
        }
        self.records.push(record);
        let conversation = &mut self.conversations[at];
        conversation.turns_left -= 1;
        conversation.prompt_tokens += 100;
        match (conversation.turns_left, self.case.load) {
            (0, Load::Open(_)) => {}
            (0, _) => self.begin_conversation(self.now),
            (_, Load::Closed(_)) => self.due.push(Reverse((self.now, at))),
            (_, load) => {
                let mean = if matches!(load, Load::Sessions(_)) { 8.0 } else { 2.0 };
                let thinking = Duration::from_secs_f64(exponential(&mut self.rng, mean));
                self.due.push(Reverse((self.now + thinking, at)));
            }
        }
    }

    fn elapsed(&self) -> Duration {
        self.now.since(Moment::ORIGIN)
    }
}

/// Each turn's prompt starts with that of the turn before.
fn block_hashes(record: &Record, block_tokens: u32) -> impl Iterator<Item = u64> + use<> {
    let mut rng = Rng::with_seed(record.conversation.unwrap());
    (0..record.prompt_tokens.unwrap().tokens / block_tokens).map(move |_| rng.u64(..))
}
