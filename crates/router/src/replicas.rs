//! This gateway among its replicas. Their running and waiting requests are entered in its own
//! scheduler, and Redis only settles races for a hard limit.

mod claims;
mod peer;
mod waiting;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use dashmap::DashMap;
use tailwise_cluster::{Cluster, Host, News, Resource};
use tailwise_scheduler::Progress;

use crate::Router;
use crate::router::State;
pub(crate) use claims::{Claims, denial};
use peer::Peer;

/// How often silent peers are looked for.
const SWEEP_PERIOD: Duration = Duration::from_millis(500);

pub(crate) struct Replicas {
    pub cluster: Arc<Cluster>,
    /// This gateway's attempts that the others have been told of, by their random numbers.
    attempts: Arc<DashMap<u64, Progress>>,
    link: OnceLock<Arc<Link>>,
}

/// The router, as the link to Redis calls it.
struct Link {
    router: Weak<Router>,
    attempts: Arc<DashMap<u64, Progress>>,
    peers: DashMap<u64, Peer>,
}

impl Replicas {
    pub fn new(settings: tailwise_config::Cluster) -> Self {
        Self { cluster: Cluster::new(settings), attempts: Arc::default(), link: OnceLock::new() }
    }

    /// The other replicas' requests stay entered if this is dropped and called again.
    pub async fn keep_in_touch(&self, router: &Arc<Router>) {
        let link = self.link.get_or_init(|| {
            let (router, attempts) = (Arc::downgrade(router), self.attempts.clone());
            Arc::new(Link { router, attempts, peers: DashMap::new() })
        });
        let forget_silent_peers = async {
            loop {
                tokio::time::sleep(SWEEP_PERIOD).await;
                link.peers.retain(|_, peer| !peer.end_if_silent(router));
            }
        };
        tokio::join!(self.cluster.clone().stay_connected(link.clone()), forget_silent_peers);
    }
}

impl Host for Link {
    fn hear(&self, peer: u64, news: Vec<News>) {
        if let Some(router) = self.router.upgrade() {
            self.peers.entry(peer).or_insert_with(Peer::new).hear(&router, news);
        }
    }

    fn running(&self) -> Vec<(u64, u32)> {
        self.attempts.iter().map(|attempt| (*attempt.key(), attempt.get())).collect()
    }

    fn allow(&self, resource: Resource, allowance: u32) -> Option<u32> {
        // A cap that a reload has removed allows everything.
        let within = |cap: Option<u32>| cap.map_or(u32::MAX, |_| allowance);
        self.router.upgrade()?.with(|State { scheduler, directory, .. }, now| {
            let (cap, is_needed) = match resource {
                Resource::Tenant(id) => {
                    let cap = directory.tenants.get(&id).and_then(|rules| rules.max_concurrency);
                    (cap, scheduler.allow_tenant(now, id, within(cap)))
                }
                Resource::Backend(identity) => {
                    let (id, server) = directory.server(identity)?;
                    (server.slots, scheduler.allow_backend(now, id, within(server.slots)))
                }
                Resource::Requests(_) | Resource::Tokens(_) => return None,
            };
            cap.filter(|_| is_needed)
        })
    }
}
