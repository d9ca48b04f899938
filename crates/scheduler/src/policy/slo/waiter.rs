//! A request that is to be planned: what it asks for, and where it may go.

use super::backend_plan::BackendPlan;
use super::cost::{self, Demand};
use super::{overload, spill};
use crate::decision::Refusal;
use crate::fleet::{Candidate, Eligible, candidates, eligible_among};
use crate::id::{TenantId, Ticket};
use crate::job::Job;
use crate::policy::{Choice, PoolView};

pub(crate) struct Waiter {
    pub ticket: Ticket,
    pub tenant: TenantId,
    pub demand: Demand,
    pub candidates: Vec<Candidate>,
    /// It would rather be refused than served late.
    pub rejects: bool,
    /// What it would cost on another model, if it would rather go there than be served late.
    pub spill_price: Option<f64>,
    /// The chance of a miss above which it yields.
    pub max_risk: f64,
    /// It never yields.
    pub is_protected: bool,
    /// It has been deferred for so long that it goes first.
    pub has_aged: bool,
}

impl Waiter {
    pub fn new(view: PoolView<'_>, ticket: Ticket, job: &Job) -> Result<Self, Refusal> {
        let PoolView { now, pool, backends, .. } = view;
        let (request, all) = (&job.request, 0..pool.deployments.len());
        let mut eligible =
            eligible_among(all, now, pool, backends, request, &job.attempts)?.deployments;
        let has_memory = |eligible: &Eligible| view.has_memory_for(job, eligible.deployment);
        // A backend whose memory is unknown always has room, which is no reason to send it everything.
        let is_known = |it: &&Eligible| pool.deployments[it.deployment].memory(backends).is_some();
        if eligible.iter().filter(is_known).any(has_memory) {
            eligible.retain(has_memory);
        }
        let prompt_tokens = eligible.first().map_or(0, |first| first.count.tokens);
        let candidates = candidates(now, pool, backends, request, &eligible);
        let (spill_price, mut demand) =
            (spill::price(view, request, &candidates), Demand::of(view, job, prompt_tokens));
        if spill_price.is_some() {
            demand.unavoidable_risk = 0.0;
        }
        Ok(Self {
            ticket,
            tenant: request.queues_as(),
            demand,
            candidates,
            rejects: request.rejects(),
            spill_price,
            max_risk: overload::max_risk(
                view,
                request.rejects() || (spill_price.is_some() && pool.spills.is_peak(now)),
            ),
            is_protected: false,
            has_aged: overload::has_aged(view, job),
        })
    }

    /// Its cost on each candidate, in their order.
    pub fn choices(&self, plans: &[BackendPlan<'_>]) -> Vec<Choice> {
        let choice = |candidate: &Candidate| Choice {
            candidate: *candidate,
            estimate: cost::estimate(&plans[candidate.deployment], candidate, self.demand),
        };
        self.candidates.iter().map(choice).collect()
    }

    /// Under `reject`, admitting a request promises it every target. It is not refused for a risk
    /// that it would run even on an idle fleet.
    pub fn find_unavoidable_risk(&mut self, plans: &[BackendPlan<'_>]) {
        if self.rejects {
            let risks = self.candidates.iter().map(|candidate| self.idle_risk(plans, candidate));
            self.demand.unavoidable_risk = risks.fold(1.0, f64::min);
        }
    }

    /// The soonest first token that an idle fleet could give it. Under `reject` that has a margin,
    /// and is on a backend that would also keep its other targets.
    pub fn idle_ttft(&self, plans: &[BackendPlan<'_>]) -> f64 {
        /// In typical errors: two standard deviations, so that an admitted request is seldom late.
        const REJECT_MARGIN: f64 = 2.5;

        let margin = if self.rejects { REJECT_MARGIN } else { 0.0 };
        let is_acceptable = |candidate: &&Candidate| {
            !self.rejects
                || self.idle_risk(plans, candidate) <= self.demand.unavoidable_risk + self.max_risk
        };
        let ttft = |candidate: &Candidate| {
            cost::idle_ttft(&plans[candidate.deployment], candidate, margin)
        };
        self.candidates.iter().filter(is_acceptable).map(ttft).fold(f64::INFINITY, f64::min)
    }

    /// How much it is to be preferred as the one to yield, with `uncached` tokens to prefill. One that
    /// spills misses nothing, and the best of those frees the most work for its price.
    pub fn gain_by_yielding(&self, uncached: u32) -> (bool, f64) {
        let price = self.spill_price.filter(|price| *price > 0.0).unwrap_or(1.0);
        (self.spill_price.is_some(), f64::from(uncached) / price)
    }

    /// Gives a request that has lost its own deadline a new one, `seconds` from now.
    pub fn due_in(self, seconds: f64) -> Self {
        let demand = Demand {
            ttft_left: seconds,
            e2e_left: f64::INFINITY,
            unavoidable_risk: 1.0,
            ..self.demand
        };
        Self { demand, is_protected: true, ..self }
    }

    fn idle_risk(&self, plans: &[BackendPlan<'_>], candidate: &Candidate) -> f64 {
        cost::idle_risk(&plans[candidate.deployment], candidate, self.demand)
    }
}
