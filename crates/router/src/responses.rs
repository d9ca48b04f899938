//! Which backend keeps each response, so that a `previous_response_id` returns to it.

use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;
use tailwise_scheduler::TenantId;

const MAX_RESPONSES: NonZeroUsize = NonZeroUsize::new(262_144).unwrap();

#[derive(Clone, Copy, Debug)]
pub struct StoredResponse {
    pub tenant: TenantId,
    /// The identity of the backend that keeps it.
    pub server: u64,
    pub conversation: Option<u64>,
}

/// By a hash of the response's id.
pub(crate) struct Responses(Mutex<LruCache<u128, StoredResponse>>);

impl Default for Responses {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_RESPONSES).into())
    }
}

impl Responses {
    /// Some engines let a client choose an id, so one that is taken stays with its tenant.
    pub fn remember(&self, id: u128, response: StoredResponse) {
        let mut known = self.0.lock();
        if known.peek(&id).is_none_or(|earlier| earlier.tenant == response.tenant) {
            known.put(id, response);
        }
    }

    pub fn get(&self, id: u128) -> Option<StoredResponse> {
        self.0.lock().get(&id).copied()
    }
}
