//! How the working set is divided among tenants.

use std::collections::BTreeMap;

use super::conversation::Conversation;
use crate::id::TenantId;

#[derive(Clone, Copy, Default)]
struct Usage {
    /// Tokens over the tenant's weight.
    total: f64,
    conversations: f64,
}

pub(super) struct Shares {
    by_tenant: BTreeMap<TenantId, Usage>,
    /// The tenant that would have the most left after giving up a conversation, and how much.
    heaviest: Option<(TenantId, f64)>,
}

impl Shares {
    pub fn of<'a>(residents: impl Iterator<Item = &'a Conversation>) -> Self {
        let mut by_tenant = BTreeMap::<_, Usage>::new();
        for conversation in residents {
            let usage = by_tenant.entry(conversation.tenant).or_default();
            usage.total += f64::from(conversation.tokens) / conversation.weight;
            usage.conversations += 1.0;
        }
        let mut shares = Self { by_tenant, heaviest: None };
        let all = shares.by_tenant.keys().map(|tenant| (*tenant, shares.less_one(*tenant)));
        shares.heaviest = all.max_by(|(_, one), (_, other)| one.total_cmp(other));
        shares
    }

    pub fn residents(&self) -> usize {
        self.by_tenant.values().map(|usage| usage.conversations as usize).sum()
    }

    /// The tenant that owes a place to a conversation without one: it would still have the larger
    /// share after the exchange.
    pub fn debtor_of(&self, new: &Conversation) -> Option<TenantId> {
        let own = self.of_tenant(new.tenant) + f64::from(new.tokens) / new.weight;
        self.heaviest.filter(|(_, left)| own <= *left).map(|(tenant, _)| tenant)
    }

    /// A tenant's tokens, over its weight.
    pub fn of_tenant(&self, tenant: TenantId) -> f64 {
        self.usage(tenant).total
    }

    fn usage(&self, tenant: TenantId) -> Usage {
        self.by_tenant.get(&tenant).copied().unwrap_or_default()
    }

    /// A tenant's usage without one mean conversation.
    pub fn less_one(&self, tenant: TenantId) -> f64 {
        let Usage { total, conversations } = self.usage(tenant);
        total - total / conversations.max(1.0)
    }
}
