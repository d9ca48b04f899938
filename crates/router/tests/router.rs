//! The router on a paused clock.
#![cfg(test)]

use std::sync::Arc;
use std::time::Duration;

use tailwise_config::{Config, Flags};
use tailwise_core::{Endpoint, OnOverload, Policy, Priority, Slo};
use tailwise_prompt::Prompt;
use tailwise_router::{Lease, Report, Router, Waits};
use tailwise_scheduler::{
    BackendId, CacheSize, Capacity, Context, Ending, Failure, PoolId, Refusal, Request, Rules,
    ServedModel, Slots, TenantId, TenantRules,
};
use tokio::time::{Instant, sleep, timeout};

const CAPPED: TenantId = TenantId(1);

struct Fleet {
    router: Arc<Router>,
    pool: PoolId,
    config: Config,
}

/// Backends of one slot each, and a tenant that may run one request.
fn fleet(backends: u64) -> Fleet {
    fleet_with_slots(backends, 1)
}

fn fleet_with_slots(backends: u64, slots: u32) -> Fleet {
    let config = Config::from_urls(&["http://engine.test".parse().unwrap()], &Flags::default());
    let config = config.unwrap();
    let router = Router::new(&config);
    let pool = router.apply(|fleet| {
        let rules = Rules { policy: Policy::LeastRequests, slo: Slo::default() };
        let pool = fleet.add_pool(rules);
        fleet.set_pool(pool, "m".into(), rules, false);
        fleet.set_tenant(
            CAPPED,
            TenantRules { max_concurrency: Some(1), max_queue: Some(1), ..Default::default() },
        );
        for identity in 0..backends {
            let id = fleet.add_backend(identity, &[]);
            let model = ServedModel {
                model: "m".into(),
                context: Context::Unknown,
                cache: CacheSize::PRESUMED,
                kv_tokens: None,
                truncates: false,
                buffers_tool_calls: false,
                text_prompts_only: false,
                lacks: &[],
                unloaded: false,
                is_swappable: true,
            };
            fleet.describe(
                id,
                Capacity { slots: Slots::Known(slots), ..Capacity::default() },
                vec![(pool, model)],
            );
            fleet.mark_up(id);
        }
        pool
    });
    tokio::spawn(router.clone().keep_ticking());
    Fleet { router, pool, config }
}

impl Fleet {
    fn admit(&self, tenant: TenantId) -> Lease {
        self.router.admit(Request {
            pool: self.pool,
            tenant,
            slo: Slo::default(),
            on_overload: OnOverload::Defer,
            priority: Priority::Interactive,
            queue_timeout: None,
            arrived: self.router.clock().now(),
            endpoint: Endpoint::Chat,
            prompt: Prompt::from_hashes(10, 1, []).into(),
            max_output: None,
            allows_truncation: false,
            choices: 1,
            streams: true,
            session: None,
            progress: Default::default(),
            scope: Default::default(),
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_lease_frees_its_place_and_the_next_knows_how_long_it_waited() {
    let held_for = Duration::from_secs(7);
    for (backends, tenant, for_tenant_cap) in
        [(1, TenantId::NONE, Duration::ZERO), (2, CAPPED, held_for)]
    {
        let fleet = fleet(backends);
        let (mut first, mut second) = (fleet.admit(tenant), fleet.admit(tenant));
        first.decision().await.unwrap();
        let leaving = async {
            sleep(held_for).await;
            drop(first);
        };
        tokio::join!(second.decision(), leaving).0.unwrap();
        assert_eq!(second.finish(Ending::Unused), Waits { queued: held_for, for_tenant_cap });
        assert_eq!(fleet.router.status().backend(BackendId(0)).in_flight, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn each_moment_on_a_backend_is_split_among_the_requests_that_run() {
    let (fleet, seconds) = (fleet_with_slots(1, 2), Duration::from_secs);
    let mut first = fleet.admit(TenantId::NONE);
    first.decision().await.unwrap();
    sleep(seconds(1)).await;
    let mut second = fleet.admit(TenantId::NONE);
    second.decision().await.unwrap();
    sleep(seconds(4)).await;
    let of_first = first.gpu_time();
    drop(first);
    sleep(seconds(2)).await;
    assert_eq!([of_first, second.gpu_time()].map(|time| time.as_secs_f64().round()), [3.0, 4.0]);
}

#[tokio::test(start_paused = true)]
async fn the_tick_refuses_a_request_at_its_queue_timeout() {
    let fleet = fleet(1);
    let (_running, mut waiting) = (fleet.admit(TenantId::NONE), fleet.admit(TenantId::NONE));
    let started = Instant::now();
    assert!(matches!(waiting.decision().await, Err(Refusal::QueueTimeout { .. })));
    assert_eq!(started.elapsed().as_secs(), fleet.config.limits.queue_timeout().as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_the_queue_is_not_given_a_slot() {
    let fleet = fleet(1);
    let (running, mut leaving) = (fleet.admit(TenantId::NONE), fleet.admit(TenantId::NONE));
    timeout(Duration::from_secs(1), leaving.decision()).await.unwrap_err();
    assert_eq!(fleet.router.status().queued(&[fleet.pool]), 1);
    assert_eq!(leaving.finish(Ending::Abandoned).queued, Duration::from_secs(1));
    drop(running);
    assert_eq!(fleet.router.status().backend(BackendId(0)).in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_to_another_backend_that_is_up() {
    let fleet = fleet(3);
    let mut lease = fleet.admit(TenantId::NONE);
    let first = lease.decision().await.unwrap().backend;
    let [down, up] = [1, 2].map(|step| BackendId((first.0 + step) % 3));
    (0..5).for_each(|_| fleet.router.report(down, Report::ProbeFailed));
    lease.retry(Failure::Fault);
    assert_eq!(lease.decision().await.unwrap().backend, up);
}
