//! One gateway, or several replicas that take the requests in turn and tell each other of them as
//! the router does. Backends' slots are shared as Redis shares them; tenants' limits are not.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tailwise_core::Moment;
use tailwise_scheduler::{
    BackendId, Decision, Denial, Ending, Failure, PoolId, Progress, Request, Scheduler, Slots,
    Ticket as LocalTicket,
};

use crate::scenario::discovered;
use crate::{Replicas, Scenario};

/// How often a busy replica reports its streams' progress, and asks for the slots that it waits for.
const REPORT_PERIOD: Duration = Duration::from_millis(25);

/// A request, among those of all gateways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Ticket {
    gateway: usize,
    own: LocalTicket,
}

pub(super) struct Gateways {
    gateways: Vec<Gateway>,
    news_delay: Duration,
    /// For each backend, the slots that it reports.
    slots: Vec<Option<u32>>,
    submitted: usize,
    /// Empty if there is one gateway.
    shared: BTreeMap<Ticket, Shared>,
    /// What is on its way to the other gateways, and when it gets there.
    news: VecDeque<(Moment, News)>,
    next_report: Moment,
    stopwatch: fn() -> Duration,
    pub scheduling_time: Duration,
}

struct Gateway {
    scheduler: Scheduler,
    /// The other gateways' requests, as they stand in its scheduler.
    adopted: BTreeMap<Ticket, LocalTicket>,
    /// The backends at which it was denied a slot, and still waits for one.
    wanted: Vec<BackendId>,
}

struct Shared {
    /// As the other gateways see it. Its progress is what they last heard.
    request: Request,
    true_progress: Progress,
    backend: Option<BackendId>,
}

enum News {
    Waiting(Ticket, Request),
    Started(Ticket, Request, BackendId),
    FirstToken(Ticket, Progress),
    Ended(Ticket, Ending),
    Running(Vec<(Progress, u32)>),
}

impl Gateways {
    /// Each has one pool, under the same id.
    pub fn new(scenario: &Scenario) -> (Self, PoolId) {
        let Replicas { count, news_delay } = scenario.replicas;
        let new_gateway = || {
            let mut scheduler = Scheduler::new(scenario.settings, scenario.fleet.len());
            let pool = scheduler.add_pool(scenario.rules);
            for backend in (0..scenario.fleet.len()).filter(|_| count > 1) {
                scheduler.set_identity(BackendId(backend), backend as u64);
            }
            (Gateway { scheduler, adopted: BTreeMap::new(), wanted: Vec::new() }, pool)
        };
        let (first, pool) = new_gateway();
        let slots = |profile| match discovered(profile).0.slots {
            Slots::Known(slots) => Some(slots),
            _ => None,
        };
        let gateways = Self {
            gateways: [first].into_iter().chain((1..count).map(|_| new_gateway().0)).collect(),
            news_delay,
            slots: scenario.fleet.iter().map(slots).collect(),
            submitted: 0,
            shared: BTreeMap::new(),
            news: VecDeque::new(),
            next_report: Moment::ORIGIN,
            stopwatch: scenario.stopwatch,
            scheduling_time: Duration::ZERO,
        };
        (gateways, pool)
    }

    /// For what every gateway finds out by itself, as from its probes.
    pub fn each(&mut self, mut event: impl FnMut(&mut Scheduler)) {
        (0..self.gateways.len()).for_each(|gateway| self.timed(gateway, &mut event));
    }

    fn timed<T>(&mut self, gateway: usize, event: impl FnOnce(&mut Scheduler) -> T) -> T {
        let began = (self.stopwatch)();
        let result = event(&mut self.gateways[gateway].scheduler);
        self.scheduling_time += (self.stopwatch)() - began;
        result
    }

    pub fn all(&self) -> impl Iterator<Item = &Scheduler> {
        self.gateways.iter().map(|gateway| &gateway.scheduler)
    }

    pub fn first(&self) -> &Scheduler {
        &self.gateways[0].scheduler
    }

    pub fn submit(&mut self, now: Moment, request: Request) -> Ticket {
        let gateway = self.submitted % self.gateways.len();
        self.submitted += 1;
        let shared = (self.gateways.len() > 1).then(|| Shared {
            request: Request { progress: Progress::default(), ..request.clone() },
            true_progress: request.progress.clone(),
            backend: None,
        });
        let ticket = Ticket { gateway, own: self.timed(gateway, |it| it.submit(now, request)) };
        if let Some(shared) = shared {
            if self.gateways[gateway].scheduler.waits_with_deadline(ticket.own) {
                self.tell(now, News::Waiting(ticket, shared.request.clone()));
            }
            self.shared.insert(ticket, shared);
        }
        ticket
    }

    pub fn next_decision(&mut self, now: Moment) -> Option<(Ticket, Decision)> {
        loop {
            let (ticket, decision) =
                self.gateways.iter_mut().enumerate().find_map(|(gateway, it)| {
                    let (own, decision) = it.scheduler.next_decision()?;
                    Some((Ticket { gateway, own }, decision))
                })?;
            match decision {
                Ok(placement) if !self.claim(now, ticket, placement.backend) => {}
                decision => return Some((ticket, decision)),
            }
        }
    }

    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        if let Some(shared) = self.shared.get(&ticket) {
            self.tell(now, News::FirstToken(ticket, shared.request.progress.clone()));
        }
        self.timed(ticket.gateway, |it| it.first_token(now, ticket.own));
    }

    pub fn retry(&mut self, now: Moment, ticket: Ticket, failure: Failure) {
        self.leave_backend(now, ticket);
        self.timed(ticket.gateway, |it| it.retry(now, ticket.own, failure));
    }

    pub fn next_preemption(&mut self) -> Option<Ticket> {
        let mut gateways = self.gateways.iter_mut().enumerate();
        gateways.find_map(|(gateway, it)| {
            Some(Ticket { gateway, own: it.scheduler.next_preemption()? })
        })
    }

    pub fn requeue(&mut self, now: Moment, ticket: Ticket) {
        self.leave_backend(now, ticket);
        self.timed(ticket.gateway, |it| it.requeue(now, ticket.own));
    }

    fn leave_backend(&mut self, now: Moment, ticket: Ticket) {
        self.shared.entry(ticket).and_modify(|shared| shared.backend = None);
        self.tell(now, News::Ended(ticket, Ending::Unused));
    }

    pub fn finish(&mut self, now: Moment, ticket: Ticket, ending: Ending) {
        self.shared.remove(&ticket);
        // Each replica judges health from its own attempts.
        let told = if matches!(ending, Ending::Broken(_)) { Ending::Unused } else { ending };
        self.tell(now, News::Ended(ticket, told));
        self.timed(ticket.gateway, |it| it.finish(now, ticket.own, ending));
    }

    pub fn next_tick(&self) -> Moment {
        let news = self.news.front().map(|(at, _)| *at);
        let report = (!self.shared.is_empty()).then_some(self.next_report);
        let ticks = self.all().map(Scheduler::next_tick);
        ticks.chain(news).chain(report).min().unwrap_or(Moment::ORIGIN)
    }

    pub fn tick(&mut self, now: Moment) {
        if self.gateways.len() == 1 {
            return self.timed(0, |alone| alone.tick(now));
        }
        if self.next_report <= now {
            self.report(now);
        }
        while let Some((_, news)) = self.news.pop_front_if(|(at, _)| *at <= now) {
            self.deliver(now, news);
        }
        self.each(|scheduler| {
            if scheduler.next_tick() <= now {
                scheduler.tick(now);
            }
        });
    }
}

/// News.
impl Gateways {
    fn tell(&mut self, now: Moment, news: News) {
        if self.gateways.len() > 1 {
            self.news.push_back((now + self.news_delay, news));
        }
    }

    fn report(&mut self, now: Moment) {
        self.next_report = now + REPORT_PERIOD;
        let chunks = |it: &Shared| (it.request.progress.clone(), it.true_progress.get());
        self.tell(now, News::Running(self.shared.values().map(chunks).collect()));
        self.renew_allowances(now);
    }

    fn deliver(&mut self, now: Moment, news: News) {
        let as_heard = |request: &Request| Request { arrived: now, ..request.clone() };
        match news {
            News::Waiting(ticket, request) => {
                self.hear(ticket, |scheduler, _| scheduler.adopt_waiting(now, as_heard(&request)))
            }
            News::Started(ticket, request, backend) => self.hear(ticket, |scheduler, waited| {
                let adopted = scheduler.adopt(now, as_heard(&request), backend, None);
                if let Some(waited) = waited {
                    scheduler.finish(now, waited, Ending::Unused);
                }
                adopted
            }),
            News::FirstToken(ticket, progress) => {
                progress.set(progress.get().max(1));
                self.hear(ticket, |scheduler, adopted| {
                    adopted.inspect(|adopted| scheduler.first_token(now, *adopted))
                });
            }
            News::Ended(ticket, ending) => {
                self.hear(ticket, |scheduler, adopted| {
                    scheduler.finish(now, adopted?, ending);
                    None
                });
                self.renew_allowances(now);
            }
            News::Running(streams) => {
                streams.into_iter().for_each(|(progress, chunks)| progress.set(chunks));
            }
        }
    }

    /// Calls `event` on each of the other gateways. It gets the ticket that the request has there,
    /// and returns the one that it has afterwards.
    fn hear(
        &mut self,
        ticket: Ticket,
        event: impl Fn(&mut Scheduler, Option<LocalTicket>) -> Option<LocalTicket>,
    ) {
        for (index, Gateway { scheduler, adopted, .. }) in self.gateways.iter_mut().enumerate() {
            if index != ticket.gateway {
                let after = event(scheduler, adopted.remove(&ticket));
                adopted.extend(after.map(|after| (ticket, after)));
            }
        }
    }
}

/// Slots.
impl Gateways {
    /// Takes a slot and tells the others, or gives the placement back if they have taken the last.
    fn claim(&mut self, now: Moment, ticket: Ticket, backend: BackendId) -> bool {
        if let Some(allowance) = self.allowance(ticket.gateway, backend)
            && self.held(backend, |gateway| gateway == ticket.gateway) >= allowance
        {
            let Gateway { scheduler, wanted, .. } = &mut self.gateways[ticket.gateway];
            scheduler.deny(now, ticket.own, Denial::BackendFull { allowance });
            if !wanted.contains(&backend) {
                wanted.push(backend);
            }
            self.tell(now, News::Ended(ticket, Ending::Unused));
            return false;
        }
        if let Some(shared) = self.shared.get_mut(&ticket) {
            shared.backend = Some(backend);
            let started = News::Started(ticket, shared.request.clone(), backend);
            self.tell(now, started);
        }
        true
    }

    fn renew_allowances(&mut self, now: Moment) {
        for gateway in 0..self.gateways.len() {
            for backend in std::mem::take(&mut self.gateways[gateway].wanted) {
                let allowance = self.allowance(gateway, backend).unwrap_or(u32::MAX);
                let Gateway { scheduler, wanted, .. } = &mut self.gateways[gateway];
                if scheduler.allow_backend(now, backend, allowance) {
                    wanted.push(backend);
                }
            }
        }
    }

    /// How many of a backend's slots the other gateways leave to this one, if it reports any.
    fn allowance(&self, gateway: usize, backend: BackendId) -> Option<u32> {
        Some(self.slots[backend.0]?.saturating_sub(self.held(backend, |other| other != gateway)))
    }

    fn held(&self, backend: BackendId, by: impl Fn(usize) -> bool) -> u32 {
        let there = self.shared.iter().filter(|(_, shared)| shared.backend == Some(backend));
        there.filter(|(ticket, _)| by(ticket.gateway)).count() as u32
    }
}
