//! A map from hashes that knows which entry was used least recently.
//!
//! The order is a queue of uses, in which a later use of an entry outdates its earlier ones. The
//! usual linked list would miss the CPU's cache at every step, and a long prompt takes hundreds of
//! steps while the scheduler is locked.

use std::collections::{HashMap, VecDeque};

use foldhash::fast::FixedState;

/// Outdated uses are dropped once there are this many uses for each entry, which bounds the queue
/// and spreads the cost of a pass over many uses.
const MAX_USES_PER_ENTRY: usize = 3;

#[derive(Debug, Default)]
pub(super) struct LruMap<T> {
    /// Each value with the sequence number of its last use.
    entries: HashMap<u64, (T, u32), FixedState>,
    uses: VecDeque<u64>,
    /// The sequence number of the use at the queue's front.
    first: u32,
}

impl<T: Default> LruMap<T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[cfg(test)]
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.values().map(|(value, _)| value)
    }

    pub fn peek(&self, hash: u64) -> Option<&T> {
        self.entries.get(&hash).map(|(value, _)| value)
    }

    /// Makes an entry the most recently used, and creates it if need be.
    pub fn touch(&mut self, hash: u64) -> &mut T {
        if self.uses.len() > MAX_USES_PER_ENTRY * self.entries.len() {
            self.drop_outdated_uses();
        }
        let (value, last_use) = self.entries.entry(hash).or_default();
        *last_use = self.first.wrapping_add(self.uses.len() as u32);
        self.uses.push_back(hash);
        value
    }

    pub fn remove(&mut self, hash: u64) -> Option<T> {
        self.entries.remove(&hash).map(|(value, _)| value)
    }

    pub fn oldest(&mut self) -> Option<(u64, &T)> {
        loop {
            let hash = *self.uses.front()?;
            if let Some((value, last_use)) = self.entries.get(&hash)
                && *last_use == self.first
            {
                return Some((hash, value));
            }
            self.uses.pop_front();
            self.first = self.first.wrapping_add(1);
        }
    }

    fn drop_outdated_uses(&mut self) {
        let (mut number, mut kept) = (self.first, self.first);
        self.uses.retain(|hash| {
            let entry = self.entries.get_mut(hash).filter(|(_, last_use)| *last_use == number);
            number = number.wrapping_add(1);
            let Some((_, last_use)) = entry else { return false };
            (*last_use, kept) = (kept, kept.wrapping_add(1));
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_linked_list_and_stays_bounded() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut ours = LruMap::<u32> { first: u32::MAX - 500, ..LruMap::default() };
        let mut list = lru::LruCache::unbounded();
        for step in 0..20_000 {
            let hash = rng.u64(..40);
            match rng.u8(..20) {
                0 => assert_eq!(ours.oldest(), list.peek_lru().map(|(hash, value)| (*hash, value))),
                1..6 => assert_eq!(ours.remove(hash), list.pop(&hash)),
                _ => {
                    *ours.touch(hash) = step;
                    list.put(hash, step);
                }
            }
            assert!(ours.len() == list.len() && ours.uses.len() <= MAX_USES_PER_ENTRY * 40 + 1);
        }
    }
}
