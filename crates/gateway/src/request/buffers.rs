//! One budget for all the bodies and replies that are held in memory.
//!
//! A tenant gets more of it only while it holds less than would be left. So one tenant can fill
//! half, a second half of the rest, and a tenant that holds nothing has all the room that there is.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::shares::Share;

/// Bodies over this size may fill only a part of the budget, so that they cannot shut ordinary
/// requests out.
const SMALL_BYTES: u64 = 256 << 10;
const PERCENT_FOR_LARGE: u128 = 75;
/// What is kept in case a stream breaks must leave room for large requests too.
const PERCENT_FOR_KEEPING: u128 = 50;
/// One tenant can fill that half alone, so those that hold little may keep theirs beyond it.
const PERCENT_FOR_KEEPING_LITTLE: u128 = 65;
/// A tenant holds little up to this part of the budget. Counted twice, as a tenant's bytes are, it
/// fits between the two figures above.
const LITTLE_DIVISOR: u64 = 16;
/// The engine has worked on a reply, so an ordinary one is not thrown away for lack of room.
const ORDINARY_REPLY_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Buffers(Arc<AtomicU64>);

/// One body's part of the budget, until it is dropped.
pub(crate) struct Charge {
    total: Arc<AtomicU64>,
    share: Option<Arc<Share>>,
    limit: u64,
    bytes: u64,
}

struct Charged {
    bytes: Bytes,
    _charge: Charge,
}

impl Buffers {
    pub fn used(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn charge(&self, limit: u64) -> Charge {
        Charge { total: self.0.clone(), share: None, limit, bytes: 0 }
    }
}

impl Charge {
    /// For one that holds nothing yet.
    pub(super) fn within(mut self, share: Option<Arc<Share>>) -> Self {
        self.share = share;
        self
    }

    /// An empty one, for the same tenant.
    pub fn another(&self) -> Self {
        Self { total: self.total.clone(), share: self.share.clone(), limit: self.limit, bytes: 0 }
    }

    /// False if there is no room.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let percent = if bytes as u64 > SMALL_BYTES { PERCENT_FOR_LARGE } else { 100 };
        self.grow_within(percent, bytes)
    }

    /// The same, for a reply or a part of one.
    pub fn grow_reply_to(&mut self, bytes: usize) -> bool {
        if bytes <= ORDINARY_REPLY_BYTES {
            self.count(bytes);
        }
        bytes as u64 <= self.bytes || self.grow_to(bytes)
    }

    /// The same, for what is needed only if a stream breaks.
    pub fn keep(&mut self, bytes: usize) -> bool {
        let Some(more @ 1..) = (bytes as u64).checked_sub(self.bytes) else { return true };
        let is_little =
            |share: &Share| share.bytes.load(Relaxed) + more <= self.limit / LITTLE_DIVISOR;
        match self.share.as_deref().is_some_and(is_little) {
            true => self.grow_within(PERCENT_FOR_KEEPING_LITTLE, bytes),
            false => self.grow_within(PERCENT_FOR_KEEPING, bytes),
        }
    }

    /// For bytes that are already in memory, and so cannot be refused.
    pub fn count(&mut self, bytes: usize) {
        if let Some(more @ 1..) = (bytes as u64).checked_sub(self.bytes) {
            self.total.fetch_add(more, Relaxed);
            self.add(more);
        }
    }

    /// Counts `bytes` until their last part has been sent or dropped.
    pub fn hold(mut self, bytes: Bytes) -> Bytes {
        self.count(bytes.len());
        Bytes::from_owner(Charged { bytes, _charge: self })
    }

    fn grow_within(&mut self, percent: u128, bytes: usize) -> bool {
        let more = (bytes as u64).saturating_sub(self.bytes);
        let limit = (u128::from(self.limit) * percent / 100) as u64;
        let of_tenant = self.share.as_ref().map_or(0, |share| share.bytes.load(Relaxed));
        let limit = limit.saturating_sub(of_tenant.saturating_sub(self.bytes));
        let add = |total: u64| total.checked_add(more).filter(|sum| *sum <= limit);
        let has_room = self.total.fetch_update(Relaxed, Relaxed, add).is_ok();
        if has_room {
            self.add(more);
        }
        has_room
    }

    fn add(&mut self, more: u64) {
        self.bytes += more;
        if let Some(share) = &self.share {
            share.bytes.fetch_add(more, Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.total.fetch_sub(self.bytes, Relaxed);
            if let Some(share) = &self.share {
                share.bytes.fetch_sub(self.bytes, Relaxed);
            }
        }
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
