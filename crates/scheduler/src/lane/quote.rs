//! What it would cost to send a request to one backend, in expected SLO misses.
//! `docs/routing.md` has the formula.

use super::Lane;
use crate::Quote;
use crate::candidate::Candidate;
use crate::speed::Work;

/// The price of one mean request's work on a backend that is half used.
const WORK_WEIGHT: f64 = 0.02;
/// The part of the price that a sheltered request pays: a flood makes every backend dear.
const SHELTERED_PRICE: f64 = 0.02;
/// The cost of a delay of one TTFT target. It decides when nothing is at risk.
pub(crate) const LATENCY_WEIGHT: f64 = 0.01;
/// A second of decoding counts as this much of a second before the first token.
const DECODE_LATENCY: f64 = 0.2;
/// No prediction is trusted more closely than this share of it.
const LEAST_ERROR: f64 = 0.03;

/// What a request asks of whichever backend takes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    /// Until its first token is late; infinite if it has no deadline, or has yielded it.
    pub ttft_left: f64,
    pub e2e_left: f64,
    pub output_tokens: f64,
    /// Infinite if it sets no limit.
    pub most_output: f64,
    /// Its target, if it is judged by one.
    pub tpot: Option<f64>,
    /// Its tenant floods, or is batch, and must leave room for the others.
    pub makes_way: bool,
    /// The time that it takes comes out of another tenant's flood.
    pub is_sheltered: bool,
    /// Its chance of missing after the first token that is no reason to yield; one for any.
    pub unavoidable_risk: f64,
}

impl Lane<'_> {
    /// The time to the first token if nothing else were running, with `caution` typical errors.
    pub fn idle_ttft(&self, candidate: &Candidate, caution: f64) -> f64 {
        let steps = Work::decode(self.speed.steps_to_first_token(candidate.uncached()), 0.0, 0.0);
        self.speed.seconds(Work::REQUEST + candidate.prefill() + steps)
            * (1.0 + caution * self.error())
    }

    /// Its chance of missing after the first token, if nothing else were running.
    pub fn idle_risk(&self, candidate: &Candidate, demand: Demand) -> f64 {
        let step = self.speed.seconds(Work::decode(1.0, 1.0, candidate.count.tokens.into()));
        let too_long = self.too_long(demand, self.idle_ttft(candidate, 0.0), step);
        1.0 - (1.0 - too_slow(demand, step)) * (1.0 - too_long)
    }

    /// The cheaper of starting as soon as there is room, and pausing until no stream would suffer.
    pub fn quote(&self, candidate: &Candidate, demand: Demand) -> Quote {
        let (pool, speed) = (self.pool, self.speed);
        let tokens = f64::from(candidate.count.tokens);
        let prefill = speed.seconds(candidate.prefill());
        let steps = speed.steps_to_first_token(candidate.uncached());
        let own = speed.seconds(Work::REQUEST) + prefill + steps * self.step;
        let step_after =
            speed.seconds(Work::decode(1.0, self.streams + 1.0, self.context + tokens));
        let tpot = step_after / (1.0 - self.prefill_share);
        let kv_need = tokens - f64::from(candidate.overlap.pinned_tokens) + demand.output_tokens;

        let for_room = self.finishes_for_room(candidate, demand, kv_need, step_after);
        let has_room =
            for_room == 0.0 && (self.free_slots >= 1.0 || self.may_probe) && !self.promised;
        let finishes = for_room.max(1.0 - self.free_slots);
        let room_at = if finishes > 0.0 { finishes * self.turnover() } else { 0.0 };
        let free_at = self.free_at.max(room_at);
        // Finishes come at random, so a wait for them is as uncertain as it is long.
        let room_fuzz = if room_at > self.free_at { room_at / finishes.sqrt() } else { 0.0 };
        let fuzz = 1.25 * self.error() * own + self.fuzz + room_fuzz;
        let too_slow = too_slow(demand, step_after);

        // Warming a popular prefix is not charged, as the requests that follow repay it.
        let is_credited = candidate.credited_tokens > candidate.overlap.tokens;
        let uncharged =
            if is_credited { prefill - speed.seconds(candidate.charged_prefill()) } else { 0.0 };
        let work = self.work(prefill, tokens, demand.output_tokens);
        let weight = WORK_WEIGHT * if demand.is_sheltered { SHELTERED_PRICE } else { 1.0 };
        let price = f64::from(self.terms.price) * weight * self.price * (work - uncharged);

        let quote = |pause: f64, harm: f64| {
            let start = free_at + pause;
            let ttft = start + own + self.suspicion;
            let late = chance_over(start + own, demand.ttft_left, fuzz);
            let feared_late = if self.suspicion > 0.0 {
                chance_over(ttft, demand.ttft_left, fuzz + self.suspicion / 2.0).max(late)
            } else {
                late
            };
            let ends_well = (1.0 - too_slow) * (1.0 - self.too_long(demand, ttft, tpot));
            let risk = 1.0 - (1.0 - feared_late) * ends_well;
            let avoidable = (1.0 - ends_well - demand.unavoidable_risk).max(0.0);
            let latency = ttft - uncharged + DECODE_LATENCY * tpot * demand.output_tokens;
            let delay = LATENCY_WEIGHT * (latency / pool.patience() - candidate.home_bonus);
            Quote {
                start,
                ttft,
                risk,
                harm,
                price,
                cost: risk + harm + price + delay,
                starts_now: has_room && self.free_at + pause <= self.lead,
                late: late.max(avoidable),
                prefill,
                occupancy: prefill + speed.steps_of_prefill(candidate.uncached()) * self.step,
                work,
                kv_need,
                makes_way: demand.makes_way,
            }
        };
        let (harm, pause) =
            self.stall(demand, prefill, (steps - 1.0).max(1.0), free_at - self.free_at);
        let at_once = quote(0.0, harm);
        let paused = (harm > 0.0 && self.lead <= pool.lead()).then(|| quote(pause, 0.0));
        paused.filter(|paused| paused.cost < at_once.cost).unwrap_or(at_once)
    }

    fn too_long(&self, demand: Demand, ttft: f64, tpot: f64) -> f64 {
        let tokens_in_time = (demand.e2e_left - ttft) / tpot;
        if tokens_in_time >= demand.most_output {
            0.0
        } else {
            self.pool.lengths.share_longer_than(tokens_in_time)
        }
    }

    fn error(&self) -> f64 {
        self.speed.error.max(LEAST_ERROR)
    }
}

fn too_slow(demand: Demand, step: f64) -> f64 {
    demand.tpot.map_or(0.0, |target| chance_over(step, target, target / 20.0))
}

/// The logistic stand-in for the normal distribution, whose heavier tails suit latencies.
fn chance_over(expected: f64, limit: f64, deviation: f64) -> f64 {
    let margin = 1.7 * (limit - expected) / deviation.max(1e-6);
    if margin > 16.0 { 0.0 } else { 1.0 / (1.0 + margin.exp()) }
}
