//! One server: its ledger, its health, and how much room it has.

use std::time::Duration;

use tailwise_core::Moment;

use super::health::{Breaker, Health};
use super::ledger::{Ledger, Run};
use super::outside::OutsideShare;
use super::residency::{ModelLimit, Residency};
use super::stall::Activity;
use super::warm_up::WarmUp;
use crate::id::{PoolId, Ticket};
use crate::model::{Completion, Parallelism, Room, Slots, Speed};

/// How long a backend is avoided after it answered "busy" or with a server error: enough for a
/// running request or two to end.
const BACKOFF: Duration = Duration::from_millis(500);
/// Requests that are sent closer together than this may reach the engine in either order.
const REORDERING: Duration = Duration::from_millis(50);
/// A first token is very late once it takes this many times the prediction.
const LATE_FACTOR: f64 = 2.0;

/// What a backend can run at once, for all of its models together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub slots: Slots,
    /// Running requests must never hold more tokens than this between them.
    pub kv_limit: Option<u32>,
    pub model_limit: ModelLimit,
    /// It is a provider's API.
    pub is_hosted: bool,
}

/// An engine's own count of its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub running: u32,
    pub waiting: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendStatus {
    pub health: Health,
    pub in_flight: u32,
    /// Requests that the engine or another gateway reports, and that this one did not send.
    pub outside: u32,
    pub slots: Option<u32>,
    /// How many models it keeps loaded, if it swaps them and that is known.
    pub max_models: Option<u32>,
    pub prefix_blocks: usize,
    /// It gets no new requests.
    pub draining: bool,
    /// While it warms up, how many requests it gets at once.
    pub warm_up_allowance: Option<u32>,
}

#[derive(Debug, Default)]
pub(crate) struct Backend {
    /// The pools in which it has a deployment.
    pub pools: Vec<PoolId>,
    /// A number that every gateway gives to this server.
    pub identity: Option<u64>,
    pub ledger: Ledger,
    pub parallelism: Parallelism,
    pub(super) kv_limit: Option<u32>,
    pub residency: Residency,
    pub(super) is_hosted: bool,
    outside: OutsideLoad,
    pub outside_share: OutsideShare,
    /// How many of the requests in the ledger are other gateways'.
    pub(super) adopted: u32,
    /// How many of its slots other gateways leave to this one, while they compete for them.
    pub allowance: Option<u32>,
    /// When batch work there was last preempted.
    pub preempted_at: Option<Moment>,
    /// Interactive requests started since its last batch one.
    starts_since_batch: u32,

    pub(super) breaker: Breaker,
    warm_up: WarmUp,
    is_draining: bool,
    /// It has passed a probe since it was last known to be gone.
    has_answered: bool,
    /// It has sent tokens or replies since the last probe.
    had_output: bool,
    /// To this gateway.
    pub(super) last_output: Moment,
    pub(super) activity: Activity,
    last_served: LastServed,
    /// From its `Retry-After`.
    paused_until: Moment,
    busy_until: Moment,
    erred_until: Moment,
    /// Its server errors whose requests are still being tried elsewhere.
    unjudged_errors: u32,
}

/// The request that a backend finished most recently.
#[derive(Debug, Default)]
struct LastServed {
    /// Or its start, if it did not stream.
    first_token: Moment,
    ended: Moment,
}

/// Requests that bypass the gateway, inferred from the engine's reports of its load.
#[derive(Debug, Default)]
struct OutsideLoad {
    requests: u32,
    /// By how much the last report exceeded the ledger.
    last_excess: u32,
    reported_at: Moment,
    expires: Moment,
    /// The most requests in the ledger since the last report.
    peak_in_flight: u32,
}

/// Load and room.
impl Backend {
    pub(super) fn set_capacity(&mut self, capacity: Capacity) {
        self.parallelism.declared = capacity.slots;
        self.kv_limit = capacity.kv_limit;
        self.residency.declared = capacity.model_limit;
        self.is_hosted = capacity.is_hosted;
    }

    pub fn in_flight(&self) -> u32 {
        self.ledger.in_flight()
    }

    pub fn outside(&self, now: Moment) -> u32 {
        if now < self.outside.expires { self.outside.requests } else { 0 }
    }

    pub fn load(&self, now: Moment) -> u32 {
        self.in_flight().saturating_add(self.outside(now))
    }

    /// Requests also wait in an engine for earlier prefills and for KV memory. If they wait although
    /// those should be over and it `has_kv_room`, it has no more slots than it runs requests.
    pub(super) fn load_reported(&mut self, now: Moment, load: Load, has_kv_room: bool) {
        let is_due = |run: &&Run| {
            now.seconds_after(run.timing.started + REORDERING) > LATE_FACTOR * run.expected_ttft
        };
        let due = self.ledger.runs().filter(is_due).count() as u32;
        let is_full = has_kv_room && load.waiting > 0 && due > load.running;
        self.activity.reported(now, load);
        self.parallelism.saw_report(now, load.running, is_full);
        self.count_outside(now, load.running.saturating_add(load.waiting));
    }

    /// Reports lag behind the ledger, so an excess counts only if it is over the ledger's peak since
    /// the last report, and shows twice in a row.
    fn count_outside(&mut self, now: Moment, requests: u32) {
        /// A report lasts for this many intervals between reports, so that one may be missed.
        const INTERVALS: u32 = 2;
        /// The interval is unknown at first and after a gap, so the lifetime is bounded.
        const MIN_LIFETIME: Duration = Duration::from_secs(10);
        const MAX_LIFETIME: Duration = Duration::from_secs(60);

        let excess = requests.saturating_sub(self.outside.peak_in_flight);
        let lifetime = INTERVALS * now.since(self.outside.reported_at);
        self.outside = OutsideLoad {
            requests: excess.min(self.outside.last_excess),
            last_excess: excess,
            reported_at: now,
            expires: now + lifetime.clamp(MIN_LIFETIME, MAX_LIFETIME),
            peak_in_flight: self.in_flight(),
        };
    }

    /// How many more requests other gateways leave room for; infinite if they do not compete.
    pub fn allowance_left(&self) -> f64 {
        let own = f64::from(self.in_flight() - self.adopted);
        self.allowance.map_or(f64::INFINITY, |allowance| f64::from(allowance) - own)
    }

    pub fn room(&self, now: Moment) -> Room {
        if self.allowance_left() < 1.0 {
            return Room::Full;
        }
        let room = self.parallelism.room(now, self.in_flight());
        if self.is_backed_off(now) { room.max(Room::Uncertain) } else { room }
    }

    /// Whether a new request would start without queueing in the engine, outside load included.
    pub(super) fn has_free_slot(&self, now: Moment) -> bool {
        self.parallelism.slots().is_none_or(|slots| self.load(now) < slots)
    }

    /// What is left of a hard KV limit, in tokens. A request that would be alone always fits, since
    /// only the engine may refuse it.
    pub fn kv_left(&self) -> u32 {
        let Some(limit) = self.kv_limit.filter(|_| self.in_flight() > 0) else { return u32::MAX };
        self.ledger.runs().map(Run::kv_held).fold(limit, u32::saturating_sub)
    }

    pub fn starts_since_batch(&self) -> u32 {
        self.starts_since_batch
    }

    pub(super) fn status(&self, now: Moment, prefix_blocks: usize) -> BackendStatus {
        BackendStatus {
            health: self.health(),
            in_flight: self.in_flight() - self.adopted,
            outside: self.outside(now).saturating_add(self.adopted),
            slots: self.parallelism.slots(),
            max_models: self.residency.limit(),
            prefix_blocks,
            draining: self.is_draining,
            warm_up_allowance: self.warm_up_allowance(now),
        }
    }
}

/// Health.
impl Backend {
    pub fn health(&self) -> Health {
        self.breaker.health()
    }

    pub fn is_up(&self) -> bool {
        self.health() == Health::Up
    }

    pub fn is_in_service(&self) -> bool {
        !self.is_draining && self.health() != Health::Down
    }

    /// Probes that only time out may be wrong, so such a backend is tried when no other is left.
    pub fn may_be_tried(&self) -> bool {
        self.is_in_service() || (self.has_answered && !self.is_draining)
    }

    pub fn warm_up_allowance(&self, now: Moment) -> Option<u32> {
        self.warm_up.allowance(now, self.parallelism.slots())
    }

    pub fn put_back(&mut self, now: Moment) {
        self.is_draining = false;
        self.warm_up.begin(now);
    }

    pub fn set_draining(&mut self, now: Moment, is_draining: bool) {
        if is_draining {
            self.is_draining = true;
        } else if self.is_draining {
            self.put_back(now);
        }
    }

    /// Until the gateway `has_had_traffic`, every backend is equally cold and none needs a warm-up.
    pub fn probe_passed(&mut self, now: Moment, has_had_traffic: bool) {
        if self.health() == Health::Down && has_had_traffic {
            self.warm_up.begin(now);
        }
        self.breaker.probe_passed();
        (self.has_answered, self.had_output) = (true, false);
    }

    pub fn probe_timed_out(&mut self) {
        self.breaker.probe_timed_out(std::mem::take(&mut self.had_output));
    }

    /// Returns whether that is news.
    pub(super) fn went_down(&mut self) -> bool {
        let is_news = std::mem::take(&mut self.has_answered);
        if is_news {
            self.breaker.went_down();
            self.parallelism.forget();
        }
        is_news
    }

    pub fn pause(&mut self, now: Moment, time: Duration) {
        /// A wrong or hostile `Retry-After` must not keep a backend out for hours.
        const MAX_PAUSE: Duration = Duration::from_secs(300);
        self.paused_until = now + time.min(MAX_PAUSE);
    }

    pub(super) fn is_paused(&self, now: Moment) -> bool {
        now < self.paused_until
    }

    /// Whether it has just answered "busy", or with a server error that is not yet judged.
    pub fn is_backed_off(&self, now: Moment) -> bool {
        now < self.busy_until || (self.unjudged_errors > 0 && now < self.erred_until)
    }

    pub(super) fn said_busy(&mut self, now: Moment) {
        self.had_output = true;
        self.busy_until = now + BACKOFF;
    }

    /// A backend that fails fast looks idle, and would draw all traffic until its errors are judged.
    pub(super) fn erred(&mut self, now: Moment) {
        self.unjudged_errors += 1;
        self.erred_until = now + BACKOFF;
    }

    pub(super) fn error_judged(&mut self) {
        self.unjudged_errors = self.unjudged_errors.saturating_sub(1);
    }

    pub(super) fn is_silent_since(&self, moment: Moment) -> bool {
        self.last_output <= moment
    }
}

/// Its runs, and what they show of its parallelism.
impl Backend {
    pub(super) fn start(&mut self, now: Moment, ticket: Ticket, run: Run) {
        if self.parallelism.room(now, self.in_flight()) == Room::Uncertain {
            self.parallelism.postpone_probe(now);
        }
        self.starts_since_batch =
            if run.charge.is_batch { 0 } else { self.starts_since_batch.saturating_add(1) };
        if run.is_adopted {
            self.adopted += 1;
        } else {
            self.breaker.dispatched(now);
        }
        self.ledger.start(now, ticket, run);
        self.outside.peak_in_flight = self.outside.peak_in_flight.max(self.in_flight());
    }

    /// A first token that is very late, but on time if counted from another request's end, probably
    /// waited in the engine for that request's slot.
    pub(super) fn first_token(&mut self, now: Moment, ticket: Ticket) {
        self.ledger.first_token(now, ticket);
        let Some(run) = self.ledger.run_mut(ticket) else { return };
        self.activity.last_output = now;
        if !run.is_adopted {
            self.last_output = now;
        }
        let (started, late) = (run.timing.started, LATE_FACTOR * run.expected_ttft);
        let slot_freed = self.last_served.ended;
        if slot_freed < started && self.parallelism.is_presumed() {
            let streaming = self.ledger.runs().filter(|run| run.timing.first_token.is_some());
            self.parallelism.began_beside((streaming.count() as u32).saturating_sub(1));
        }
        if slot_freed.seconds_after(started) > late && now.seconds_after(slot_freed) < late {
            let queued_behind = self.running_if_queued(now, started);
            if let Some(run) = self.ledger.run_mut(ticket) {
                run.timing.is_representative = false;
                run.queued_behind = queued_behind.or(run.queued_behind);
            }
        }
    }

    /// How many requests the engine runs, now that one which `started` then has its late first token.
    /// `None` if that one was only slow: the request that ended had its first token at about the
    /// same time, or a later request's came sooner.
    fn running_if_queued(&self, now: Moment, started: Moment) -> Option<u32> {
        /// First tokens that are closer than this share of the wait for them came together.
        const TOGETHER: f64 = 0.125;

        let came_together =
            now.seconds_after(self.last_served.first_token) < TOGETHER * now.seconds_after(started);
        let overtook = |other: &Run| {
            other.timing.first_token.is_some() && started + REORDERING < other.timing.started
        };
        if came_together || self.ledger.runs().any(overtook) {
            return None;
        }
        let is_running = |run: &&Run| {
            run.timing.first_token.is_some() || (!run.streams && run.timing.started < started)
        };
        Some(self.ledger.runs().filter(is_running).count() as u32)
    }

    /// `horizon` is the slack, in seconds, above which a stream is not worth watching.
    pub(super) fn sample(&mut self, now: Moment, horizon: f64) {
        let advanced = self.ledger.sample(now, horizon);
        if advanced.has_own {
            (self.had_output, self.last_output) = (true, now);
        }
        if advanced.has_own || advanced.concurrently > 0 {
            self.activity.last_output = now;
        }
        self.parallelism.saw_streaming(now, advanced.concurrently);
    }

    /// Call it before [`Self::served`], as it compares the run with the one that ended before.
    pub(super) fn learn_parallelism(
        &mut self,
        run: &Run,
        completion: &Completion<'_>,
        speed: &Speed,
    ) {
        if let Some(running) = run.queued_behind.filter(|_| !completion.was_buffered()) {
            self.parallelism.saw_queueing(completion.ended, running);
        }
        if self.parallelism.is_inferred() {
            self.parallelism.saw_at_once(1 + self.ran_beside(run, completion, speed));
        }
    }

    /// How many requests certainly ran at the same time as `run`, on evidence that needs no stream:
    /// it overtook older ones, or it ended too soon after another to have started only then.
    fn ran_beside(&self, run: &Run, completion: &Completion<'_>, speed: &Speed) -> u32 {
        /// No reply is decoded in under this share of its predicted time.
        const TOO_SOON: f64 = 0.25;

        let (timing, other_ended) = (&run.timing, self.last_served.ended);
        let output_tokens = completion.served.output_tokens.unwrap_or(0);
        let alone = speed.idle_decode(output_tokens.into(), timing.prompt_tokens);
        let ended_too_soon = speed.is_measured()
            && !run.streams
            && timing.started < other_ended
            && completion.ended.seconds_after(other_ended) < alone * TOO_SOON;
        let is_older = |other: &&Run| other.timing.started + REORDERING < timing.started;
        let overtaken = self.ledger.runs().filter(is_older).count() as u32;
        if ended_too_soon { overtaken.max(timing.batch_size) } else { overtaken }
    }

    pub(super) fn served(&mut self, now: Moment, run: &Run) {
        let first_token = run.timing.first_token.unwrap_or(run.timing.started);
        self.last_served = LastServed { first_token, ended: now };
        self.activity.served(now, run.timing.started);
        if run.is_adopted {
            return;
        }
        if self.health() == Health::Ejected {
            self.warm_up.begin(now);
        }
        self.warm_up.served();
        self.breaker.served();
        (self.had_output, self.last_output) = (true, now);
    }
}
