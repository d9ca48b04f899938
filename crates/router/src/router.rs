//! The scheduler behind its lock, and the requests that wait for its decisions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tailwise_cluster::{Cluster, News};
use tailwise_config::{Config, Limits};
use tailwise_core::Moment;
use tailwise_scheduler::{
    BackendId, Decision, Load, PoolId, Refusal, Request, Scheduler, Settings, TenantId, Ticket,
    Tuning,
};
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout_at};
use xxhash_rust::xxh3::xxh3_128;

use crate::fleet::Directory;
use crate::replicas::Replicas;
use crate::responses::Responses;
use crate::{Clock, FleetUpdate, Lease, Status, StoredResponse};

/// How long the news of a response that another process relayed may take to arrive.
const NEWS_DELAY: Duration = Duration::from_millis(100);

pub struct Router {
    clock: Clock,
    /// It is never held across an await.
    state: Mutex<State>,
    /// Wakes the ticker when the next tick has been brought forward.
    tick_sooner: Notify,
    pub(crate) responses: Responses,
    pub(crate) replicas: Option<Replicas>,
    /// Another process of this gateway is running too, during an upgrade.
    pub(crate) overlaps: AtomicBool,
}

pub(crate) struct State {
    pub scheduler: Scheduler,
    pub directory: Directory,
    pub waiters: HashMap<Ticket, oneshot::Sender<Decision>>,
    /// One for each batch request.
    pub preemptible: HashMap<Ticket, Arc<Notify>>,
    /// When the ticker will next wake by itself.
    next_tick: Moment,
}

/// What has been seen of a backend, outside the attempts that leases report.
#[derive(Clone, Copy, Debug)]
pub enum Report {
    ProbePassed,
    ProbeTimedOut,
    /// It refused the connection, or said that it is not ready.
    ProbeFailed,
    Load(Load),
    /// It has finished this many requests since it started.
    Finished(u32),
    /// It asked to be sent nothing for this long.
    RetryAfter(Duration),
    /// It cannot count tokens for the model of this pool.
    CannotCount(PoolId),
}

impl Router {
    /// Nothing is decided for a waiting request unless [`Self::keep_ticking`] runs.
    pub fn new(config: &Config) -> Arc<Self> {
        Arc::new(Self {
            clock: Clock::start(),
            state: Mutex::new(State {
                scheduler: Scheduler::new(settings(&config.limits), 0),
                directory: Directory::default(),
                waiters: HashMap::default(),
                preemptible: HashMap::default(),
                next_tick: Moment::ORIGIN,
            }),
            tick_sooner: Notify::new(),
            responses: Responses::default(),
            replicas: config.cluster.clone().map(Replicas::new),
            overlaps: AtomicBool::new(false),
        })
    }

    /// Runs the link to the other replicas. Without a cluster it returns at once.
    pub async fn keep_in_touch(self: Arc<Self>) {
        if let Some(replicas) = &self.replicas {
            replicas.keep_in_touch(&self).await;
        }
    }

    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.replicas.as_ref().map(|replicas| &replicas.cluster)
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// The lease exists before the request can wait, so a cancel cannot race with a grant.
    pub fn admit(self: &Arc<Self>, request: Request) -> Lease {
        Lease::new(self.clone(), request)
    }

    /// Admits a request to count tokens, which takes no slot and so needs no lease. Returns the
    /// backends to ask, least loaded first, each with its name for the model.
    pub fn admit_count(
        &self,
        tenant: TenantId,
        pool: PoolId,
    ) -> Result<Vec<(BackendId, Arc<str>)>, Refusal> {
        self.with(|State { scheduler, .. }, now| {
            scheduler.admit_count(now, tenant).map(|()| scheduler.counters(now, pool))
        })
    }

    /// The changes that `update` makes are atomic: no request is decided on until all are made.
    pub fn apply<T>(&self, update: impl FnOnce(&mut FleetUpdate<'_>) -> T) -> T {
        let has_replicas = self.replicas.is_some();
        self.with(|State { scheduler, directory, .. }, now| {
            scheduler.reconfigure(now, |scheduler| {
                update(&mut FleetUpdate { scheduler, directory, now, has_replicas })
            })
        })
    }

    pub fn report(&self, backend: BackendId, report: Report) {
        self.with(|State { scheduler, .. }, now| match report {
            Report::ProbePassed => scheduler.probe_passed(now, backend),
            Report::ProbeTimedOut => scheduler.probe_timed_out(now, backend),
            Report::ProbeFailed => scheduler.probe_failed(now, backend),
            Report::Load(load) => scheduler.load_reported(now, backend, load),
            Report::Finished(count) => scheduler.finished_reported(backend, count),
            Report::RetryAfter(time) => scheduler.pause(now, backend, time),
            Report::CannotCount(pool) => scheduler.cannot_count(now, pool, backend),
        });
    }

    pub fn status(&self) -> Status<'_> {
        Status::of(self)
    }

    /// Notes, here and on the other replicas, which backend keeps the response with this id.
    pub fn remember_response(&self, id: &str, response: StoredResponse) {
        let id = xxh3_128(id.as_bytes());
        self.responses.remember(id, response);
        if let Some(cluster) = self.cluster() {
            let StoredResponse { tenant, server: backend, conversation } = response;
            cluster.tell(&News::Response { id, tenant: tenant.0, backend, conversation });
        }
    }

    /// The first of `ids` that names one of the tenant's own responses.
    pub async fn find_response<'a>(
        &self,
        tenant: TenantId,
        ids: &[&'a str],
    ) -> Option<(&'a str, StoredResponse)> {
        let find = || {
            ids.iter().find_map(|id| {
                let response = self.responses.get(xxh3_128(id.as_bytes()))?;
                (response.tenant == tenant).then_some((*id, response))
            })
        };
        if (self.replicas.is_some() || self.overlaps.load(Ordering::Relaxed)) && find().is_none() {
            sleep(NEWS_DELAY).await;
        }
        find()
    }

    /// Runs `act` under the lock, and delivers the decisions that follow from it.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut State, Moment) -> T) -> T {
        let mut state = self.state.lock();
        let result = act(&mut state, self.clock.now());
        let next_tick = state.scheduler.next_tick();
        if next_tick < state.next_tick {
            state.next_tick = next_tick;
            self.tick_sooner.notify_one();
        }
        while let Some((ticket, decision)) = state.scheduler.next_decision() {
            if let Some(waiter) = state.waiters.remove(&ticket) {
                // If the client has just left, its lease is about to give the slot back.
                let _ = waiter.send(decision);
            }
        }
        while let Some(ticket) = state.scheduler.next_preemption() {
            if let Some(preempted) = state.preemptible.get(&ticket) {
                preempted.notify_one();
            }
        }
        result
    }

    /// Expires and plans the requests that wait, for as long as it is polled.
    pub async fn keep_ticking(self: Arc<Self>) {
        loop {
            let next_tick = self.with(|state, now| {
                state.scheduler.tick(now);
                state.next_tick = state.scheduler.next_tick();
                state.next_tick
            });
            let _ = timeout_at(self.clock.instant_of(next_tick), self.tick_sooner.notified()).await;
            // A tick that is due at once must not keep other tasks from running.
            tokio::task::yield_now().await;
        }
    }
}

pub(crate) fn settings(limits: &Limits) -> Settings {
    Settings {
        queue_timeout: limits.queue_timeout(),
        max_hold: limits.max_hold(),
        max_queue: limits.max_queue as usize,
        max_attempts: limits.max_attempts,
        max_prefix_blocks: limits.max_prefix_blocks as usize,
        tuning: Tuning::DEFAULT,
    }
}
