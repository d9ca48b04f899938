//! This gateway among its replicas: what it tells them, and their requests in its scheduler.

mod member;
mod stops;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tailwise_cluster::{Cluster, End, Host, News, Resource, Start};
use tailwise_core::{OnOverload, Slo};
use tailwise_prompt::{Block, Prompt};
use tailwise_scheduler::{Ending, Progress, Request, Scope, Served, TenantId, Ticket};

use crate::Gateway;
use crate::continuations::Origin;
pub(crate) use member::Member;

/// A replica that has said nothing for this long is taken to have no requests.
const SILENCE: Duration = Duration::from_secs(3);
const MAX_RUNS_OF_A_PEER: usize = 65_536;

pub(crate) struct Replicas {
    pub cluster: Arc<Cluster>,
    /// This gateway's attempts that the others know of.
    runs: Mutex<HashMap<u64, Progress>>,
    peers: Mutex<HashMap<u64, Peer>>,
}

struct Peer {
    heard_at: Instant,
    runs: HashMap<u64, (Ticket, Progress)>,
}

struct Hosting(Weak<Gateway>, Arc<Replicas>);

impl Replicas {
    pub fn new(settings: &tailwise_config::Cluster) -> Arc<Self> {
        let cluster = Cluster::new(settings.clone());
        Arc::new(Self { cluster, runs: Mutex::default(), peers: Mutex::default() })
    }

    pub async fn join(self: &Arc<Self>, gateway: &Arc<Gateway>) {
        self.cluster.join(Arc::new(Hosting(Arc::downgrade(gateway), self.clone()))).await;
        let mut stops = stops::Agreement::default();
        stops.reach(gateway, &self.cluster).await;
        tokio::spawn(stops.keep(gateway.clone(), self.cluster.clone()));
    }

    pub fn forget_silent_peers(&self, gateway: &Gateway) {
        for (_, peer) in self.peers.lock().extract_if(|_, peer| peer.heard_at.elapsed() > SILENCE) {
            peer.runs.into_values().for_each(|(ticket, _)| end(gateway, ticket, End::Failed));
        }
    }
}

impl Host for Hosting {
    fn hear(&self, peer: u64, news: Vec<News>) {
        let Some(gateway) = self.0.upgrade() else { return };
        let (mut peers, heard_at) = (self.1.peers.lock(), Instant::now());
        let peer = peers.entry(peer).or_insert_with(|| Peer { heard_at, runs: HashMap::default() });
        peer.heard_at = heard_at;
        news.into_iter().for_each(|news| peer.take(&gateway, news));
    }

    fn running(&self) -> Vec<(u64, u32)> {
        self.1.runs.lock().iter().map(|(run, progress)| (*run, progress.get())).collect()
    }

    fn allow(&self, resource: Resource, allowance: u32) -> Option<u32> {
        let gateway = self.0.upgrade()?;
        let (live, dispatcher) = (gateway.live(), &gateway.dispatcher);
        let within = |cap: Option<u32>| cap.map_or(u32::MAX, |_| allowance);
        match resource {
            Resource::Tenant(id) => {
                let cap = live.tenants.with_id(id).and_then(|it| it.spec.max_concurrency);
                let is_needed = dispatcher.with(|it, now| it.allow_tenant(now, id, within(cap)));
                cap.filter(|_| is_needed)
            }
            Resource::Backend(identity) => {
                let backend = live.seats.iter().find(|backend| backend.identity == identity)?;
                let (id, cap) = (backend.id, backend.slots());
                let is_needed = dispatcher.with(|it, now| it.allow_backend(now, id, within(cap)));
                cap.filter(|_| is_needed)
            }
            Resource::Requests(_) | Resource::Tokens(_) => None,
        }
    }
}

impl Peer {
    fn take(&mut self, gateway: &Gateway, news: News) {
        match news {
            News::Started(run, start) => {
                if self.runs.len() < MAX_RUNS_OF_A_PEER && !self.runs.contains_key(&run) {
                    self.runs.extend(adopt(gateway, start).map(|adopted| (run, adopted)));
                }
            }
            News::FirstToken(run) => {
                if let Some((ticket, progress)) = self.runs.get(&run) {
                    progress.set(progress.get().max(1));
                    gateway.dispatcher.with(|scheduler, now| scheduler.first_token(now, *ticket));
                }
            }
            News::Ended(run, how) => {
                self.runs
                    .remove(&run)
                    .into_iter()
                    .for_each(|(ticket, _)| end(gateway, ticket, how));
            }
            News::Running(runs) => {
                let chunks: HashMap<_, _> = runs.into_iter().collect();
                self.runs.retain(|run, (ticket, progress)| {
                    match chunks.get(run) {
                        Some(chunks) => progress.set(*chunks),
                        None => end(gateway, *ticket, End::Failed),
                    }
                    chunks.contains_key(run)
                });
            }
            News::Response { id, tenant, backend, conversation } => {
                gateway.continuations.remember(id, Origin { tenant, backend, conversation });
            }
        }
    }
}

/// `None` if its model or its backend is not known here.
fn adopt(gateway: &Gateway, start: Start) -> Option<(Ticket, Progress)> {
    let (route, progress) = (gateway.catalog.find(&start.model)?, Progress::default());
    let mut prompt = Prompt::from_hashes(start.prompt_tokens.max(1), 1, []);
    prompt.blocks = start.blocks.into_iter().map(|(hash, end)| Block { hash, end }).collect();
    (prompt.preamble_blocks, prompt.inputs) = (start.preamble_blocks, start.inputs);
    let endpoint = start.endpoint.parse().ok()?;
    let ticket = gateway.dispatcher.with(|scheduler, now| {
        let live = gateway.live.load();
        let backend = live.backends().find(|it| it.identity == start.backend)?;
        let request = Request {
            pool: route.pool_of(backend),
            tenant: TenantId(start.tenant),
            slo: Slo { tpot: start.tpot, ..route.routing.slo },
            on_overload: OnOverload::Defer,
            arrived: now,
            endpoint,
            prompt: prompt.into(),
            max_output: start.max_output,
            allows_truncation: false,
            choices: start.choices,
            streams: start.streams,
            session: start.session,
            progress: progress.clone(),
            scope: Scope::default(),
        };
        scheduler.adopt(now, request, backend.id, start.charge)
    });
    Some((ticket?, progress))
}

/// A failure is not held against the backend: each replica judges health from where it stands.
fn end(gateway: &Gateway, ticket: Ticket, how: End) {
    let ending = match how {
        End::Served { prompt_tokens, cached_tokens, output_tokens, decode_time } => {
            Ending::Served(Served { prompt_tokens, cached_tokens, output_tokens, decode_time })
        }
        End::Abandoned => Ending::Abandoned,
        End::Failed => Ending::Unused,
    };
    gateway.dispatcher.finish(ticket, ending);
}
