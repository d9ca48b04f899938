//! One backend as a plan sees it: when it is free, what room it has, and which streams a prefill
//! would stall. Booking a request changes only the plan, so later requests are estimated behind it.
//!
//! Times are in seconds from now.

use tailwise_core::Policy;

use crate::decision::CostEstimate;
use crate::fleet::{Backend, Candidate, Deployment, MAX_WATCHED, Pool, Preemptible, tighter};
use crate::model::{MICROSECOND, NANOSECOND, Room, Speed, Work};
use crate::policy::PoolView;
use crate::settings::Tuning;

#[derive(Clone, Copy, Debug)]
pub(crate) struct BackendPlan<'a> {
    pub pool: &'a Pool,
    pub tuning: &'a Tuning,
    pub speed: &'a Speed,
    /// It may take the model's requests, if only as a last resort.
    is_in_service: bool,
    /// It is in service, and up.
    pub is_healthy: bool,

    /// A prefill holds up other prefills, and the running streams.
    pub has_serial_prefill: bool,
    /// When another prefill could begin, and the standard deviation of that.
    pub free_at: f64,
    pub free_at_deviation: f64,
    /// A further delay that is suspected, and that holding a request would not shorten.
    pub suspected_delay: f64,
    /// The policy may hold a request back although there is a slot for it.
    pub may_hold: bool,
    /// How long before its prefill could begin a request is sent.
    pub lead: f64,
    /// A request is planned to start here later, or it is another model's turn, so none starts now.
    pub is_reserved: bool,

    /// The decode batch: its streams, their tokens, and the time of one step.
    pub streams: f64,
    pub context: f64,
    pub step: f64,
    /// The tightest TPOT target that its steps must keep.
    pub tpot_target: Option<f64>,
    /// The share of its time that prefills take from decoding.
    pub prefill_share: f64,
    /// The price of one second of its time, before [`Tuning::price_weight`].
    pub price: f64,

    /// Infinite if unknown.
    pub slots: f64,
    pub free_slots: f64,
    /// It may be sent one request beyond a slot count that is only presumed.
    may_probe: bool,
    /// Running out of `kv_free` makes requests wait in the engine, and out of `hard_kv_free` fails them.
    pub kv_free: f64,
    pub hard_kv_free: f64,

    /// Its streams with the least slack, as of `free_at`. Only the first `watching` are in use.
    watched: [Stream; MAX_WATCHED],
    watching: usize,
    pub streams_per_watched: f64,
}

/// A stream that a prefill could push over its TPOT target.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stream {
    /// For how long it could stall and still meet the target.
    pub slack: f64,
    /// Its output so far.
    pub tokens: f64,
    pub is_deprioritized: bool,
}

impl Stream {
    /// One that has just had its first token, and so has earned no slack.
    fn new(is_deprioritized: bool) -> Self {
        Self { slack: 0.0, tokens: 1.0, is_deprioritized }
    }
}

/// The plans of all of a pool's deployments, in the pool's order.
pub(crate) fn backend_plans(view: PoolView<'_>) -> Vec<BackendPlan<'_>> {
    let mut planner = Planner::new(view);
    (0..view.pool.deployments.len()).map(|deployment| planner.plan(deployment)).collect()
}

/// Makes plans from the state of the fleet.
pub(super) struct Planner<'a> {
    view: PoolView<'a>,
    /// The pool's best speed, once it has been looked for.
    best_speed: Option<Option<&'a Speed>>,
}

impl<'a> Planner<'a> {
    pub fn new(view: PoolView<'a>) -> Self {
        Self { view, best_speed: None }
    }

    /// The plan of the deployment with this index, with nothing booked.
    pub fn plan(&mut self, index: usize) -> BackendPlan<'a> {
        let view = self.view;
        let (now, pool, tuning) = (view.now, view.pool, view.tuning());
        let (deployment, backend) = (&pool.deployments[index], view.backend(index));
        let (ledger, speed) = (&backend.ledger, self.speed_of(deployment));
        let utilization = deployment.recent_work.utilization(now, pool.recent_window(), speed);
        let (own, outside) = (f64::from(backend.in_flight()), f64::from(backend.outside(now)));
        let slots = backend.parallelism.slots().map_or(f64::INFINITY, f64::from);
        let streams = (own + outside).min(slots);
        let outside_context = outside * pool.mean_prompt_tokens;
        let context = ledger.context() + outside_context;
        let has_serial_prefill = !deployment.performance.prefill_mode.is_concurrent;
        let free_at = if has_serial_prefill { ledger.prefill_ahead(now) } else { 0.0 };
        let may_hold = tuning.late_binding && pool.rules.policy == Policy::Slo;
        let is_in_service = !deployment.withdrawn && backend.may_be_tried();
        // Past its warm-up allowance, a backend is a candidate only if no other is. It is then
        // limited by its slots alone.
        let warm_up_limit =
            backend.warm_up_allowance(now).map(f64::from).filter(|most| own < *most);
        let prefill_share = if has_serial_prefill { utilization.prefill } else { 0.0 };
        let mut plan = BackendPlan {
            pool,
            tuning,
            speed,
            is_in_service,
            is_healthy: is_in_service && backend.is_up(),
            has_serial_prefill,
            free_at: free_at + deployment.swap_wait.unwrap_or(0.0),
            free_at_deviation: free_at * speed.error,
            suspected_delay: 0.0,
            may_hold,
            lead: if may_hold { lead(pool, deployment, backend, free_at) } else { f64::INFINITY },
            is_reserved: deployment.swap_wait.is_some(),
            streams,
            context,
            step: speed.seconds(Work::decode(1.0, streams, context)),
            tpot_target: tighter(pool.tpot_target(), ledger.tightest_tpot()),
            prefill_share: prefill_share.min(tuning.max_utilization),
            price: 0.0,
            slots,
            free_slots: (warm_up_limit.unwrap_or(slots) - own).min(backend.allowance_left()),
            may_probe: backend.parallelism.room(now, backend.in_flight()) == Room::Uncertain,
            kv_free: deployment.kv_free(ledger, tuning.max_kv_share)
                - outside_context
                - ledger.unseen_tokens(),
            hard_kv_free: backend.kv_left().into(),
            watched: Default::default(),
            watching: 0,
            streams_per_watched: ledger.streams_per_watched(),
        };
        plan.suspected_delay = plan.suspect_delay(view, deployment, backend);
        let pooled = tuning.price_pooling * (pool.utilization - utilization.total);
        plan.price = plan.price_at(utilization.total + pooled);
        plan.watch_running(view, backend);
        plan
    }

    /// An unmeasured deployment is taken to be as fast as the best, or it might never be tried.
    fn speed_of(&mut self, deployment: &'a Deployment) -> &'a Speed {
        let (own, pool) = (deployment.speed(), self.view.pool);
        if own.is_measured() {
            return pool.presumed_speed(deployment);
        }
        self.best_speed.get_or_insert_with(|| pool.best_speed()).unwrap_or(own)
    }
}

/// How long before its prefill could begin a request is sent. That is long while the backend's
/// prefill is poorly known, since only prompts that overlap can tell work from a fixed delay.
fn lead(pool: &Pool, deployment: &Deployment, backend: &Backend, free_at: f64) -> f64 {
    /// In TTFT targets, so that a request that is sent early can still be on time.
    const EXPLORING_LEAD: f64 = 0.5;

    let (speed, mode) = (deployment.speed(), &deployment.performance.prefill_mode);
    if !speed.is_measured() {
        f64::INFINITY
    } else if speed.is_uncertain_about(pool.mean_prefill) || mode.is_uncertain() {
        pool.time_scale() * EXPLORING_LEAD
    } else if mode.is_test_due()
        && backend.ledger.awaited() <= 1
        && free_at > pool.negligible_wait()
    {
        free_at.min(pool.time_scale() * EXPLORING_LEAD)
    } else {
        pool.negligible_wait()
    }
}

impl BackendPlan<'_> {
    /// Whether a request would have a slot now.
    pub fn has_slot(&self) -> bool {
        self.free_slots >= 1.0 || self.may_probe
    }

    /// The time until a request might be sent here: zero if one might now, and infinite if that
    /// depends on another request's end.
    pub fn opens_in(&self) -> f64 {
        if self.is_in_service && self.has_slot() {
            (self.free_at - self.lead).max(0.0)
        } else {
            f64::INFINITY
        }
    }

    /// Whether a request might be sent here now.
    pub fn is_open(&self) -> bool {
        self.opens_in() == 0.0 && !self.is_reserved
    }

    pub fn is_idle(&self) -> bool {
        self.streams == 0.0
    }

    pub(super) fn watched(&self) -> &[Stream] {
        &self.watched[..self.watching]
    }

    /// The time that a request with `tokens` of prompt takes from others: its `prefill`, what it
    /// adds to each decode step, and its slot's share of the steps themselves.
    pub fn work(&self, prefill: f64, tokens: f64, output_tokens: f64) -> f64 {
        prefill + self.speed.seconds(Work::share_of_decode(output_tokens, tokens, self.slots))
    }

    /// The mean time between the ends of two requests.
    pub fn time_between_ends(&self) -> f64 {
        self.pool.lengths.mean * self.step / (1.0 - self.prefill_share) / self.streams.max(1.0)
    }

    /// Plans a request here, so that later estimates come after it.
    pub fn book(&mut self, candidate: &Candidate, estimate: &CostEstimate) {
        self.is_reserved |= !estimate.starts_now;
        self.may_probe = false;
        let occupancy = if self.has_serial_prefill { estimate.occupancy } else { 0.0 };
        self.free_at = estimate.start + occupancy;
        self.free_at_deviation = self.free_at_deviation.hypot(occupancy * self.speed.error);
        self.streams = (self.streams + 1.0).min(self.slots);
        self.context += f64::from(candidate.count.tokens);
        self.step = self.speed.seconds(Work::decode(1.0, self.streams, self.context));
        self.free_slots -= 1.0;
        self.kv_free -= estimate.kv_tokens;
        if candidate.has_kv_limit {
            // A hard limit admits one request a round. The next round reads what is really left.
            self.hard_kv_free = 0.0;
        }
        // From here on, the booked request is the stream with the least slack.
        self.watching = 0;
        self.watch(Stream::new(estimate.is_deprioritized));
    }

    /// For how long its interactive streams could stall.
    pub fn least_slack(&self) -> f64 {
        let interactive = self.watched().iter().filter(|stream| !stream.is_deprioritized);
        interactive.map(|stream| stream.slack).fold(f64::INFINITY, f64::min)
    }

    /// The same for its interactive replies that do not stream, which no cost estimate counts.
    pub fn unseen_slack(&self, view: PoolView<'_>, candidate: &Candidate) -> f64 {
        let ledger = &view.backend(candidate.deployment).ledger;
        if self.has_serial_prefill {
            ledger.least_unseen_slack(view.now, self.speed, self.step)
        } else {
            f64::INFINITY
        }
    }

    /// Plans as if a batch request had been cancelled.
    pub fn remove(&mut self, run: &Preemptible) {
        let tokens = f64::from(run.prompt_tokens);
        self.free_at = (self.free_at - run.prefill_left).max(0.0);
        self.free_at_deviation = self.free_at_deviation.min(self.free_at * self.speed.error);
        (self.streams, self.context) =
            ((self.streams - 1.0).max(0.0), (self.context - tokens).max(0.0));
        self.step = self.speed.seconds(Work::decode(1.0, self.streams, self.context));
        self.free_slots += 1.0;
        self.kv_free += tokens;
        self.hard_kv_free =
            if self.is_idle() { f64::INFINITY } else { self.hard_kv_free + f64::from(run.kv_held) };
    }

    fn suspect_delay(&self, view: PoolView<'_>, deployment: &Deployment, backend: &Backend) -> f64 {
        let (now, ledger) = (view.now, &backend.ledger);
        // This grows with each request sent, or the least overdue backend would get them all.
        let overdue = (ledger.overdue(now) - self.speed.seconds(Work::REQUEST)).max(0.0)
            * f64::from(ledger.awaited());
        let loading = f64::from(deployment.model.unloaded) * deployment.load_seconds();
        let backoff = f64::from(backend.is_backed_off(now)) * self.pool.time_scale();
        // Requests that bypass the gateway can fill the slots, and ours would queue behind them.
        let (own, outside) = (f64::from(backend.in_flight()), f64::from(backend.outside(now)));
        let queueing =
            (own + outside + 1.0 - self.slots).clamp(0.0, outside) * self.time_between_ends();
        overdue + (loading + backoff + queueing)
    }

    /// The price rises with utilization as the wait in an M/M/1 queue does. It is per mean request's
    /// work on this backend, so each backend gets the requests that it is comparatively best at.
    fn price_at(&self, utilization: f64) -> f64 {
        let pool = self.pool;
        let mean_prefill = self.speed.seconds(pool.mean_prefill);
        let mean_work = self.work(mean_prefill, pool.mean_prompt_tokens, pool.lengths.mean);
        utilization
            / (1.0 - utilization.min(self.tuning.max_utilization))
            / mean_work.max(NANOSECOND)
    }

    /// Watches the running streams, with the slack that the pending prefill will leave them.
    fn watch_running(&mut self, view: PoolView<'_>, backend: &Backend) {
        let ledger = &backend.ledger;
        if ledger.awaited() > 0 && self.free_at > 0.0 {
            self.watch(Stream::new(ledger.awaits_only_deprioritized()));
        }
        // A stream still gets one token, and earns its slack, in each step of a long prefill.
        let prefill_step =
            self.speed.seconds(Work::prefill(0, self.speed.step_tokens as u32)) + self.step;
        let earned = self.tpot_target.unwrap_or(0.0) * self.free_at / prefill_step.max(MICROSECOND);
        let spent = self.free_at - earned;
        for stream in ledger.watched() {
            self.watch(Stream {
                slack: stream.slack(view.now) - spent,
                tokens: stream.chunks() * self.speed.tokens_per_chunk,
                is_deprioritized: stream.is_deprioritized,
            });
        }
    }

    fn watch(&mut self, stream: Stream) {
        if let Some(vacant) = self.watched.get_mut(self.watching) {
            *vacant = stream;
            self.watching += 1;
        }
    }
}
