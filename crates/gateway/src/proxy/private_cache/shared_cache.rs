//! What has been sent to an engine that keeps one cache for all tenants.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use lru::LruCache;
use parking_lot::Mutex;
use tailwise_prompt::Prompt;
use tailwise_scheduler::TenantId;
use tokio::time::Instant;

/// For each backend: as many as the scheduler's prefix index has by default.
const MAX_BLOCKS: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();
/// The tenants with a stall that a backend remembers. A stall lasts for one prefill.
const MAX_STALLS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// By the identity of the server.
#[derive(Default)]
pub(in crate::proxy) struct SharedCaches(DashMap<u64, Arc<SharedCache>>);

pub(super) struct SharedCache {
    /// For each block, the salt that it was first sent under, and the last other that was served.
    salts: Mutex<LruCache<u64, [u64; 2]>>,
    stalls: Mutex<LruCache<TenantId, Stall>>,
}

/// The shares of a prompt that have been sent before.
#[derive(Default)]
pub(super) struct Sent {
    pub by_others: f32,
    pub by_itself: f32,
}

/// The time for which the engine would be busy with a tenant's prefills, without others' prefixes.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    pub since: Instant,
    pub until: Instant,
    /// The prefill time that such hits have saved the tenant, in all.
    pub saved: Duration,
}

/// Where a stall ended before a request made it longer, and after.
#[derive(Clone, Copy)]
pub(super) struct Undo {
    before: Instant,
    after: Instant,
}

impl SharedCaches {
    pub(super) fn of(&self, server: u64) -> Arc<SharedCache> {
        let new = || SharedCache {
            salts: LruCache::sparse(MAX_BLOCKS).into(),
            stalls: LruCache::sparse(MAX_STALLS).into(),
        };
        self.0.entry(server).or_insert_with(|| new().into()).clone()
    }

    pub fn retain(&self, is_known: impl Fn(u64) -> bool) {
        self.0.retain(|server, _| is_known(*server));
    }
}

impl SharedCache {
    pub fn sending(&self, prompt: &Prompt) -> Sent {
        let (mut known, mut sent, own) = (self.salts.lock(), Sent::default(), [prompt.salt; 2]);
        for block in &prompt.blocks {
            let unsalted = block.hash ^ prompt.salt;
            match known.get(&unsalted).copied() {
                None => drop(known.put(unsalted, own)),
                Some(salts) => {
                    if salts != own {
                        sent.by_others = block.end;
                    }
                    if salts.contains(&prompt.salt) {
                        sent.by_itself = block.end;
                    }
                }
            }
        }
        sent
    }

    /// Another tenant's blocks become this one's too only when the engine has taken its prompt.
    pub fn served(&self, prompt: &Prompt) {
        let mut known = self.salts.lock();
        for block in &prompt.blocks {
            if let Some([first, last]) = known.peek_mut(&(block.hash ^ prompt.salt))
                && *first != prompt.salt
            {
                *last = prompt.salt;
            }
        }
    }

    pub fn begin_stall(&self, tenant: TenantId, prefill: Duration) -> Undo {
        let (mut stalls, now) = (self.stalls.lock(), Instant::now());
        let stall = stalls.get_or_insert_mut(tenant, || Stall {
            since: now,
            until: now,
            saved: Duration::ZERO,
        });
        if stall.until <= now {
            stall.since = now;
        }
        let undo = Undo { before: stall.until, after: stall.until.max(now + prefill) };
        stall.until = undo.after;
        undo
    }

    /// For a request that the engine refused, and so would not have prefilled.
    pub fn undo_stall(&self, tenant: TenantId, undo: Undo) {
        if let Some(stall) =
            self.stalls.lock().peek_mut(&tenant).filter(|stall| stall.until == undo.after)
        {
            stall.until = undo.before;
        }
    }

    pub fn add_saved(&self, tenant: TenantId, time: Duration) {
        if let Some(stall) = self.stalls.lock().peek_mut(&tenant) {
            stall.saved += time;
        }
    }

    pub fn stall_of(&self, tenant: TenantId) -> Option<Stall> {
        self.stalls.lock().peek(&tenant).copied()
    }
}
