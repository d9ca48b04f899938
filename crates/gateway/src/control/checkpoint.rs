//! Keeps spent rate limits, and which backend has each stored response, over a restart.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use tailwise_router::{Router, StoredResponse};
use tailwise_scheduler::{Spent, TenantId};
use tailwise_store::checkpoint::{Checkpoint, Entries, Rate, Response};

/// Every method but `new` blocks on the disk. No failure stops the gateway.
pub(super) struct Checkpointer {
    file: Checkpoint,
    router: Arc<Router>,
    /// The responses before it have been saved.
    cursor: u64,
    is_failing: bool,
}

impl Checkpointer {
    pub fn new(data_dir: &Path, router: Arc<Router>) -> Self {
        Self { file: Checkpoint::at(data_dir), router, cursor: 0, is_failing: false }
    }

    /// The tenants must have their limits by now.
    pub fn restore(&mut self) {
        let Entries { rates, responses } = self.file.load().unwrap_or_else(|error| {
            tracing::warn!(%error, "rate limits start afresh, and earlier responses are unknown");
            Entries::default()
        });
        for Rate { tenant, requests, tokens, at } in rates {
            // After the clock was set back, nothing counts as refilled.
            let ago = at.elapsed().unwrap_or_default();
            self.router.charge(TenantId(tenant), Spent { requests, tokens }, ago);
        }
        for Response { id, tenant, server, conversation } in responses {
            let tenant = TenantId(tenant);
            self.router.restore_response(id, StoredResponse { tenant, server, conversation });
        }
        // None of that needs saving again.
        self.router.take_charges();
        self.router.responses_since(&mut self.cursor);
    }

    /// Writes what has changed, if anything has.
    pub fn save(&mut self) {
        let (mut cursor, at) = (self.cursor, SystemTime::now());
        let rate =
            |(TenantId(tenant), Spent { requests, tokens })| Rate { tenant, requests, tokens, at };
        let response = |(id, StoredResponse { tenant, server, conversation })| Response {
            id,
            tenant: tenant.0,
            server,
            conversation,
        };
        let rates = match self.is_failing {
            true => self.router.take_all_spent(),
            false => self.router.take_changed_spent(),
        };
        let entries = Entries {
            rates: rates.into_iter().map(rate).collect(),
            responses: self.router.responses_since(&mut cursor).into_iter().map(response).collect(),
        };
        if entries == Entries::default() {
            return;
        }
        let saved = self.file.save(&entries);
        match &saved {
            Ok(()) => self.cursor = cursor,
            Err(_) if self.is_failing => {}
            Err(error) => {
                tracing::warn!(%error, "a restart now would forget spent rate limits and responses");
            }
        }
        self.is_failing = saved.is_err();
    }
}
