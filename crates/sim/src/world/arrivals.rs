//! When the next call arrives: at its own time, or once a client or an agent is ready to send it.

use std::borrow::Cow;
use std::collections::VecDeque;

use tailwise_core::{Moment, Outcome};
use tailwise_workload::Call;

use super::agents::Crew;
use crate::{Clients, Scenario, Tenant};

pub(super) struct Arrival<'a> {
    pub at: Moment,
    pub tenant: usize,
    pub call: Cow<'a, Call>,
    pub block_tokens: u32,
    /// Which of its tenant's agents sent it.
    pub agent: Option<usize>,
    pub session: Option<u64>,
}

pub(super) struct Arrivals<'a> {
    tenants: &'a [Tenant],
    /// The traces' calls that are still to come, each with its tenant.
    calls: VecDeque<(usize, &'a Call)>,
    clients: Option<Clients>,
    thinking: u32,
    /// When the first of those is done.
    thought: Option<Moment>,
    /// For each tenant.
    agents: Vec<Option<Crew<'a>>>,
    rng: fastrand::Rng,
}

impl<'a> Arrivals<'a> {
    pub fn new(scenario: &Scenario, tenants: &'a [Tenant]) -> Self {
        let calls_of = |(index, tenant): (usize, &'a Tenant)| {
            tenant.trace.calls.iter().map(move |call| (index, call))
        };
        let mut calls: Vec<_> = tenants.iter().enumerate().flat_map(calls_of).collect();
        calls.sort_by_key(|(_, call)| call.at);
        let crew = |(index, tenant): (usize, &'a Tenant)| {
            Some(Crew::new(index, tenant.agents.as_ref()?, scenario.seed))
        };
        let mut arrivals = Self {
            tenants,
            calls: calls.into(),
            clients: scenario.clients,
            thinking: scenario.clients.map_or(0, |clients| clients.count.max(1)),
            thought: None,
            agents: tenants.iter().enumerate().map(crew).collect(),
            rng: fastrand::Rng::with_seed(scenario.seed),
        };
        arrivals.thought = arrivals.first_done(Moment::ORIGIN, arrivals.thinking);
        arrivals
    }

    /// `None` while all wait for replies, and after the last call.
    pub fn next_at(&self) -> Option<Moment> {
        let turns = self.agents.iter().flatten().filter_map(Crew::next_at);
        turns.chain(self.next_of_traces()).min()
    }

    /// Takes the call that is due `at` the moment that [`Self::next_at`] gave.
    pub fn take(&mut self, at: Moment) -> Option<Arrival<'a>> {
        if self.next_of_traces() != Some(at) {
            return self.agents.iter_mut().flatten().find(|it| it.next_at() == Some(at))?.take();
        }
        let (tenant, call) = self.calls.pop_front()?;
        self.thinking = self.thinking.saturating_sub(1);
        self.thought = self.first_done(at, self.thinking);
        let (call, block_tokens) = (Cow::Borrowed(call), self.tenants[tenant].trace.block_tokens);
        Some(Arrival { at, tenant, call, block_tokens, agent: None, session: None })
    }

    pub fn answered(&mut self, now: Moment, arrival: &Arrival<'_>, outcome: Outcome) {
        if let Some((agent, crew)) = arrival.agent.zip(self.agents[arrival.tenant].as_mut()) {
            crew.answered(now, agent, outcome);
        } else {
            self.thinking += 1;
            self.thought = self.thought.into_iter().chain(self.first_done(now, 1)).min();
        }
    }

    fn next_of_traces(&self) -> Option<Moment> {
        let (_, call) = self.calls.front()?;
        if self.clients.is_some() { self.thought } else { Some(Moment::ORIGIN + call.at) }
    }

    /// The least of so many exponential times is exponential too, whenever each began.
    fn first_done(&mut self, now: Moment, thinking: u32) -> Option<Moment> {
        let mean = self.clients?.think_time.checked_div(thinking)?;
        Some(now + mean.mul_f64(-(1.0 - self.rng.f64()).ln()))
    }
}
