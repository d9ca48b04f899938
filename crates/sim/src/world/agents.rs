//! One tenant's agents, and where each is in its conversation.

use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque};

use tailwise_core::{Moment, Outcome};
use tailwise_workload::Call;
use tailwise_workload::random::log_normal;

use super::arrivals::Arrival;
use crate::Agents;

pub(super) struct Crew<'a> {
    tenant: usize,
    agents: &'a Agents,
    /// For each agent, its conversation's number and the turns that are left of it.
    conversations: Vec<(usize, VecDeque<Call>)>,
    begun: usize,
    /// The agents that run a tool, by when that ends.
    pausing: BTreeSet<(Moment, usize)>,
    rng: fastrand::Rng,
}

impl<'a> Crew<'a> {
    pub fn new(tenant: usize, agents: &'a Agents, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed ^ tenant as u64);
        let start = |agent| (Moment::ORIGIN + agents.pause.mul_f64(rng.f64()), agent);
        let pausing = (0..agents.count).map(start).collect();
        let conversations = vec![Default::default(); agents.count];
        Self { tenant, agents, conversations, begun: 0, pausing, rng }
    }

    pub fn next_at(&self) -> Option<Moment> {
        let (at, _) = self.pausing.first()?;
        Some(*at).filter(|at| *at < Moment::ORIGIN + self.agents.duration)
    }

    pub fn take(&mut self) -> Option<Arrival<'a>> {
        let (at, agent) = self.pausing.pop_first()?;
        let (number, turns) = &mut self.conversations[agent];
        if turns.is_empty() {
            (*number, *turns) = (self.begun, self.agents.conversations.turns(self.begun).into());
            self.begun += 1;
        }
        let session = ((self.tenant as u64) << u32::BITS) + *number as u64;
        Some(Arrival {
            at,
            tenant: self.tenant,
            call: Cow::Owned(turns.front()?.clone()),
            block_tokens: self.agents.conversations.block_tokens,
            agent: Some(agent),
            session: self.agents.names_sessions.then_some(session),
        })
    }

    /// A turn that failed is sent again, unless the request itself was at fault.
    pub fn answered(&mut self, now: Moment, agent: usize, outcome: Outcome) {
        if matches!(outcome, Outcome::Ok | Outcome::ClientError) {
            self.conversations[agent].1.pop_front();
        }
        let stretch = log_normal(&mut self.rng, 1.0, self.agents.pause_spread);
        self.pausing.insert((now + self.agents.pause.mul_f64(stretch), agent));
    }
}
