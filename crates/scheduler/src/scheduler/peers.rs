//! Other gateways: their requests in this one's ledger, and the limits that all of them share.

use std::time::Duration;

use tailwise_core::Moment;

use super::dispatch::demand;
use super::{Flight, Scheduler, State};
use crate::candidate::candidates;
use crate::eligibility::Eligible;
use crate::plan::{Choice, Pick};
use crate::{BackendId, Ending, Reason, Refusal, Request, TenantId, Ticket};

/// A client's next request may arrive here before the news that its last has ended elsewhere.
const HANDOVER: Duration = Duration::from_millis(50);

/// Why a placement must be taken back. An allowance is how many this gateway may run for now.
#[derive(Clone, Copy, Debug)]
pub enum Denial {
    TenantFull { allowance: u32 },
    BackendFull { allowance: u32 },
    Refused(Refusal),
}

impl Scheduler {
    /// Gateways that give a backend the same identity choose the same home for a cold prefix.
    pub fn set_identity(&mut self, id: BackendId, identity: u64) {
        self.backends[id.0].identity = Some(identity);
    }

    /// Enters a request that another gateway has just sent, which then has the usual events.
    /// `charge` is the tokens that it has reserved, if this is its first attempt.
    pub fn adopt(
        &mut self,
        now: Moment,
        mut request: Request,
        backend: BackendId,
        charge: Option<f64>,
    ) -> Option<Ticket> {
        if !self.tenants.contains_key(&request.tenant) {
            request.tenant = TenantId::NONE;
        }
        let pool = &self.pools[request.pool.0];
        let replica = pool.replicas.iter().position(|it| it.backend == backend)?;
        let count = pool.calibration.count(&request.prompt);
        let candidate =
            candidates(now, pool, &self.backends, &request, &[Eligible { replica, count }])
                .pop()?;
        let demand = demand(now, pool, &request, count.tokens);
        let quote = self.lane(now, pool, replica, &mut None).quote(&candidate, demand);

        let account = self.tenants.get_mut(&request.tenant)?;
        account.tickets += 1;
        charge.into_iter().for_each(|tokens| account.spend(now, 1.0, tokens));
        self.pools[request.pool.0].queue.enrol(request.tenant, account.rules.share);
        let mut flight = Flight::new(request);
        (flight.is_adopted, flight.claim.reserved_tokens) = (true, charge.unwrap_or(0.0));
        let ticket = self.enter(flight);
        let choice = Choice { candidate, quote };
        self.start(now, ticket, Pick { choice, reason: Reason::Policy, among: Vec::new() });
        self.decisions.pop_back();
        self.backends[backend.0].adopted += 1;
        Some(ticket)
    }

    pub fn reserved_tokens(&self, ticket: Ticket) -> f64 {
        self.flights.get(&ticket).map_or(0.0, |flight| flight.claim.reserved_tokens)
    }

    /// Takes back a placement that was not sent. A new decision follows.
    pub fn deny(&mut self, now: Moment, ticket: Ticket, denial: Denial) {
        let until = self.flights.get(&ticket).and_then(|flight| flight.queued_until);
        let Some(backend) = self.release(now, ticket, Ending::Unused) else { return };
        match denial {
            Denial::TenantFull { allowance } => self.return_to_cap(now, ticket, allowance),
            Denial::BackendFull { allowance } => {
                self.backends[backend.0].allowance = Some(allowance);
                self.flights.entry(ticket).and_modify(|flight| flight.queued_until = until);
                self.admit(now, ticket);
            }
            Denial::Refused(refusal) => {
                let tenant = self.flights.get(&ticket).map(|flight| flight.request.tenant);
                if let Some(account) = tenant.and_then(|id| self.tenants.get_mut(&id)) {
                    account.spend(now, -1.0, 0.0);
                }
                self.refuse(ticket, refusal);
            }
        }
        self.pump_backend(now, backend);
    }

    /// Renews a denial's allowance. Returns whether the tenant still needs that.
    pub fn allow_tenant(&mut self, now: Moment, id: TenantId, allowance: u32) -> bool {
        let Some(account) = self.tenants.get_mut(&id) else { return false };
        let is_needed = !account.waiting.is_empty();
        account.allowance = is_needed.then_some(allowance);
        self.admit_waiting(now, id);
        is_needed
    }

    /// The same for a backend. Room that was offered and not taken is not asked for again.
    pub fn allow_backend(&mut self, now: Moment, id: BackendId, allowance: u32) -> bool {
        let backend = &mut self.backends[id.0];
        let has_waiters = backend.pools.iter().any(|pool| self.pools[pool.0].queue.len() > 0);
        let is_needed = has_waiters && backend.allowed_more() < 1.0;
        backend.allowance = is_needed.then_some(allowance);
        self.pump_backend(now, id);
        is_needed
    }

    fn return_to_cap(&mut self, now: Moment, ticket: Ticket, allowance: u32) {
        let Some(Flight { request, claim, state, .. }) = self.flights.get_mut(&ticket) else {
            return;
        };
        let Some(account) = self.tenants.get_mut(&request.tenant) else { return };
        if claim.admitted.take().is_some() {
            account.give_up_place();
        }
        account.allowance = Some(allowance);
        // One that has waited before keeps its place in the queue.
        claim.is_in_passing |= claim.capped_since.is_none() && !account.has_queue_room();
        let since = *claim.capped_since.get_or_insert(now);
        let until =
            since + if claim.is_in_passing { HANDOVER } else { self.settings.queue_timeout };
        *state = State::Capped { until };
        account.waiting.insert(ticket);
        self.cap_expiries.insert((until, ticket));
    }
}
