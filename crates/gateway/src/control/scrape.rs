//! The metrics that are read off at each scrape, so that a series ends with what it describes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use metrics::{Label, counter, gauge};
use tailwise_core::Outcome;
use tailwise_diagnosis::Fault;
use tailwise_scheduler::Health;

use crate::fleet::{CANNOT_SLEEP, Route};
use crate::proxy::Proxy;
use crate::snapshot::{Backend, Snapshot, Tenant};

pub(super) fn render(proxy: &Proxy, is_config_valid: bool) -> String {
    let Proxy { fleet, telemetry, .. } = proxy;
    let (snapshot, routes, metrics) =
        (fleet.snapshot(), fleet.catalog.listed(), telemetry.metrics());
    telemetry.recorder.flush();
    // The empty name is that of requests which reached no model, or no backend.
    let none = Arc::default();
    metrics.start_at_zero(&none, &none);
    for route in &routes {
        let serving = snapshot.backends().filter(|backend| route.is_served_by(backend));
        for backend in serving.map(|backend| &backend.name).chain([&none]) {
            metrics.start_at_zero(&route.name, backend);
        }
    }
    metrics.render(|| {
        for backend in snapshot.backends() {
            report_backend(proxy, backend, &routes);
        }
        for tenant in snapshot.tenants.all() {
            report_tenant(proxy, tenant);
        }
        for route in &routes {
            let queued = fleet.router.status().queued(&route.pools);
            gauge!("tailwise_queued_requests", "model" => route.name.clone()).set(queued as f64);
            let backlog = fleet.router.status().backlog(&route.pools);
            gauge!("tailwise_queued_batch_requests", "model" => route.name.clone())
                .set(backlog as f64);
            let held = fleet.router.status().held(&route.pools);
            gauge!("tailwise_held_requests", "model" => route.name.clone()).set(held as f64);
            if let Some(needed) = fleet.router.status().backends_needed(&route.pools) {
                let needed = needed / ranks_per_server(&snapshot, route);
                gauge!("tailwise_backends_needed", "model" => route.name.clone()).set(needed);
            }
            gauge!("tailwise_slo_target_ratio", "model" => route.name.clone())
                .set(route.routing.slo.percentile / 100.0);
        }
        report_experiments(proxy);
        telemetry.recorder.peers.report(&snapshot);
        report_process(proxy);
        if snapshot.config.tracing.is_some() {
            counter!("tailwise_traces_dropped_total")
                .absolute(telemetry.traces.dropped.load(Relaxed));
        }
        gauge!("tailwise_config_valid").set(f64::from(is_config_valid));
    })
}

/// The scheduler counts data-parallel ranks, and an autoscaler adds whole servers.
fn ranks_per_server(snapshot: &Snapshot, route: &Route) -> f64 {
    let own = snapshot.servers().filter(|it| !it.is_hosted());
    let ranks: Vec<_> = own.filter(|it| route.is_served_by(it)).map(|it| it.ranks()).collect();
    f64::from(ranks.iter().sum::<u32>().max(1)) / ranks.len().max(1) as f64
}

fn report_process(Proxy { fleet, telemetry, parser, backpressure, .. }: &Proxy) {
    gauge!("tailwise_unread_requests").set(backpressure.unread());
    gauge!("tailwise_buffered_bytes").set(parser.buffers.used() as f64);
    counter!("tailwise_tokenized_bytes_total").absolute(fleet.tokenizers.tokenized_bytes());
    if let Some(status) = fleet.router.cluster().map(|cluster| cluster.status()) {
        gauge!("tailwise_cluster_up").set(f64::from(status.is_up));
        gauge!("tailwise_cluster_replicas").set(status.replicas);
        counter!("tailwise_cluster_claims_total").absolute(status.claims);
    }
    let journal = &telemetry.recorder.journal;
    counter!("tailwise_journal_records_total").absolute(journal.stats().written);
    counter!("tailwise_journal_dropped_total").absolute(journal.stats().dropped);
    for (cause, count) in journal.deleted() {
        counter!("tailwise_journal_deleted_total", "limit" => cause.as_str()).absolute(count);
    }
}

fn report_experiments(proxy: &Proxy) {
    for status in proxy.experiments.arms() {
        let arm =
            [("experiment", status.experiment), ("arm", status.arm)].map(|pair| Label::from(&pair));
        gauge!("tailwise_experiment_arm_stopped", arm.to_vec()).set(f64::from(status.is_stopped));
        let counts = status.counts;
        for (result, count) in [
            ("met", counts.met),
            ("missed", counts.missed),
            ("failed_over", counts.failed_over),
            ("unjudged", counts.unjudged),
            ("skipped", counts.skipped),
        ] {
            let labels = [&arm[..], &[Label::new("result", result)]].concat();
            counter!("tailwise_experiment_requests_total", labels).absolute(count);
        }
    }
}

/// A tenant that has sent nothing has no series but its budget's, which outlasts a restart.
fn report_tenant(proxy: &Proxy, tenant: &Tenant) {
    for (kind, used) in proxy.registry.budget(tenant).iter().flat_map(|it| it.used_ratios()) {
        gauge!("tailwise_tenant_budget_used_ratio", "tenant" => tenant.spec.name.clone(), "kind" => kind).set(used);
    }
    let (status, usage) =
        (proxy.fleet.router.status().tenant(tenant.id), proxy.telemetry.usage.of(tenant.id));
    if status.in_flight == 0 && status.queued == 0 && usage.requests() == 0 {
        return;
    }
    let name = &tenant.spec.name;
    gauge!("tailwise_tenant_in_flight", "tenant" => name.clone()).set(status.in_flight);
    gauge!("tailwise_tenant_queued_requests", "tenant" => name.clone()).set(status.queued as f64);
    if let Some(cap) = tenant.spec.max_concurrency {
        gauge!("tailwise_tenant_max_concurrency", "tenant" => name.clone()).set(cap);
    }
    let outcomes = Outcome::ALL.iter().map(|outcome| {
        ("tailwise_tenant_requests_total", "outcome", outcome.as_str(), usage.ended_in(*outcome))
    });
    for (metric, label, value, count) in outcomes.chain([
        ("tailwise_tenant_slo_requests_total", "verdict", "met", usage.met),
        ("tailwise_tenant_slo_requests_total", "verdict", "missed", usage.missed),
        ("tailwise_tenant_limited_total", "limit", "concurrency", usage.over_concurrency),
        ("tailwise_tenant_limited_total", "limit", "rate", usage.over_rate),
        ("tailwise_tenant_limited_total", "limit", "budget", usage.over_budget),
        ("tailwise_tenant_tokens_total", "kind", "prompt", usage.prompt_tokens),
        ("tailwise_tenant_tokens_total", "kind", "output", usage.output_tokens),
    ]) {
        counter!(metric, "tenant" => name.clone(), label => value).absolute(count);
    }
}

fn report_backend(proxy: &Proxy, backend: &Backend, routes: &[Arc<Route>]) {
    let router = proxy.fleet.router.status();
    let (status, load) = (router.backend(backend.id), *backend.server.load.lock());
    for (name, value) in [
        ("tailwise_backend_up", Some(f64::from(status.health == Health::Up))),
        ("tailwise_backend_draining", Some(status.draining.into())),
        ("tailwise_backend_in_flight", Some(status.in_flight.into())),
        ("tailwise_backend_outside_requests", Some(status.outside.into())),
        ("tailwise_backend_slots", status.slots.map(f64::from)),
        ("tailwise_backend_max_models", status.max_models.map(f64::from)),
        ("tailwise_backend_prefix_blocks", Some(status.prefix_blocks as f64)),
        ("tailwise_backend_kv_usage_ratio", load.and_then(|load| load.kv_usage)),
    ] {
        if let Some(value) = value {
            gauge!(name, "backend" => backend.name.clone()).set(value);
        }
    }
    for learnt in router.learnt(backend.id) {
        let Some(route) = routes.iter().find(|route| route.pools.contains(&learnt.pool)) else {
            continue;
        };
        for (name, value) in [
            ("tailwise_backend_prefill_tokens_per_second", learnt.prefill_tokens_per_s),
            ("tailwise_backend_decode_tokens_per_second", Some(learnt.decode_tokens_per_s)),
            ("tailwise_backend_cache_tokens", learnt.cache_tokens.map(|tokens| tokens as f64)),
            ("tailwise_backend_slowdown_ratio", Some(learnt.slowdown)),
            ("tailwise_backend_slowed", Some(learnt.slowed.into())),
        ] {
            if let Some(value) = value {
                gauge!(name, "model" => route.name.clone(), "backend" => backend.name.clone())
                    .set(value);
            }
        }
    }
    if backend.stands_for_server() {
        counter!("tailwise_model_loads_total", "backend" => backend.name.clone())
            .absolute(backend.server.residency.loads.load(Relaxed));
    }
    for kind in Fault::kinds().chain([CANNOT_SLEEP]) {
        let is_found = backend.server.findings.lock().iter().any(|finding| finding.kind == kind);
        gauge!("tailwise_backend_finding", "backend" => backend.name.clone(), "kind" => kind)
            .set(f64::from(is_found));
    }
    if let Some(facts) = &*backend.server.facts.read() {
        let (engine, version) = (facts.engine.as_str(), facts.version.clone().unwrap_or_default());
        gauge!("tailwise_backend_info", "backend" => backend.name.clone(), "engine" => engine, "version" => version).set(1);
    }
}
