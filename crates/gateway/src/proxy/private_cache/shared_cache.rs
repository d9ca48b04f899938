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
    /// For each block, the salt that it was first sent under.
    salts: Mutex<LruCache<u64, u64>>,
    stalls: Mutex<LruCache<TenantId, Stall>>,
}

/// The time for which the engine would be busy with a tenant's prefills, without others' prefixes.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    pub since: Instant,
    pub until: Instant,
    /// Its longest prefill. An engine gives each stream a token between two prefills, so a run of
    /// them pauses no token for longer.
    pub longest: Duration,
    /// The prefill time that such hits have saved the tenant, in all.
    pub saved: Duration,
}

/// One request's prefill, as part of its tenant's stall. If it is dropped before its turn has come,
/// it is withdrawn. One that has begun runs on, since an engine does not stop at once either.
pub(super) struct StallPart {
    cache: Arc<SharedCache>,
    tenant: TenantId,
    begins: Instant,
    /// For its tenant's earlier prefills.
    pub wait: Duration,
    pub length: Duration,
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
    /// Notes that a prompt is being sent, and returns the share of it that another tenant sent first.
    pub fn share_sent_by_others(&self, prompt: &Prompt) -> f32 {
        let (mut known, mut share) = (self.salts.lock(), 0.0);
        for block in &prompt.blocks {
            if *known.get_or_insert(block.hash ^ prompt.salt, || prompt.salt) != prompt.salt {
                share = block.end;
            }
        }
        share
    }

    /// An engine prefills one prompt after another, so the parts of a stall add up.
    pub fn stall_for(self: &Arc<Self>, tenant: TenantId, prefill: Duration) -> StallPart {
        let (mut stalls, now) = (self.stalls.lock(), Instant::now());
        let stall = stalls.get_or_insert_mut(tenant, || Stall {
            since: now,
            until: now,
            longest: Duration::ZERO,
            saved: Duration::ZERO,
        });
        if stall.until <= now {
            *stall = Stall { since: now, until: now, longest: Duration::ZERO, ..*stall };
        }
        let begins = stall.until;
        (stall.until, stall.longest) = (begins + prefill, stall.longest.max(prefill));
        StallPart { cache: self.clone(), tenant, begins, wait: begins - now, length: prefill }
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

impl StallPart {
    /// Takes what is left of it out of the stall.
    pub fn withdraw(&mut self) {
        let left = std::mem::take(&mut self.length).saturating_sub(self.begins.elapsed());
        if let Some(stall) = self.cache.stalls.lock().peek_mut(&self.tenant) {
            stall.until -= left.min(stall.until - stall.since);
        }
    }
}

impl Drop for StallPart {
    fn drop(&mut self) {
        if self.begins > Instant::now() {
            self.withdraw();
        }
    }
}
