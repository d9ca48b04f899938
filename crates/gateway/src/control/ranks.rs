//! Decides which servers are split into a backend for each data-parallel rank, and follows them as
//! they restart with other ranks.

use std::collections::HashMap;
use std::sync::Arc;

use tailwise_config::{BackendUrl, Config};
use tailwise_engines::Facts;
use tailwise_scheduler::Health;

use super::Gateway;
use crate::fleet::Fleet;
use crate::snapshot::{Backend, Rank, Snapshot};

/// Each rank is a candidate for every request, and has its own series in the metrics. A server over
/// either limit stays one backend, and balances its ranks itself.
const MAX_RANKS_OF_SERVER: u32 = 64;
const MAX_RANKS_OF_FLEET: u32 = 4096;

/// One of a config's backends, as it is to be put in force.
pub(super) struct Planned {
    /// How many backends it becomes.
    pub ranks: u32,
    /// For those backends to start from, if they are new.
    pub facts: Option<Facts>,
    pub is_up: bool,
    /// Why it stays one backend, although it has several ranks.
    obstacle: Option<String>,
}

impl Planned {
    /// The rank of each of its backends. A server that is not split has one, which is no rank.
    pub fn indexes(&self) -> impl Iterator<Item = Option<u32>> {
        (0..self.ranks).map(|index| (self.ranks > 1).then_some(index))
    }
}

/// In the order of the config's backends. `ready` has the facts of those that are new, and up.
pub(super) fn plan(fleet: &Fleet, config: &Config, ready: &[(BackendUrl, Facts)]) -> Vec<Planned> {
    let snapshot = fleet.snapshot();
    let running: HashMap<_, _> =
        snapshot.servers().map(|backend| (backend.server_identity, backend)).collect();
    let mut room = MAX_RANKS_OF_FLEET;
    let plan = |spec: &tailwise_config::Backend| {
        let probed = ready.iter().find(|(url, _)| *url == spec.url).map(|(_, facts)| facts);
        let running = running.get(&Backend::identity_of(&spec.url, None));
        let facts = probed.cloned().or_else(|| running?.server_facts());
        let reported = facts.as_ref().map_or(1, |facts| facts.ranks);
        let obstacle = (reported > 1).then(|| obstacle(config, spec, reported, room)).flatten();
        let ranks = if obstacle.is_some() { 1 } else { reported };
        room -= if ranks > 1 { ranks } else { 0 };
        let changing = running.filter(|backend| backend.ranks() != ranks);
        let is_up = changing.is_some_and(|it| fleet.router.status().health(it.id) != Health::Down);
        Planned {
            ranks,
            facts: facts.filter(|_| probed.is_some() || changing.is_some()),
            is_up: probed.is_some() || is_up,
            obstacle,
        }
    };
    config.backends.iter().map(plan).collect()
}

fn obstacle(
    config: &Config,
    spec: &tailwise_config::Backend,
    ranks: u32,
    room: u32,
) -> Option<String> {
    let start = format!("{}{}", spec.name, Rank::INFIX);
    if ranks > MAX_RANKS_OF_SERVER {
        Some(format!("it has over {MAX_RANKS_OF_SERVER}"))
    } else if ranks > room {
        Some(format!("the fleet would have over {MAX_RANKS_OF_FLEET}"))
    } else if spec.slots.into_iter().chain(spec.kv_tokens).any(|all| all < ranks) {
        Some("its slots and kv_tokens are for all ranks together, and too few to share".into())
    } else {
        let namesake = config.backends.iter().find(|other| other.name.starts_with(&start));
        namesake.map(|other| format!("the name {:?} is taken", other.name))
    }
}

/// Whether the config must be put in force again.
pub(super) fn have_changed(fleet: &Fleet) -> bool {
    plan(fleet, &fleet.snapshot().config, &[]).iter().any(|planned| planned.facts.is_some())
}

pub(super) async fn keep_following(gateway: Arc<Gateway>) {
    let (fleet, mut logged) = (&gateway.proxy.fleet, HashMap::new());
    loop {
        fleet.ranks_changed.notified().await;
        if have_changed(fleet) {
            // It fails only once a newer process has taken over.
            let _ = gateway.reloader.reapply().await;
        }
        logged = log_news(fleet, logged);
    }
}

/// By name, how many backends each server is, and why no more.
type Logged = HashMap<String, (u32, Option<String>)>;

fn log_news(fleet: &Fleet, mut before: Logged) -> Logged {
    let (config, mut now) = (&fleet.snapshot().config, Logged::new());
    for (spec, planned) in config.backends.iter().zip(plan(fleet, config, &[])) {
        let (backend, state) = (&*spec.name, (planned.ranks, planned.obstacle));
        match &state {
            _ if before.remove(backend).unwrap_or((1, None)) == state => {}
            (_, Some(cause)) => {
                tracing::warn!(backend, cause, "its data-parallel ranks stay one backend")
            }
            (1, None) => tracing::info!(backend, "it is one backend again"),
            (ranks, None) => tracing::info!(backend, ranks, "each data-parallel rank is a backend"),
        }
        now.insert(spec.name.clone(), state);
    }
    now
}

/// The keys under which the drains of this backend's server are saved. A server that is drained as
/// a whole is saved as one, so that it stays drained whatever ranks it restarts with.
pub(super) fn drain_keys(fleet: &Fleet, snapshot: &Snapshot, backend: &Backend) -> Vec<String> {
    let ranks = snapshot.ranks_of(backend.id);
    let drained = ranks.iter().filter(|rank| fleet.router.status().backend(rank.id).draining);
    let keys: Vec<_> = drained.map(|rank| rank.key()).collect();
    if keys.len() == ranks.len() { vec![backend.spec.url.to_string()] } else { keys }
}
