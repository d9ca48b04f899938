//! One budget for all the bodies that are held in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;

/// Bodies over this size may fill only a share of the budget, so that they cannot shut ordinary
/// requests out.
const SMALL_BYTES: u64 = 256 << 10;
const PERCENT_FOR_LARGE: u128 = 75;

#[derive(Default)]
pub(crate) struct Buffers(Arc<AtomicU64>);

/// One body's part of the budget, until it is dropped.
pub(crate) struct Charge {
    total: Arc<AtomicU64>,
    limit: u64,
    bytes: u64,
}

struct Charged {
    bytes: Bytes,
    _charge: Charge,
}

impl Buffers {
    pub fn used(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn charge(&self, limit: u64) -> Charge {
        Charge { total: self.0.clone(), limit, bytes: 0 }
    }

    /// The engine's work on a reply is done, so it is never refused for lack of room. It is counted,
    /// though, so requests may be refused while it is held.
    pub fn hold_reply(&self, bytes: Bytes) -> Bytes {
        if bytes.len() as u64 <= SMALL_BYTES {
            return bytes;
        }
        let mut charge = self.charge(u64::MAX);
        charge.grow_to(bytes.len());
        Bytes::from_owner(Charged { bytes, _charge: charge })
    }
}

impl Charge {
    /// False if the budget has no room.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let more = (bytes as u64).saturating_sub(self.bytes);
        let for_large = (u128::from(self.limit) * PERCENT_FOR_LARGE / 100) as u64;
        let limit = if bytes as u64 > SMALL_BYTES { for_large } else { self.limit };
        let add = |total: u64| total.checked_add(more).filter(|sum| *sum <= limit);
        let has_room = self.total.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.bytes += if has_room { more } else { 0 };
        has_room
    }

    pub fn another(&self) -> Self {
        Self { total: self.total.clone(), limit: self.limit, bytes: 0 }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
