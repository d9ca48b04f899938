//! The choice of a backend and a moment for each request.
//!
//! A policy reads a [`PoolView`] and answers with [`Step`]s, which the scheduler carries out. The
//! policies other than `slo` are in [`plain`]. They use the cost estimates of [`slo`] too, but only
//! to predict and explain their placements. Under every policy, [`swap`] says which models may use a
//! server that cannot keep them all loaded.

pub(crate) mod plain;
pub(crate) mod slo;
pub(crate) mod swap;

use std::time::Duration;

use tailwise_core::Moment;

use crate::admission::{PoolState, WorkingSet};
use crate::decision::{Considered, CostEstimate, Reason, Refusal};
use crate::fleet::{Assignment, Backend, Candidate, Pool};
use crate::id::{TenantId, Ticket};
use crate::job::{Job, Jobs};
use crate::queue::PoolQueue;
use crate::settings::{Settings, Tuning};

/// All that a policy may read: one pool, at one moment.
#[derive(Clone, Copy)]
pub(crate) struct PoolView<'a> {
    pub now: Moment,
    pub settings: &'a Settings,
    pub pool: &'a Pool,
    pub queue: &'a PoolQueue,
    pub working_set: &'a WorkingSet,
    /// Those of the whole fleet.
    pub backends: &'a [Backend],
    pub jobs: &'a Jobs,
}

impl<'a> PoolView<'a> {
    fn tuning(&self) -> &'a Tuning {
        &self.settings.tuning
    }

    fn job(&self, ticket: Ticket) -> Result<&'a Job, Refusal> {
        self.jobs.get(&ticket).ok_or(Refusal::NoBackend)
    }

    /// The backend of the pool's deployment with this index.
    fn backend(&self, deployment: usize) -> &'a Backend {
        &self.backends[self.pool.deployments[deployment].backend.0]
    }

    /// Whether the request's conversation would evict no other on the deployment with this index.
    fn has_memory_for(&self, job: &Job, deployment: usize) -> bool {
        let Self { now, settings, pool, backends, working_set, .. } = *self;
        let state = PoolState { now, settings, pool, backends };
        job.conversation_here().is_none_or(|id| working_set.fits(state, id, deployment))
    }

    /// How many replies the choice of a backend for this request is expected to decide.
    fn turns_decided_by(&self, job: &Job) -> f64 {
        let is_newcomer =
            job.conversation_here().is_some_and(|id| self.working_set.is_newcomer(id));
        if is_newcomer { self.tuning().turns_per_hold } else { 1.0 }
    }

    fn retry_after(&self, tenant: TenantId) -> Duration {
        let own = self.queue.tenant(tenant);
        own.map_or(Duration::ZERO, |own| self.queue.retry_after(self.pool, self.backends, own))
    }
}

/// What to do with a request now.
pub(crate) enum Step {
    /// `credit` is the prompt tokens that it adds to its tenant's reserved share, or takes from it
    /// if negative.
    Start {
        selection: Selection,
        credit: f64,
    },
    Refuse(Refusal),
    /// It has yielded its deadline, and waits on without one.
    Defer,
}

/// A deployment that may take a request, and what the request would cost there.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub candidate: Candidate,
    pub estimate: CostEstimate,
}

/// The choice that won, why, and all that were weighed.
pub(crate) struct Selection {
    pub choice: Choice,
    pub reason: Reason,
    pub among: Vec<Choice>,
}

impl Selection {
    pub fn into_assignment(self, pool: &Pool, is_adopted: bool) -> Assignment {
        let (Choice { candidate, estimate }, reason) = (self.choice, self.reason);
        Assignment {
            candidate,
            estimate,
            reason,
            considered: self.into_considered(pool),
            is_adopted,
        }
    }

    /// The winner, then the cheapest others.
    pub fn into_considered(self, pool: &Pool) -> Vec<Considered> {
        /// Explanations are kept for many requests, so each lists only this many losers.
        const MAX_OTHERS: usize = 15;

        let Self { choice, among: mut others, .. } = self;
        others.retain(|other| other.candidate.deployment != choice.candidate.deployment);
        if others.len() > MAX_OTHERS {
            others.select_nth_unstable_by(MAX_OTHERS, Choice::by_cost);
            others.truncate(MAX_OTHERS);
        }
        others.sort_unstable_by(Choice::by_cost);
        let considered = |Choice { candidate, estimate }| Considered {
            backend: pool.deployments[candidate.deployment].backend,
            cached_tokens: candidate.overlap.tokens,
            estimate,
        };
        [choice].into_iter().chain(others).map(considered).collect()
    }
}

impl Choice {
    fn by_cost(&self, other: &Self) -> std::cmp::Ordering {
        self.estimate.cost.total_cmp(&other.estimate.cost)
    }
}
