//! The metrics that are read off at each scrape, so that a series ends with what it describes.

use std::sync::atomic::Ordering::Relaxed;

use metrics::{Label, counter, gauge};
use tailwise_scheduler::Health;

use crate::Gateway;
use crate::backend::Backend;
use crate::tenants::Tenant;

pub(super) fn report(gateway: &Gateway) {
    let live = gateway.live();
    live.backends().for_each(|backend| report_backend(gateway, backend));
    live.tenants.all().for_each(|tenant| report_tenant(gateway, tenant));
    for route in gateway.catalog.listed() {
        let queued = gateway.queued_for(&route);
        gauge!("tailwise_queued_requests", "model" => route.name.clone()).set(queued as f64);
        gauge!("tailwise_slo_target_ratio", "model" => route.name.clone())
            .set(route.routing.slo.percentile / 100.0);
    }
    for status in gateway.experiments.arms() {
        let arm =
            [("experiment", status.experiment), ("arm", status.arm)].map(|it| Label::from(&it));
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
    gauge!("tailwise_buffered_bytes").set(gateway.buffers.used() as f64);
    if let Some(status) = gateway.replicas.as_ref().map(|it| it.cluster.status()) {
        gauge!("tailwise_cluster_up").set(f64::from(status.is_up));
        gauge!("tailwise_cluster_replicas").set(status.replicas);
        counter!("tailwise_cluster_claims_total").absolute(status.claims);
    }
    if live.config.tracing.is_some() {
        counter!("tailwise_traces_dropped_total").absolute(gateway.traces.dropped.load(Relaxed));
    }
    let journal = gateway.journal.stats();
    counter!("tailwise_journal_records_total").absolute(journal.written);
    counter!("tailwise_journal_dropped_total").absolute(journal.dropped);
    for (cause, count) in gateway.journal.deleted() {
        counter!("tailwise_journal_deleted_total", "limit" => cause.as_str()).absolute(count);
    }
    counter!("tailwise_tokenized_bytes_total").absolute(gateway.tokenizers.tokenized_bytes());
    gauge!("tailwise_config_valid").set(f64::from(gateway.reloader.status.lock().error.is_none()));
}

/// A tenant that has sent nothing has no series.
fn report_tenant(gateway: &Gateway, tenant: &Tenant) {
    let status = gateway.dispatcher.with(|scheduler, now| scheduler.tenant_status(now, tenant.id));
    let (name, usage) = (&tenant.spec.name, &tenant.usage);
    if status.in_flight == 0
        && status.queued == 0
        && usage.by_outcome().all(|(_, count)| count == 0)
    {
        return;
    }
    gauge!("tailwise_tenant_in_flight", "tenant" => name.clone()).set(status.in_flight);
    gauge!("tailwise_tenant_queued_requests", "tenant" => name.clone()).set(status.queued as f64);
    if let Some(cap) = tenant.spec.max_concurrency {
        gauge!("tailwise_tenant_max_concurrency", "tenant" => name.clone()).set(cap);
    }
    let outcomes = usage
        .by_outcome()
        .map(|(it, count)| ("tailwise_tenant_requests_total", "outcome", it, count));
    for (metric, label, value, count) in outcomes.chain([
        ("tailwise_tenant_slo_requests_total", "verdict", "met", usage.met.get()),
        ("tailwise_tenant_slo_requests_total", "verdict", "missed", usage.missed.get()),
        ("tailwise_tenant_limited_total", "limit", "concurrency", usage.over_concurrency.get()),
        ("tailwise_tenant_limited_total", "limit", "rate", usage.over_rate.get()),
        ("tailwise_tenant_tokens_total", "kind", "prompt", usage.prompt_tokens.get()),
        ("tailwise_tenant_tokens_total", "kind", "output", usage.output_tokens.get()),
    ]) {
        counter!(metric, "tenant" => name.clone(), label => value).absolute(count);
    }
}

fn report_backend(gateway: &Gateway, backend: &Backend) {
    let status = gateway.status_of(backend);
    let load = *backend.seen.load.lock();
    for (name, value) in [
        ("tailwise_backend_up", Some(f64::from(status.health == Health::Up))),
        ("tailwise_backend_draining", Some(status.draining.into())),
        ("tailwise_backend_in_flight", Some(status.in_flight.into())),
        ("tailwise_backend_outside_requests", Some(status.outside.into())),
        ("tailwise_backend_slots", status.slots.map(f64::from)),
        ("tailwise_backend_prefix_blocks", Some(status.prefix_blocks as f64)),
        ("tailwise_backend_kv_usage_ratio", load.and_then(|load| load.kv_usage)),
    ] {
        if let Some(value) = value {
            gauge!(name, "backend" => backend.name.clone()).set(value);
        }
    }
    for learnt in gateway.learnt_about(backend) {
        let Some(route) =
            gateway.catalog.listed().into_iter().find(|it| it.pools.contains(&learnt.pool))
        else {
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
    if let Some(facts) = &*backend.seen.facts.read() {
        let version = facts.version.clone().unwrap_or_default();
        gauge!("tailwise_backend_info", "backend" => backend.name.clone(), "engine" => facts.engine.as_str(), "version" => version).set(1);
    }
}
