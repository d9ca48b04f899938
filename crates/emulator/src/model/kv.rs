//! KV memory: one pool of blocks that running requests and the prefix cache share.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use lru::LruCache;

use super::BLOCK_TOKENS;

pub(super) struct Pool {
    capacity: usize,
    /// Blocks that are unfinished or have no hash, so that only their owner can use them.
    private: usize,
    /// Finished blocks in use, with the number of their users.
    shared: HashMap<u64, u32>,
    idle: LruCache<u64, ()>,
}

/// One request's blocks: the first `shared` of its hashes, then `private` more.
pub(super) struct Lease {
    hashes: Vec<u64>,
    shared: usize,
    private: usize,
}

impl Lease {
    pub fn new(hashes: Vec<u64>) -> Self {
        Self { hashes, shared: 0, private: 0 }
    }
}

fn blocks_to_hold(tokens: u32) -> usize {
    tokens.div_ceil(BLOCK_TOKENS) as usize
}

fn whole_blocks_in(tokens: u32) -> usize {
    (tokens / BLOCK_TOKENS) as usize
}

impl Pool {
    pub fn new(tokens: u32) -> Self {
        Self {
            capacity: blocks_to_hold(tokens),
            private: 0,
            shared: HashMap::default(),
            idle: LruCache::unbounded(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn used(&self) -> usize {
        self.private + self.shared.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    /// Gives an empty lease room for `tokens` and returns how many of them were cached, or
    /// changes nothing if they do not fit.
    pub fn admit(&mut self, lease: &mut Lease, tokens: u32) -> Option<u32> {
        let (mut hits, mut hits_in_use) = (0, 0);
        // The last token is always computed, since the first output comes from it.
        for hash in lease.hashes.iter().take(whole_blocks_in(tokens - 1)) {
            if self.shared.contains_key(hash) {
                hits_in_use += 1;
            } else if !self.idle.contains(hash) {
                break;
            }
            hits += 1;
        }
        let blocks = blocks_to_hold(tokens);
        if self.used() + blocks - hits_in_use > self.capacity {
            return None;
        }
        for &hash in &lease.hashes[..hits] {
            self.share(hash);
        }
        lease.shared = hits;
        self.allocate(lease, blocks - hits);
        Some(hits as u32 * BLOCK_TOKENS)
    }

    /// Extends the lease to `tokens`, if there is room.
    pub fn grow(&mut self, lease: &mut Lease, tokens: u32) -> bool {
        let missing = blocks_to_hold(tokens).saturating_sub(lease.shared + lease.private);
        let fits = self.used() + missing <= self.capacity;
        if fits && missing > 0 {
            self.allocate(lease, missing);
        }
        fits
    }

    /// Offers the finished blocks among the first `computed` tokens to other requests.
    pub fn publish(&mut self, lease: &mut Lease, computed: u32) {
        while lease.shared < whole_blocks_in(computed).min(lease.hashes.len()) {
            self.share(lease.hashes[lease.shared]);
            lease.shared += 1;
            lease.private -= 1;
            self.private -= 1;
        }
    }

    pub fn release(&mut self, lease: &mut Lease) {
        // Tail first, so that eviction takes the end of a prefix before its start.
        for &hash in lease.hashes[..lease.shared].iter().rev() {
            if let Entry::Occupied(mut users) = self.shared.entry(hash) {
                *users.get_mut() -= 1;
                if *users.get() == 0 {
                    users.remove();
                    self.idle.put(hash, ());
                }
            }
        }
        self.private -= lease.private;
        (lease.shared, lease.private) = (0, 0);
    }

    fn share(&mut self, hash: u64) {
        self.idle.pop(&hash);
        *self.shared.entry(hash).or_default() += 1;
    }

    fn allocate(&mut self, lease: &mut Lease, blocks: usize) {
        lease.private += blocks;
        self.private += blocks;
        while self.used() + self.idle.len() > self.capacity && self.idle.pop_lru().is_some() {}
    }
}
