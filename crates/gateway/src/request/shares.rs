//! Each tenant's part of what all requests share before they reach the scheduler.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use dashmap::DashMap;
use tailwise_config::Auth;
use tailwise_scheduler::TenantId;

use crate::tenants::Caller;

/// At most one for each tenant.
#[derive(Default)]
pub(crate) struct Shares(DashMap<TenantId, Arc<Share>, foldhash::fast::RandomState>);

#[derive(Default)]
pub(crate) struct Share {
    /// Of `limits.max_buffered`.
    pub(super) bytes: AtomicU64,
    /// Held while one of its requests waits for a parsing thread, so that tenants take turns.
    pub(super) parsing_turn: tokio::sync::Mutex<()>,
    /// The token counts that engines are being asked for.
    pub counts: AtomicU32,
}

impl Shares {
    /// `None` if there is nobody to share with.
    pub fn of(&self, caller: &Caller) -> Option<Arc<Share>> {
        let config = &caller.snapshot.config;
        let callers = config.tenants.len() + usize::from(config.auth == Auth::None);
        (callers > 1).then(|| self.0.entry(caller.id()).or_default().clone())
    }

    pub fn forget_unused(&self) {
        self.0.retain(|_, share| Arc::strong_count(share) > 1);
    }
}
