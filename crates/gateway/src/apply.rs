//! Puts a config in force, in one step for the scheduler, the catalog and new requests alike.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use tailwise_config::{BackendUrl, Config};
use tailwise_core::Moment;
use tailwise_engines::Facts;
use tailwise_scheduler::Scheduler;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::backend::{Backend, PROBE_TIMEOUT, Prober};
use crate::live::Live;
use crate::tenants::Tenants;
use crate::upstream::Upstream;
use crate::{Gateway, dispatcher, log, probe, survey};

/// The backends that are new or back, and ready. Meeting them first lets a config replace every backend
/// without a moment in which none is up.
pub(crate) async fn meet_newcomers(live: &Live, config: &Config) -> Vec<(BackendUrl, Facts)> {
    let is_new = |url: &BackendUrl| live.backends().all(|it| it.spec.url != *url);
    let meetings = config.backends.iter().filter(|it| is_new(&it.url)).map(|spec| async {
        let upstream = Upstream::new(spec, config.limits.connect_timeout);
        let met = timeout(PROBE_TIMEOUT, Prober::of(&upstream).meet(spec.engine)).await;
        Some((spec.url.clone(), met.ok()?.ok()?))
    });
    join_all(meetings).await.into_iter().flatten().collect()
}

/// The config's tokenizers must have been loaded. Only one call may run at a time. `drains` has
/// the URLs of the backends that get no new requests.
pub(crate) fn apply(
    gateway: &Arc<Gateway>,
    config: Config,
    met: &[(BackendUrl, Facts)],
    drains: &BTreeSet<String>,
) {
    let old = gateway.live();
    let tenants = Tenants::new(&config, &old.tenants);
    let mut routes = gateway.catalog.edit();
    let mut published = Vec::new();
    let new = gateway.dispatcher.with(|scheduler, now| {
        scheduler.reconfigure(now, |scheduler| {
            scheduler.set_settings(dispatcher::settings(&config.limits));
            enrol(scheduler, now, &old.tenants, &tenants);
            let seats = seat(scheduler, now, &old, &config, met);
            let new = Arc::new(Live::new(config, tenants, seats));
            for backend in new.seats.iter().filter(|_| gateway.replicas.is_some()) {
                scheduler.set_identity(backend.id, backend.identity);
            }
            for backend in new.backends().filter(|it| drains.contains(&it.spec.url.to_string())) {
                tracing::info!(backend = &*backend.name, "backend is still drained");
                scheduler.set_draining(now, backend.id, true);
            }
            gateway.experiments.configure(&new.config);
            routes.configure(&new, scheduler, &gateway.tokenizers);
            for backend in &new.seats {
                let offers = routes.publish(&new, backend, scheduler, now, &gateway.tokenizers);
                published.push((backend.clone(), offers));
            }
            gateway.live.store(new.clone());
            new
        })
    });
    drop(routes);
    for (backend, offers) in published {
        survey::follow_up(gateway, &backend, offers);
        let mut watchers = backend.seen.watchers.lock();
        if backend.retired {
            *watchers = JoinSet::new();
        } else if watchers.is_empty() {
            probe::watch(gateway, backend.id, &mut watchers);
        } else {
            backend.seen.resurvey.notify_one();
        }
    }
    if let Some((replicas, settings)) = gateway.replicas.as_ref().zip(new.config.cluster.clone()) {
        replicas.cluster.configure(settings);
    }
    gateway.journal.set_options(journal_options(&new.config));
    gateway.metrics.limit_labels(&new);
    gateway.tokenizers.drop_unused(new.config.routing.tokenizer.as_ref());
    log::set_format(new.config.log.format);
}

pub(crate) fn journal_options(config: &Config) -> tailwise_store::journal::Options {
    tailwise_store::journal::Options {
        max_age: config.journal.max_age,
        max_bytes: config.journal.max_size,
        max_pending: config.journal.max_pending as usize,
    }
}

fn enrol(scheduler: &mut Scheduler, now: Moment, old: &Tenants, new: &Tenants) {
    for gone in old.all().filter(|tenant| new.named(&tenant.spec.name).is_none()) {
        scheduler.remove_tenant(gone.id);
    }
    new.all().for_each(|tenant| scheduler.set_tenant(now, tenant.id, tenant.rules()));
}

/// A backend is its URL: under any name, it keeps its id, and with that its ledger and speeds.
fn seat(
    scheduler: &mut Scheduler,
    now: Moment,
    old: &Live,
    config: &Config,
    met: &[(BackendUrl, Facts)],
) -> Vec<Arc<Backend>> {
    let is_wanted = |seat: &Backend| config.backends.iter().any(|it| it.url == seat.spec.url);
    let mut vacant: Vec<_> =
        old.seats.iter().filter(|it| it.retired && !is_wanted(it)).map(|it| it.id).collect();
    let retire = |seat: &Arc<Backend>| Arc::new(Backend { retired: true, ..Backend::clone(seat) });
    let mut seats: Vec<_> = old.seats.iter().map(retire).collect();
    for spec in &config.backends {
        let (id, seen) = match old.seats.iter().find(|seat| seat.spec.url == spec.url) {
            Some(seat) => {
                if seat.retired {
                    scheduler.put_back(now, seat.id);
                }
                (seat.id, seat.seen.clone())
            }
            None => {
                let id = scheduler.add_backend(vacant.iter().copied());
                vacant.retain(|other| *other != id);
                (id, Arc::default())
            }
        };
        if let Some((_, facts)) = met.iter().find(|(url, _)| *url == spec.url) {
            *seen.facts.write() = Some(facts.clone());
            scheduler.probe_passed(now, id);
        }
        let backend = Arc::new(Backend::new(id, spec, config, seen));
        match seats.get_mut(id.0) {
            Some(seat) => *seat = backend,
            None => seats.push(backend),
        }
    }
    seats
}
