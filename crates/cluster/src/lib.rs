//! What replicas share, in Redis: leases, rate limits, news of their requests, and tenants.
//!
//! One call is under way at a time. It carries all that this replica holds, as counts and not as
//! changes, so a call that is lost or a Redis that restarts is made good by the next.

mod claim;
mod ledger;
mod link;
mod mail;
mod news;
mod rows;
mod share;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Notify, oneshot, watch};

pub use claim::{Charge, Claim, Denied, Grant, Lease, Place, Rate, Resource, Verdict};
use ledger::Ledger;
pub use news::{End, News, Start, Waiting};
pub use rows::{Cursor, PAGE_ROWS, Page};

/// A note expires in Redis this long after it was last written.
const NOTE_TTL: Duration = Duration::from_secs(7 * 86_400);

/// The gateway, as the cluster calls it. No call may block.
pub trait Host: Send + Sync + 'static {
    fn hear(&self, peer: u64, news: Vec<News>);
    /// The id of each request that this replica is running, with its count of chunks so far.
    fn running(&self) -> Vec<(u64, u32)>;
    /// Tells the host how many places of a resource that it waits for it may now hold. Returns the
    /// resource's current cap if it still waits for more.
    fn allow(&self, resource: Resource, allowance: u32) -> Option<u32>;
}

pub struct Cluster {
    /// New at every start.
    id: u64,
    settings: Mutex<tailwise_config::Cluster>,
    connection: Mutex<Option<MultiplexedConnection>>,
    rows_script: Mutex<rows::Loaded>,
    ledger: Mutex<Ledger>,
    has_work: Notify,
    /// Counts the calls that have been answered, or have failed.
    rounds: watch::Sender<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// Redis is reachable, and limits are shared through it.
    pub is_up: bool,
    /// As last counted, this one included.
    pub replicas: u32,
    pub claims: u64,
}

impl Cluster {
    pub fn new(settings: tailwise_config::Cluster) -> Arc<Self> {
        Arc::new(Self {
            id: fastrand::u64(..),
            settings: settings.into(),
            connection: Mutex::default(),
            rows_script: Mutex::default(),
            ledger: Ledger::new().into(),
            has_work: Notify::new(),
            rounds: watch::Sender::new(0),
        })
    }

    /// Talks to Redis for as long as it is polled. If it is dropped, it can be called again.
    pub async fn stay_connected(self: Arc<Self>, host: Arc<dyn Host>) {
        link::stay_connected(self, host).await;
    }

    /// Returns after the first try at Redis, whatever came of it.
    pub async fn joined(&self) {
        let _ = self.rounds.subscribe().wait_for(|rounds| *rounds > 0).await;
    }

    /// Frees this replica's share of each limit now. That of a killed replica has to expire.
    pub async fn leave(&self) {
        let mut rounds = self.rounds.subscribe();
        self.change(|ledger| ledger.is_leaving = true);
        // Wait for two calls, as the first may have begun before `is_leaving` was set.
        let two_rounds = async {
            let _ = rounds.changed().await;
            self.has_work.notify_one();
            let _ = rounds.changed().await;
        };
        let _ = tokio::time::timeout(self.timeout(), two_rounds).await;
    }

    /// A new address or password counts from the next connection.
    pub fn configure(&self, settings: tailwise_config::Cluster) {
        let address = |settings: &tailwise_config::Cluster| {
            settings.redis.get_connection_info().addr().clone()
        };
        let before = std::mem::replace(&mut *self.settings.lock(), settings.clone());
        if address(&before) != address(&settings) {
            *self.connection.lock() = None;
        }
    }

    /// Grants the whole claim or none of it, in one round trip. While Redis is down, it is judged
    /// against this replica's share of each limit.
    pub async fn claim(self: &Arc<Self>, claim: Claim) -> Verdict {
        let (answer, verdict) = oneshot::channel();
        let judged = self.ledger.lock().submit(claim, answer);
        match judged {
            Some(judged) => judged.deliver(self),
            None => self.has_work.notify_one(),
        }
        verdict.await.unwrap_or_else(|_| Ok(Grant::default()))
    }

    /// Queues this replica for a place, until [`Host::allow`] returns `None` for its resource.
    pub fn want(&self, place: Place) {
        self.change(|ledger| _ = ledger.wanted.insert(place.resource, place.cap));
    }

    /// Passes it to the other replicas, unless Redis is down or far behind.
    pub fn tell(&self, news: &News) {
        self.change(|ledger| ledger.unsent.push(news));
    }

    pub fn status(&self) -> Status {
        self.ledger.lock().status()
    }

    /// `None` while Redis is down.
    pub async fn read_notes(&self, names: &[String]) -> Option<Vec<Option<String>>> {
        let keys: Vec<_> = names.iter().map(|name| self.key(name)).collect();
        let mut connection = self.connection.lock().clone()?;
        redis::cmd("MGET").arg(keys).query_async(&mut connection).await.ok()
    }

    /// Returns whether it was stored.
    pub async fn write_note(&self, name: &str, text: &str) -> bool {
        let Some(mut connection) = self.connection.lock().clone() else { return false };
        connection.set_ex::<_, _, ()>(self.key(name), text, NOTE_TTL.as_secs()).await.is_ok()
    }

    /// Keys carry a version, so that releases with different formats do not read each other's.
    fn key(&self, name: &str) -> String {
        format!("{}:v1:{name}", self.settings.lock().namespace)
    }

    fn timeout(&self) -> Duration {
        self.settings.lock().timeout
    }

    fn change(&self, change: impl FnOnce(&mut Ledger)) {
        change(&mut self.ledger.lock());
        self.has_work.notify_one();
    }
}
