//! Tenants' concurrency caps and rate limits, which a request passes before it is routed.
//!
//! A request holds one of its tenant's *slots* from then until it finishes, whether it runs or waits
//! for a backend. While the tenant has no free slot, its requests wait here, in order of arrival.

mod account;
mod bucket;
mod restart;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use foldhash::fast::FixedState;
use tailwise_core::{Moment, Priority};

use crate::decision::Refusal;
use crate::id::{TenantId, Ticket};
use crate::request::Request;
use account::Account;
pub use account::{Share, Spent, TenantRules, TenantStatus};
pub use bucket::{Allowance, Bucket};

/// What one request holds of its tenant's limits.
#[derive(Debug)]
pub(crate) struct Claim {
    ticket: Ticket,
    tenant: TenantId,
    /// Since when it has held a slot.
    admitted: Option<Moment>,
    /// When it first had to wait for one.
    waiting_since: Option<Moment>,
    /// While it waits for one, when it gives up.
    waits_until: Option<Moment>,
    /// Its tenant's queue is full, so it waits only for news from other gateways.
    awaits_handover: bool,
    /// It is held for KV memory, and meanwhile neither has a slot nor waits for one.
    is_held: bool,
    /// Its client has had the whole reply.
    is_closing: bool,
    pub reserved_tokens: f64,
    /// By its attempts so far.
    pub used_tokens: f64,
}

impl Claim {
    pub fn new(ticket: Ticket, tenant: TenantId) -> Self {
        Self {
            ticket,
            tenant,
            admitted: None,
            waiting_since: None,
            waits_until: None,
            awaits_handover: false,
            is_held: false,
            is_closing: false,
            reserved_tokens: 0.0,
            used_tokens: 0.0,
        }
    }

    pub fn has_slot(&self) -> bool {
        self.admitted.is_some()
    }

    pub fn is_waiting(&self) -> bool {
        self.waits_until.is_some()
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// How long it has waited, or did wait, for a slot.
    pub fn waited(&self, now: Moment) -> Duration {
        self.waiting_since.map_or(Duration::ZERO, |since| self.admitted.unwrap_or(now).since(since))
    }
}

#[derive(Debug)]
pub(crate) struct Tenants {
    /// A tenant's account lasts as long as any claim on it, even if the tenant has been removed.
    accounts: HashMap<TenantId, Account, FixedState>,
    /// The requests that wait for a slot, by when they give up.
    expiries: BTreeSet<(Moment, Ticket)>,
    /// What has been charged to rate limits since [`Self::take_charges`], less refunds.
    charges: HashMap<TenantId, Spent, FixedState>,
    /// The tenants of which another process of this gateway holds slots, during an upgrade.
    held_elsewhere: Vec<TenantId>,
}

impl Default for Tenants {
    fn default() -> Self {
        let accounts = [(TenantId::NONE, Account::default())].into_iter().collect();
        Self {
            accounts,
            expiries: BTreeSet::new(),
            charges: HashMap::default(),
            held_elsewhere: Vec::new(),
        }
    }
}

impl Tenants {
    pub fn contains(&self, id: TenantId) -> bool {
        self.accounts.contains_key(&id)
    }

    /// An unknown tenant has the default rules.
    pub fn rules(&self, id: TenantId) -> TenantRules {
        self.accounts.get(&id).map(|account| account.rules).unwrap_or_default()
    }

    /// The share of the queue that a request waits in: its tenant's, unless it asks for less.
    pub fn share_for(&self, request: &Request) -> Share {
        let share = self.rules(request.tenant).share;
        let is_lowered = request.priority == Priority::Batch;
        if is_lowered { Share { priority: Priority::Batch, ..share } } else { share }
    }

    pub fn status(&self, now: Moment, id: TenantId) -> TenantStatus {
        self.accounts.get(&id).map(|account| account.status(now)).unwrap_or_default()
    }

    pub fn set_rules(&mut self, now: Moment, id: TenantId, rules: TenantRules) {
        self.accounts.entry(id).or_default().set_rules(now, rules);
    }

    /// Refuses the tenant's further requests.
    pub fn remove(&mut self, id: TenantId) {
        if let Some(account) = self.accounts.get_mut(&id).filter(|_| id != TenantId::NONE) {
            account.is_removed = true;
        }
    }

    /// Drops the account of a removed tenant whose last request has gone. Returns whether it did.
    pub fn forget_if_gone(&mut self, id: TenantId) -> bool {
        let is_gone =
            self.accounts.get(&id).is_some_and(|account| account.is_removed && account.claims == 0);
        if is_gone {
            self.accounts.remove(&id);
            self.charges.remove(&id);
        }
        is_gone
    }

    /// Opens a new request's claim, with a slot if one is free and otherwise waiting until
    /// `give_up_at`. Even a claim that is refused must be closed by [`Self::depart`].
    pub fn arrive(
        &mut self,
        now: Moment,
        claim: &mut Claim,
        request: &Request,
        expected_tokens: impl FnOnce() -> f64,
        give_up_at: Moment,
    ) -> Result<(), Refusal> {
        let account = self.accounts.entry(claim.tenant).or_insert_with(Account::removed);
        account.claims += 1;
        if account.is_removed {
            return Err(Refusal::UnknownTenant);
        }
        let expected =
            if account.rules.tokens_per_minute.is_some() { expected_tokens() } else { 0.0 };
        let least = if request.allows_truncation { 0 } else { request.prompt.least.in_all };
        claim.reserved_tokens = account.reserve(now, least, expected)?;
        self.seek_slot(now, claim, give_up_at);
        self.note_charge(claim.tenant, 1.0, claim.reserved_tokens);
        Ok(())
    }

    /// Gives a claim a free slot, or makes it wait for one until `give_up_at`.
    pub fn seek_slot(&mut self, now: Moment, claim: &mut Claim, give_up_at: Moment) {
        self.stop_waiting(claim);
        let Some(account) = self.accounts.get_mut(&claim.tenant) else { return };
        if account.has_free_slot() {
            account.take_slot(now);
            claim.admitted = Some(now);
        } else {
            claim.waiting_since = Some(now);
            self.wait(claim, give_up_at);
        }
    }

    /// Takes back a claim's slot, or its position among those that wait, until it seeks one again.
    pub fn hold(&mut self, claim: &mut Claim) {
        self.stop_waiting(claim);
        let Some(account) = self.accounts.get_mut(&claim.tenant) else { return };
        if claim.admitted.take().is_some() {
            account.return_unused_slot();
        }
        (claim.is_held, claim.waiting_since) = (true, None);
        account.held += 1;
    }

    /// How many of the tenant's requests are held.
    pub fn held(&self, id: TenantId) -> u32 {
        self.accounts.get(&id).map_or(0, |account| account.held)
    }

    /// Opens the claim of another gateway's request, which counts towards the rate limits but takes
    /// no slot here. `charge` is the tokens that it has reserved, if this is its first attempt.
    pub fn adopt(&mut self, now: Moment, claim: &mut Claim, charge: Option<f64>) {
        let Some(account) = self.accounts.get_mut(&claim.tenant) else { return };
        account.claims += 1;
        if let Some(tokens) = charge {
            account.spend(now, 1.0, tokens);
            claim.reserved_tokens = tokens;
            self.note_charge(claim.tenant, 1.0, tokens);
        }
    }

    /// Charges a request that takes neither a slot nor tokens.
    pub fn take_request(&mut self, now: Moment, id: TenantId) -> Result<(), Refusal> {
        let account = self.accounts.get_mut(&id).filter(|account| !account.is_removed);
        account.ok_or(Refusal::UnknownTenant)?.take_request(now)?;
        self.note_charge(id, 1.0, 0.0);
        Ok(())
    }

    pub fn refund_request(&mut self, now: Moment, id: TenantId) {
        if let Some(account) = self.accounts.get_mut(&id) {
            account.spend(now, -1.0, 0.0);
            self.note_charge(id, -1.0, 0.0);
        }
    }

    pub fn mark_closing(&mut self, claim: &mut Claim) {
        if let Some(account) = self.accounts.get_mut(&claim.tenant)
            && !std::mem::replace(&mut claim.is_closing, true)
        {
            account.closing += 1;
        }
    }

    /// Closes a claim that no longer waits: frees its slot, and corrects its reservation to the
    /// tokens that it used.
    pub fn depart(&mut self, now: Moment, claim: &Claim) {
        let Some(account) = self.accounts.get_mut(&claim.tenant) else { return };
        account.claims -= 1;
        account.closing -= u32::from(claim.is_closing);
        account.spend(now, 0.0, claim.used_tokens - claim.reserved_tokens);
        if let Some(admitted) = claim.admitted {
            account.return_slot(now.since(admitted));
        }
        self.note_charge(claim.tenant, 0.0, claim.used_tokens - claim.reserved_tokens);
    }

    /// The tenant's oldest waiting request, if there is now a slot for it.
    pub fn next_to_admit(&self, id: TenantId) -> Option<Ticket> {
        let account = self.accounts.get(&id)?;
        account.waiting.first().copied().filter(|_| account.has_free_slot())
    }

    /// Gives a slot to the request that [`Self::next_to_admit`] named.
    pub fn admit(&mut self, now: Moment, claim: &mut Claim) {
        self.stop_waiting(claim);
        if let Some(account) = self.accounts.get_mut(&claim.tenant) {
            account.take_slot(now);
            claim.admitted = Some(now);
        }
    }

    /// The waiting request that gives up first, and when.
    pub fn next_expiry(&self) -> Option<(Moment, Ticket)> {
        self.expiries.first().copied()
    }

    /// Ends the wait of the request that [`Self::next_expiry`] named.
    pub fn expire(&mut self, now: Moment, claim: &mut Claim) -> Refusal {
        self.stop_waiting(claim);
        let account = self.accounts.get(&claim.tenant);
        account
            .map_or(Refusal::UnknownTenant, |account| account.at_cap(now, !claim.awaits_handover))
    }

    /// Takes back a slot, because other gateways leave this one only `allowance` of them.
    pub fn revoke(&mut self, now: Moment, claim: &mut Claim, allowance: u32, timeout: Duration) {
        /// A client's next request can arrive here before the news that its last one has ended on
        /// another gateway. So even with no room in the queue, it waits this long for that news.
        const HANDOVER: Duration = Duration::from_millis(50);

        let Some(account) = self.accounts.get_mut(&claim.tenant) else { return };
        if claim.admitted.take().is_some() {
            account.return_unused_slot();
        }
        account.allowance = Some(allowance);
        // A request that has waited before keeps its place in the queue, and its time limit.
        claim.awaits_handover |= claim.waiting_since.is_none() && !account.has_queue_room();
        let since = *claim.waiting_since.get_or_insert(now);
        self.wait(claim, since + if claim.awaits_handover { HANDOVER } else { timeout });
    }

    /// Sets how many slots other gateways leave to this one. Returns whether requests wait for them.
    pub fn set_allowance(&mut self, id: TenantId, allowance: u32) -> bool {
        let Some(account) = self.accounts.get_mut(&id) else { return false };
        let is_needed = !account.waiting.is_empty();
        account.allowance = is_needed.then_some(allowance);
        is_needed
    }

    /// Ends a wait for a slot, or a hold.
    pub fn stop_waiting(&mut self, claim: &mut Claim) {
        if std::mem::take(&mut claim.is_held)
            && let Some(account) = self.accounts.get_mut(&claim.tenant)
        {
            account.held -= 1;
        }
        let Some(until) = claim.waits_until.take() else { return };
        self.expiries.remove(&(until, claim.ticket));
        if let Some(account) = self.accounts.get_mut(&claim.tenant) {
            account.waiting.remove(&claim.ticket);
        }
    }

    fn wait(&mut self, claim: &mut Claim, until: Moment) {
        claim.waits_until = Some(until);
        self.expiries.insert((until, claim.ticket));
        if let Some(account) = self.accounts.get_mut(&claim.tenant) {
            account.waiting.insert(claim.ticket);
        }
    }
}
