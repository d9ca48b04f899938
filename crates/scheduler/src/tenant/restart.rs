//! What tenants have used, as it passes from one process of a gateway to the next.

use std::time::Duration;

use tailwise_core::Moment;

use super::{Spent, Tenants};
use crate::id::TenantId;

const MINUTE: Duration = Duration::from_secs(60);

impl Tenants {
    /// What has not yet refilled.
    pub fn spent(&self, now: Moment, id: TenantId) -> Spent {
        self.accounts.get(&id).map(|account| account.spent(now)).unwrap_or_default()
    }

    pub fn all_spent(&self, now: Moment) -> Vec<(TenantId, Spent)> {
        let all = self.accounts.iter().map(|(id, account)| (*id, account.spent(now)));
        all.filter(|(_, spent)| *spent != Spent::default()).collect()
    }

    pub fn take_charges(&mut self) -> Vec<(TenantId, Spent)> {
        self.charges.drain().collect()
    }

    /// Adds what was spent `ago`, less what has refilled since.
    pub fn charge(&mut self, now: Moment, id: TenantId, spent: Spent, ago: Duration) {
        let Some(account) = self.accounts.get_mut(&id) else { return };
        let left = |amount: f64, per_minute: Option<u32>| {
            let refill = f64::from(per_minute.unwrap_or(0)) * ago.div_duration_f64(MINUTE);
            amount - refill.min(amount.max(0.0))
        };
        let requests = left(spent.requests, account.rules.requests_per_minute);
        let tokens = left(spent.tokens, account.rules.tokens_per_minute);
        account.spend(now, requests, tokens);
        self.note_charge(id, requests, tokens);
    }

    /// Replaces the counts of the last call. Returns the tenants that had one.
    pub fn set_held_elsewhere(
        &mut self,
        held: impl Iterator<Item = (TenantId, u32)>,
    ) -> Vec<TenantId> {
        let before = std::mem::take(&mut self.held_elsewhere);
        for (id, slots) in before.iter().map(|id| (*id, 0)).chain(held) {
            if let Some(account) = self.accounts.get_mut(&id) {
                account.held_elsewhere = slots;
                self.held_elsewhere.extend((slots > 0).then_some(id));
            }
        }
        before
    }

    pub(super) fn note_charge(&mut self, id: TenantId, requests: f64, tokens: f64) {
        let rules = self.rules(id);
        if rules.requests_per_minute.or(rules.tokens_per_minute).is_some() {
            let charge = self.charges.entry(id).or_default();
            charge.requests += requests;
            charge.tokens += tokens;
        }
    }
}
