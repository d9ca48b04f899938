//! One server: its ledger, its health, and how much room it has.

use std::time::Duration;

use tailwise_core::Moment;

use crate::health::Breaker;
use crate::ledger::{Ledger, Run};
use crate::parallelism::{Parallelism, Room};
use crate::warm_up::WarmUp;
use crate::{Health, PoolId, Ticket};

/// How long a backend that said "busy" comes last.
const BUSY_PAUSE: Duration = Duration::from_millis(500);
/// A load report is believed for twice the time since the one before, within these bounds.
const REPORT_LIFE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(60));
/// Requests sent closer together than this may reach the engine in either order.
const REORDERING: Duration = Duration::from_millis(50);
/// First tokens that are closer than this share of the wait for them came side by side.
const TOGETHER: f64 = 0.125;

#[derive(Debug, Default)]
pub(crate) struct Backend {
    pub ledger: Ledger,
    pub breaker: Breaker,
    pub parallelism: Parallelism,
    pub kv_limit: Option<u32>,
    pub pools: Vec<PoolId>,
    pub last_finish: Moment,
    /// When the request that then ended got its first token, or began if it did not stream.
    last_finisher_spoke: Moment,
    /// When a token or a reply last came.
    pub last_output: Moment,
    /// It has answered since it was last known to be gone.
    pub has_answered: bool,
    /// It gets no new requests.
    pub draining: bool,
    pub warm_up: WarmUp,
    /// Interactive requests since its last batch one.
    pub starts_since_batch: u32,
    /// Its server errors whose requests are still being tried elsewhere.
    pub unsettled_errors: u32,
    /// Other gateways' requests in the ledger.
    pub adopted: u32,
    /// How many of its slots other gateways leave to this one, while they are contested.
    pub allowance: Option<u32>,
    pub identity: Option<u64>,
    /// From its `Retry-After`.
    pub paused_until: Moment,
    erred_until: Moment,
    busy_until: Moment,
    outside: Outside,
    /// Tokens or replies have come since the last probe.
    flowed: bool,
}

#[derive(Debug, Default)]
struct Outside {
    requests: u32,
    last_excess: u32,
    reported_at: Moment,
    believed_until: Moment,
    peak_in_flight: u32,
}

impl Backend {
    pub fn in_flight(&self) -> u32 {
        self.ledger.in_flight()
    }

    pub fn allowed_more(&self) -> f64 {
        let own = f64::from(self.in_flight() - self.adopted);
        self.allowance.map_or(f64::INFINITY, |most| f64::from(most) - own)
    }

    pub fn is_in_service(&self) -> bool {
        !self.draining && self.breaker.health() != Health::Down
    }

    /// Probes that only time out may be wrong, so it is still tried when nothing else is left.
    pub fn may_be_tried(&self) -> bool {
        self.is_in_service() || (self.has_answered && !self.draining)
    }

    pub fn warm_up_allowance(&self, now: Moment) -> Option<u32> {
        self.warm_up.allowance(now, self.parallelism.slots())
    }

    pub fn outside(&self, now: Moment) -> u32 {
        if now < self.outside.believed_until { self.outside.requests } else { 0 }
    }

    pub fn load(&self, now: Moment) -> u32 {
        self.in_flight().saturating_add(self.outside(now))
    }

    pub fn said_busy_lately(&self, now: Moment) -> bool {
        now < self.busy_until || (self.unsettled_errors > 0 && now < self.erred_until)
    }

    pub fn room(&self, now: Moment) -> Room {
        if self.allowed_more() < 1.0 {
            return Room::Full;
        }
        let room = self.parallelism.room(now, self.in_flight());
        if self.said_busy_lately(now) { room.max(Room::Doubtful) } else { room }
    }

    /// What is left of a hard KV limit. A request that would be alone always fits: only the
    /// engine can refuse it.
    pub fn kv_left(&self) -> u32 {
        let Some(limit) = self.kv_limit.filter(|_| self.in_flight() > 0) else { return u32::MAX };
        let held =
            |run: &Run| run.reserved_kv.max(run.prompt_tokens.saturating_add(run.progress.get()));
        self.ledger.runs().map(held).fold(limit, u32::saturating_sub)
    }

    /// How many runs began well before `moment` and still go on.
    pub fn runs_started_before(&self, moment: Moment) -> u32 {
        self.ledger.runs().filter(|run| run.started + REORDERING < moment).count() as u32
    }

    pub fn start(&mut self, now: Moment, ticket: Ticket, run: Run) {
        if self.parallelism.room(now, self.in_flight()) == Room::Doubtful {
            self.parallelism.probed(now);
        }
        self.breaker.dispatched(now);
        self.ledger.start(now, ticket, run);
        self.outside.peak_in_flight = self.outside.peak_in_flight.max(self.in_flight());
    }

    /// A first token that is very late, and on time if counted from another request's end, was
    /// queued in the engine. Unless the other's came with it, or a later request's came first: then
    /// it was only slow.
    pub fn first_token(&mut self, now: Moment, ticket: Ticket) {
        self.last_output = now;
        self.ledger.first_token(now, ticket);
        let Some(run) = self.ledger.run_mut(ticket) else { return };
        let waited = self.last_finish.seconds_after(run.started);
        if waited > 2.0 * run.expected && now.seconds_after(self.last_finish) < 2.0 * run.expected {
            run.unhindered = false;
            let started = run.started;
            let overtook =
                |it: &Run| it.seen.first_token.is_some() && started + REORDERING < it.started;
            if now.seconds_after(self.last_finisher_spoke) < TOGETHER * now.seconds_after(started)
                || self.ledger.runs().any(overtook)
            {
                return;
            }
            let is_running = |other: &&Run| {
                other.seen.first_token.is_some() || (!other.streams && other.started < started)
            };
            let running = self.ledger.runs().filter(is_running).count() as u32;
            self.ledger
                .run_mut(ticket)
                .into_iter()
                .for_each(|it| it.seen.queued_behind = Some(running));
        }
    }

    pub fn served(&mut self, now: Moment, run: &Run) {
        if self.breaker.health() == Health::Ejected {
            self.warm_up.begin(now);
        }
        self.warm_up.served();
        self.breaker.served();
        self.flowed = true;
        (self.last_finish, self.last_output) = (now, now);
        self.last_finisher_spoke = run.seen.first_token.unwrap_or(run.started);
    }

    pub fn said_busy(&mut self, now: Moment) {
        self.flowed = true;
        self.busy_until = now + BUSY_PAUSE;
    }

    /// Or one that fails fast would look idle until the blame is settled.
    pub fn erred(&mut self, now: Moment) {
        self.unsettled_errors += 1;
        self.erred_until = now + BUSY_PAUSE;
    }

    pub fn take_flowed(&mut self) -> bool {
        std::mem::take(&mut self.flowed)
    }

    /// Reports lag, so only an excess over the ledger's recent peak, twice in a row, is believed.
    pub fn load_reported(&mut self, now: Moment, requests: u32) {
        let excess = requests.saturating_sub(self.outside.peak_in_flight);
        let life = (2 * now.since(self.outside.reported_at)).clamp(REPORT_LIFE.0, REPORT_LIFE.1);
        self.outside = Outside {
            requests: excess.min(self.outside.last_excess),
            last_excess: excess,
            reported_at: now,
            believed_until: now + life,
            peak_in_flight: self.in_flight(),
        };
    }

    /// Streams that had all begun by the last sample, and all moved since, ran side by side.
    pub fn sample(&mut self, now: Moment, horizon: f64) {
        let (moving, steady) = self.ledger.sample(now, horizon);
        if moving > 0 {
            (self.flowed, self.last_output) = (true, now);
        }
        self.parallelism.saw_streaming(now, steady);
    }
}
