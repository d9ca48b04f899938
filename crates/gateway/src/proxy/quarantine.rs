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
use tokio::time::{Instant, timeout};
use xxhash_rust::xxh3::xxh3_128;

use crate::snapshot::Backend;

/// One death may be chance, so it takes two. A proxy answers alike for an engine that has just died
/// and for one that was dead already, so behind proxies it takes four. That is more than the
/// default attempts of one request, and so needs the same body to find further engines dead.
const EVIDENCE_TO_QUARANTINE: u32 = 4;
const EVIDENCE_OF_DEATH: u32 = 2;
const EVIDENCE_BEHIND_PROXY: u32 = 1;
/// Longer than clients go on retrying.
const QUARANTINE_TIME: Duration = Duration::from_secs(60);
const MAX_BODIES: usize = 256;
/// The request waits for this check, and a dead server refuses a connection at once.
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_millis(250);

/// The oldest first.
#[derive(Default)]
pub(super) struct Quarantine(RwLock<VecDeque<Entry>>);

/// A body under suspicion.
struct Entry {
    body_hash: u128,
    since: Instant,
    deaths: Vec<Death>,
}

/// A backend that was dead after it had the body.
struct Death {
    backend: BackendId,
    /// The ranks of a server die together, which is one death.
    server: u64,
    evidence: u32,
}

impl Entry {
    fn is_current(&self) -> bool {
        self.since.elapsed() < QUARANTINE_TIME
    }

    fn is_deadly(&self) -> bool {
        self.deaths.iter().map(|death| death.evidence).sum::<u32>() >= EVIDENCE_TO_QUARANTINE
    }
}

impl Quarantine {
    pub fn hash(body: &[u8]) -> u128 {
        xxh3_128(body)
    }

    /// The only backends that this body may go to, if it is in quarantine: those that it crashed.
    pub fn backends_for(&self, body: &[u8]) -> Option<Arc<[BackendId]>> {
        let entries = self.0.read();
        let current = entries.iter().rev().take_while(|entry| entry.is_current());
        let mut deadly = current.filter(|entry| entry.is_deadly()).peekable();
        // While nothing is in quarantine, no body is hashed.
        let hash = deadly.peek().map(|_| Self::hash(body))?;
        let entry = deadly.find(|entry| entry.body_hash == hash)?;
        Some(entry.deaths.iter().map(|death| death.backend).collect())
    }

    /// Each of `failed` had the body when it failed. Returns whether enough backends are now dead
    /// for the body to be put in quarantine.
    pub async fn add_if_deadly(&self, body_hash: u128, failed: &[Arc<Backend>]) -> bool {
        let is_its = |entry: &Entry| entry.body_hash == body_hash && entry.is_current();
        if failed.len() < 2 && !self.0.read().iter().any(is_its) {
            return false;
        }
        let checks = join_all(failed.iter().map(|backend| death_of(backend))).await;
        let mut deaths: Vec<_> = checks.into_iter().flatten().collect();
        if deaths.is_empty() {
            return false;
        }
        let mut entries = self.0.write();
        if let Some(earlier) = entries.iter().position(is_its).and_then(|at| entries.remove(at)) {
            deaths.retain(|death| earlier.deaths.iter().all(|other| other.server != death.server));
            deaths.extend(earlier.deaths);
        }
        if entries.len() == MAX_BODIES {
            // An outage puts every request under suspicion, which must not free a deadly one.
            let is_spare = |entry: &Entry| !(entry.is_current() && entry.is_deadly());
            let oldest = entries.iter().position(is_spare).unwrap_or(0);
            entries.remove(oldest);
        }
        entries.push_back(Entry { body_hash, since: Instant::now(), deaths });
        entries.back().is_some_and(Entry::is_deadly)
    }
}

/// `None` if it lives.
async fn death_of(backend: &Backend) -> Option<Death> {
    let prober = Prober { client: &backend.client, timeout: HEALTH_CHECK_TIMEOUT };
    let is_behind_proxy = match check_health(&prober, backend.engine()).await {
        Err(ProbeError::Status(_, status)) => matches!(status, 502 | 504),
        // If its port is closed, it was the engine itself that had just taken the request.
        Err(ProbeError::Unreachable(_)) => {
            timeout(HEALTH_CHECK_TIMEOUT, backend.client.is_refused()).await != Ok(true)
        }
        _ => return None,
    };
    let evidence = if is_behind_proxy { EVIDENCE_BEHIND_PROXY } else { EVIDENCE_OF_DEATH };
    Some(Death { backend: backend.id, server: backend.server_identity, evidence })
}
