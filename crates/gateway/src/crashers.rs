//! Keeps a request that crashes engines from being fed to all of them, by retries here or its client's.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::RwLock;
use tailwise_engines::{ProbeError, check_health};
use tailwise_scheduler::BackendId;
use xxhash_rust::xxh3::xxh3_128;

use crate::backend::{Backend, Prober};

/// One may be chance.
const DEATHS_TO_SUSPECT: usize = 2;
const CONFINEMENT: Duration = Duration::from_secs(60);
const MAX_SUSPECTS: usize = 256;
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Crashers(RwLock<VecDeque<Suspect>>);

struct Suspect {
    body_hash: u128,
    since: Instant,
    victims: Arc<[BackendId]>,
}

impl Crashers {
    /// The only backends that this body may go to, if it is a suspect.
    pub fn victims_of(&self, body: &[u8]) -> Option<Arc<[BackendId]>> {
        let is_current = |it: &&Suspect| it.since.elapsed() < CONFINEMENT;
        let suspects = self.0.read();
        suspects.back().filter(is_current)?;
        let hash = xxh3_128(body);
        suspects
            .iter()
            .rfind(|it| it.body_hash == hash)
            .filter(is_current)
            .map(|it| it.victims.clone())
    }

    /// `failed` each had the body when they failed. Returns whether enough are now dead to suspect it.
    pub async fn suspect(&self, body: &[u8], failed: &[Arc<Backend>]) -> bool {
        if failed.len() < DEATHS_TO_SUSPECT {
            return false;
        }
        let victims: Arc<[_]> =
            join_all(failed.iter().map(|it| if_dead(it))).await.into_iter().flatten().collect();
        if victims.len() < DEATHS_TO_SUSPECT {
            return false;
        }
        let suspect = Suspect { body_hash: xxh3_128(body), since: Instant::now(), victims };
        let mut suspects = self.0.write();
        if suspects.len() == MAX_SUSPECTS {
            suspects.pop_front();
        }
        suspects.push_back(suspect);
        true
    }
}

async fn if_dead(backend: &Backend) -> Option<BackendId> {
    let prober = Prober { upstream: &backend.upstream, timeout: PATIENCE };
    let health = check_health(&prober, backend.engine()).await;
    matches!(health, Err(ProbeError::Unreachable(_) | ProbeError::Status(..))).then_some(backend.id)
}
