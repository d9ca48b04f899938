//! The time that the scheduler holds its lock for, on a fleet that has been learnt and is busy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, criterion_group, criterion_main};
use tailwise_core::{Endpoint, Moment, OnOverload, Priority, Slo};
use tailwise_prompt::Prompt;
use tailwise_scheduler::*;
use tailwise_sim::Scenario;

const SHARED_BLOCKS: u64 = 8;
const STREAMS_EACH: usize = 8;

struct Bench {
    scheduler: Scheduler,
    pool: PoolId,
    now: Moment,
    /// The time between two arrivals.
    gap: Duration,
    running: VecDeque<Ticket>,
    requests: u64,
    tenants: u64,
    slo: Slo,
    prompt_tokens: u32,
    /// The time so far in arrivals alone.
    deciding: Duration,
}

impl Bench {
    fn new(backends: usize, slots: Slots, tenants: u64) -> Self {
        let Scenario { rules, mut settings, .. } = Scenario::new(Vec::new());
        settings.queue_timeout = Duration::from_secs(1 << 30);
        let mut scheduler = Scheduler::new(settings, backends);
        let (pool, now) = (scheduler.add_pool(rules), Moment::ORIGIN);
        let model = ServedModel {
            model: "m".into(),
            context: Context::Known(16_384),
            cache: CacheSize::Tokens(250_000),
            kv_tokens: Some(250_000),
            truncates: false,
            buffers_tool_calls: false,
            text_prompts_only: false,
            lacks: &[],
            unloaded: false,
            is_swappable: true,
        };
        let known = Knowledge {
            samples: 1000,
            seconds: vec![0.002, 1.1e-4, 3.5e-9, 0.0056, 1e-4, 6e-8],
            error: 0.05,
            step_tokens: 2048.0,
            cache_scale: 1.0,
            ..Knowledge::default()
        };
        for id in (0..backends).map(BackendId) {
            scheduler.describe(
                now,
                id,
                Capacity { slots, ..Capacity::default() },
                vec![(pool, model.clone())],
            );
            scheduler.probe_passed(now, id);
            assert!(scheduler.restore(id, pool, &known));
        }
        let limits = TenantRules {
            max_concurrency: Some(1 << 20),
            requests_per_minute: Some(u32::MAX),
            tokens_per_minute: Some(u32::MAX),
            ..TenantRules::default()
        };
        (1..=tenants).for_each(|id| scheduler.set_tenant(now, TenantId(id), limits));
        let gap = Duration::from_millis(500) / backends as u32;
        Self {
            scheduler,
            pool,
            now,
            gap,
            running: VecDeque::new(),
            requests: 0,
            tenants,
            slo: rules.slo,
            prompt_tokens: 2048,
            deciding: Duration::ZERO,
        }
    }

    /// The first 512 tokens are common to all.
    fn request(&mut self) -> Request {
        self.requests += 1;
        let hash = |block| if block < SHARED_BLOCKS { block } else { self.requests << 16 | block };
        Request {
            pool: self.pool,
            tenant: TenantId(1 + self.requests * 7919 % self.tenants),
            slo: self.slo,
            on_overload: OnOverload::Defer,
            priority: Priority::Interactive,
            queue_timeout: None,
            arrived: self.now,
            endpoint: Endpoint::Chat,
            prompt: Arc::new(Prompt::from_hashes(
                self.prompt_tokens,
                64,
                (0..u64::from(self.prompt_tokens) / 64).map(hash),
            )),
            max_output: None,
            allows_truncation: false,
            choices: 1,
            streams: true,
            session: None,
            scope: Default::default(),
            progress: Progress::default(),
        }
    }

    /// One request arrives and the oldest past `keep` end. Returns the scheduler's time.
    fn turn(&mut self, keep: usize) -> Duration {
        self.now = self.now + self.gap;
        let request = self.request();
        request.progress.set(100);
        let began = Instant::now();
        self.scheduler.submit(self.now, request);
        self.deciding += began.elapsed();
        if self.running.len() >= keep
            && let Some(oldest) = self.running.pop_front()
        {
            self.scheduler.finish(self.now, oldest, Ending::Abandoned);
        }
        while let Some((ticket, decision)) = self.scheduler.next_decision() {
            assert!(decision.is_ok());
            self.scheduler.first_token(self.now, ticket);
            self.running.push_back(ticket);
        }
        began.elapsed()
    }

    fn time(&mut self, turns: u64, keep: usize) -> Duration {
        (0..turns).map(|_| self.turn(keep)).sum()
    }
}

fn decision(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("by backends");
    for backends in [2, 16, 256] {
        let (mut bench, keep) = (Bench::new(backends, Slots::Unknown, 1), backends * STREAMS_EACH);
        (0..backends * 200).for_each(|_| _ = bench.turn(keep));
        group.bench_function(BenchmarkId::new("decision", backends), |timer| {
            timer.iter_custom(|turns| {
                bench.deciding = Duration::ZERO;
                bench.time(turns, keep);
                bench.deciding
            });
        });
        group.bench_function(BenchmarkId::new("whole request", backends), |timer| {
            timer.iter_custom(|turns| bench.time(turns, keep));
        });
        assert_eq!(bench.scheduler.queued(bench.pool), 0);
    }
    group.finish();
}

/// Each prompt is looked up in two full indexes, enters one, and evicts as much.
fn prefix_index(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("prefix index, by prompt tokens");
    for prompt_tokens in [256, 2048, 16_000] {
        let mut bench = Bench { prompt_tokens, ..Bench::new(2, Slots::Unknown, 1) };
        bench.gap *= 100;
        bench.time(2000, 1);
        group.bench_function(BenchmarkId::from_parameter(prompt_tokens), |timer| {
            timer.iter_custom(|turns| bench.time(turns, 1));
        });
        assert_eq!(bench.scheduler.queued(bench.pool), 0);
    }
    group.finish();
}

/// All that one request costs, from its arrival to its end, with 16 backends whose slots are full.
fn whole_request(group: &mut BenchmarkGroup<'_, WallTime>, id: u64, queued: usize, tenants: u64) {
    let mut bench = Bench::new(16, Slots::Known(STREAMS_EACH as u32), tenants);
    while bench.scheduler.queued(bench.pool) < queued {
        bench.turn(usize::MAX);
    }
    let keep = 8 * STREAMS_EACH;
    (0..tenants).for_each(|_| _ = bench.turn(keep));
    group.bench_function(BenchmarkId::from_parameter(id), |timer| {
        timer.iter_custom(|turns| bench.time(turns, keep));
    });
    assert!(bench.scheduler.queued(bench.pool) >= queued / 2);
}

fn backlog(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("whole request, by queue length");
    for queued in [100, 1000, 10_000] {
        whole_request(&mut group, queued as u64, queued, 1);
    }
}

fn tenants(criterion: &mut Criterion) {
    for (name, queued) in [("no queue", 0), ("a queue of 10,000", 10_000)] {
        let mut group = criterion.benchmark_group(format!("whole request with {name}, by tenants"));
        for tenants in [1, 100, 10_000] {
            whole_request(&mut group, tenants, queued, tenants);
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    targets = decision, prefix_index, backlog, tenants
}
criterion_main!(benches);
