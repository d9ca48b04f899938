//! Which backend keeps each response, so that a `previous_response_id` returns to it.

use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;
use tailwise_scheduler::TenantId;

const MAX_RESPONSES: NonZeroUsize = NonZeroUsize::new(262_144).unwrap();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredResponse {
    pub tenant: TenantId,
    /// The identity of the backend that keeps it.
    pub server: u64,
    pub conversation: Option<u64>,
}

/// By a hash of the response's id.
pub(crate) struct Responses(Mutex<Table>);

struct Table {
    /// Each with the count of `uses` at its last one.
    known: LruCache<u128, (StoredResponse, u64)>,
    uses: u64,
}

impl Default for Responses {
    fn default() -> Self {
        Self(Table { known: LruCache::sparse(MAX_RESPONSES), uses: 0 }.into())
    }
}

impl Responses {
    /// Some engines let a client choose an id, so one that is taken stays with its tenant.
    pub fn remember(&self, id: u128, response: StoredResponse) {
        let Table { known, uses } = &mut *self.0.lock();
        let replaces = |(earlier, _): &(StoredResponse, u64)| {
            earlier.tenant == response.tenant && *earlier != response
        };
        // Two processes tell each other what is new, so what is known must not become new again.
        if known.peek(&id).is_none_or(replaces) {
            *uses += 1;
            known.put(id, (response, *uses));
        }
    }

    pub fn get(&self, id: u128) -> Option<StoredResponse> {
        let Table { known, uses } = &mut *self.0.lock();
        let (response, last_use) = known.get_mut(&id)?;
        *uses += 1;
        *last_use = *uses;
        Some(*response)
    }

    /// Those made or used since `cursor`, oldest first. It moves the cursor past them.
    pub fn since(&self, cursor: &mut u64) -> Vec<(u128, StoredResponse)> {
        let Table { known, uses } = &*self.0.lock();
        let from = std::mem::replace(cursor, *uses);
        let newer = known.iter().take_while(|(_, (_, last_use))| *last_use > from);
        let mut responses: Vec<_> = newer.map(|(id, (response, _))| (*id, *response)).collect();
        responses.reverse();
        responses
    }
}
