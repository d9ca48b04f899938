//! What it would cost to send a request to one backend, in expected SLO misses.
//! `docs/routing.md` has the formula.

use super::Lane;
use crate::Quote;
use crate::candidate::Candidate;
use crate::speed::Work;

/// The price of one mean request's work on a backend that is half used.
const WORK_WEIGHT: f64 = 0.02;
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
    /// It is judged by TPOT.
    pub paced: bool,
}

impl Lane<'_> {
    /// The time to the first token if nothing else were running, with `caution` typical errors.
    pub fn idle_ttft(&self, candidate: &Candidate, caution: f64) -> f64 {
        let steps = Work::decode(self.speed.steps_to_first_token(candidate.uncached()), 0.0, 0.0);
        self.speed.seconds(Work::REQUEST + candidate.prefill() + steps)
            * (1.0 + caution * self.error())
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

        let for_room = self.finishes_for_room(candidate, kv_need, step_after);
        let has_room =
            for_room == 0.0 && (self.free_slots >= 1.0 || self.may_probe) && !self.promised;
        let finishes = for_room.max(1.0 - self.free_slots);
        let room_at = if finishes > 0.0 { finishes * self.turnover() } else { 0.0 };
        let free_at = self.free_at.max(room_at);
        // Finishes come at random, so a wait for them is as uncertain as it is long.
        let room_fuzz = if room_at > self.free_at { room_at / finishes.sqrt() } else { 0.0 };
        let fuzz = 1.25 * self.error() * own + self.fuzz + room_fuzz;
        let too_slow = pool
            .tpot()
            .filter(|_| demand.paced)
            .map_or(0.0, |target| chance_over(step_after, target, target / 20.0));

        // Warming a popular prefix is not charged, as the requests that follow repay it.
        let is_credited = candidate.credited_tokens > candidate.overlap.tokens;
        let uncharged =
            if is_credited { prefill - speed.seconds(candidate.charged_prefill()) } else { 0.0 };
        let work = self.work(prefill, tokens, demand.output_tokens);
        let price = f64::from(self.terms.price) * WORK_WEIGHT * self.price * (work - uncharged);

        let quote = |pause: f64, harm: f64| {
            let start = free_at + pause;
            let ttft = start + own + self.suspicion;
            let late = chance_over(start + own, demand.ttft_left, fuzz);
            let feared_late = if self.suspicion > 0.0 {
                chance_over(ttft, demand.ttft_left, fuzz + self.suspicion / 2.0).max(late)
            } else {
                late
            };
            let too_long = match demand.e2e_left.is_finite() {
                true => pool.lengths.share_longer_than((demand.e2e_left - ttft) / tpot),
                false => 0.0,
            };
            let risk = 1.0 - (1.0 - feared_late) * (1.0 - too_slow) * (1.0 - too_long);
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
                late,
                prefill,
                occupancy: prefill + (steps - 1.5) * self.step,
                work,
                kv_need,
            }
        };
        let (harm, pause) = self.stall(prefill, (steps - 1.0).max(1.0), free_at - self.free_at);
        let at_once = quote(0.0, harm);
        let paused = (harm > 0.0 && self.lead <= pool.lead()).then(|| quote(pause, 0.0));
        paused.filter(|paused| paused.cost < at_once.cost).unwrap_or(at_once)
    }

    fn error(&self) -> f64 {
        self.speed.error.max(LEAST_ERROR)
    }
}

/// The logistic stand-in for the normal distribution, whose heavier tails suit latencies.
fn chance_over(expected: f64, limit: f64, deviation: f64) -> f64 {
    let margin = 1.7 * (limit - expected) / deviation.max(1e-6);
    if margin > 16.0 { 0.0 } else { 1.0 / (1.0 + margin.exp()) }
}
