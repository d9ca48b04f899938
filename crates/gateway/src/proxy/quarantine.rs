//! Keeps a request that crashes engines from being fed to all of them, by the gateway's retries or
//! its client's.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::RwLock;
use tailwise_engines::client::Prober;
use tailwise_engines::{ProbeError, check_health};
use tailwise_scheduler::BackendId;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_128;

use crate::snapshot::Backend;

/// One death may be chance.
const DEATHS_TO_QUARANTINE: usize = 2;
/// Longer than clients go on retrying.
const QUARANTINE_TIME: Duration = Duration::from_secs(60);
const MAX_BODIES: usize = 256;
/// The request waits for this check, and a dead server refuses a connection at once.
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Quarantine(RwLock<VecDeque<Entry>>);

struct Entry {
    body_hash: u128,
    since: Instant,
    crashed: Arc<[BackendId]>,
}

impl Quarantine {
    /// The only backends that this body may go to, if it is in quarantine: those that it crashed.
    pub fn backends_for(&self, body: &[u8]) -> Option<Arc<[BackendId]>> {
        let is_current = |entry: &&Entry| entry.since.elapsed() < QUARANTINE_TIME;
        let entries = self.0.read();
        // While nothing is in quarantine, no body is hashed.
        entries.back().filter(is_current)?;
        let hash = xxh3_128(body);
        let entry = entries.iter().rfind(|entry| entry.body_hash == hash).filter(is_current)?;
        Some(entry.crashed.clone())
    }

    /// Each of `failed` had the body when it failed. Returns whether enough of them are now dead
    /// for the body to be put in quarantine.
    pub async fn add_if_deadly(&self, body: &[u8], failed: &[Arc<Backend>]) -> bool {
        if failed.len() < DEATHS_TO_QUARANTINE {
            return false;
        }
        let checks = join_all(failed.iter().map(|backend| id_if_dead(backend)));
        let crashed: Arc<[_]> = checks.await.into_iter().flatten().collect();
        if crashed.len() < DEATHS_TO_QUARANTINE {
            return false;
        }
        let entry = Entry { body_hash: xxh3_128(body), since: Instant::now(), crashed };
        let mut entries = self.0.write();
        if entries.len() == MAX_BODIES {
            entries.pop_front();
        }
        entries.push_back(entry);
        true
    }
}

async fn id_if_dead(backend: &Backend) -> Option<BackendId> {
    let prober = Prober { client: &backend.client, timeout: HEALTH_CHECK_TIMEOUT };
    let health = check_health(&prober, backend.engine()).await;
    matches!(health, Err(ProbeError::Unreachable(_) | ProbeError::Status(..))).then_some(backend.id)
}
