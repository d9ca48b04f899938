//! One backend as a plan sees it: when it is free, what room it has, and whom a prefill would stall.
//!
//! Times are seconds from now.

mod quote;

use tailwise_core::{Moment, Policy};

use crate::backend::Backend;
use crate::candidate::Candidate;
use crate::ledger::{MAX_WATCHED, tighter};
use crate::parallelism::Room;
use crate::pool::Pool;
use crate::speed::{Speed, Work};
use crate::{Health, Quote, Terms};

pub(crate) use quote::{Demand, LATENCY_WEIGHT};

/// What loading a model is taken to cost.
const LOAD_SECONDS: f64 = 5.0;
/// A batch grows until it has used this share of what one stream leaves of the TPOT target.
const FULL_STEP: f64 = 0.8;
/// Running requests may hold this share of the KV memory.
const FULL_KV: f64 = 0.95;
/// Usage counts as at most this, so that prices stay finite.
const FULL_USAGE: f64 = 0.9;
/// The prefill that may be queued in the engine while its rate is in doubt, as a share of the
/// TTFT target.
const DOUBTFUL_LEAD: f64 = 0.5;

/// What a tenant that makes way leaves free: of the step time and KV memory, and of the slots.
const HEADROOM: f64 = 0.25;
const SLOT_HEADROOM: f64 = 0.125;
/// A miss by such a tenant counts as this much of another's.
const MAKES_WAY_WEIGHT: f64 = 0.01;

#[derive(Clone, Copy, Debug, Default)]
struct Stream {
    slack: f64,
    tokens: f64,
    makes_way: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lane<'a> {
    pool: &'a Pool,
    terms: Terms,
    speed: &'a Speed,
    /// A prefill holds up the others, and the running streams.
    takes_turns: bool,
    /// When another prefill could begin, and the standard deviation of that.
    free_at: f64,
    fuzz: f64,
    /// A delay that is feared, and that holding a request would not shorten.
    suspicion: f64,
    streams: f64,
    context: f64,
    step: f64,
    /// The tightest TPOT target that its steps must keep.
    tpot: Option<f64>,
    slots: f64,
    free_slots: f64,
    may_probe: bool,
    /// Running out of this makes requests wait in the engine; running out of `hard_kv` fails them.
    kv_free: f64,
    hard_kv: f64,
    prefill_share: f64,
    /// The price of one second of its time.
    price: f64,
    /// Its most pressed streams, as of `free_at`.
    watched: [Stream; MAX_WATCHED],
    watching: usize,
    /// How many pressed streams each watched one stands for.
    crowd: f64,
    /// The policy may hold a request that has a slot.
    holds: bool,
    /// How far ahead of its start a request is sent. That is far while the prefill is in doubt,
    /// since prompts that overlap are what tells a fixed delay from work.
    lead: f64,
    /// A request is planned to start here later, so no other may start now.
    promised: bool,
    /// It may take the model's requests, if only as a last resort.
    in_service: bool,
    /// It is in service, and healthy.
    pub usable: bool,
}

impl<'a> Lane<'a> {
    pub fn new(
        now: Moment,
        pool: &'a Pool,
        index: usize,
        backend: &Backend,
        speed: &'a Speed,
        terms: Terms,
    ) -> Self {
        let (replica, ledger) = (&pool.replicas[index], &backend.ledger);
        let usage = replica.usage.at(now, pool.memory());
        let (own, outside) = (f64::from(backend.in_flight()), f64::from(backend.outside(now)));
        let slots = backend.parallelism.slots().map_or(f64::INFINITY, f64::from);
        let streams = (own + outside).min(slots);
        let outside_context = outside * pool.mean.prompt_tokens;
        let context = ledger.context() + outside_context;
        let takes_turns = !replica.prefills.overlap;
        let free_at = if takes_turns { ledger.prefill_ahead(now) } else { 0.0 };
        let holds = terms.late_binding && pool.rules.policy == Policy::Slo;
        let is_tested = replica.prefills.is_due_a_test()
            && ledger.awaiting_first_token <= 1
            && free_at > pool.lead();
        let lead = if !holds || !replica.speed.is_measured() {
            f64::INFINITY
        } else if speed.is_in_doubt_about(pool.mean.prefill) || replica.prefills.is_in_doubt() {
            pool.patience() * DOUBTFUL_LEAD
        } else if is_tested {
            free_at.min(pool.patience() * DOUBTFUL_LEAD)
        } else {
            pool.lead()
        };
        let in_service = !replica.withdrawn && backend.may_be_tried();
        // Past its allowance, a backend that warms up is a candidate only if no other is.
        let most_own = backend.warm_up_allowance(now).map(f64::from).filter(|most| own < *most);
        let mut lane = Self {
            pool,
            terms,
            speed,
            takes_turns,
            free_at,
            fuzz: free_at * speed.error,
            // It grows with each request that is sent, or the least overdue would get them all.
            suspicion: (ledger.overdue(now) - speed.seconds(Work::REQUEST)).max(0.0)
                * f64::from(ledger.awaiting_first_token),
            streams,
            context,
            step: speed.seconds(Work::decode(1.0, streams, context)),
            tpot: tighter(pool.tpot(), ledger.tightest_tpot),
            slots,
            free_slots: (most_own.unwrap_or(slots) - own).min(backend.allowed_more()),
            may_probe: backend.parallelism.room(now, backend.in_flight()) == Room::Doubtful,
            kv_free: replica.kv_free(ledger, FULL_KV) - outside_context,
            hard_kv: backend.kv_left().into(),
            prefill_share: if takes_turns { usage.prefill.min(FULL_USAGE) } else { 0.0 },
            price: 0.0,
            watched: Default::default(),
            watching: 0,
            crowd: (f64::from(ledger.pressed) / MAX_WATCHED as f64).max(1.0),
            holds,
            lead,
            promised: false,
            in_service,
            usable: in_service && backend.breaker.health() == Health::Up,
        };
        lane.suspicion += f64::from(replica.offer.unloaded) * LOAD_SECONDS
            + f64::from(backend.said_busy_lately(now)) * pool.patience()
            // Requests from elsewhere can fill the slots, and ours would queue behind them unseen.
            + (own + outside + 1.0 - slots).clamp(0.0, outside) * lane.turnover();

        // As in a queue, the last of a backend's time is worth most. Counting it in mean requests
        // leaves each backend the requests that it is comparatively best at.
        let mean_work =
            lane.work(speed.seconds(pool.mean.prefill), pool.mean.prompt_tokens, pool.lengths.mean);
        lane.price = usage.total / (1.0 - usage.total.min(FULL_USAGE)) / mean_work.max(1e-9);

        if ledger.awaiting_first_token > 0 && free_at > 0.0 {
            lane.watch(Stream {
                slack: 0.0,
                tokens: 1.0,
                makes_way: ledger.all_awaited_make_way(),
            });
        }
        let drained = free_at - lane.earned_in_prefill(free_at);
        for watched in &ledger.watched {
            let ((slack, chunks), makes_way) = (watched.slack(now), watched.makes_way);
            let tokens = chunks * speed.tokens_per_chunk;
            lane.watch(Stream { slack: slack - drained, tokens, makes_way });
        }
        lane
    }

    /// Seconds until a request might start here; zero if one might now.
    pub fn opens_in(&self) -> f64 {
        match self.in_service && (self.free_slots >= 1.0 || self.may_probe) {
            true => (self.free_at - self.lead).max(0.0),
            false => f64::INFINITY,
        }
    }

    /// A request might start here now.
    pub fn is_open(&self) -> bool {
        self.opens_in() == 0.0 && !self.promised
    }

    pub fn is_idle(&self) -> bool {
        self.streams == 0.0
    }

    /// Plans the request here, so that the next quotes come after it.
    pub fn book(&mut self, candidate: &Candidate, quote: &Quote) {
        self.promised |= !quote.starts_now;
        self.may_probe = false;
        let occupancy = if self.takes_turns { quote.occupancy } else { 0.0 };
        self.free_at = quote.start + occupancy;
        self.fuzz = self.fuzz.hypot(occupancy * self.speed.error);
        self.streams = (self.streams + 1.0).min(self.slots);
        self.context += f64::from(candidate.count.tokens);
        self.step = self.speed.seconds(Work::decode(1.0, self.streams, self.context));
        self.free_slots -= 1.0;
        self.kv_free -= quote.kv_need;
        if candidate.has_kv_limit {
            // The next round reads what is really left.
            self.hard_kv = 0.0;
        }
        self.watching = 0;
        self.watch(Stream { slack: 0.0, tokens: 1.0, makes_way: quote.makes_way });
    }

    fn watch(&mut self, stream: Stream) {
        if let Some(place) = self.watched.get_mut(self.watching) {
            *place = stream;
            self.watching += 1;
        }
    }

    /// How many running requests must end before this one has memory, and keeps the steps short.
    fn finishes_for_room(
        &self,
        candidate: &Candidate,
        demand: Demand,
        kv_need: f64,
        step_after: f64,
    ) -> f64 {
        let mut needed = f64::from(f64::from(candidate.reserved_kv) > self.hard_kv);
        if !self.holds || self.is_idle() {
            return needed;
        }
        let headroom = f64::from(demand.makes_way) * HEADROOM;
        if demand.makes_way && self.slots.is_finite() {
            needed = needed.max((self.slots * SLOT_HEADROOM).floor() + 1.0 - self.free_slots);
        }
        let kv_need = kv_need + headroom / 2.0 * self.context;
        if kv_need > self.kv_free && self.terms.kv_room {
            let each_holds = self.context / self.streams;
            needed = needed
                .max(((kv_need - self.kv_free) / each_holds.max(1.0)).ceil().min(self.streams));
        }
        let is_near = |target: &f64| step_after > target * FULL_STEP * (1.0 - headroom);
        let target = tighter(self.tpot, demand.tpot).filter(is_near);
        if let Some(target) = target.filter(|_| self.lead.is_finite()) {
            let alone = self.speed.seconds(Work::decode(1.0, 1.0, candidate.count.tokens.into()));
            let full = alone + (target - alone) * FULL_STEP * (1.0 - headroom);
            // Where one request alone is about too slow, a smaller batch saves nobody.
            if alone < target * FULL_STEP && step_after > full {
                needed =
                    needed.max(((step_after - full) / (step_after - alone) * self.streams).ceil());
            }
        }
        needed
    }

    /// The misses that a prefill would cause in running streams if it began `after` the lane is
    /// free, and how much longer it must wait to cause none.
    fn stall(&self, demand: Demand, prefill: f64, steps: f64, after: f64) -> (f64, f64) {
        let Some(target) = self.tpot.filter(|_| self.terms.stalls && self.takes_turns) else {
            return (0.0, 0.0);
        };
        let gain_per_token = target - self.step;
        let drain = prefill - steps * gain_per_token;
        if gain_per_token < target / 20.0 || drain <= 0.0 {
            return (0.0, 0.0);
        }
        let gain_per_second = gain_per_token / self.step.max(1e-6);
        // Later prefills will slow a stream's recovery.
        let recovery = (target - self.step / (1.0 - self.prefill_share)).max(gain_per_token / 4.0);
        let (mut harm, mut deepest) = (0.0, 0f64);
        for &Stream { slack, tokens, makes_way } in &self.watched[..self.watching] {
            let slack = slack + after * gain_per_second;
            if slack < drain {
                let (lost_anyway, exposed) =
                    ((-slack).max(0.0) / recovery, steps + (drain - slack) / recovery);
                let weight = |makes_way| if makes_way { MAKES_WAY_WEIGHT } else { 1.0 };
                harm += self.pool.lengths.ends_between(tokens, lost_anyway, exposed)
                    * weight(makes_way)
                    / weight(demand.makes_way);
                deepest = deepest.max(drain - slack);
            }
        }
        (harm * self.crowd, deepest / gain_per_second)
    }

    /// The slack that a stream earns from the tokens that it gets during `seconds` of prefill.
    fn earned_in_prefill(&self, seconds: f64) -> f64 {
        let one_step =
            self.speed.seconds(Work::prefill(0, self.speed.step_tokens as u32)) + self.step;
        self.tpot.unwrap_or(0.0) * seconds / one_step.max(1e-6)
    }

    /// The time that a request takes from others: its prefill, what it adds to each decode step,
    /// and its slot's share of the steps themselves.
    fn work(&self, prefill: f64, tokens: f64, output_tokens: f64) -> f64 {
        prefill + self.speed.seconds(Work::share_of_decode(output_tokens, tokens, self.slots))
    }

    /// The mean time between two finishes.
    fn turnover(&self) -> f64 {
        self.pool.lengths.mean * self.step / (1.0 - self.prefill_share) / self.streams.max(1.0)
    }
}
