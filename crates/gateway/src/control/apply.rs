//! Puts a config in force. All that can fail or wait has been done by then.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use tailwise_config::{BackendUrl, Config};
use tailwise_engines::Facts;
use tailwise_engines::client::{Client, Prober};
use tailwise_router::FleetUpdate;
use tailwise_store::journal;
use tokio::time::timeout;

use super::ranks::{self, Planned};
use crate::fleet::Probes;
use crate::observe::log;
use crate::proxy::Proxy;
use crate::snapshot::{Backend, Rank, Server, Snapshot, Tenants};

#[derive(Clone)]
pub(super) struct Applier {
    pub proxy: Arc<Proxy>,
    probes: Arc<Probes>,
}

impl Applier {
    pub fn new(proxy: Arc<Proxy>, probes: Arc<Probes>) -> Self {
        Self { proxy, probes }
    }

    /// The facts of the backends that are new or back, and ready. Probing them first lets a config
    /// replace every backend without a moment in which none is up.
    pub async fn probe_new_backends(&self, config: &Config) -> Vec<(BackendUrl, Facts)> {
        let old = self.proxy.fleet.snapshot();
        let is_new = |url: &BackendUrl| old.backends().all(|backend| backend.spec.url != *url);
        let probes = config.backends.iter().filter(|spec| is_new(&spec.url)).map(|spec| async {
            let client = Client::new(spec, config.limits.connect_timeout);
            let facts =
                timeout(Prober::DEFAULT_TIMEOUT, Prober::new(&client).facts_if_ready(spec.engine))
                    .await;
            Some((spec.url.clone(), facts.ok()?.ok()?))
        });
        join_all(probes).await.into_iter().flatten().collect()
    }

    /// The config's tokenizers and experiments must have been loaded, and only one call may run at
    /// a time. It adds the tenants that were made at run time. `drains` has the keys of the
    /// backends that get no new requests.
    pub fn apply(
        &self,
        mut config: Config,
        ready: &[(BackendUrl, Facts)],
        drains: &BTreeSet<String>,
    ) {
        let Proxy { fleet, telemetry, experiments, registry, .. } = &*self.proxy;
        for (tenant, cause) in config.add_tenants(registry.directory.tenants()) {
            tracing::error!(%tenant, cause, "this tenant of the admin API's is not in force");
        }
        let config = experiments.with_rollouts(config);
        let (old, tenants) = (fleet.snapshot(), Tenants::new(&config));
        let plan = ranks::plan(fleet, &config, ready);
        let is_drained = |backend: &&Arc<Backend>| {
            drains.contains(&backend.spec.url.to_string()) || drains.contains(&backend.key())
        };
        let new = fleet.replace_snapshot(|update| {
            update.set_limits(&config.limits);
            update_tenants(update, &old.tenants, &tenants);
            let backends = update_backends(update, &old, &config, &plan);
            let new = Snapshot::new(config, tenants, backends);
            for backend in new.backends().filter(is_drained) {
                tracing::info!(backend = &*backend.name, "backend is still drained");
                update.set_draining(backend.id, true);
            }
            experiments.configure(&new.config);
            new
        });
        self.probes.follow_snapshot();
        fleet.ranks_changed.notify_one();
        self.proxy.forget_former_backends(&new);
        if let Some((cluster, settings)) = fleet.router.cluster().zip(new.config.cluster.clone()) {
            cluster.configure(settings);
        }
        telemetry.recorder.journal.set_options(journal_options(&new.config));
        telemetry.metrics().limit_labels(&new);
        telemetry.usage.retain(&new.tenants);
        log::set_format(new.config.log.format);
    }
}

pub(super) fn journal_options(config: &Config) -> journal::Options {
    journal::Options {
        max_age: config.journal.max_age,
        max_bytes: config.journal.max_size,
        max_pending: config.journal.max_pending as usize,
    }
}

fn update_tenants(update: &mut FleetUpdate<'_>, old: &Tenants, new: &Tenants) {
    for gone in old.all().filter(|tenant| new.named(&tenant.spec.name).is_none()) {
        update.remove_tenant(gone.id);
    }
    for tenant in new.all() {
        update.set_tenant(tenant.id, tenant.rules());
    }
}

/// Returns every backend by id. A backend is known by its URL and its rank: under any name it keeps
/// its id, and with that its running requests and its speeds.
fn update_backends(
    update: &mut FleetUpdate<'_>,
    old: &Snapshot,
    config: &Config,
    plan: &[Planned],
) -> Vec<Arc<Backend>> {
    let wanted = || config.backends.iter().zip(plan);
    let is_wanted = |backend: &Backend| {
        let planned = wanted().find(|(spec, _)| spec.url == backend.spec.url);
        planned.is_some_and(|(_, planned)| planned.indexes().any(|it| it == backend.rank_index()))
    };
    let gone = old.all_backends.iter().filter(|backend| backend.retired && !is_wanted(backend));
    let mut free_ids: Vec<_> = gone.map(|backend| backend.id).collect();
    let retire =
        |backend: &Arc<Backend>| Arc::new(Backend { retired: true, ..Backend::clone(backend) });
    let mut backends: Vec<_> = old.all_backends.iter().map(retire).collect();
    for (spec, planned) in wanted() {
        let at_url: Vec<_> = old.all_backends.iter().filter(|it| it.spec.url == spec.url).collect();
        let known = at_url.first().map_or_else(Arc::default, |backend| backend.server.clone());
        let whole = Arc::new(spec.clone());
        for index in planned.indexes() {
            let (id, server) = match at_url.iter().find(|backend| backend.rank_index() == index) {
                Some(backend) => {
                    if backend.retired {
                        update.put_back(backend.id);
                    }
                    (backend.id, backend.server.clone())
                }
                None => {
                    let id = update.add_backend(Backend::identity_of(&spec.url, index), &free_ids);
                    free_ids.retain(|other| *other != id);
                    (id, Arc::new(Server::beside(&known)))
                }
            };
            let rank =
                index.map(|index| Rank { index, count: planned.ranks, whole: whole.clone() });
            let backend = Arc::new(Backend::new(id, spec, rank, config, server));
            if let Some(facts) = &planned.facts {
                backend.set_facts(facts.clone());
            }
            if planned.is_up {
                update.mark_up(id);
            }
            match backends.get_mut(id.0) {
                Some(place) => *place = backend,
                None => backends.push(backend),
            }
        }
    }
    backends
}
