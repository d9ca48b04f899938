//! What is remembered of conversations, so that a further turn is read only where it is new.
//!
//! It holds hashes and counts, and no text. A tenant finds only what its own requests put there, so
//! the time that a request takes tells it nothing of another's prompts.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use tailwise_core::Endpoint;
use tailwise_protocol::{ApiError, KnownRuns, MIN_RUN_BYTES, RequestView, Run, Stretch};
use xxhash_rust::xxh3::xxh3_128_with_secret;

use crate::measure::{Position, Step};
use crate::{Prompt, Tokenizer};

/// Enough for about 25 million tokens of conversations, which is the KV memory of 50 large GPUs.
const MAX_STEP_BYTES: usize = 16 << 20;
/// Enough for a run for each step.
const MAX_RUN_BYTES: usize = 2 << 20;
/// What an entry takes in an [`LruCache`] beside its key and value.
const LINK_BYTES: usize = 48;
/// The size that XXH3 is tuned for.
const SECRET_BYTES: usize = 192;

pub struct Memo {
    /// A client that could make two texts collide would have one counted as the other.
    secret: [u8; SECRET_BYTES],
    /// By tenant, and the hash of a run's first [`MIN_RUN_BYTES`].
    runs: Lru<(u64, u128), Run>,
    /// By tenant, the stretch's hash, and where in a prompt it starts.
    steps: Lru<(u64, u128, Position), Arc<Step>>,
}

/// One tenant's part of the memo.
#[derive(Clone, Copy)]
pub struct TenantMemo<'a> {
    memo: &'a Memo,
    tenant: u64,
}

/// A map that drops its least recently used entries to stay within a size.
struct Lru<K, V> {
    max_bytes: usize,
    entries: Mutex<Entries<K, V>>,
}

/// Each value with its size, and the sum of those.
type Entries<K, V> = (LruCache<K, (V, usize)>, usize);

impl Default for Memo {
    fn default() -> Self {
        let random = RandomState::new();
        Self {
            secret: std::array::from_fn(|nth| random.hash_one(nth) as u8),
            runs: Lru::new(MAX_RUN_BYTES),
            steps: Lru::new(MAX_STEP_BYTES),
        }
    }
}

impl Memo {
    pub fn of(&self, tenant: u64) -> TenantMemo<'_> {
        TenantMemo { memo: self, tenant }
    }
}

impl TenantMemo<'_> {
    /// The same as [`RequestView::scan`].
    pub fn scan(self, endpoint: Endpoint, body: &[u8]) -> Result<RequestView<'_>, ApiError> {
        RequestView::scan_past(Some(&self), endpoint, body)
    }

    /// The same as [`Prompt::measure`], for a request that [`Self::scan`] has read.
    pub fn measure(self, request: &RequestView<'_>, tokenizer: Option<&Tokenizer>) -> Prompt {
        Prompt::measure_past(Some(self), request, tokenizer)
    }

    /// `None` if it is too short to be worth remembering.
    pub(crate) fn digest(self, stretch: Stretch<'_>) -> Option<u128> {
        match stretch {
            Stretch::Tools(json) => (json.len() >= MIN_RUN_BYTES).then(|| self.hash(json.as_ref())),
            Stretch::Messages(digest) => Some(digest),
        }
    }

    pub(crate) fn step(self, digest: u128, from: Position) -> Option<Arc<Step>> {
        self.memo.steps.get(&(self.tenant, digest, from))
    }

    pub(crate) fn add_step(self, digest: u128, from: Position, step: Step) {
        let bytes = step.bytes();
        self.memo.steps.put((self.tenant, digest, from), step.into(), bytes);
    }

    fn hash(self, bytes: &[u8]) -> u128 {
        xxh3_128_with_secret(bytes, &self.memo.secret)
    }

    /// From the hash of its head, so that no byte is hashed twice. The rotation keeps the two halves
    /// from changing places, or cancelling out.
    fn digest_of_run(self, head: u128, tail: &[u8]) -> u128 {
        head.rotate_left(1).wrapping_add(self.hash(tail))
    }
}

impl KnownRuns for TenantMemo<'_> {
    fn find(&self, text: &str) -> Option<Run> {
        let head = self.hash(text.as_bytes().get(..MIN_RUN_BYTES)?);
        let run = self.memo.runs.get(&(self.tenant, head))?;
        let tail = text.as_bytes().get(MIN_RUN_BYTES..run.bytes)?;
        (self.digest_of_run(head, tail) == run.digest).then_some(run)
    }

    fn add(&self, run: Run, text: &str) -> u128 {
        let (head, tail) = text.as_bytes().split_at(MIN_RUN_BYTES.min(text.len()));
        let head = self.hash(head);
        let digest = self.digest_of_run(head, tail);
        self.memo.runs.put((self.tenant, head), Run { digest, ..run }, 0);
        digest
    }
}

impl<K: Hash + Eq, V: Clone> Lru<K, V> {
    fn new(max_bytes: usize) -> Self {
        Self { max_bytes, entries: Mutex::new((LruCache::unbounded(), 0)) }
    }

    fn get(&self, key: &K) -> Option<V> {
        self.entries.lock().0.get(key).map(|(value, _)| value.clone())
    }

    /// `heap_bytes` is the size of what the value points to.
    fn put(&self, key: K, value: V, heap_bytes: usize) {
        let bytes = size_of::<(K, V)>() + LINK_BYTES + heap_bytes;
        let (entries, total) = &mut *self.entries.lock();
        *total += bytes;
        *total -= entries.put(key, (value, bytes)).map_or(0, |(_, bytes)| bytes);
        while *total > self.max_bytes
            && let Some((_, (_, bytes))) = entries.pop_lru()
        {
            *total -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entries_make_room() {
        let lru = Lru::new(3500);
        for key in [1, 2, 2, 3] {
            lru.put(key, (), 1000);
        }
        lru.get(&1);
        lru.put(4, (), 2000);
        assert_eq!([1, 2, 3, 4].map(|key| lru.get(&key).is_some()), [true, false, false, true]);
    }

    #[test]
    fn a_further_turn_adds_only_what_is_new_and_another_tenant_finds_none_of_it() {
        let memo = Memo::default();
        let new_entries = |tenant, turns: usize| {
            let message = |nth| format!(r#"{{"content":"{nth}{}"}}"#, "a".repeat(MIN_RUN_BYTES));
            let messages = Vec::from_iter((0..turns).map(message)).join(",");
            let body = format!(r#"{{"model":"m","messages":[{messages}]}}"#);
            let memo = memo.of(tenant);
            let was_known = memo.find(&messages).is_some();
            let steps = || {
                let entries = memo.memo.steps.entries.lock();
                Vec::from_iter(entries.0.iter().map(|(_, (step, _))| step.clone()))
            };
            let before = steps();
            memo.measure(&memo.scan(Endpoint::Chat, body.as_bytes()).unwrap(), None);
            let is_new = |step: &&Arc<Step>| !before.iter().any(|old| Arc::ptr_eq(old, step));
            (was_known, steps().iter().filter(is_new).count())
        };
        let found = [new_entries(1, 5), new_entries(1, 7), new_entries(2, 7)];
        assert_eq!(found, [(false, 5), (true, 2), (false, 7)]);
    }
}
