//! What each tenant has used since the gateway started.

use std::collections::HashSet;

use dashmap::DashMap;
use tailwise_core::{Outcome, Record, Verdict};
use tailwise_protocol::ErrorCode;
use tailwise_scheduler::TenantId;

use crate::snapshot::Tenants;

#[derive(Default)]
pub(crate) struct TenantUsage(DashMap<TenantId, Usage, foldhash::fast::RandomState>);

/// Of one tenant's requests that have ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    outcomes: [u64; Outcome::ALL.len()],
    pub met: u64,
    pub missed: u64,
    pub over_concurrency: u64,
    pub over_rate: u64,
    pub over_budget: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
}

impl TenantUsage {
    pub fn of(&self, tenant: TenantId) -> Usage {
        self.0.get(&tenant).map(|usage| *usage).unwrap_or_default()
    }

    /// Forgets the tenants that a new config lacks.
    pub fn retain(&self, tenants: &Tenants) {
        let ids: HashSet<_> = tenants.all().map(|tenant| tenant.id).collect();
        self.0.retain(|id, _| ids.contains(id));
    }

    pub(super) fn add(&self, tenant: TenantId, record: &Record) {
        let is = |code: ErrorCode| record.error_code.as_deref() == Some(code.as_str());
        let mut usage = self.0.entry(tenant).or_default();
        usage.outcomes[record.outcome as usize] += 1;
        usage.met += u64::from(record.verdict == Verdict::Met);
        usage.missed += u64::from(record.verdict == Verdict::Missed);
        usage.over_concurrency += u64::from(is(ErrorCode::ConcurrencyLimitExceeded));
        usage.over_rate += u64::from(is(ErrorCode::RateLimitExceeded));
        usage.over_budget += u64::from(is(ErrorCode::InsufficientQuota));
        if record.used_tokens() {
            usage.prompt_tokens += record.prompt_tokens.map_or(0, |count| count.tokens.into());
            usage.output_tokens += record.output_tokens.map_or(0, |count| count.tokens.into());
        }
    }
}

impl Usage {
    pub fn ended_in(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize]
    }

    pub fn requests(&self) -> u64 {
        self.outcomes.iter().sum()
    }
}
