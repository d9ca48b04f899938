//! Takes clients' scores of their own requests to the journal that has the request.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tailwise_cluster::Cluster;
use tailwise_core::Record;
use tailwise_protocol::{ApiError, ErrorCode};
use tailwise_store::journal::{Score, Scores};
use tokio::time::timeout;

use crate::observe::Recent;

/// For each tenant. Every score is a write to the disk.
const MAX_SCORES_A_SECOND: u32 = 500;
/// One whose request is not here has cost a scan, so it counts as this many more.
const UNKNOWN_SCORE_WEIGHT: u32 = 4;
/// How long a score waits for those before it.
const TURN_TIMEOUT: Duration = Duration::from_secs(10);
const TOPIC: &str = "feedback";
const COLLECTING_PERIOD: Duration = Duration::from_millis(500);
/// So that a backlog does not keep this replica's own clients waiting.
const COLLECTED_IN_A_TURN: usize = 32;

pub(crate) struct Feedback {
    data_dir: PathBuf,
    cluster: Option<Arc<Cluster>>,
    /// When each of the latest requests arrived, by its tenant and id. A client may score one
    /// before its record is written.
    arrivals: Mutex<Recent<SystemTime>>,
    hasher: RandomState,
    /// When this second began, and each tenant's scores in it.
    counted: Mutex<(Instant, HashMap<Option<String>, u32>)>,
    /// One thread writes at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
}

pub(crate) enum Delivery {
    Stored,
    /// To the other replicas, of which one may have the request.
    PassedOn,
}

impl Feedback {
    pub(super) fn new(data_dir: PathBuf, cluster: Option<Arc<Cluster>>) -> Arc<Self> {
        Arc::new(Self {
            data_dir,
            cluster,
            arrivals: Mutex::default(),
            hasher: RandomState::new(),
            counted: Mutex::new((Instant::now(), HashMap::new())),
            turn: Arc::default(),
        })
    }

    /// For each request, before it is answered.
    pub(super) fn expect(&self, record: &Record) {
        let key = self.hasher.hash_one((record.tenant.as_deref(), &*record.id));
        self.arrivals.lock().insert(key, record.arrived_at);
    }

    /// Another tenant's request is as unknown as one that never was.
    pub async fn accept(self: &Arc<Self>, score: Score) -> Result<Delivery, ApiError> {
        if self.count(&score.tenant, 1) > MAX_SCORES_A_SECOND {
            let message = format!("send at most {MAX_SCORES_A_SECOND} scores a second");
            return Err(ErrorCode::RateLimitExceeded.because(message));
        }
        if self.store(vec![score.clone()]).await? > 0 {
            return Ok(Delivery::Stored);
        }
        self.count(&score.tenant, UNKNOWN_SCORE_WEIGHT);
        let Some(cluster) = &self.cluster else {
            let unknown = "none of your requests has this id, or it is too old";
            return Err(ErrorCode::NotFound.because(unknown));
        };
        match cluster.post_mail(TOPIC, &serde_json::to_string(&score).unwrap_or_default()).await {
            true => Ok(Delivery::PassedOn),
            false => Err(ErrorCode::Overloaded
                .because("this replica does not have the request, and cannot reach the others")),
        }
    }

    /// Stores those of the scores that other replicas passed on which are for requests of this one.
    pub(super) async fn keep_collecting(self: Arc<Self>) {
        let Some(cluster) = &self.cluster else { return };
        let mut last: Option<String> = None;
        loop {
            let mail = cluster.read_mail(TOPIC, last.as_deref()).await;
            for batch in mail.chunks(COLLECTED_IN_A_TURN) {
                let scores = batch.iter().filter_map(|(_, text)| serde_json::from_str(text).ok());
                // After a failure, the same are read again.
                if self.store(scores.collect()).await.is_err() {
                    break;
                }
                last = batch.last().map(|(id, _)| id.clone());
            }
            tokio::time::sleep(COLLECTING_PERIOD).await;
        }
    }

    /// Returns the tenant's count in this second.
    fn count(&self, tenant: &Option<String>, scores: u32) -> u32 {
        let (began, counts) = &mut *self.counted.lock();
        if began.elapsed() >= Duration::from_secs(1) {
            (*began, *counts) = (Instant::now(), HashMap::new());
        }
        let count = counts.entry(tenant.clone()).or_default();
        *count = count.saturating_add(scores);
        *count
    }

    /// Returns how many of them had their request here.
    async fn store(self: &Arc<Self>, scores: Vec<Score>) -> Result<usize, ApiError> {
        let failed = || ErrorCode::Overloaded.because("the score cannot be stored now; try again");
        let turn = timeout(TURN_TIMEOUT, self.turn.clone().lock_owned()).await;
        let (turn, this) = (turn.map_err(|_| failed())?, self.clone());
        let storing = tokio::task::spawn_blocking(move || {
            let (_turn, journal) = (turn, Scores::open(&this.data_dir)?);
            let store = |score: &Score| {
                let key = this.hasher.hash_one((score.tenant.as_deref(), &*score.request_id));
                let arrived_at = this.arrivals.lock().get(key).copied();
                journal.store(score, arrived_at).map(usize::from)
            };
            scores.iter().map(store).sum::<Result<usize, _>>()
        });
        // The journal's writer logs what is wrong with the file, and a client must not learn it.
        storing.await.ok().and_then(Result::ok).ok_or_else(failed)
    }
}
