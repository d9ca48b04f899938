//! The last 429 of each tenant, in the words that its client got. A record has only the code, which
//! does not tell which limit it was.

use std::num::NonZeroUsize;
use std::time::SystemTime;

use lru::LruCache;
use parking_lot::Mutex;
use serde::Serialize;
use tailwise_protocol::ApiError;
use tailwise_scheduler::TenantId;
use utoipa::ToSchema;

use super::events::unix_seconds;

const MAX_TENANTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(crate) struct Refusals(Mutex<LruCache<TenantId, LastRefusal>>);

#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct LastRefusal {
    /// In seconds since 1970.
    at: f64,
    code: &'static str,
    message: String,
}

impl Default for Refusals {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_TENANTS)))
    }
}

impl Refusals {
    pub fn note(&self, tenant: TenantId, error: &ApiError) {
        if error.code.status() == http::StatusCode::TOO_MANY_REQUESTS {
            let (at, message) = (unix_seconds(SystemTime::now()), error.message.clone());
            self.0.lock().put(tenant, LastRefusal { at, code: error.code.as_str(), message });
        }
    }

    pub fn last_of(&self, tenant: TenantId) -> Option<LastRefusal> {
        self.0.lock().peek(&tenant).cloned()
    }
}
