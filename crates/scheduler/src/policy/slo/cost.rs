//! What it would cost to send a request to one backend, in expected SLO misses:
//!
//! ```text
//! cost = risk + interference + price + latency_weight x (latency / T - affinity_bonus)
//! ```
//!
//! `T` is the pool's time scale. Times are in seconds from now.

use std::time::Duration;

use super::backend_plan::{BackendPlan, Stream};
use crate::decision::CostEstimate;
use crate::fleet::{Candidate, tighter};
use crate::job::Job;
use crate::model::{MICROSECOND, Work};
use crate::policy::PoolView;
use crate::request::Request;

/// What a request asks of whichever backend takes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    /// The time until its first token is late; infinite if it has no deadline, or has yielded it.
    pub ttft_left: f64,
    /// The same for its last token.
    pub e2e_left: f64,
    /// If it is judged by one.
    pub tpot_target: Option<f64>,
    /// For a reply that does not stream: the time that each token adds to its deadline.
    pub time_per_token: Option<f64>,
    pub expected_output: f64,
    /// The replies that will be decoded wherever it goes: its own, and its later turns'.
    pub turns: f64,
    /// Infinite if it sets no limit.
    pub max_output: f64,
    /// Its tenant must leave headroom for others, and its misses count for less than theirs.
    pub is_deprioritized: bool,
    /// The backend time that it takes would otherwise go to another tenant's flood.
    pub displaces_flood: bool,
    /// The part of its chance of a miss after the first token that is no reason to yield. One means
    /// that it yields only for a late first token.
    pub unavoidable_risk: f64,
}

impl Demand {
    pub(super) fn new(view: PoolView<'_>, request: &Request, prompt_tokens: u32) -> Self {
        let PoolView { now, pool, queue, .. } = view;
        let left = |target: Option<Duration>| {
            target.map_or(f64::INFINITY, |target| (request.arrived + target).seconds_after(now))
        };
        let e2e_left = left(request.slo.e2e);
        Self {
            ttft_left: left(request.slo.ttft_target(prompt_tokens)).min(e2e_left),
            e2e_left,
            tpot_target: request.tpot_target(),
            time_per_token: request.time_per_token(),
            expected_output: pool.expected_output(request),
            turns: 1.0,
            max_output: request.max_output.map_or(f64::INFINITY, f64::from),
            is_deprioritized: queue.is_deprioritized(now, pool, request.queues_as()),
            displaces_flood: queue.displaces_flood(now, pool, request.queues_as()),
            unavoidable_risk: 1.0,
        }
    }

    pub(super) fn of(view: PoolView<'_>, job: &Job, prompt_tokens: u32) -> Self {
        Self { turns: view.turns_decided_by(job), ..Self::new(view, &job.request, prompt_tokens) }
    }
}

/// The cheaper of starting as soon as there is room, and pausing until no running stream would suffer.
pub(super) fn estimate(
    plan: &BackendPlan<'_>,
    candidate: &Candidate,
    demand: Demand,
) -> CostEstimate {
    /// A normal distribution's standard deviation, in mean absolute errors.
    const DEVIATION_PER_ERROR: f64 = 1.25;
    /// A suspected delay may be nothing at all, so its standard deviation is this share of it.
    const SUSPICION_DEVIATION: f64 = 0.5;

    let BackendPlan { pool, speed, tuning, .. } = *plan;
    let tokens = f64::from(candidate.count.tokens);
    let prefill = speed.seconds(candidate.prefill());
    let steps = speed.steps_to_first_token(candidate.uncached());
    let start_to_first_token = speed.seconds(Work::REQUEST) + prefill + steps * plan.step;
    let step_after = speed.seconds(Work::decode(1.0, plan.streams + 1.0, plan.context + tokens));
    let tpot = step_after / (1.0 - plan.prefill_share);
    let tpot_risk = tpot_risk(demand, step_after);
    let kv_tokens = tokens - f64::from(candidate.overlap.pinned_tokens) + demand.expected_output;

    let ends_for_room = ends_for_room(plan, candidate, demand, kv_tokens, step_after);
    let has_room = ends_for_room == 0.0 && plan.has_slot() && !plan.is_reserved;
    let ends = ends_for_room.max(1.0 - plan.free_slots);
    let room_at = if ends > 0.0 { ends * plan.time_between_ends() } else { 0.0 };
    let free_at = plan.free_at.max(room_at);
    // Requests end at random, so a wait for n of them deviates by its length over the root of n.
    let room_deviation = if room_at > plan.free_at { room_at / ends.sqrt() } else { 0.0 };
    let deviation = DEVIATION_PER_ERROR * relative_error(plan) * start_to_first_token
        + plan.free_at_deviation
        + room_deviation;

    let is_credited = candidate.credited_tokens > candidate.overlap.tokens;
    let uncharged =
        if is_credited { prefill - speed.seconds(candidate.charged_prefill()) } else { 0.0 };
    let work = plan.work(prefill, tokens, demand.expected_output);
    let price = price_per_second(plan, demand) * (work - uncharged);
    let affinity_bonus = if candidate.has_affinity { tuning.affinity_bonus } else { 0.0 };

    let after_pause = |pause: f64, interference: f64| {
        let start = free_at + pause;
        let ttft = start + start_to_first_token + plan.suspected_delay;
        let known_risk = chance_over(start + start_to_first_token, demand.ttft_left, deviation);
        let ttft_risk = if plan.suspected_delay > 0.0 {
            let deviation = deviation + plan.suspected_delay * SUSPICION_DEVIATION;
            chance_over(ttft, demand.ttft_left, deviation).max(known_risk)
        } else {
            known_risk
        };
        let ends_well = (1.0 - tpot_risk) * (1.0 - e2e_risk(plan, demand, ttft, tpot));
        let risk = 1.0 - (1.0 - ttft_risk) * ends_well;
        let avoidable_risk = (1.0 - ends_well - demand.unavoidable_risk).max(0.0);
        let latency = ttft - uncharged
            + tuning.decode_latency_weight * tpot * demand.expected_output * demand.turns;
        let latency_cost = tuning.latency_weight * (latency / pool.time_scale() - affinity_bonus);
        CostEstimate {
            start,
            ttft,
            risk,
            interference,
            price,
            cost: risk + interference + price + latency_cost,
            starts_now: has_room && plan.free_at + pause <= plan.lead,
            late_risk: known_risk.max(avoidable_risk),
            occupancy: prefill + speed.steps_during_prefill(candidate.uncached()) * plan.step,
            kv_tokens,
            is_deprioritized: demand.is_deprioritized,
        }
    };
    let stall = stall(plan, demand, prefill, (steps - 1.0).max(1.0), free_at - plan.free_at);
    let at_once = after_pause(0.0, stall.misses);
    // A pause is planned only where the speed is known well enough to time it.
    let may_pause = stall.misses > 0.0 && plan.lead <= pool.negligible_wait();
    let paused = may_pause.then(|| after_pause(stall.pause_to_avoid, 0.0));
    paused.filter(|paused| paused.cost < at_once.cost).unwrap_or(at_once)
}

/// The time to the first token if the backend ran nothing else, plus `margin` typical errors.
pub(super) fn idle_ttft(plan: &BackendPlan<'_>, candidate: &Candidate, margin: f64) -> f64 {
    plan.speed.idle_ttft(candidate.overlap.tokens, candidate.uncached())
        * (1.0 + margin * relative_error(plan))
}

/// The chance of a miss after the first token, if the backend ran nothing else.
pub(super) fn idle_risk(plan: &BackendPlan<'_>, candidate: &Candidate, demand: Demand) -> f64 {
    let step = plan.speed.idle_step(candidate.count.tokens);
    let e2e_risk = e2e_risk(plan, demand, idle_ttft(plan, candidate, 0.0), step);
    1.0 - (1.0 - tpot_risk(demand, step)) * (1.0 - e2e_risk)
}

fn price_per_second(plan: &BackendPlan<'_>, demand: Demand) -> f64 {
    /// A flood drives every backend's price up, which would push other tenants' requests to slow
    /// backends. They only displace the flood, so they pay this share of the price.
    const SHARE_BESIDE_FLOOD: f64 = 0.02;
    let share = if demand.displaces_flood { SHARE_BESIDE_FLOOD } else { 1.0 };
    plan.tuning.price_weight * share * plan.price
}

/// How many running requests must end before this one has KV memory, and its batch's `step_after`
/// is short enough for the TPOT target.
fn ends_for_room(
    plan: &BackendPlan<'_>,
    candidate: &Candidate,
    demand: Demand,
    kv_tokens: f64,
    step_after: f64,
) -> f64 {
    /// A deprioritized tenant leaves one slot in eight free, and so none of fewer than eight.
    const SLOT_HEADROOM: f64 = 0.125;
    /// Its headroom in KV memory, as a share of that in the decode step.
    const KV_HEADROOM: f64 = 0.5;

    let tuning = plan.tuning;
    let mut ends = f64::from(f64::from(candidate.reserved_kv) > plan.hard_kv_free);
    if !plan.may_hold || plan.is_idle() {
        return ends;
    }
    let headroom = if demand.is_deprioritized { tuning.headroom } else { 0.0 };
    if demand.is_deprioritized && plan.slots.is_finite() {
        ends = ends.max((plan.slots * SLOT_HEADROOM).floor() + 1.0 - plan.free_slots);
    }
    let kv_tokens = kv_tokens + headroom * KV_HEADROOM * plan.context;
    if tuning.wait_for_kv && kv_tokens > plan.kv_free {
        let per_stream = (plan.context / plan.streams).max(1.0);
        ends = ends.max(((kv_tokens - plan.kv_free) / per_stream).ceil().min(plan.streams));
    }
    if let Some(target) = tighter(plan.tpot_target, demand.tpot_target)
        && step_after > target * tuning.max_step_share * (1.0 - headroom)
        && plan.lead.is_finite()
    {
        let alone = plan.speed.idle_step(candidate.count.tokens);
        let max_step = alone + (target - alone) * tuning.max_step_share * (1.0 - headroom);
        // Where even one request alone is nearly too slow, a smaller batch would save nobody.
        if alone < target * tuning.max_step_share && step_after > max_step {
            let excess_share = (step_after - max_step) / (step_after - alone);
            ends = ends.max((excess_share * plan.streams).ceil());
        }
    }
    ends
}

/// The interference of a prefill with the running streams.
#[derive(Default)]
struct Stall {
    /// The TPOT misses that it is expected to cause.
    misses: f64,
    /// How much later it would have to begin to cause none.
    pause_to_avoid: f64,
}

/// For a `prefill` that spans `steps` steps, and begins `after` the backend is free.
///
/// A stream earns slack with each token that comes sooner than its target, and a prefill spends that
/// slack. A stream misses if it ends before it has earned back what it is short of.
fn stall(plan: &BackendPlan<'_>, demand: Demand, prefill: f64, steps: f64, after: f64) -> Stall {
    /// Streams that earn under the target divided by this with each token cannot be saved by a pause.
    const MIN_GAIN_DIVISOR: f64 = 20.0;
    /// However many prefills follow, a stream recovers at least at its present rate divided by this.
    const MIN_RECOVERY_DIVISOR: f64 = 4.0;
    /// A deprioritized tenant's miss counts as this much of another's, so that it bears nearly all.
    const DEPRIORITIZED_WEIGHT: f64 = 0.01;

    let can_stall = plan.tuning.charge_interference && plan.has_serial_prefill;
    let Some(target) = plan.tpot_target.filter(|_| can_stall) else { return Stall::default() };
    let gain_per_token = target - plan.step;
    let spent = prefill - steps * gain_per_token;
    if gain_per_token < target / MIN_GAIN_DIVISOR || spent <= 0.0 {
        return Stall::default();
    }
    let gain_per_second = gain_per_token / plan.step.max(MICROSECOND);
    let recovery_per_token = (target - plan.step / (1.0 - plan.prefill_share))
        .max(gain_per_token / MIN_RECOVERY_DIVISOR);
    let weight = |is_deprioritized| if is_deprioritized { DEPRIORITIZED_WEIGHT } else { 1.0 };
    let (mut misses, mut worst_deficit) = (0.0, 0f64);
    for &Stream { slack, tokens, is_deprioritized } in plan.watched() {
        let slack = slack + after * gain_per_second;
        if slack < spent {
            // For how many more tokens it is over its target, without this prefill and with it.
            let late_anyway = (-slack).max(0.0) / recovery_per_token;
            let late_with_prefill = steps + (spent - slack) / recovery_per_token;
            misses += plan.pool.lengths.ends_between(tokens, late_anyway, late_with_prefill)
                * weight(is_deprioritized)
                / weight(demand.is_deprioritized);
            worst_deficit = worst_deficit.max(spent - slack);
        }
    }
    Stall {
        misses: misses * plan.streams_per_watched,
        pause_to_avoid: worst_deficit / gain_per_second,
    }
}

/// The chance that a decode `step` is over the request's TPOT target.
fn tpot_risk(demand: Demand, step: f64) -> f64 {
    /// A step's standard deviation is the target divided by this, as steps are quite regular.
    const DEVIATION_DIVISOR: f64 = 20.0;
    demand.tpot_target.map_or(0.0, |target| chance_over(step, target, target / DEVIATION_DIVISOR))
}

/// The chance that the reply is too long to end in time: within the end-to-end target, and if it
/// does not stream, within the deadline that the other two targets give a reply of its length.
fn e2e_risk(plan: &BackendPlan<'_>, demand: Demand, ttft: f64, tpot: f64) -> f64 {
    let mut tokens_in_time = (demand.e2e_left - ttft) / tpot;
    if let Some(allowed) = demand.time_per_token.filter(|allowed| tpot > *allowed) {
        tokens_in_time = tokens_in_time.min((demand.ttft_left - ttft) / (tpot - allowed));
    }
    if tokens_in_time >= demand.max_output {
        0.0
    } else {
        plan.pool.lengths.share_longer_than(tokens_in_time)
    }
}

fn relative_error(plan: &BackendPlan<'_>) -> f64 {
    /// No prediction is trusted more closely than this share of it, even after a lucky run.
    const MIN_ERROR: f64 = 0.03;
    plan.speed.error.max(MIN_ERROR)
}

/// The chance that a time is over `limit`. The distribution is logistic, which is cheap to compute
/// and has heavier tails than the normal one, as latencies do.
fn chance_over(expected: f64, limit: f64, deviation: f64) -> f64 {
    /// The factor that fits the logistic curve most closely to the normal one.
    const LOGISTIC_SCALE: f64 = 1.7;
    /// Beyond this margin the chance is under one in a million, and is not worth an `exp`.
    const MAX_MARGIN: f64 = 16.0;
    let margin = LOGISTIC_SCALE * (limit - expected) / deviation.max(MICROSECOND);
    if margin > MAX_MARGIN { 0.0 } else { 1.0 / (1.0 + margin.exp()) }
}
