//! Tenants' caps and rate limits, which a request passes before it is routed.

use std::time::Duration;

use tailwise_core::Moment;

use super::dispatch::expected_output;
use super::{Flight, Scheduler, State};
use crate::tenant::Account;
use crate::{Refusal, TenantId, TenantRules, TenantStatus, Ticket};

/// What a request holds of its tenant's limits.
#[derive(Debug, Default)]
pub(super) struct Claim {
    /// Since when it has held a place.
    pub admitted: Option<Moment>,
    pub capped_since: Option<Moment>,
    /// Its tenant's queue is full, and it waits only for news from other gateways.
    pub is_in_passing: bool,
    closing: bool,
    pub reserved_tokens: f64,
    /// By its attempts so far.
    pub used_tokens: f64,
}

impl Scheduler {
    /// Adds a tenant or changes its rules. What it holds and has used carries over.
    pub fn set_tenant(&mut self, now: Moment, id: TenantId, rules: TenantRules) {
        let account = self.tenants.entry(id).or_default();
        let is_reshared = account.rules.share != rules.share;
        account.set_rules(now, rules);
        for pool in self.pools.iter_mut().filter(|it| is_reshared && it.queue.line(id).is_some()) {
            pool.queue.enrol(id, rules.share);
        }
        self.admit_waiting(now, id);
    }

    /// The requests that it has go on, under its last rules.
    pub fn remove_tenant(&mut self, id: TenantId) {
        if let Some(account) = self.tenants.get_mut(&id).filter(|_| id != TenantId::NONE) {
            account.removed = true;
            self.forget_if_gone(id);
        }
    }

    pub fn tenant_status(&self, now: Moment, id: TenantId) -> TenantStatus {
        self.tenants.get(&id).map(|account| account.status(now)).unwrap_or_default()
    }

    /// How long a request has waited, or did wait, for one of its tenant's places.
    pub fn capped_for(&self, now: Moment, ticket: Ticket) -> Duration {
        let claim = self.flights.get(&ticket).map(|flight| &flight.claim);
        let waited = |claim: &Claim| Some(claim.admitted.unwrap_or(now).since(claim.capped_since?));
        claim.and_then(waited).unwrap_or_default()
    }

    /// The client is getting its reply's last bytes, and [`Self::finish`] follows shortly. Its
    /// next request may come sooner, and then waits for this place instead of being refused.
    pub fn closing(&mut self, ticket: Ticket) {
        if let Some(Flight { request, claim, .. }) = self.flights.get_mut(&ticket)
            && let Some(account) = self.tenants.get_mut(&request.tenant)
            && !std::mem::replace(&mut claim.closing, true)
        {
            account.closing += 1;
        }
    }

    pub(super) fn arrive(&mut self, now: Moment, ticket: Ticket) {
        let Some(Flight { request, claim, state, .. }) = self.flights.get_mut(&ticket) else {
            return;
        };
        let (id, pool) = (request.tenant, &mut self.pools[request.pool.0]);
        let account = self.tenants.entry(id).or_insert_with(Account::unknown);
        account.tickets += 1;
        if account.removed {
            return self.refuse(ticket, Refusal::UnknownTenant);
        }
        let mut likely = 0.0;
        if account.rules.tokens_per_minute.is_some() {
            let prompt = pool.calibration.count_for_tenant(&request.prompt);
            likely = f64::from(prompt) + expected_output(pool, request) * request.replies();
        }
        let least = if request.allows_truncation { 0 } else { request.prompt.least.in_all };
        match account.reserve(now, least, likely) {
            Ok(tokens) => claim.reserved_tokens = tokens,
            Err(refusal) => return self.refuse(ticket, refusal),
        }
        pool.queue.enrol(id, account.rules.share);
        if account.has_place() {
            account.take_place(now);
            claim.admitted = Some(now);
            self.admit(now, ticket);
        } else {
            let until = now + self.settings.queue_timeout;
            *state = State::Capped { until };
            claim.capped_since = Some(now);
            account.waiting.insert(ticket);
            self.cap_expiries.insert((until, ticket));
        }
    }

    /// Gives back all that a finished request held of its tenant's.
    pub(super) fn depart(&mut self, now: Moment, flight: &Flight) {
        let (id, claim) = (flight.request.tenant, &flight.claim);
        let Some(account) = self.tenants.get_mut(&id) else { return };
        account.tickets -= 1;
        account.closing -= u32::from(claim.closing);
        account.spend(now, 0.0, claim.used_tokens - claim.reserved_tokens);
        if let Some(admitted) = claim.admitted {
            account.return_place(now.since(admitted));
            self.admit_waiting(now, id);
        }
        self.forget_if_gone(id);
    }

    pub(super) fn expire_capped(&mut self, now: Moment) {
        while let Some(&(_, ticket)) = self.cap_expiries.first().filter(|(until, _)| *until <= now)
        {
            let waited = self.flights.get(&ticket).is_some_and(|it| !it.claim.is_in_passing);
            let Some(account) = self.leave_cap(ticket) else { return };
            let refusal = account.at_cap(now, waited);
            self.refuse(ticket, refusal);
        }
    }

    /// Takes a request out of its tenant's queue, if it is there.
    pub(super) fn leave_cap(&mut self, ticket: Ticket) -> Option<&mut Account> {
        let flight = self.flights.get_mut(&ticket)?;
        let State::Capped { until } = flight.state else { return None };
        flight.state = State::Idle;
        self.cap_expiries.remove(&(until, ticket));
        let account = self.tenants.get_mut(&flight.request.tenant)?;
        account.waiting.remove(&ticket);
        Some(account)
    }

    pub(super) fn admit_waiting(&mut self, now: Moment, id: TenantId) {
        let next =
            |account: &Account| account.waiting.first().copied().filter(|_| account.has_place());
        while let Some(ticket) = self.tenants.get(&id).and_then(next) {
            let Some(account) = self.leave_cap(ticket) else { return };
            account.take_place(now);
            if let Some(flight) = self.flights.get_mut(&ticket) {
                flight.claim.admitted = Some(now);
            }
            self.admit(now, ticket);
        }
    }

    fn forget_if_gone(&mut self, id: TenantId) {
        if self.tenants.get(&id).is_some_and(|account| account.removed && account.tickets == 0) {
            self.tenants.remove(&id);
            self.pools.iter_mut().for_each(|pool| pool.queue.forget(id));
        }
    }
}
