//! Batch requests wait unread, in their sockets, until few enough of their tenant's are queued.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use dashmap::DashMap;
use http::{Request, Version};
use http_body::Body;
use hyper::body::Incoming;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_scheduler::TenantId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::tenants::Caller;

/// How many of a tenant's batch requests are read and queued: enough to find those that share a
/// prefix, and to fill a fleet that has just become idle.
const PLACES: u32 = 1024;
/// A body takes one place for each part of `limits.max_buffered` of this size, so all the places
/// together hold a sixteenth of it.
const PARTS: u64 = 16 * PLACES as u64;
/// A body that does not state its length takes this many places.
const PLACES_IF_UNKNOWN: u64 = 8;

#[derive(Default)]
pub(crate) struct Backpressure {
    /// At most one for each tenant.
    places: DashMap<TenantId, Arc<Semaphore>, foldhash::fast::RandomState>,
    unread: AtomicU32,
}

struct Unread<'a>(&'a AtomicU32);

impl Backpressure {
    pub fn unread(&self) -> u32 {
        self.unread.load(Relaxed)
    }

    /// Waits until the request may be read. It holds the result until it has a backend.
    pub async fn admit(
        &self,
        caller: &Caller,
        request: &Request<Incoming>,
    ) -> Result<Option<OwnedSemaphorePermit>, ApiError> {
        // A tenant's own `max_queue` must count all that wait. Over HTTP/2, unread bodies would use
        // up the connection's window, and block those that are being read.
        let has_queue_limit = caller.tenant.as_ref().is_some_and(|it| it.spec.max_queue.is_some());
        if has_queue_limit || request.version() >= Version::HTTP_2 {
            return Ok(None);
        }
        let limits = &caller.snapshot.config.limits;
        let part = (limits.buffered_bytes() / PARTS).max(1);
        let size = request.body().size_hint().exact();
        let needed = size.map_or(PLACES_IF_UNKNOWN, |bytes| bytes.div_ceil(part));
        let needed = needed.clamp(1, PLACES.into()) as u32;
        let new = || Semaphore::new(PLACES as usize).into();
        let places = self.places.entry(caller.id()).or_insert_with(new).clone();
        if let Ok(permit) = places.clone().try_acquire_many_owned(needed) {
            return Ok(Some(permit));
        }
        let (others, _unread) = (self.unread.fetch_add(1, Relaxed), Unread(&self.unread));
        if others >= limits.max_queue {
            let message = format!("{others} batch requests wait to be read (limits.max_queue)");
            return Err(ErrorCode::Overloaded.because(message));
        }
        let (limit, key) = caller.queue_timeout();
        let waited = timeout(limit, places.acquire_many_owned(needed)).await;
        let message = || format!("earlier batch requests still waited after {limit:?} ({key})");
        waited.map(Result::ok).map_err(|_| ErrorCode::Overloaded.because(message()))
    }

    pub fn forget_unused(&self) {
        self.places.retain(|_, places| Arc::strong_count(places) > 1);
    }
}

impl Drop for Unread<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
